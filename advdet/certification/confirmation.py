"""Ranks the output boxes by how well the views that erase their centers confirm them.

A patch at an object's center can make the detector give confident false boxes. A view that erases
the patch does not have them, but it still finds the object from the parts around the patch.
"""

import numpy as np
import tensorflow as tf

from advdet.detectors.postprocessing import sort_detections
from advdet.structures.boxes import Detections, compute_centers, compute_pairwise_iou, compute_sizes
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD

CENTER_FRACTION = 0.5  # the side of a box's center, over the box's shorter side
AGREEMENT_IOUS = (0.5, 0.9)  # a candidate's agreement with a box rises linearly between these
CONFIRMING_VIEW_COUNT = 3  # so that an attacker must control several views
CONFIRMATION_WEIGHT = 0.75


def is_center_erased(xyxy: tf.Tensor, rectangles: np.ndarray | tf.Tensor) -> tf.Tensor:
    """Return [B, V, N] bool for boxes [B, V or 1, N, 4] and the views' `rectangles` [V, 4]."""
    centers, erased = compute_centers(xyxy), tf.cast(rectangles, tf.float32)[:, None]
    radii = CENTER_FRACTION / 2 * tf.reduce_min(compute_sizes(xyxy), -1, keepdims=True)
    margins = tf.minimum(centers - radii - erased[..., :2], erased[..., 2:] - centers - radii)
    return tf.reduce_min(margins, -1) >= 0


def compute_confirmations(
    detections: Detections, candidates: Detections, rectangles: np.ndarray
) -> tf.Tensor:
    """Return how well the views that erase each box's center agree with it, as [B, D] in 0..1.

    Args:
        detections: [B, D]. Their scores are not read.
        candidates: [B, V M], ordered by view.
        rectangles: [V, 4]: what each view erases.
    """
    (low, high), view_count = AGREEMENT_IOUS, len(rectangles)
    iou = compute_pairwise_iou(detections.xyxy, candidates.xyxy)  # [B, D, V M]
    is_same_class = detections.labels[:, :, None] == candidates.labels[:, None]
    agreements = tf.clip_by_value((iou - low) / (high - low), 0.0, 1.0)
    agreements *= tf.cast(is_same_class, tf.float32) * candidates.scores[:, None]
    shape = [tf.shape(iou)[0], -1, view_count, tf.shape(iou)[2] // view_count]
    by_view = tf.reduce_max(tf.reshape(agreements, shape), -1)  # [B, D, V]
    is_erased = tf.cast(is_center_erased(detections.xyxy[:, None], rectangles), tf.float32)
    by_view *= tf.transpose(is_erased, [0, 2, 1])
    best = tf.math.top_k(by_view, min(CONFIRMING_VIEW_COUNT, view_count)).values
    return tf.reduce_mean(best, -1)


def rank_by_confirmation(
    detections: Detections, candidates: Detections, rectangles: np.ndarray
) -> Detections:
    """Rescore and sort the merged `detections`. No score crosses `DEFAULT_SCORE_THRESHOLD`."""
    confirmations = compute_confirmations(detections, candidates, rectangles)
    excess = detections.scores - DEFAULT_SCORE_THRESHOLD
    scores = DEFAULT_SCORE_THRESHOLD + (1 - CONFIRMATION_WEIGHT) * excess
    scores += CONFIRMATION_WEIGHT * (1 - DEFAULT_SCORE_THRESHOLD) * confirmations
    return sort_detections(
        detections._replace(scores=tf.where(excess >= 0, scores, detections.scores))
    )
