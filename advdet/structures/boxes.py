"""The internal box format, and its operations.

A box is (left, top, right, bottom) in pixels. Batches are padded to a common box count.
"""

import math
from typing import NamedTuple

import tensorflow as tf


class GroundTruth(NamedTuple):
    """The annotated objects of a batch. Padding follows the valid boxes."""

    xyxy: tf.Tensor  # [B, M, 4]
    labels: tf.Tensor  # [B, M] int32, the detector's class indices
    valid: tf.Tensor  # [B, M] bool

    def remove_padding(self) -> GroundTruth:
        """Truncate a batch of one image to its valid boxes, keeping M at least 1."""
        box_count = tf.maximum(tf.math.count_nonzero(self.valid, dtype=tf.int32), 1)
        return GroundTruth(*(tf.convert_to_tensor(field)[:, :box_count] for field in self))


class RawPredictions(NamedTuple):
    """A detector's differentiable predictions, before NMS."""

    xyxy: tf.Tensor  # [B, N, 4]
    log_scores: tf.Tensor  # [B, N, K]

    def select_best_classes(self) -> Detections:
        """Return all N boxes, unsorted, each labeled with its highest-scoring column."""
        labels = tf.argmax(self.log_scores, -1, tf.int32)
        return Detections(self.xyxy, labels, tf.exp(tf.reduce_max(self.log_scores, -1)))


class Detections(NamedTuple):
    """Scored boxes, in descending order of score after NMS. Padding has score 0."""

    xyxy: tf.Tensor  # [B, D, 4]
    labels: tf.Tensor  # [B, D] int32
    scores: tf.Tensor  # [B, D]


def compute_centers(xyxy: tf.Tensor) -> tf.Tensor:
    """Return the x and y [..., 2] of the centers of boxes [..., 4]."""
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def compute_sizes(xyxy: tf.Tensor) -> tf.Tensor:
    """Return the widths and heights [..., 2] of boxes [..., 4]."""
    return xyxy[..., 2:] - xyxy[..., :2]


def convert_centers_to_xyxy(centers: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Return the boxes [..., 4] with the given centers and sizes [..., 2]."""
    return tf.concat([centers - sizes / 2, centers + sizes / 2], -1)


def compute_iou(boxes1: tf.Tensor, boxes2: tf.Tensor) -> tf.Tensor:
    """Return the intersection over union [...] of boxes [..., 4], with broadcasting."""
    left, top, right, bottom = zip(
        tf.unstack(boxes1, 4, -1), tf.unstack(boxes2, 4, -1), strict=True
    )
    width = tf.nn.relu(tf.minimum(*right) - tf.maximum(*left))
    height = tf.nn.relu(tf.minimum(*bottom) - tf.maximum(*top))
    areas = [(right[index] - left[index]) * (bottom[index] - top[index]) for index in (0, 1)]
    return width * height / tf.maximum(areas[0] + areas[1] - width * height, 1e-9)


def compute_ioa(boxes1: tf.Tensor, boxes2: tf.Tensor) -> tf.Tensor:
    """Return the fraction [...] of each of `boxes1` [..., 4] that is inside `boxes2`."""
    low = tf.maximum(boxes1[..., :2], boxes2[..., :2])
    high = tf.minimum(boxes1[..., 2:], boxes2[..., 2:])
    width, height = tf.unstack(
        tf.nn.relu(high - low) / tf.maximum(compute_sizes(boxes1), 1e-9), 2, -1
    )
    return width * height


def compute_ciou(boxes1: tf.Tensor, boxes2: tf.Tensor) -> tf.Tensor:
    """Return the complete IoU [...] of boxes [..., 4] (Zheng et al., 2020).

    It is the IoU minus penalties for the distance of the centers and for the aspect ratios.
    """
    iou = compute_iou(boxes1, boxes2)
    enclosing_size = tf.maximum(boxes1[..., 2:], boxes2[..., 2:]) - tf.minimum(
        boxes1[..., :2], boxes2[..., :2]
    )
    center_offset = compute_centers(boxes1) - compute_centers(boxes2)
    squared_distance = tf.reduce_sum(tf.square(center_offset), -1)
    squared_diagonal = tf.reduce_sum(tf.square(enclosing_size), -1)
    angle1, angle2 = (
        tf.atan2(*tf.unstack(compute_sizes(boxes) + 1e-6, 2, -1)) for boxes in (boxes1, boxes2)
    )
    aspect_penalty = 4 / math.pi**2 * tf.square(angle1 - angle2)
    aspect_weight = tf.stop_gradient(aspect_penalty / (1 - iou + aspect_penalty + 1e-6))
    return iou - squared_distance / (squared_diagonal + 1e-9) - aspect_weight * aspect_penalty


def compute_pairwise_iou(boxes1: tf.Tensor, boxes2: tf.Tensor) -> tf.Tensor:
    """Return the IoU [B, N, M] of each pair from `boxes1` [B, N, 4] and `boxes2` [B, M, 4]."""
    return compute_iou(boxes1[:, :, None], boxes2[:, None])


def rasterize_boxes(boxes: tf.Tensor, image_size: tuple[int, int]) -> tf.Tensor:
    """Return the mask of the pixels whose centers lie in any box.

    Args:
        boxes: [B, M, 4], integer or floating point.
        image_size: H and W.

    Returns:
        [B, H, W, 1] bool.
    """

    def rasterize_range(length: int, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
        pixel_centers = tf.cast(tf.range(length), tf.float32) + 0.5
        return tf.cast((pixel_centers >= low) & (pixel_centers < high), tf.float32)

    left, top, right, bottom = tf.split(tf.cast(boxes, tf.float32), 4, -1)
    row_masks = rasterize_range(image_size[0], top, bottom)
    column_masks = rasterize_range(image_size[1], left, right)
    return tf.matmul(row_masks, column_masks, transpose_a=True)[..., None] > 0
