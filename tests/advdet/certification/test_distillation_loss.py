import numpy as np
import pytest
import tensorflow as tf

from advdet.certification.distillation_loss import build_targets, compute_distillation_losses
from advdet.structures.boxes import RawPredictions

# An object of class 1, its duplicate, a small object of class 0, and background.
BOXES = np.float32([[[10, 0, 40, 100], [10, 0, 40, 80], [60, 42, 70, 58], [80, 0, 90, 10]]])
SCORES = np.float32([[[0.01, 0.8], [0.01, 0.6], [0.7, 0.01], [0.01, 0.01]]])
TEACHER = RawPredictions(tf.constant(BOXES), tf.math.log(SCORES))


def test_targets_omit_duplicates_background_and_erased_objects():
    targets = build_targets(TEACHER, tf.constant([[0.0, 40, 100, 60]]))
    np.testing.assert_allclose(targets.objects.scores, [[0.8, 0, 0, 0]], atol=1e-6)
    np.testing.assert_array_equal(targets.assigned_boxes[0, :2], BOXES[0, [0, 0]])
    assert np.sum(targets.box_weights) == pytest.approx(0.8)


def test_score_is_trained_toward_the_teacher_times_the_box_quality():
    targets = build_targets(TEACHER, tf.zeros([1, 4]))
    # The IoUs 1, 0.8 and 1 have the qualities 1, 0.75 and 1.
    logits = tf.Variable(tf.zeros([1, 4, 2]))
    with tf.GradientTape() as tape:
        student = RawPredictions(TEACHER.xyxy, tf.math.log_sigmoid(logits))
        loss = compute_distillation_losses(student, targets)["score"]
    expected_targets = np.array([[[0, 0.8], [0, 0.6], [0.7, 0], [0, 0]]])
    np.testing.assert_allclose(tape.gradient(loss, logits), 0.5 - expected_targets, atol=1e-5)


def test_box_loss_vanishes_only_for_whole_boxes():
    targets = build_targets(TEACHER, tf.zeros([1, 4]))
    whole = TEACHER._replace(xyxy=tf.constant(BOXES[:, [0, 0, 2, 3]]))
    assert compute_distillation_losses(whole, targets)["box"].numpy()[0] == pytest.approx(
        0, abs=1e-5
    )
    assert compute_distillation_losses(TEACHER, targets)["box"].numpy()[0] > 0.1
