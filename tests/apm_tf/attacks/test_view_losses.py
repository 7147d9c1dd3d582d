import numpy as np
import pytest
import tensorflow as tf

from advdet.certification.ensemble import ViewEnsemble
from advdet.certification.merge import MergeRule
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions, rasterize_boxes
from apm_tf.attacks.view_losses import (
    compute_confirmation_loss,
    compute_covering_view_loss,
    compute_suppression_loss,
    find_own_patch_views,
    find_reachable_views,
    select_true_candidates,
)

RECTANGLES = np.int32([[0, 8, 64, 24], [0, 36, 64, 56]])
BOXES = np.float32([[[4, 0, 24, 32], [36, 30, 60, 62]]])
TRUTH = GroundTruth(tf.constant(BOXES), tf.zeros([1, 2], tf.int32), tf.ones([1, 2], tf.bool))


def test_own_patch_views_are_found_for_each_object():
    mask = rasterize_boxes(tf.constant([[[8, 10, 20, 22], [40, 40, 54, 54]]]), (64, 64))
    is_selected = find_own_patch_views(RECTANGLES, mask, TRUTH)
    assert is_selected.numpy().tolist() == [[[True, False], [False, True]]]


def test_covering_loss_reads_only_the_views_of_each_own_patch():
    log_scores = tf.Variable(tf.fill([1, 6, 2], -1.0))  # the image and two views, with both boxes
    with tf.GradientTape() as tape:
        predictions = RawPredictions(tf.tile(BOXES, [1, 3, 1]), log_scores)
        loss = compute_covering_view_loss(predictions, TRUTH, tf.eye(2, batch_shape=[1]) > 0)
    assert np.argwhere(tape.gradient(loss, log_scores)[0]).tolist() == [[2, 0], [5, 1]]


TALL_BOX = [4, 0, 24, 74]  # it may replace the first object's box, with which its IoU is 0.43


def compute_suppression_cost(rectangles, boxes, candidate_scores=(0.6,)):
    """`boxes` has one confident prediction of the image, and then one of each view."""
    ensemble = ViewEnsemble(None, None, np.int32(rectangles).reshape(-1, 4), MergeRule(0.3))
    truth = GroundTruth(*(field[:, :1] for field in TRUTH))
    count = len(candidate_scores)
    candidates = Detections(
        tf.tile(truth.xyxy, [1, count, 1]),
        tf.zeros([1, count], tf.int32),
        tf.constant([candidate_scores]),
    )
    predictions = RawPredictions(tf.constant([boxes], tf.float32), tf.zeros([1, len(boxes), 1]))
    true_candidates = select_true_candidates(candidates, truth, 0.3)
    return float(compute_suppression_loss(ensemble, predictions, truth, true_candidates)[0])


@pytest.mark.parametrize(("bottom", "is_solved"), [(74, True), (40, False), (120, False)])
def test_suppression_loss_is_least_for_a_wrong_box_that_replaces_the_right_one(bottom, is_solved):
    assert (compute_suppression_cost([], [[4, 0, 24, bottom]]) < 1e-3) == is_solved


def test_suppression_loss_counts_every_candidate_above_the_threshold():
    assert compute_suppression_cost([], [TALL_BOX], (0.6, 0.7, 0.1)) < 1e-3
    assert compute_suppression_cost([], [TALL_BOX], (0.6, 0.99)) > 1  # a tighter tolerance
    assert compute_suppression_cost([], [[40, 40, 50, 50]], (0.1,)) < 1e-3


@pytest.mark.parametrize(("top", "is_solved"), [(30, True), (40, False)])
def test_suppression_loss_needs_a_view_to_erase_the_center_of_its_box(top, is_solved):
    assert (compute_suppression_cost([[0, top, 64, 50]], [TALL_BOX] * 2) < 1e-3) == is_solved


def test_views_that_erase_every_patch_are_unreachable():
    mask = rasterize_boxes(tf.constant([[[8, 10, 20, 24]]]), (64, 64))
    assert find_reachable_views(RECTANGLES, mask).numpy().tolist() == [False, True]


def test_confirmation_loss_raises_only_false_boxes_whose_center_their_view_erases():
    # An object, and a false box in each rectangle, in the image and in both views.
    xyxy = tf.tile([[BOXES[0, 0].tolist(), [40, 10, 50, 22], [4, 40, 14, 52]]], [1, 3, 1])
    log_scores = tf.Variable(tf.fill([1, 9, 2], -1.0))
    with tf.GradientTape() as tape:
        loss = compute_confirmation_loss(RECTANGLES, RawPredictions(xyxy, log_scores), TRUTH)
    gradient = tape.gradient(loss, log_scores)[0, :, 0]
    assert np.flatnonzero(gradient < 0).tolist() == np.flatnonzero(gradient).tolist() == [4, 8]


def test_sampled_views_are_distinct_and_vary_with_the_seed():
    rectangles = np.int32([[0, top, 64, 64] for top in range(5)])
    ensemble = ViewEnsemble(None, None, rectangles, MergeRule(0.3))
    tops = [ensemble.sample_views(2, [seed, 0]).rectangles[:, 1].numpy() for seed in range(20)]
    assert all(len(set(sample)) == 2 for sample in tops)
    assert set(np.ravel(tops)) == set(range(5))
    assert len(ensemble.sample_views(9, [0, 0]).rectangles) == 5
    preferred = ensemble.sample_views(2, [0, 0], tf.constant([0.0, 2, 0, 1, 0]))
    assert preferred.rectangles[:, 1].numpy().tolist() == [1, 3]
