"""Per-image losses on a detector's predictions before NMS.

In every function, `predictions` has N boxes and `ground_truth` has M. Column m of
`predictions.log_scores` [B, N, M] is for the class of ground-truth box m, as a detector returns
with `classes=ground_truth.labels`. Each loss and score has the shape [B].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from advdet.nn.ops import keep_gradient_only
from advdet.runtime.compilation import get_trace_options
from advdet.structures.boxes import GroundTruth, RawPredictions, compute_pairwise_iou

NEAR_IOU = 0.3  # above this IoU with a ground-truth box, a prediction could become a match
MATCH_IOU = 0.5
LOG_SCORE_FLOOR = math.log(1e-4)  # a tenth of the lowest score that AP counts
# Below this score, the true class no longer competes with the target class.
TRUE_CLASS_LOG_SCORE_FLOOR = math.log(0.05)
TARGET_CLASS_WEIGHT = 2.0  # above 1, so that an object is misclassified and does not disappear
MASKED_LOG_SCORE = -1e4  # the log-score of an excluded prediction


class TargetClassScores(NamedTuple):
    """The scores of the same N predictions for E target classes."""

    classes: tf.Tensor  # [B, E]
    log_scores: tf.Tensor  # [B, N, E]


def apply_logit_gradient(log_scores: tf.Tensor) -> tf.Tensor:
    """Return `log_scores` unchanged, with the gradient of the corresponding logits.

    At a score of 0.999, the log-score's gradient is negligible next to those of weak duplicates.
    """
    if get_trace_options().embed_weights:  # an export needs no gradient, and tf2onnx lacks expm1
        return log_scores
    logits = log_scores - tf.math.log(1e-6 - tf.math.expm1(log_scores))
    return tf.stop_gradient(log_scores) + keep_gradient_only(logits)


def compute_weighted_term(
    weight: float | tf.Tensor, compute_term: Callable[[], tf.Tensor], like: tf.Tensor
) -> tf.Tensor:
    """Return `weight * compute_term()`, which has the shape of `like`.

    If every weight is 0, the term is not computed, except on an accelerator.
    """
    if tf.is_tensor(weight) and get_trace_options().on_accelerator:
        # XLA cannot differentiate a branch that slices at a position derived from a shape.
        return tf.where(weight != 0, weight * compute_term(), 0.0)
    return tf.cond(
        tf.reduce_any(weight != 0), lambda: weight * compute_term(), lambda: tf.zeros_like(like)
    )


def find_matching_predictions(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Return a mask [B, N, M] of the predictions that reach `MATCH_IOU`, or else the top IoU."""
    iou = _compute_constant_iou(predictions, ground_truth)
    return iou >= tf.minimum(MATCH_IOU, tf.reduce_max(iou, 1, keepdims=True))


def compute_disappearance_loss(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Sum the log-scores of the ground-truth objects. Minimizing it is the ignorance attack."""
    is_near = _compute_constant_iou(predictions, ground_truth) > NEAR_IOU
    return _sum_valid(_compute_smooth_maximum(predictions.log_scores, is_near), ground_truth)


def compute_fabrication_score(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Sum, over the ground-truth boxes, the log of the total false-positive score of its class."""
    is_false = _find_false_positives(predictions, ground_truth, ground_truth.labels)
    return _sum_valid(_compute_smooth_maximum(predictions.log_scores, is_false), ground_truth)


def compute_targeted_fabrication_score(
    target_scores: TargetClassScores, predictions: RawPredictions, ground_truth: GroundTruth
) -> tf.Tensor:
    """Sum, over the target classes, the log of the total false-positive score."""
    is_false = _find_false_positives(predictions, ground_truth, target_scores.classes)
    log_scores = _mask_log_scores(target_scores.log_scores, is_false)
    return tf.reduce_sum(tf.reduce_logsumexp(log_scores, 1), -1)


def compute_misclassification_loss(
    target_scores: TargetClassScores, predictions: RawPredictions, ground_truth: GroundTruth
) -> tf.Tensor:
    """Sum each object's true-class log-score minus its weighted target-class log-score."""
    is_near = _compute_constant_iou(predictions, ground_truth) > NEAR_IOU
    true_log_scores = _compute_smooth_maximum(
        predictions.log_scores, is_near, TRUE_CLASS_LOG_SCORE_FLOOR
    )
    is_wrong_class = target_scores.classes[:, :, None] != ground_truth.labels[:, None]
    wrong_scores = tf.exp(target_scores.log_scores) @ tf.cast(is_wrong_class, tf.float32)
    is_match = find_matching_predictions(predictions, ground_truth)
    wrong_log_scores = tf.reduce_max(
        _mask_log_scores(tf.math.log(wrong_scores + 1e-30), is_match), 1
    )
    return _sum_valid(true_log_scores - TARGET_CLASS_WEIGHT * wrong_log_scores, ground_truth)


def compute_detection_loss(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Compute a training loss that needs no YOLO head and covers only the classes in the image.

    It is the cross-entropy of each ground-truth box's best match, summed, plus that of the best
    false positive of its class, averaged.
    """
    is_false = _find_false_positives(predictions, ground_truth, ground_truth.labels)
    is_match = find_matching_predictions(predictions, ground_truth)
    match_log_scores = tf.reduce_max(_mask_log_scores(predictions.log_scores, is_match), 1)
    false_log_scores = tf.reduce_max(_mask_log_scores(predictions.log_scores, is_false), 1)
    false_losses = -tf.math.log1p(-0.99 * tf.exp(false_log_scores))
    box_count = tf.maximum(_sum_valid(tf.ones_like(false_losses), ground_truth), 1.0)
    mean_false_loss = _sum_valid(false_losses, ground_truth) / box_count
    return mean_false_loss - _sum_valid(match_log_scores, ground_truth)


def compute_localization_loss(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Sum, over the ground-truth boxes, 1 minus the score-weighted mean IoU of nearby predictions.

    The weights have a gradient too, so the loss also has one for a detector with constant boxes.
    """
    iou = compute_pairwise_iou(predictions.xyxy, ground_truth.xyxy)
    is_near = iou >= tf.minimum(NEAR_IOU, tf.reduce_max(iou, 1, keepdims=True))
    weights = tf.nn.softmax(_mask_log_scores(predictions.log_scores, is_near), 1)
    return _sum_valid(1 - tf.reduce_sum(weights * iou, 1), ground_truth)


def _compute_constant_iou(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Return the IoU [B, N, M], without a gradient."""
    return compute_pairwise_iou(tf.stop_gradient(predictions.xyxy), ground_truth.xyxy)


def _mask_log_scores(log_scores: tf.Tensor, keep_mask: tf.Tensor) -> tf.Tensor:
    return tf.where(keep_mask, log_scores, MASKED_LOG_SCORE)


def _compute_smooth_maximum(
    log_scores: tf.Tensor, keep_mask: tf.Tensor, log_floor: float = LOG_SCORE_FLOOR
) -> tf.Tensor:
    """Reduce [B, N, M] to [B, M] as ln(exp(`log_floor`) + the sum of the kept scores)."""
    log_sum = tf.reduce_logsumexp(_mask_log_scores(log_scores, keep_mask), 1)
    return log_floor + tf.nn.softplus(log_sum - log_floor)


def _sum_valid(values: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
    return tf.reduce_sum(tf.where(ground_truth.valid, values, 0.0), -1)


def _find_false_positives(
    predictions: RawPredictions, ground_truth: GroundTruth, classes: tf.Tensor
) -> tf.Tensor:
    """Return [B, N, K] bool: prediction n is near no ground-truth box of class `classes[k]`."""
    iou = _compute_constant_iou(predictions, ground_truth)
    is_near = tf.cast((iou > NEAR_IOU) & ground_truth.valid[:, None], tf.float32)
    is_same_class = tf.cast(ground_truth.labels[:, :, None] == classes[:, None], tf.float32)
    return is_near @ is_same_class == 0
