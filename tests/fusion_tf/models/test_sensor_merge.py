import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from advdet.evaluation.matching import compute_object_iou
from advdet.structures.boxes import Detections, GroundTruth
from fusion_tf.models.sensor_merge import compute_guaranteed_iou, merge_heads

CAR, PEDESTRIAN = [10, 10, 50, 30], [70, 5, 80, 35]
SPEC = Detections(
    tf.TensorSpec([1, None, 4]), tf.TensorSpec([1, None], tf.int32), tf.TensorSpec([1, None])
)


@tf.function(input_signature=[SPEC, SPEC, SPEC, tf.TensorSpec([])], autograph=False)
def merge(fused, camera, lidar, lidar_weight=1.0):
    return merge_heads(fused, [camera, lidar], (1, lidar_weight))


def build_boxes(*rows):
    """Each row is a box, a label and a score."""
    xyxy, labels, scores = zip(*sorted([*rows, ([0] * 4, 0, 0)], key=lambda r: -r[2]), strict=True)
    return Detections(np.float32([xyxy]), np.int32([labels]), np.float32([scores]))


def list_confident_boxes(detections):
    return detections.xyxy.numpy()[detections.scores.numpy() >= 0.25].tolist()


def test_merge_ranks_confirmed_box_above_more_confident_box_of_one_sensor():
    agreed, invented = (CAR, 0, 0.4), (PEDESTRIAN, 1, 1.0)
    attacked = build_boxes(agreed, invented)
    merged = merge(attacked, attacked, build_boxes(agreed))
    assert list_confident_boxes(merged) == [CAR, PEDESTRIAN]
    assert merged.scores[0, 0] > 0.501 > merged.scores[0, 1]


def test_merge_does_not_count_box_of_fused_head_alone():
    assert (
        list_confident_boxes(merge(build_boxes((CAR, 0, 1.0)), build_boxes(), build_boxes())) == []
    )


def test_merge_ranks_true_box_above_second_invented_box():
    invented = build_boxes(*(([100 + 20 * i, 0, 110 + 20 * i, 30], 0, 1.0) for i in range(8)))
    assert CAR in list_confident_boxes(merge(invented, invented, build_boxes((CAR, 0, 0.8))))[:2]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.floats(0.01, 0.5), st.booleans())
def test_merge_keeps_guaranteed_iou_whatever_the_other_heads_give(seed, spread, is_camera_clean):
    rng = np.random.default_rng(seed)
    objects = GroundTruth(
        np.float32([[CAR, PEDESTRIAN]]), np.int32([[0, 1]]), np.ones((1, 2), bool)
    )

    def sample_near(boxes, labels, scale, count):
        indices = rng.integers(len(boxes), size=count)
        sizes = np.tile(boxes[indices, 2:] - boxes[indices, :2], 2)
        xyxy = boxes[indices] + sizes * rng.uniform(-scale, scale, (count, 4))
        return build_boxes(*zip(xyxy, labels[indices], rng.random(count), strict=True))

    clean = sample_near(objects.xyxy[0], objects.labels[0], 0.15, 3)
    # Boxes near a candidate are those that can replace it.
    fused, attacked = (
        sample_near(clean.xyxy[0, :3], clean.labels[0], spread, rng.choice([1, 6, 99]))
        for _ in range(2)
    )
    sensor_boxes = (clean, attacked) if is_camera_clean else (attacked, clean)
    merged = merge(fused, *sensor_boxes, np.float32(rng.choice([1, 0.6])))
    reached = compute_object_iou(merged, objects) * (merged.scores.numpy()[..., None] >= 0.25)
    assert (reached.max(1) >= compute_guaranteed_iou(clean, objects)).all()


@pytest.mark.parametrize(
    ("label", "score", "expected"), [(0, 0.5, 1 / 1.4), (1, 0.5, 0), (0, 0.05, 0)]
)
def test_guaranteed_iou_needs_class_and_score(label, score, expected):
    objects = GroundTruth(np.float32([[CAR]]), np.int32([[0]]), np.ones((1, 1), bool))
    bound = compute_guaranteed_iou(build_boxes((CAR, label, score)), objects)
    assert bound[0, 0] == pytest.approx(expected, abs=0.002)
