"""`detect` on every frame of a video."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

from advdet.data.content_hashes import compute_file_hash
from advdet.data.video_io import VideoFrame, VideoReader, open_video_writer
from advdet.errors import UserError
from advdet.evaluation.coco_matching import convert_to_coco_box
from advdet.evaluation.visualization import draw_boxes
from advdet.runs.context import connect_workers, open_run
from advdet.utils import console
from apm_tf.config import DetectConfig
from apm_tf.defenses.registry import load_defense
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.pipeline import Pipeline, Seen
from apm_tf.workflows.inputs import keep_stored_resize_mode

VIDEO_FILE, FRAMES_FILE = "video.mp4", "frames.jsonl"
ALARM_COLOR, MASK_OPACITY = "#ff1744", 140


def detect_in_video(config: DetectConfig) -> None:
    """Write an annotated copy of the video, and one JSON line per frame, into `config.out`.

    Raises:
        UserError: The video is unreadable, or `config` has a split or several workers.
    """
    if config.split or config.strategy == "multi_worker":
        raise UserError("A video has no --split, and one machine reads it.")
    config = keep_stored_resize_mode(config)
    video = VideoReader(Path(str(config.data).partition(":")[2]).expanduser())
    with connect_workers(config) as distributed:
        detector = DetectorHandle.from_config(config, config.seed)
        defense = load_defense(config.defense)
        pipeline = Pipeline(detector, defense, precision=config.precision)
        fingerprints = {
            "weights": pipeline.fingerprint,
            "resize_mode": pipeline.resize_mode,
            "data": f"{video.path.stat().st_size}.{compute_file_hash(video.path)[:8]}",
        }
        if detector.runs_user_code or defense.runs_user_code:
            distributed = distributed.reserve_thread()
        with open_run(config, fingerprints, distributed) as run:
            alarm_count, frame_count = _process_frames(
                video, pipeline, run.directory, distributed.evaluation_devices, config.limit
            )
    if pipeline.has_mask:
        console.print_result(f"A patch is suspected in {alarm_count} of {frame_count} frames.")
    else:
        console.print_result(
            "No defense looked for patches; for an alarm, give --defense=pretrained."
        )
    console.print_result(
        f"Video: {run.directory / VIDEO_FILE}\nFrames: {run.directory / FRAMES_FILE}"
    )


def _process_frames(
    video: VideoReader,
    pipeline: Pipeline,
    directory: Path,
    devices: tuple[str, ...],
    limit: int | None,
) -> tuple[int, int]:
    """Return the count of frames with an alarm, and of all frames."""

    def process_frame(frame: VideoFrame, device: str) -> tuple[VideoFrame, dict[str, Any]]:
        with tf.device(device):
            result = pipeline(frame.image)
        _draw_result(frame.image, result)
        return frame, _serialize_result(frame, result, pipeline.has_mask)

    alarm_count = frame_count = 0
    expected_count = min(round(video.duration * video.frame_rate), limit or np.inf)
    with (
        open_video_writer(directory / VIDEO_FILE, video.frame_rate) as write_frame,
        (directory / FRAMES_FILE).open("w", encoding="utf-8") as log,
        console.track_progress("detect", int(expected_count)) as advance,
        ThreadPoolExecutor(len(devices)) as pool,
    ):
        frames = islice(video.read_frames(), limit)
        # The buffer keeps memory from growing with the video.
        for frame, line in pool.map(
            process_frame, frames, cycle(devices), buffersize=len(devices) + 1
        ):
            print(json.dumps({"frame": frame_count} | line), file=log, flush=True)
            write_frame(frame)
            alarm_count, frame_count = alarm_count + line.get("alarm", 0), frame_count + 1
            advance(1)
        if not frame_count:
            raise UserError(f"{video.path} has no frame that can be decoded.")
    return alarm_count, frame_count


def _draw_result(image: Image.Image, result: Seen) -> None:
    if result.mask.any():
        image.paste(ALARM_COLOR, mask=Image.fromarray(result.mask * np.uint8(MASK_OPACITY)))
    for box in result.suspected.tolist():
        ImageDraw.Draw(image).rectangle(box, outline=ALARM_COLOR, width=3)
    draw_boxes(image, result.found)


def _serialize_result(frame: VideoFrame, result: Seen, has_mask: bool) -> dict[str, Any]:
    def format_box(box: np.ndarray) -> list[float]:
        return [round(value, 1) for value in convert_to_coco_box(box.tolist())]

    line: dict[str, Any] = {"seconds": round(frame.seconds, 3)}
    if has_mask:
        line["alarm"] = bool(len(result.suspected))
        line["suspected"] = [
            {"bbox": format_box(box), "share": round(float(fraction), 4)}
            for box, fraction in zip(result.suspected, result.shares, strict=True)
        ]
    line["detections"] = [
        {"category": name, "bbox": format_box(box), "score": round(float(score), 4)}
        for box, score, _, name in zip(*result.found, strict=True)
    ]
    return line
