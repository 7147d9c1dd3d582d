"""YOLOv4's training loss (Bochkovskiy et al., 2020), per image."""

import tensorflow as tf

from advdet.detectors.yolo.box_decoding import AnchorGrid, compute_class_loss, decode_boxes
from advdet.detectors.yolo.config import BOX_CHANNELS
from advdet.structures.boxes import (
    GroundTruth,
    compute_centers,
    compute_ciou,
    compute_iou,
    compute_pairwise_iou,
    compute_sizes,
    convert_centers_to_xyxy,
)

ANCHOR_IOU = 0.213  # Darknet's iou_thresh
LOSS_WEIGHTS = {"box": 0.08, "objectness": 0.02, "class": 0.01}  # of each prediction's term


def assign_targets(ground_truth: GroundTruth, grid: AnchorGrid) -> tuple[tf.Tensor, tf.Tensor]:
    """Assign ground-truth boxes to predictions.

    A box is assigned to every prediction whose anchor has a similar or the most similar shape, and
    whose center range contains the box's center: four cells at a `scale_xy` of 2, and one at 1.

    Returns:
        Whether each prediction has a box [B, N], and that box's index [B, N].
    """
    shape_iou = compute_pairwise_iou(
        convert_centers_to_xyxy(0.0, grid.anchor[None]),
        convert_centers_to_xyxy(0.0, compute_sizes(ground_truth.xyxy)),
    )
    is_match = shape_iou >= tf.minimum(ANCHOR_IOU, tf.reduce_max(shape_iou, 1, keepdims=True))
    max_offset = grid.scale_xy * grid.stride / 2
    cell_centers = (grid.cell + 0.5) * grid.stride
    for axis, center in enumerate(tf.unstack(compute_centers(ground_truth.xyxy), 2, -1)):
        offset = center[:, None] - cell_centers[:, axis, None]  # [B, N, M]
        is_match &= (offset >= -max_offset) & (offset < max_offset)
    matched_iou = tf.where(is_match & ground_truth.valid[:, None], shape_iou, -1.0)
    return tf.reduce_max(matched_iou, -1) >= 0, tf.argmax(matched_iou, -1, tf.int32)


def compute_yolov4_losses(
    raw_outputs: tf.Tensor, ground_truth: GroundTruth, grid: AnchorGrid
) -> dict[str, tf.Tensor]:
    """Compute the box, objectness and class losses [B] from `raw_outputs` [B, N, 5 + classes]."""
    cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits
    is_positive, box_indices = assign_targets(ground_truth, grid)
    positive = tf.cast(is_positive, tf.float32)
    target_boxes, labels = (
        tf.gather(field, box_indices, batch_dims=1) for field in ground_truth[:2]
    )
    box, objectness, class_logits = tf.split(raw_outputs, [4, 1, -1], -1)
    predicted_boxes = decode_boxes(box, grid)
    # The IoU as the objectness target ranks an accurate box above an inaccurate one.
    objectness_target = positive * tf.stop_gradient(compute_iou(predicted_boxes, target_boxes))
    one_hot = tf.one_hot(labels, tf.shape(raw_outputs)[-1] - BOX_CHANNELS)
    loss_terms = {
        "box": positive * (1 - compute_ciou(predicted_boxes, target_boxes)),
        "objectness": cross_entropy(objectness_target, objectness[..., 0]),
        "class": positive * compute_class_loss(one_hot, class_logits, grid),
    }
    return {name: LOSS_WEIGHTS[name] * tf.reduce_sum(term, -1) for name, term in loss_terms.items()}
