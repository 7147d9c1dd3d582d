from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from advdet.certification.merge import (
    MAX_GROWTHS,
    MAX_SHRINKAGES,
    TOLERANCE_SCORES,
    MergeRule,
    compute_iou_lower_bound,
    refine_detections,
)
from advdet.structures.boxes import Detections

RULE = MergeRule(0.3)
SEEDS = st.integers(0, 2**31)
BOX = np.array([20.0, 10, 50, 90])
# The first three views erase the center of `BOX`, and the last that of `TALL_BOX`.
RECTANGLES = np.int32([[0, 40, 99, 60], [0, 35, 99, 60], [0, 40, 99, 65], [0, 80, 99, 120]])
TALL_BOX = np.array([20.0, 10, 50, 186])  # it may replace `BOX`, with which its IoU is 0.45


def compute_reference_iou(boxes1, boxes2):
    xywh1, xywh2 = (np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]) for b in (boxes1, boxes2))
    return coco_mask.iou(xywh1.astype(float), xywh2.astype(float), [0] * len(boxes2))


def find_allowed_replacements(boxes, candidates, scores):
    """Return [boxes, candidates] bool, with the intersections derived from pycocotools' IoU."""
    iou = compute_reference_iou(boxes, candidates)
    box_areas, areas = ((b[:, 2:] - b[:, :2]).prod(1) for b in (boxes, candidates))
    intersections = iou * (box_areas[:, None] + areas) / (1 + iou)
    max_shrinkage, max_growth = (
        np.interp(scores, TOLERANCE_SCORES, x) for x in (MAX_SHRINKAGES, MAX_GROWTHS)
    )
    shrinkage, growth = 1 - intersections / areas, (box_areas[:, None] - intersections) / areas
    return shrinkage / max_shrinkage + growth / max_growth <= 1 + 1e-4


def sample_boxes(rng, count, spread=0.3):
    corners = (BOX + rng.normal(0, spread, (count, 4)) * [30, 80, 30, 80]).reshape(-1, 2, 2)
    return np.sort(corners, 1).reshape(-1, 4)


def build_detections(xyxy, scores, labels=None):
    labels = np.zeros(len(scores)) if labels is None else labels
    return Detections(np.float32([xyxy]), np.int32([labels]), np.float32([scores]))


def sample_detections(rng, count):
    return build_detections(sample_boxes(rng, count), rng.random(count), rng.integers(0, 2, count))


def merge_image(detections, candidates, merge_fn=RULE.merge):
    merged = merge_fn(*tf.nest.map_structure(tf.constant, (detections, candidates)))
    return Detections(*(np.asarray(field)[0][merged.scores[0] > 0] for field in merged))


def merge_views(detections, candidates):
    return merge_image(detections, candidates, partial(RULE.merge_views, rectangles=RECTANGLES))


@pytest.mark.parametrize(("merge_fn", "candidate_count"), [(merge_image, 200), (merge_views, 40)])
@given(seed=SEEDS)
def test_every_confident_candidate_has_a_close_output_box(merge_fn, candidate_count, seed):
    rng = np.random.default_rng(seed)
    candidates = sample_detections(rng, candidate_count)
    output = merge_fn(sample_detections(rng, 10), candidates)
    xyxy, labels, scores = (field[0][candidates.scores[0] >= 0.3] for field in candidates)
    counts = (output.scores[:, None] >= 0.25) & (output.labels[:, None] == labels)
    assert (find_allowed_replacements(output.xyxy, xyxy, scores) & counts).any(0).all()


@given(SEEDS)
def test_detections_of_the_unchanged_image_keep_their_scores(seed):
    rng = np.random.default_rng(seed)
    detections = sample_detections(rng, 10)
    output = merge_image(detections, sample_detections(rng, 30))
    assert set(detections.scores[0]) <= set(output.scores)
    assert (np.diff(output.scores) <= 0).all()


def test_candidates_merge_as_greedy_nms_does():
    # Each box suppresses only its neighbors, so greedy NMS keeps every second one.
    chain = [BOX + 7 * index * np.array([1, 0, 1, 0]) for index in range(5)]
    candidates = build_detections(chain, 0.35 - 0.01 * np.arange(5))
    output = merge_image(build_detections([BOX], [0]), candidates)
    assert output.xyxy.tolist() == np.array(chain[::2]).tolist()


@pytest.mark.parametrize(
    ("score", "label", "expected_count"), [(0.25, 0, 1), (0.24, 0, 2), (0.9, 1, 2)]
)
def test_only_a_counted_detection_of_its_class_replaces_a_candidate(score, label, expected_count):
    output = merge_image(build_detections([BOX], [score], [label]), build_detections([BOX], [0.9]))
    assert len(output.scores) == expected_count


def test_flood_of_boxes_does_not_displace_a_candidate():
    flood = [[200 + 2 * index, 0, 201 + 2 * index, 1] for index in range(400)]
    output = merge_image(
        build_detections(flood[:100], [1] * 100),
        build_detections([*flood[100:], BOX], [1] * 300 + [0.3]),
    )
    assert (output.xyxy[-1].tolist(), output.scores[-1]) == (BOX.tolist(), 0.25)


@given(SEEDS, st.floats(0.3, 1))
def test_iou_bound_holds_for_every_box_that_may_replace_a_candidate(seed, score):
    rng, scores = np.random.default_rng(seed), np.array([score])
    candidate, replacements = sample_boxes(rng, 1, 0.1), sample_boxes(rng, 20_000)
    is_allowed = find_allowed_replacements(replacements, candidate, scores)[:, 0]
    worst = compute_reference_iou(replacements, BOX[None])[is_allowed].min(initial=1)
    assert compute_iou_lower_bound(candidate, scores, BOX)[0] <= worst + 1e-4


@pytest.mark.parametrize(
    ("top", "replacement_bottom", "replacement_top"),
    [(-10, -10 + 80 * (1 - MAX_SHRINKAGES[0]), -10), (10, 90, 10 - 80 * MAX_GROWTHS[0])],
    ids=["shrunk", "grown"],
)
def test_iou_bound_is_reached(top, replacement_bottom, replacement_top):
    candidate, scores = np.array([[20.0, top, 50, top + 80]]), np.array([0.3])
    replacement = np.array([[20, replacement_top, 50, replacement_bottom]])
    assert find_allowed_replacements(replacement, candidate, scores).all()
    expected = compute_reference_iou(replacement, BOX[None])[0]
    np.testing.assert_allclose(compute_iou_lower_bound(candidate, scores, BOX), expected, 1e-5)


def test_penalty_applies_unless_the_view_erases_the_center_of_the_box():
    # The center of BOX spans 42.5 to 57.5 in y.
    rectangles = np.int32([[0, 42, 99, 58], [0, 43, 99, 99], [30, 0, 99, 99]])
    boxes = Detections(tf.constant([[[BOX.tolist()]] * 3]), tf.zeros([1, 3, 1]), tf.ones([1, 3, 1]))
    scores = MergeRule(0.3, 0.25).rescore_boxes(boxes, rectangles).scores
    assert np.ravel(scores).tolist() == [1, 0.75, 0.75]


def test_wrong_detection_is_moved_to_the_candidates_that_it_replaces():
    inputs = build_detections([TALL_BOX], [0.9]), build_detections([BOX] * 4, [0.7] * 4)
    before, after = (
        compute_reference_iou(merge(*inputs).xyxy, BOX[None])
        for merge in (merge_image, merge_views)
    )
    assert before.shape == after.shape == (1, 1)
    assert before < 0.5
    assert after > 0.8


def test_wrong_candidate_of_one_view_does_not_replace_that_of_three():
    candidates = build_detections([BOX] * 3 + [TALL_BOX], [0.6] * 3 + [0.9])
    inputs = build_detections([BOX], [0]), candidates
    assert merge_image(*inputs).xyxy.tolist() == [TALL_BOX.tolist()]
    assert BOX.tolist() in merge_views(*inputs).xyxy.tolist()


def test_refinement_moves_only_the_closest_confident_detection_of_the_class():
    shifted_boxes = [BOX + [0, shift, 0, shift] for shift in (16, 20, 10, 10)]
    detections = build_detections(shifted_boxes, [0.3, 0.9, 0.2, 0.9], [0, 0, 0, 1])
    candidates = build_detections([BOX, BOX], [0.7, 0.7])
    refined = refine_detections(detections, candidates, tf.ones([1, 2])).xyxy[0].numpy()
    np.testing.assert_array_equal(refined[1:], shifted_boxes[1:])
    assert compute_reference_iou(refined[:1], BOX[None]) == pytest.approx(0.9, abs=0.02)
