import numpy as np
import pytest
from factories import SIMULATED_NAMES, build_random_batch

from advdet.structures.boxes import Detections
from apm_tf.attacks.registry import load_attack
from apm_tf.evaluation.success_rate import compute_success_rates, count_outcomes

A, B, C, BACKGROUND = [0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [0, 40, 9, 49]
GROUND_TRUTH = build_random_batch([A, B, C]).ground_truth._replace(labels=np.int32([[0, 1, 0, 0]]))


def build_detections(*rows):
    xyxy, labels, scores = zip(*rows, strict=True)
    return Detections(np.float32([xyxy]), np.int32([labels]), np.float32([scores]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("goal=hide", {"hide": (1, 2)}),
        ("classes=Car", {"hide": (1, 1)}),
        ("goal=both", {"hide": (1, 2), "invent": (1, 1)}),
        ("goal=invent:classes=car", {"invent": (0, 1)}),
        ("goal=invent:classes=cyclist+car", {"invent": (1, 1)}),
        ("goal=relabel", {"relabel": (0.5, 2)}),
        ("goal=relabel:to=cyclist:classes=car", {"relabel": (1, 1)}),
        ("goal=relabel:to=person", {"relabel": (0, 1)}),
    ],
)
def test_success_rate_follows_goal(options, expected):
    """A becomes a cyclist, and B falls below the threshold. C was never detected."""
    clean = build_detections((A, 0, 0.9), (B, 1, 0.8), (BACKGROUND, 0, 0.5), (C, 0, 0.2))
    attacked = build_detections((A, 2, 0.9), (BACKGROUND, 0, 0.5), (B, 1, 0.1))
    goal = load_attack(f"pgd:{options}").goal.resolve_classes(SIMULATED_NAMES)
    counts = count_outcomes(goal, clean, attacked, GROUND_TRUTH)
    rates = compute_success_rates(goal.kind, {key: int(count[0]) for key, count in counts.items()})
    assert {kind: (rate["rate"], rate["of"]) for kind, rate in rates.items()} == expected
