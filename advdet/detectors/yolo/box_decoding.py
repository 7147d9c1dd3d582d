"""Decoding of YOLO's raw outputs. Predictions are ordered by head, row, column and anchor."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.detectors.yolo.config import YoloArchitecture
from advdet.structures.boxes import RawPredictions, convert_centers_to_xyxy

MAX_LOG_SIZE = 10.0  # keeps exp() finite under attack


class AnchorGrid(NamedTuple):
    """Constants for each of the N predictions, and the flags that all heads share."""

    cell: np.ndarray  # [N, 2] column, row
    stride: np.ndarray  # [N, 1] pixels
    anchor: np.ndarray  # [N, 2] pixels
    scale_xy: np.ndarray  # [N, 1]
    ignore_iou: np.ndarray  # [N, 1]
    new_coords: bool = False
    softmax: bool = False


def build_anchor_grid(architecture: YoloArchitecture) -> AnchorGrid:
    """Build the constants of every prediction at `architecture.image_size`."""
    graph, head_constants = architecture.graph, []
    for output, head in zip(graph.outputs, architecture.heads, strict=True):
        stride = int(graph.strides[output])
        shape = (*(side // stride for side in architecture.image_size), len(head.anchors))
        row, column, anchor = np.indices(shape).reshape(3, -1)
        ones = np.ones((len(row), 1))
        cell, anchors = np.stack([column, row], -1), np.array(head.anchors)[anchor]
        head_constants.append(
            (cell, stride * ones, anchors, head.scale_xy * ones, head.ignore_iou * ones)
        )
    cells, strides, anchors, scales, ignore_ious = (
        np.concatenate(constant).astype(np.float32)
        for constant in zip(*head_constants, strict=True)
    )
    head = architecture.heads[0]
    return AnchorGrid(cells, strides, anchors, scales, ignore_ious, head.new_coords, head.softmax)


def decode_boxes(raw_outputs: tf.Tensor, grid: AnchorGrid) -> tf.Tensor:
    """Decode [B, N, 4] (tx, ty, tw, th) to xyxy in input pixels."""
    xy, wh = tf.split(raw_outputs, 2, -1)
    corner = (grid.cell - (grid.scale_xy - 1) / 2) * grid.stride
    center = corner + grid.scale_xy * grid.stride * tf.sigmoid(xy)
    if grid.new_coords:
        return convert_centers_to_xyxy(center, 4 * grid.anchor * tf.square(tf.sigmoid(wh)))
    return convert_centers_to_xyxy(center, grid.anchor * tf.exp(tf.minimum(wh, MAX_LOG_SIZE)))


def decode_predictions(raw_outputs: tf.Tensor, grid: AnchorGrid) -> RawPredictions:
    """Decode [B, N, 5 + K] to boxes and the log of sigmoid(objectness) * class probability.

    With `grid.softmax`, the K columns must be all of the network's classes.
    """
    if grid.softmax:
        box, objectness, class_logits = tf.split(raw_outputs, [4, 1, -1], -1)
        log_scores = tf.math.log_sigmoid(objectness) + tf.nn.log_softmax(class_logits)
        return RawPredictions(decode_boxes(box, grid), log_scores)
    log_sigmoid = tf.math.log_sigmoid(raw_outputs[..., 4:])
    return RawPredictions(
        decode_boxes(raw_outputs[..., :4], grid), log_sigmoid[..., :1] + log_sigmoid[..., 1:]
    )


def compute_class_loss(one_hot: tf.Tensor, class_logits: tf.Tensor, grid: AnchorGrid) -> tf.Tensor:
    """Return the cross-entropy [...] of `class_logits` [..., K] under the heads' activation."""
    if grid.softmax:
        return -tf.reduce_sum(one_hot * tf.nn.log_softmax(class_logits), -1)
    return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(one_hot, class_logits), -1)
