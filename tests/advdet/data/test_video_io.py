from fractions import Fraction

import av
import numpy as np
import pytest

from advdet.data.video_io import VideoReader, read_video

# Frame i has the gray level 4 i.
RAMP = [np.full((32, 48, 3), 4 * index, np.uint8) for index in range(60)]


def write_video(path, frames, codec="libx264", options=None, configure=None):
    """Encode at 10 frames per second, with a keyframe interval of 25."""
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, 10, {"g": "25"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if codec == "libx264":
            stream.options = {"x264-params": "keyint=25:scenecut=0:crf=1"}
        if configure:
            configure(stream)
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in frames), None]:
            container.mux(stream.encode(frame))
    return path


def load_frame_indices(path):
    return [round(np.mean(entry.load().image) / 4) for entry in read_video(path, ["car"]).entries]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", None),
        ("a.mkv", "libx264", None),
        ("a.ts", "libx264", None),
        ("a.ts", "mpeg2video", None),
        ("a.webm", "libvpx-vp9", {"live": "1"}),  # has no duration and no index
    ],
)
def test_read_video_loads_first_frame_of_each_second(name, codec, options, tmp_path):
    path = write_video(tmp_path / name, RAMP, codec, options)
    with av.open(str(path)) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)][::10]
    assert len(expected) == 6
    actual = [entry.load().image for entry in read_video(path, ["car"]).entries]
    np.testing.assert_array_equal(actual, expected)


def test_read_video_ignores_longer_audio_stream(tmp_path):
    def add_audio(stream):
        audio = stream.container.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 80_000), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        stream.container.mux(audio.encode(frame))

    path = write_video(tmp_path / "a.mkv", RAMP, configure=add_audio)
    assert load_frame_indices(path) == [0, 10, 20, 30, 40, 50]


@pytest.mark.parametrize("y_sign", [1, -1])
@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_read_frames_applies_all_eight_display_matrices(is_transposed, x_sign, y_sign, tmp_path):
    # By ISO/IEC 14496-12, the row vector (x, y) is displayed at (x, y) @ matrix.
    matrix = np.eye(2, dtype=int)[:: -1 if is_transposed else 1] * (x_sign, y_sign)
    (a, b), (c, d) = (matrix * 2**16).tolist()
    frames = [np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)]
    path = write_video(
        tmp_path / "a.mp4",
        frames,
        configure=lambda stream: stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30]),
    )
    with av.open(str(path)) as container:
        stored = next(container.decode(video=0)).to_ndarray(format="rgb24")
    positions = np.stack(np.indices((32, 48))[::-1], -1) @ matrix
    x, y = (positions - positions.min((0, 1))).transpose(2, 0, 1)
    expected = np.zeros((y.max() + 1, x.max() + 1, 3), np.uint8)
    expected[y, x] = stored
    (frame,) = VideoReader(path).read_frames()
    np.testing.assert_array_equal(frame.image, expected)


@pytest.mark.parametrize(("rotation", "expected_size"), [(0, (64, 32)), (90, (32, 64))])
def test_read_frames_applies_sample_aspect_ratio(rotation, expected_size, tmp_path):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(rotation)

    path = write_video(tmp_path / "a.mp4", RAMP[:1], configure=configure)
    (frame,) = VideoReader(path).read_frames()
    assert frame.image.size == expected_size


def test_fingerprint_detects_change_at_equal_size(tmp_path):
    paths = [
        write_video(tmp_path / f"{index}.y4m", RAMP[index : index + 2], "rawvideo")
        for index in (0, 1)
    ]
    assert paths[0].stat().st_size == paths[1].stat().st_size
    assert len({read_video(path, ["car"]).compute_fingerprint() for path in paths}) == 2
