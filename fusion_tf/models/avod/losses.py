"""The sampling of training boxes for each of AVOD's stages, and the losses on them."""

from typing import NamedTuple

import tensorflow as tf

from advdet.structures.boxes import compute_pairwise_iou
from advdet.utils.stateless_random import sample_uniform
from fusion_tf.models.avod.box3d_ops import compute_bev_boxes, convert_to_aligned

LABEL_SMOOTHING = 0.001
OFFSET_LOSS_WEIGHT = 5.0
MIN_BEST_MATCH_IOU = 0.3  # a car's best-matching box is positive if it has at least this IoU


class SamplerConfig(NamedTuple):
    """Thresholds on the BEV IoU with the best-matching car. Boxes between them are ignored."""

    negative_threshold: float
    positive_threshold: float
    sample_size: int  # per frame; at most half are positive


ANCHOR_SAMPLER = SamplerConfig(0.3, 0.5, 512)
PROPOSAL_SAMPLER = SamplerConfig(0.55, 0.65, 1024)


class SampledBoxes(NamedTuple):
    """S sampled boxes for each frame."""

    indices: tf.Tensor  # [B, S] into the candidate boxes
    valid: tf.Tensor  # [B, S]: 1.0, or 0.0 for padding
    positive: tf.Tensor  # [B, S]: 1.0 or 0.0
    matched_cars: tf.Tensor  # [B, S, 7]: the car with the highest IoU

    def gather(self, values: tf.Tensor) -> tf.Tensor:
        """Select the sampled rows [B, S, ...] of `values` [B, N, ...]."""
        return tf.gather(values, self.indices, batch_dims=1)

    def compute_class_loss(self, logits: tf.Tensor) -> tf.Tensor:
        """Return the mean cross-entropy [B] of `logits` [B, S, 2] over the valid boxes."""
        one_hot = tf.stack([1 - self.positive, self.positive], -1)
        targets = one_hot * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 2
        losses = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)
        return _compute_weighted_mean(losses, self.valid)

    def compute_regression_loss(self, predictions: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Return the mean smooth L1 loss [B] of `predictions` [B, S, C] over the positive boxes."""
        error = tf.abs(predictions - targets)
        clipped_error = tf.minimum(error, 1)
        losses = tf.reduce_sum(clipped_error * (error - clipped_error / 2), -1)
        return _compute_weighted_mean(losses, self.positive)


def _compute_weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values * weights, -1) / tf.maximum(tf.reduce_sum(weights, -1), 1)


def sample_boxes(
    aligned_boxes: tf.Tensor,
    valid: tf.Tensor,
    cars: tf.Tensor,
    config: SamplerConfig,
    random_keys: tf.Tensor,
) -> SampledBoxes:
    """Sample positive and negative boxes uniformly without replacement.

    Args:
        aligned_boxes: [B, N, 6] candidates.
        valid: [B, N] bool; False for padding.
        cars: [B, M, 7] ground-truth boxes.
        config: The IoU thresholds and the sample size.
        random_keys: [B, 2] int32.
    """
    iou = compute_pairwise_iou(
        *map(compute_bev_boxes, (tf.stop_gradient(aligned_boxes), convert_to_aligned(cars)))
    )
    iou = tf.where(valid[..., None], iou, 0.0)
    is_best_match = iou >= tf.maximum(tf.reduce_max(iou, 1, keepdims=True), MIN_BEST_MATCH_IOU)
    max_iou = tf.reduce_max(iou, -1)
    positive = (max_iou > config.positive_threshold) | tf.reduce_any(is_best_match, -1)
    negative = valid & (max_iou < config.negative_threshold) & ~positive
    box_count = tf.shape(valid)[1]
    random_values = sample_uniform(random_keys, [box_count])
    top_positives = tf.math.top_k(
        tf.where(positive, random_values, -1.0), tf.minimum(config.sample_size // 2, box_count)
    )
    positive &= random_values >= top_positives.values[:, -1:]
    # Positives have priorities in [2, 3), negatives in [0, 1), and all other boxes -1.
    priority = tf.where(positive, 2 + random_values, tf.where(negative, random_values, -1.0))
    priority, indices = tf.math.top_k(priority, tf.minimum(config.sample_size, box_count))
    car_indices = tf.gather(tf.argmax(iou, -1, tf.int32), indices, batch_dims=1)
    is_valid, is_positive = (tf.cast(priority >= threshold, tf.float32) for threshold in (0, 2))
    return SampledBoxes(indices, is_valid, is_positive, tf.gather(cars, car_indices, batch_dims=1))
