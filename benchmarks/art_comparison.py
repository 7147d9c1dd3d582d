"""Times a step of `apm-tf attack`, with default flags, beside ART's PGD on the same network."""

import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from advdet.utils.download import download_if_missing, get_data_directory
from benchmarks.processes import PEERS_PYTHON, SlicedProcess

IMAGE_COUNTS = (1, 4, 100)
MAX_PEER_BATCH_SIZE = 8  # ART runs its batches in turn, so more images take no less time each
PEER_MODES = "documented", "frozen"
YOLOV3_CFG_URL = "https://raw.githubusercontent.com/pjreddie/darknet/master/cfg/yolov3.cfg"


class Comparison(NamedTuple):
    title: str
    flags: str  # of `apm-tf attack`
    peer_model: str  # see art_peer.py
    image_size: int
    step_counts: tuple[int, ...]  # for `IMAGE_COUNTS`, enough to dwarf the start-up's variation
    peer_step_count: int  # of each of its calls


def list_comparisons() -> list[Comparison]:
    cfg_path = download_if_missing("darknet/yolov3.cfg", YOLOV3_CFG_URL)
    comparisons = [
        Comparison(
            "YOLOv3", "--detector=yolov3 --weights=random", str(cfg_path), 416, (60, 20, 2), 2
        )
    ]
    if (onnx_path := get_data_directory() / "onnx/yolo11n.onnx").is_file():
        comparisons.append(
            Comparison(
                "YOLO11n", f"--detector={onnx_path}", "yolo11n.yaml", 320, (600, 200, 20), 10
            )
        )
    else:
        print(f"YOLO11n is skipped: {onnx_path} is missing.")
    return comparisons


def read_peer_seconds(peer: SlicedProcess, log_path: Path) -> dict[tuple[str, int], float]:
    """Return ART's seconds per image and step, by mode and batch size, from its calls so far."""
    seconds_by_key = defaultdict(list)
    for line in log_path.read_text().splitlines():
        mode, batch_size, step_count, start_time, end_time = json.loads(line)
        seconds = peer.get_running_seconds(start_time, end_time)
        seconds_by_key[mode, batch_size].append(seconds / batch_size / step_count)
    return {key: statistics.mean(seconds) for key, seconds in seconds_by_key.items()}


def compare_steps(
    comparison: Comparison, image_count: int, step_count: int, directory: Path
) -> None:
    """Print the time that `step_count` more steps add to a command, and ART's time beside it."""
    command = (
        f"apm_tf attack {comparison.flags} --data=inria --limit={image_count} "
        "--threat=per_image --patch_size=80px --attack=pgd:{0} --out={0}"
    )
    batch_sizes = sorted({1, min(image_count, MAX_PEER_BATCH_SIZE)})
    log_path = directory / "art.jsonl"
    sizes = comparison.image_size, comparison.peer_step_count, *batch_sizes
    peer_command = "benchmarks.art_peer", str(log_path), comparison.peer_model, *map(str, sizes)
    with (
        SlicedProcess(command.format(1), directory) as short,
        SlicedProcess(command.format(1 + step_count), directory) as long,
        SlicedProcess(peer_command, directory, python=PEERS_PYTHON) as peer,
    ):
        while not log_path.exists():
            peer.run_slice()
        # The commands start up side by side. What remains of the longer one then runs beside ART.
        while short.run_slice():
            long.run_slice()
        expected_key_count = len(PEER_MODES) * len(batch_sizes)
        while long.run_slice() or len(read_peer_seconds(peer, log_path)) < expected_key_count:
            peer.run_slice()
    fixed_seconds = short.get_running_seconds()
    seconds = (long.get_running_seconds() - fixed_seconds) / step_count / image_count
    print(f"  --limit={image_count}: {1000 * seconds:.1f}, after {fixed_seconds:.1f} s")
    peer_seconds = read_peer_seconds(peer, log_path)
    for mode in PEER_MODES:
        lowest, batch_size = min((peer_seconds[mode, size], size) for size in batch_sizes)
        speedup = f"advdet is {lowest / seconds:.2f}x as fast"
        print(f"    ART, {mode}, batch of {batch_size}: {1000 * lowest:.1f}; {speedup}", flush=True)


def benchmark_art() -> None:
    for comparison in list_comparisons():
        print(f"{comparison.title} at {comparison.image_size}, one 80 px patch; ms per image-step")
        for image_count, step_count in zip(IMAGE_COUNTS, comparison.step_counts, strict=True):
            with tempfile.TemporaryDirectory() as directory:
                compare_steps(comparison, image_count, step_count, Path(directory))
