"""Times PGD on the whole image and with patch-local inference."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from advdet.data.batching import ImageBatch
from advdet.detectors.yolo.presets import load_yolo
from apm_tf.attacks.iterative_attack import PgdAttack
from apm_tf.attacks.registry import parse_attack_as
from apm_tf.attacks.victim import VictimModel
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.threat_model import ThreatModel
from benchmarks.timing import (
    build_untrained_masknet,
    configure_devices,
    load_pedestrians,
    load_single_image_batches,
    time_batches,
)

STEP_COUNT = 30
CHUNK_SIZE = 5  # images per device, after which the other path is timed


class StepTiming(NamedTuple):
    seconds: float  # of wall clock per image and step, with every device busy
    compile_seconds: float


def time_pgd_paths(
    model: DefendedDetector, threat_model: ThreatModel, batches: Sequence[ImageBatch]
) -> tuple[StepTiming, StepTiming]:
    """Return the timings without and with patch-local inference.

    They include the clean pass and the last iterate's score. The two paths alternate, so that a
    drift in the machine's speed affects both.
    """
    victims = [VictimModel(model, threat_model, use_local_inference=x) for x in (False, True)]
    device_count = len(configure_devices())

    def time_attack(victim: VictimModel, step_count: int, chunk: Sequence[ImageBatch]) -> float:
        return time_batches(partial(parse_attack_as(f"pgd:{step_count}", PgdAttack), victim), chunk)

    compile_seconds = [time_attack(victim, 1, batches[:device_count]) for victim in victims]
    seconds, image_counts = np.zeros(2), np.zeros(2)
    for start in range(0, len(batches), CHUNK_SIZE * device_count):
        chunk = batches[start : start + CHUNK_SIZE * device_count]
        chunks = chunk[:device_count], chunk  # the full path's time is the same for every image
        seconds += [time_attack(v, STEP_COUNT, c) for v, c in zip(victims, chunks, strict=True)]
        image_counts += list(map(len, chunks))
    full, local = map(StepTiming, seconds / image_counts / STEP_COUNT, compile_seconds, strict=True)
    return full, local


def print_timing(name: str, timing: StepTiming, reference: StepTiming | None = None) -> None:
    ratio = f", {reference.seconds / timing.seconds:.2f}x" if reference else ""
    compilation = f"compiled in {timing.compile_seconds:.1f} s"
    print(f"  {name}: {1000 * timing.seconds:.1f}{ratio} ({compilation})")


def benchmark_locality() -> None:
    print(f"yolo-fastest-xl on Penn-Fudan test, {STEP_COUNT} steps; ms per image-step")
    configure_devices()
    detector = load_yolo("yolo-fastest-xl")
    for name, defense in ("undefended", None), ("with MaskNet", build_untrained_masknet()):
        model = DefendedDetector(defense, detector)
        batches = load_single_image_batches(load_pedestrians(model), model)
        for threat_model in map(ThreatModel.from_options, ("per_image", "per_object")):
            full, local = time_pgd_paths(model, threat_model, batches)
            print_timing(f"{name}, {threat_model}, full image", full)
            print_timing(f"{name}, {threat_model}, patch-local", local, full)
