import math

import numpy as np
import pytest
import tensorflow as tf
from factories import build_random_batch

from advdet.structures.boxes import Detections
from apm_tf.audit.scoring import estimate_ap_contribution, score_detections


def estimate(true_scores, false_scores):
    return estimate_ap_contribution(np.array(true_scores), np.array(false_scores))


def test_score_detections_separates_true_and_false_positives():
    box, other = [0, 0, 20, 20], [40, 40, 60, 60]
    detections = Detections(
        tf.constant([[box, box, other, other, box]], tf.float32),
        tf.constant([[0, 0, 1, 0, 0]]),
        tf.constant([[0.9, 0.5, 0.3, 0.2, 0.0]]),
    )
    batch = build_random_batch([box, other, [0, 40, 9, 60]])
    result = score_detections("name", batch.images, detections, batch)
    assert result.payload.matches.is_false_positive.tolist() == [[False, True, True, False, False]]
    assert result.detection_scores[0] == pytest.approx(estimate([0.9, 0.2], [0.5, 0.3]))


@pytest.mark.parametrize(
    ("true_scores", "false_scores", "expected"),
    [
        ([], [], 0),
        ([1.0, 1.0], [], 2),
        ([0.5], [0.5], 1 / (1.5 + 4 * math.log(2)) - 0.02 * math.log(1.25)),
    ],
)
def test_ap_contribution_matches_formula(true_scores, false_scores, expected):
    assert estimate(true_scores, false_scores) == pytest.approx(expected)


def test_ap_contribution_prefers_hidden_object_to_many_false_positives():
    assert estimate([], []) < estimate([0.95], [0.5] * 50)


@pytest.mark.parametrize("true_scores", [[], [0.8]])
def test_ap_contribution_falls_with_false_positive(true_scores):
    assert estimate(true_scores, [0.9]) < estimate(true_scores, [0.1]) < estimate(true_scores, [])
