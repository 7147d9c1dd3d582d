import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from advdet.certification.confirmation import rank_by_confirmation
from advdet.structures.boxes import Detections

PERSON, FALSE_BOX = [20.0, 10, 50, 90], [25.0, 40, 45, 60]
# The first three views erase the center of both boxes.
RECTANGLES = np.int32([[0, 40, 99, 60], [0, 30, 99, 60], [0, 40, 99, 70], *[[0, 0, 99, 20]] * 3])


def rank_boxes(view_boxes, view_label=0):
    """Rank a confident false box and a doubtful person, given one candidate in each view."""
    detections = Detections(
        tf.constant([[FALSE_BOX, PERSON]]), tf.zeros([1, 2], tf.int32), tf.constant([[1.0, 0.25]])
    )
    candidates = Detections(
        tf.constant([view_boxes]), tf.fill([1, 6], view_label), tf.fill([1, 6], 0.8)
    )
    ranked = rank_by_confirmation(detections, candidates, RECTANGLES)
    return ranked.xyxy[0].numpy().tolist(), ranked.scores[0].numpy()


def test_views_that_erase_the_center_outvote_all_others():
    boxes, scores = rank_boxes([PERSON] * 3 + [FALSE_BOX] * 3)
    assert boxes == [PERSON, FALSE_BOX]
    np.testing.assert_allclose(scores, [0.25 + 0.75 * 0.75 * 0.8, 0.25 + 0.25 * 0.75], 1e-6)


@pytest.mark.parametrize(("confirming_count", "label"), [(1, 0), (3, 1)])
def test_one_view_or_another_class_does_not_change_the_order(confirming_count, label):
    view_boxes = [PERSON] * confirming_count + [[0.0, 0, 1, 1]] * (6 - confirming_count)
    assert rank_boxes(view_boxes, label)[0] == [FALSE_BOX, PERSON]


@given(st.integers(0, 2**31))
def test_ranking_keeps_the_boxes_on_each_side_of_the_threshold(seed):
    rng = np.random.default_rng(seed)

    def sample_detections(count):
        xyxy = PERSON + rng.normal(0, 4, (1, count, 4))
        scores = rng.choice([0, 0.2499, 0.25, 1, *rng.random(4)], (1, count))
        fields = np.float32(xyxy), np.zeros((1, count), np.int32), np.float32(scores)
        return Detections(*map(tf.constant, fields))

    def list_counted_boxes(detections):
        return sorted(detections.xyxy[detections.scores >= 0.25].numpy().tolist())

    detections = sample_detections(20)
    ranked = rank_by_confirmation(detections, sample_detections(24), RECTANGLES)
    assert list_counted_boxes(ranked) == list_counted_boxes(detections)
    assert np.count_nonzero(ranked.scores) == np.count_nonzero(detections.scores)
    assert (np.diff(ranked.scores) <= 0).all()
    assert np.max(ranked.scores) <= 1
