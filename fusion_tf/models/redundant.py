"""A YOLO for each sensor and a fused head, merged so that either sensor alone keeps an object."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from advdet.attacks.losses import (
    MASKED_LOG_SCORE,
    NEAR_IOU,
    compute_disappearance_loss,
    compute_fabrication_score,
)
from advdet.detectors.base import tile_class_indices
from advdet.detectors.postprocessing import apply_nms
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions, compute_pairwise_iou
from fusion_tf.config import BALANCED
from fusion_tf.models.sensor_merge import CONFIRMATION_IOU, MIN_SENSOR_SCORE, merge_heads
from fusion_tf.models.yolo_fusion import SensorChannels, YoloFusionDetector

DISPLACED_IOU = CONFIRMATION_IOU + 0.05
DISPLACED_SCORE_WEIGHT = 0.1
# `balanced` hardens the camera's head far more than the LiDAR's, so the LiDAR's rank lower.
HARDENED_LIDAR_WEIGHT = 0.6


@dataclass(frozen=True, eq=False)
class RedundantDetector(YoloFusionDetector):
    """The model type "redundant".

    Its raw predictions are those of the fused, the camera's and the LiDAR's head, in that order.
    So the training loss and every attack's loss cover all three.
    """

    def detect(
        self, inputs: SensorChannels, classes: tuple[int, ...]
    ) -> tuple[Detections, dict[str, Any]]:
        lidar_weight = HARDENED_LIDAR_WEIGHT if self.adversary == BALANCED else 1
        return merge_heads(*self.detect_by_head(inputs, classes), (1, lidar_weight)), {}

    def detect_by_head(
        self, inputs: SensorChannels, classes: tuple[int, ...]
    ) -> tuple[Detections, list[Detections]]:
        """Return the boxes after NMS of the fused head, and of the head of each of `sensors`."""
        predictions = self.predict_raw(inputs, tile_class_indices(classes, inputs[0]))
        fused, *others = _split_heads(predictions)
        sensor_boxes = [apply_nms(head, classes, min_score=MIN_SENSOR_SCORE) for head in others]
        return apply_nms(fused, classes), sensor_boxes

    def build_merge_loss_fns(
        self, predictions: RawPredictions, ground_truth: GroundTruth
    ) -> dict[str, Callable[[], tf.Tensor]]:
        return {
            "outrank": lambda: _compute_outranking_loss(predictions, ground_truth),
            "displace": lambda: _compute_displacement_loss(predictions, ground_truth),
        }


def _split_heads(predictions: RawPredictions) -> list[RawPredictions]:
    xyxy, log_scores = (tf.split(field, 3, 1) for field in predictions)
    return list(map(RawPredictions, xyxy, log_scores, strict=True))


def _compute_outranking_loss(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Return a loss [B] that hides the objects from each sensor's head, and invents others."""
    # The fused head confirms nothing alone, so none of the budget is spent on it.
    _, *heads = _split_heads(predictions)
    others = RawPredictions(*(tf.concat(pair, 1) for pair in zip(*heads, strict=True)))
    hiding_loss = compute_disappearance_loss(others, ground_truth)
    return hiding_loss - compute_fabrication_score(others, ground_truth)


def _compute_displacement_loss(predictions: RawPredictions, ground_truth: GroundTruth) -> tf.Tensor:
    """Return a loss [B] that is least if each head has a confident box at `DISPLACED_IOU`."""
    iou, log_scores = (
        tf.stack(tf.split(values, 3, 1), 1)  # [B, heads, N, M]
        for values in (
            compute_pairwise_iou(predictions.xyxy, ground_truth.xyxy),
            predictions.log_scores,
        )
    )
    # NMS keeps the best box, so the weights are the normalized fourth powers of the scores.
    logits = tf.stop_gradient(tf.where(iou > NEAR_IOU, 4 * log_scores, MASKED_LOG_SCORE))
    weights = tf.exp(logits - tf.reduce_logsumexp(logits, 2, keepdims=True))
    errors = tf.abs(iou - DISPLACED_IOU) - DISPLACED_SCORE_WEIGHT * log_scores
    object_losses = tf.reduce_sum(weights * errors, [1, 2])
    return tf.reduce_sum(tf.where(ground_truth.valid, object_losses, 0.0), -1)
