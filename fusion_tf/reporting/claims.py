"""The fusion paper's six findings, each as AP differences that the paper expects to be positive."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np

from advdet.evaluation.coco_metrics import compute_95_interval
from fusion_tf.config import ADVERSARIES
from fusion_tf.reporting.result_index import PAPER_ATTACKS, PLAIN, FusionResultIndex, get_ap_samples

FUSION_TYPES = ("early", "late")

CLEAN = ("clean",)
IMAGE_ATTACKS, LIDAR_ATTACKS = ("image", "image_car"), ("lidar", "lidar_car")
CAR_ATTACKS, UNRESTRICTED_ATTACKS = ("image_car", "lidar_car"), ("image", "lidar")

PLAIN_VARIANTS, JOINT_VARIANTS = (PLAIN,), ("joint", "joint_car")
IMAGE_VARIANTS, LIDAR_VARIANTS = ("image", "car"), ("lidar", "lidar_car")
UNRESTRICTED_VARIANTS = ("image", "lidar", "joint")
CAR_VARIANTS = ("car", "lidar_car", "joint_car")

type Names = Sequence[str]
# Maps model types, training variants and attacks to the mean AP over all their combinations:
# [1 + S], the measured value followed by that of each bootstrap sample of the frames.
type MeanApFn = Callable[[Names, Names, Names], np.ndarray]


def _compute_early_minus_late(mean_ap: MeanApFn, variants: Names) -> np.ndarray:
    attacks = list(PAPER_ATTACKS)
    return mean_ap(["early"], variants, attacks) - mean_ap(["late"], variants, attacks)


def _compute_training_gain(
    mean_ap: MeanApFn, model_types: Names, variants: Names, attacks: Names
) -> np.ndarray:
    return mean_ap(model_types, variants, attacks) - mean_ap(model_types, PLAIN_VARIANTS, attacks)


def _compute_fusion_gain(mean_ap: MeanApFn, model_type: str, attacks: Names) -> np.ndarray:
    fusion_ap = mean_ap(FUSION_TYPES, PLAIN_VARIANTS, attacks)
    return fusion_ap - mean_ap([model_type], PLAIN_VARIANTS, attacks)


def _compute_car_training_gain(mean_ap: MeanApFn, attacks: Names) -> np.ndarray:
    car_ap = mean_ap(FUSION_TYPES, CAR_VARIANTS, attacks)
    return car_ap - mean_ap(FUSION_TYPES, UNRESTRICTED_VARIANTS, attacks)


def _compute_attack_drop(mean_ap: MeanApFn, attacks: Names) -> np.ndarray:
    clean_ap = mean_ap(FUSION_TYPES, PLAIN_VARIANTS, CLEAN)
    return clean_ap - mean_ap(FUSION_TYPES, PLAIN_VARIANTS, attacks)


FINDINGS: dict[str, dict[str, Callable[[MeanApFn], np.ndarray]]] = {
    "Fusion is more accurate, and more robust to one sensor's attack": {
        "fusion minus the better single sensor, clean": lambda mean_ap: np.minimum(
            _compute_fusion_gain(mean_ap, "rgb", CLEAN),
            _compute_fusion_gain(mean_ap, "depth", CLEAN),
        ),
        "fusion minus rgb, image attacks": lambda mean_ap: _compute_fusion_gain(
            mean_ap, "rgb", IMAGE_ATTACKS
        ),
        "fusion minus depth, LiDAR attacks": lambda mean_ap: _compute_fusion_gain(
            mean_ap, "depth", LIDAR_ATTACKS
        ),
    },
    "Early fusion is more robust than late, until both train adversarially": {
        "early minus late, all four attacks": lambda mean_ap: _compute_early_minus_late(
            mean_ap, PLAIN_VARIANTS
        ),
        "the size of that gap, minus its size after training": lambda mean_ap: (
            np.abs(_compute_early_minus_late(mean_ap, PLAIN_VARIANTS))
            - np.abs(_compute_early_minus_late(mean_ap, list(ADVERSARIES)))
        ),
    },
    "Training on one sensor's attack often lowers robustness to it": {
        "early: plain minus image-trained, image attacks": lambda mean_ap: (
            -_compute_training_gain(mean_ap, ["early"], ["image"], IMAGE_ATTACKS)
        ),
        "plain minus LiDAR-trained, lidar_car": lambda mean_ap: (
            -_compute_training_gain(mean_ap, FUSION_TYPES, LIDAR_VARIANTS, ["lidar_car"])
        ),
    },
    "It also lowers robustness to the other sensor's attack": {
        "plain minus image-trained, LiDAR attacks": lambda mean_ap: (
            -_compute_training_gain(mean_ap, FUSION_TYPES, IMAGE_VARIANTS, LIDAR_ATTACKS)
        ),
        "plain minus LiDAR-trained, image attacks": lambda mean_ap: (
            -_compute_training_gain(mean_ap, FUSION_TYPES, LIDAR_VARIANTS, IMAGE_ATTACKS)
        ),
    },
    "Joint training raises robustness, but only slightly": {
        "joint minus plain, image and lidar": lambda mean_ap: _compute_training_gain(
            mean_ap, FUSION_TYPES, JOINT_VARIANTS, UNRESTRICTED_ATTACKS
        ),
        "half the AP lost to those attacks, minus that gain": lambda mean_ap: (
            _compute_attack_drop(mean_ap, UNRESTRICTED_ATTACKS) / 2
            - _compute_training_gain(mean_ap, FUSION_TYPES, JOINT_VARIANTS, UNRESTRICTED_ATTACKS)
        ),
    },
    "Training on attacks inside cars' boxes does better than on unrestricted attacks": {
        "car-trained minus unrestricted, clean": lambda mean_ap: _compute_car_training_gain(
            mean_ap, CLEAN
        ),
        "the same, attacks on cars": lambda mean_ap: _compute_car_training_gain(
            mean_ap, CAR_ATTACKS
        ),
    },
}


class ApDifference(NamedTuple):
    """A difference of two APs, as a fraction."""

    text: str
    value: float
    interval: list[float]  # the central 95% of the paired bootstrap samples


class FindingResult(NamedTuple):
    """One of the paper's findings, and its outcome."""

    text: str
    verdict: str  # "reproduced", "not reproduced", "inconclusive" or "not measured"
    differences: list[ApDifference]  # those that were measured


class _MissingSamplesError(Exception):
    """A difference requires a record that is absent or has no usable bootstrap samples."""


def check_findings(index: FusionResultIndex) -> list[FindingResult]:
    """Return the result of each of `FINDINGS`, in order."""

    def get_samples(model_type: str, variant: str, attack: str) -> list[float]:
        record = index.find_record(model_type, variant, attack)
        if record is None or (samples := get_ap_samples(record)) is None:
            raise _MissingSamplesError
        return samples

    def compute_mean_ap(model_types: Names, variants: Names, attacks: Names) -> np.ndarray:
        return np.mean([get_samples(*key) for key in product(model_types, variants, attacks)], 0)

    results = []
    for finding, difference_fns in FINDINGS.items():
        differences = []
        for text, compute_difference in difference_fns.items():
            with suppress(_MissingSamplesError):
                value, *samples = compute_difference(compute_mean_ap).tolist()
                differences.append(ApDifference(text, value, compute_95_interval(samples)))
        verdict = _decide_verdict(differences, len(difference_fns))
        results.append(FindingResult(finding, verdict, differences))
    return results


def _decide_verdict(differences: Sequence[ApDifference], expected_count: int) -> str:
    if len(differences) < expected_count:
        return "not measured"
    if any(difference.interval[1] < 0 for difference in differences):
        return "not reproduced"
    is_positive = all(difference.interval[0] > 0 for difference in differences)
    return "reproduced" if is_positive else "inconclusive"
