"""The output of `redundant`: a ranking of its three heads' boxes, and what that guarantees.

Scores above 0.5 are objects that all heads agree on. Scores from 0.25 to 0.5 are one
sensor's candidates. Lower scores are the remaining boxes.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from advdet.certification.certificate import NUMERIC_MARGIN
from advdet.certification.merge import (
    MAX_ADDED_SCORE,
    TOLERANCE_SCORES,
    MergeRule,
    compute_iou_lower_bound,
)
from advdet.detectors.postprocessing import MAX_DETECTIONS, SCORE_FLOOR
from advdet.structures.boxes import Detections, GroundTruth, compute_iou, compute_pairwise_iou

MIN_SENSOR_SCORE = 0.02  # a single-sensor head's boxes below it are dropped
MIN_CANDIDATE_SCORE = 0.2  # also of each of the three boxes of a confirmed object
CONFIRMATION_IOU = 0.5
SATURATION_SCORE = 0.55  # an attacker gains no priority from a higher score
# Every candidate enters the merge with at least this score, which gives the tightest tolerance.
_MERGE_RULE = MergeRule(TOLERANCE_SCORES[1])
OUTPUT_ROW_COUNT = 3 * MAX_DETECTIONS


def merge_heads(
    fused: Detections, sensor_boxes: Sequence[Detections], sensor_weights: Sequence[float] = (1, 1)
) -> Detections:
    """Return the final detections [B, `OUTPUT_ROW_COUNT`].

    Args:
        fused: The fused head's boxes after NMS, by descending score.
        sensor_boxes: Those of the camera's head and of the LiDAR's.
        sensor_weights: In (0, 1]. Each scales the priority of that sensor's candidates.
    """
    fused = _truncate_rows(fused, SCORE_FLOOR)
    sensor_boxes = [_truncate_rows(boxes, MIN_SENSOR_SCORE) for boxes in sensor_boxes]
    candidates = [_truncate_rows(boxes, MIN_CANDIDATE_SCORE) for boxes in sensor_boxes]
    weak_boxes = (
        boxes._replace(scores=tf.where(boxes.scores < MIN_CANDIDATE_SCORE, boxes.scores, 0.0))
        for boxes in sensor_boxes
    )
    merged = _MERGE_RULE.merge(
        _concatenate([_confirm_boxes(fused, candidates), *weak_boxes]),
        _concatenate(list(map(_prioritize_candidates, candidates, sensor_weights, strict=True))),
    )
    # Each input box has at most one row with a score, so this cuts only padding.
    return Detections(*map(_pad_rows, merged))


def compute_guaranteed_iou(boxes: Detections, objects: GroundTruth) -> np.ndarray:
    """Return the IoU [B, M] with each object that `merge_heads` keeps, whatever its other inputs.

    The bound is for an output box of the object's class with at least `DEFAULT_SCORE_THRESHOLD`.
    `boxes` is one element of `sensor_boxes`.
    """
    xyxy, labels, scores = (np.asarray(field)[:, :, None] for field in boxes)
    object_xyxy, object_labels, valid = (np.asarray(field)[:, None] for field in objects)
    bounds = compute_iou_lower_bound(xyxy, np.ones_like(scores), object_xyxy) - NUMERIC_MARGIN
    is_candidate = scores >= MIN_CANDIDATE_SCORE + NUMERIC_MARGIN
    return np.where(is_candidate & (labels == object_labels) & valid, bounds, 0).max(1, initial=0)


def _confirm_boxes(fused: Detections, sensor_boxes: Sequence[Detections]) -> Detections:
    """Raise the fused boxes that both sensors' candidates match, and lower the others."""
    is_confirmed, matched_xyxy = fused.scores >= MIN_CANDIDATE_SCORE, []
    for xyxy, labels, scores in sensor_boxes:
        is_match = fused.labels[:, :, None] == labels[:, None]
        is_match &= compute_pairwise_iou(fused.xyxy, xyxy) >= CONFIRMATION_IOU
        match_scores = tf.where(is_match, scores[:, None], 0.0)
        is_confirmed &= tf.reduce_max(match_scores, -1) >= MIN_CANDIDATE_SCORE
        matched_xyxy.append(tf.gather(xyxy, tf.argmax(match_scores, -1), batch_dims=1))
    # The mean is more accurate than the fused box, and an attack on one sensor moves it less.
    mean_xyxy = (fused.xyxy + tf.add_n(matched_xyxy)) / 3
    confidence = fused.scores * tf.sqrt(compute_iou(*matched_xyxy))
    confirmed_scores = MAX_ADDED_SCORE + (1 - MAX_ADDED_SCORE) * confidence
    return Detections(
        tf.where(is_confirmed[..., None], mean_xyxy, fused.xyxy),
        fused.labels,
        tf.where(is_confirmed, confirmed_scores, MIN_CANDIDATE_SCORE * fused.scores),
    )


def _prioritize_candidates(boxes: Detections, weight: float) -> Detections:
    """Return one sensor's boxes with their scores in the merge, which are 0 unless a candidate.

    Dividing by the rank interleaves the two sensors' lists, so that the invented boxes of one
    cannot all precede the true boxes of the other.
    """
    ranks = tf.cast(tf.range(tf.shape(boxes.scores)[1]) + 1, tf.float32)
    priorities = weight * tf.minimum(boxes.scores / SATURATION_SCORE, 1) / ranks
    scores = _MERGE_RULE.min_score + (1 - _MERGE_RULE.min_score) * priorities
    return boxes._replace(scores=tf.where(boxes.scores >= MIN_CANDIDATE_SCORE, scores, 0.0))


def _truncate_rows(boxes: Detections, min_score: float) -> Detections:
    """Drop the last rows, as far as they are below `min_score` in every frame. One row remains."""
    row_count = tf.reduce_max(tf.reduce_sum(tf.cast(boxes.scores >= min_score, tf.int32), 1))
    return Detections(*(field[:, : tf.maximum(row_count, 1)] for field in boxes))


def _pad_rows(field: tf.Tensor) -> tf.Tensor:
    field = field[:, :OUTPUT_ROW_COUNT]
    padding = [[0, 0], [0, OUTPUT_ROW_COUNT - tf.shape(field)[1]], [0, 0]]
    return tf.pad(field, padding[: field.shape.rank])


def _concatenate(parts: Sequence[Detections]) -> Detections:
    return Detections(*(tf.concat(fields, 1) for fields in zip(*parts, strict=True)))
