"""YOLOv3's training loss (Redmon and Farhadi, 2018), per image."""

import numpy as np
import tensorflow as tf

from advdet.detectors.yolo.box_decoding import AnchorGrid, compute_class_loss, decode_boxes
from advdet.detectors.yolo.config import BOX_CHANNELS, YoloArchitecture
from advdet.structures.boxes import (
    GroundTruth,
    compute_centers,
    compute_pairwise_iou,
    compute_sizes,
    convert_centers_to_xyxy,
)


def _assign_predictions(ground_truth: GroundTruth, architecture: YoloArchitecture) -> tf.Tensor:
    """Return each box's prediction index [B, M]: its center's cell, at the best-IoU anchor."""
    anchor_table, start_index = [], 0  # per anchor: first prediction, stride, anchors in its head
    height, width = architecture.image_size
    for output, head in zip(architecture.graph.outputs, architecture.heads, strict=True):
        stride, anchor_count = int(architecture.graph.strides[output]), len(head.anchors)
        anchor_table += [
            (start_index + anchor, stride, anchor_count) for anchor in range(anchor_count)
        ]
        start_index += (height // stride) * (width // stride) * anchor_count
    anchors = np.array([[a for head in architecture.heads for a in head.anchors]], np.float32)
    iou = compute_pairwise_iou(
        convert_centers_to_xyxy(0.0, compute_sizes(ground_truth.xyxy)),
        convert_centers_to_xyxy(0.0, anchors),
    )
    start_index, stride, anchor_count = tf.unstack(
        tf.gather(anchor_table, tf.argmax(iou, -1)), 3, -1
    )
    pixel = tf.clip_by_value(
        tf.cast(compute_centers(ground_truth.xyxy), tf.int32), 0, [width - 1, height - 1]
    )
    column, row = tf.unstack(pixel // stride[..., None], 2, -1)
    return start_index + (row * (width // stride) + column) * anchor_count


def compute_yolov3_loss(
    raw_outputs: tf.Tensor,
    ground_truth: GroundTruth,
    architecture: YoloArchitecture,
    grid: AnchorGrid,
) -> tf.Tensor:
    """Compute each image's loss [B] from the heads' `raw_outputs` [B, N, 5 + classes]."""
    cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits
    valid = tf.cast(ground_truth.valid, tf.float32)
    assigned_indices = _assign_predictions(ground_truth, architecture)
    assigned_outputs = tf.gather(raw_outputs, assigned_indices, batch_dims=1)  # [B, M, 5 + classes]
    cell, stride, anchor, scale_xy = (
        tf.gather(constant, assigned_indices) for constant in grid[:4]
    )

    size = tf.maximum(compute_sizes(ground_truth.xyxy), 1e-3)
    target_xy = (compute_centers(ground_truth.xyxy) / stride - cell + (scale_xy - 1) / 2) / scale_xy
    # Darknet's gradient on tx is sigmoid(tx) - target, which is cross-entropy's.
    box_loss = cross_entropy(tf.clip_by_value(target_xy, 0, 1), assigned_outputs[..., :2])
    if grid.new_coords:  # sigmoid(tw) reaches at most 4 times the anchor
        target_wh = tf.minimum(tf.sqrt(size / anchor) / 2, 1.0)
        box_loss += cross_entropy(target_wh, assigned_outputs[..., 2:4])
    else:
        box_loss += tf.square(assigned_outputs[..., 2:4] - tf.math.log(size / anchor)) / 2
    small_box_weight = 2 - tf.reduce_prod(size, -1) / np.prod(architecture.image_size)
    labels = tf.one_hot(ground_truth.labels, architecture.class_count)
    loss_per_box = small_box_weight * tf.reduce_sum(box_loss, -1)
    loss_per_box += compute_class_loss(labels, assigned_outputs[..., BOX_CHANNELS:], grid)

    iou = compute_pairwise_iou(
        decode_boxes(tf.stop_gradient(raw_outputs[..., :4]), grid), ground_truth.xyxy
    )
    is_ignored = tf.reduce_any((iou > grid.ignore_iou) & ground_truth.valid[:, None], -1)
    is_assigned = tf.range(len(grid.cell))[:, None] == assigned_indices[:, None]  # [B, N, M]
    is_positive = tf.reduce_any(is_assigned & ground_truth.valid[:, None], -1)
    objectness_loss = cross_entropy(tf.cast(is_positive, tf.float32), raw_outputs[..., 4])
    objectness_loss *= tf.cast(is_positive | ~is_ignored, tf.float32)
    return tf.reduce_sum(loss_per_box * valid, -1) + tf.reduce_sum(objectness_loss, -1)
