"""Streaming input and output of video files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache, partial
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from advdet.data.content_hashes import compute_bytes_hash, compute_file_hash
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, DatasetEntry, Sample
from advdet.data.image_io import check_pixel_count
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.file_io import write_atomically

MAX_DURATION = 7 * 24 * 3600  # seconds, of a video that is read as a dataset
OUTPUT_TIME_BASE = Fraction(1, 90_000)  # seconds
DEFAULT_FRAME_RATE = Fraction(25)  # frames per second, if the file has none


class VideoFrame(NamedTuple):
    """A decoded frame."""

    seconds: float  # from the start of the video
    image: Image.Image  # RGB, as a player displays it


class VideoReader:
    """Decodes the first video stream of a file.

    Attributes:
        path: The file.
        frame_rate: Frames per second.
        duration: In seconds. If the stream states none, it is measured from the packets.

    Raises:
        UserError: The file is missing, is not a video, or has frames above the pixel limit.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open_stream() as (container, stream):
            self.frame_rate = stream.guessed_rate or DEFAULT_FRAME_RATE
            # The container's duration is no substitute: it includes longer audio streams.
            self.duration = float(
                stream.duration * stream.time_base
                if stream.duration
                else self._measure_duration(container, stream)
            )

    def read_frames(self, start: float = 0) -> Iterator[VideoFrame]:
        """Yield the frames at or after `start` seconds.

        Raises:
            UserError: The video is corrupt.
        """
        # A seek can land after its target, as in MPEG-TS. Retry from earlier times, down to 0.
        margin = 0
        while True:
            with self._open_stream() as (container, stream):
                if margin < start:
                    frames = _seek_before(container, stream, start - margin, start)
                else:
                    frames = container.decode(stream)
                if frames is not None:
                    for index, frame in enumerate(frames):
                        seconds = _get_seconds(frame, stream)
                        seconds = index / self.frame_rate if seconds is None else seconds
                        if seconds >= start:
                            yield VideoFrame(float(seconds), self._convert_frame(frame, stream))
                    return
            margin = 2 * margin + 1

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        # No protocol is allowed, so a playlist cannot refer to other files or addresses.
        options = {"protocol_whitelist": "none"}
        with (
            wrap_parse_errors(self.path, "a readable video", av.FFmpegError),
            self.path.open("rb") as file,
            av.open(file, "r", container_options=options) as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            check_pixel_count(self.path, stream.codec_context.width, stream.codec_context.height)
            yield container, stream

    def _measure_duration(self, container: Any, stream: Any) -> Fraction:
        """Return the last frame's time plus one frame interval, without decoding."""
        duration = Fraction(0)
        for packet in container.demux(stream):
            if packet.size:  # the last packet is empty, and flushes the decoder
                seconds = _get_seconds(packet, stream)
                end = (duration if seconds is None else seconds) + 1 / self.frame_rate
                duration = max(duration, end)
        return duration

    def _convert_frame(self, frame: Any, stream: Any) -> Image.Image:
        """Convert to RGB, and apply the sample aspect ratio and the display matrix."""
        image = Image.fromarray(frame.to_ndarray(format="rgb24"))
        width = max(round(image.width * (stream.sample_aspect_ratio or 1)), 1)
        if width != image.width:
            check_pixel_count(self.path, width, image.height)
            image = image.resize((width, image.height), Image.Resampling.BICUBIC)
        if display_matrix := frame.side_data.get("DISPLAYMATRIX"):
            # `frame.rotation` is the angle of the matrix's first row. A negative determinant
            # means that the second row is reversed, which is a vertical flip before the rotation.
            (a, b, _), (c, d, _), _ = np.frombuffer(display_matrix, np.int32).reshape(3, 3).tolist()
            if a * d < b * c:
                image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image.rotate(frame.rotation, expand=True)


def _get_seconds(frame_or_packet: Any, stream: Any) -> Fraction | None:
    """Return the presentation time from the start of `stream`, or None without a timestamp."""
    if frame_or_packet.pts is None:
        return None
    return (frame_or_packet.pts - (stream.start_time or 0)) * stream.time_base


def _seek_before(container: Any, stream: Any, target: float, latest: float) -> Iterator[Any] | None:
    """Seek to `target` seconds, and return the frames from the next keyframe on.

    Returns None if seeking fails, or if that keyframe is after `latest` seconds.
    """
    with suppress(av.FFmpegError):
        container.seek((stream.start_time or 0) + int(target / stream.time_base), stream=stream)
        frames = container.decode(stream)
        for frame in frames:
            seconds = _get_seconds(frame, stream)
            if seconds is None or seconds > latest:
                break
            if frame.key_frame:  # earlier frames may lack their reference frames
                return chain([frame], frames)
    return None


def read_video(path: Path, class_names: Sequence[str]) -> DetectionDataset:
    """Return an unlabeled dataset of the first frame at or after each whole second.

    Args:
        path: The video file.
        class_names: The detector's.

    Raises:
        UserError: The file is unreadable, has no frames, or is longer than `MAX_DURATION`.
    """
    reader, annotations = VideoReader(path), Annotations.from_rows(path, [])
    if not 0 < reader.duration <= MAX_DURATION:
        raise UserError(
            f"{path} lasts {reader.duration:,.0f} seconds; expected at least one frame and at "
            f"most {MAX_DURATION:,} seconds."
        )
    hash_video_file = cache(partial(compute_file_hash, path))

    def load_sample(second: int) -> Sample:
        for frame in reader.read_frames(second):
            return Sample(frame.image, annotations)
        raise UserError(
            f"{path} has no frame from second {second} on, but states a duration of "
            f"{reader.duration:.1f} seconds; set --limit={second}."
        )

    def compute_image_hash(second: int) -> str:
        return compute_bytes_hash(f"{hash_video_file()} {second}".encode())

    checksum = b"%d" % path.stat().st_size
    entries = (
        DatasetEntry(
            f"second-{second:06d}",
            second + 1,
            partial(load_sample, second),
            checksum,
            compute_image_hash=partial(compute_image_hash, second),
        )
        for second in range(max(ceil(reader.duration - 2 / reader.frame_rate), 1))
    )
    return DetectionDataset.from_entries(entries, class_names, "none")


@contextmanager
def open_video_writer(path: Path, frame_rate: Fraction) -> Iterator[Callable[[VideoFrame], None]]:
    """Yield a function that appends a frame to the H.264 video `path`, keeping the frame's time.

    The video has the first frame's size, padded to even sides. `path` appears only on success.
    """
    with (
        write_atomically(path) as temporary_path,
        av.open(str(temporary_path.absolute()), "w") as container,
    ):
        stream = container.add_stream("libx264", frame_rate, {"preset": "ultrafast", "crf": "20"})
        stream.time_base = stream.codec_context.time_base = OUTPUT_TIME_BASE
        last_pts = -1

        def write_frame(frame: VideoFrame) -> None:
            nonlocal last_pts
            pixels = np.asarray(frame.image)
            if pixels.shape[0] % 2 or pixels.shape[1] % 2:
                pixels = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)])
            if last_pts < 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            av_frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            av_frame.pts = last_pts = max(round(frame.seconds / OUTPUT_TIME_BASE), last_pts + 1)
            av_frame.time_base = OUTPUT_TIME_BASE
            container.mux(stream.encode(av_frame))

        yield write_frame
        if last_pts >= 0:
            container.mux(stream.encode())
