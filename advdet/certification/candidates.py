"""From one image's predictions to a few distinct boxes, in static shapes that any runtime has."""

import tensorflow as tf

from advdet.detectors.postprocessing import NMS_IOU
from advdet.structures.boxes import Detections, RawPredictions, compute_pairwise_iou

PREDICTION_COUNT, CANDIDATE_COUNT = 96, 16  # before and after duplicates are removed
VOTING_IOU = 0.5


def select_top_rows(detections: Detections, count: int) -> Detections:
    """Return at most `count` rows of each image, by descending score."""
    scores, order = tf.math.top_k(
        detections.scores, min(count, detections.scores.shape[1] or count)
    )
    xyxy, labels = (tf.gather(field, order, batch_dims=1) for field in detections[:2])
    return Detections(xyxy, labels, scores)


def select_distinct_predictions(predictions: RawPredictions) -> Detections:
    """Return the `PREDICTION_COUNT` best predictions, with the score 0 for duplicates.

    This is Fast NMS (Bolya et al., 2019), in which a duplicate can suppress too.
    """
    return _zero_duplicates(select_top_rows(predictions.select_best_classes(), PREDICTION_COUNT))


def select_candidates(predictions: RawPredictions) -> Detections:
    """Return a view's `CANDIDATE_COUNT` best distinct boxes, each averaged with its duplicates."""
    best = select_top_rows(predictions.select_best_classes(), PREDICTION_COUNT)
    is_voter = tf.cast(_compute_class_iou(best) > VOTING_IOU, tf.float32)
    weights = is_voter * tf.square(best.scores)[:, None]
    xyxy = weights @ best.xyxy / (tf.reduce_sum(weights, -1, keepdims=True) + 1e-12)
    return select_top_rows(_zero_duplicates(best)._replace(xyxy=xyxy), CANDIDATE_COUNT)


def _compute_class_iou(detections: Detections) -> tf.Tensor:
    """Return the IoU [B, D, D] of each pair, or 0 where their classes differ."""
    xyxy, labels, _ = detections
    is_same_class = tf.cast(labels[:, :, None] == labels[:, None], tf.float32)
    return compute_pairwise_iou(xyxy, xyxy) * is_same_class


def _zero_duplicates(detections: Detections) -> Detections:
    ranks = tf.range(tf.shape(detections.scores)[1])
    precedes = tf.cast(ranks[:, None] < ranks, tf.float32)
    is_distinct = tf.reduce_max(_compute_class_iou(detections) * precedes, 1) <= NMS_IOU
    return detections._replace(scores=detections.scores * tf.cast(is_distinct, tf.float32))
