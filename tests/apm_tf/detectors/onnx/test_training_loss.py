import math

import numpy as np
import pytest
import tensorflow as tf

from advdet.structures.boxes import GroundTruth
from apm_tf.detectors.onnx.training_loss import compute_task_aligned_loss

BOX = [0.0, 0, 10, 10]
GROUND_TRUTH = GroundTruth(
    tf.constant([[BOX, [50, 50, 60, 60]]]), tf.constant([[1, 0]]), tf.constant([[True, False]])
)


def test_loss_of_exact_box_is_half_of_cross_entropy():
    xyxy, scores = tf.constant([[BOX, [50, 50, 60, 60]]]), tf.constant([[[0.1, 0.8], [0.3, 0.0]]])
    loss = compute_task_aligned_loss(xyxy, scores, GROUND_TRUTH, 10)
    assert float(loss[0]) == pytest.approx(-0.5 * math.log(0.9 * 0.8 * 0.7), abs=1e-4)


@pytest.mark.parametrize(("positive_count", "expected_signs"), [(1, [-1, 1]), (10, [-1, -1])])
def test_duplicate_is_negative_only_with_one_positive(positive_count, expected_signs):
    scores = tf.Variable([[[0.0, 0.5], [0.0, 0.4]]])
    with tf.GradientTape() as tape:
        xyxy = tf.constant([[BOX, BOX]])
        loss = compute_task_aligned_loss(xyxy, scores, GROUND_TRUTH, positive_count)
    assert np.sign(tape.gradient(loss, scores)[0, :, 1]).tolist() == expected_signs


def test_gradient_moves_positive_toward_ground_truth():
    xyxy = tf.Variable([[[2.0, 0, 12, 10]]])
    with tf.GradientTape() as tape:
        loss = compute_task_aligned_loss(xyxy, tf.constant([[[0.1, 0.5]]]), GROUND_TRUTH, 1)
    assert np.all(tape.gradient(loss, xyxy)[0, 0, ::2] > 0)
