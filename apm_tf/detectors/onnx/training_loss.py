"""A training loss on decoded predictions, since an ONNX file does not store its own."""

import tensorflow as tf

from advdet.structures.boxes import GroundTruth, compute_ciou, compute_pairwise_iou

# Task-aligned assignment (Feng et al., 2021), with the constants of Ultralytics' YOLOv8.
SCORE_EXPONENT, IOU_EXPONENT = 0.5, 6.0
BOX_WEIGHT, CLASS_WEIGHT = 7.5, 0.5
POSITIVES_PER_OBJECT = 10
_EPSILON = 1e-7


def compute_task_aligned_loss(
    xyxy: tf.Tensor, scores: tf.Tensor, ground_truth: GroundTruth, positive_count: int
) -> tf.Tensor:
    """Compute each image's loss [B]: CIoU on the positives, and cross-entropy on all scores.

    An object's positives have the highest alignment, score^0.5 IoU^6. Their target scores are the
    alignments, scaled so that the largest is the best IoU.

    Args:
        xyxy: [B, N, 4] in pixels.
        scores: [B, N, K] in [0, 1], for every class.
        ground_truth: M boxes per image.
        positive_count: Per object. A head without NMS needs 1, or else it learns duplicates.
    """
    iou = compute_pairwise_iou(ground_truth.xyxy, tf.stop_gradient(xyxy))  # [B, M, N]
    class_scores = tf.gather(
        tf.transpose(tf.stop_gradient(scores), [0, 2, 1]), ground_truth.labels, batch_dims=1
    )
    alignment = tf.where(
        ground_truth.valid[..., None], class_scores**SCORE_EXPONENT * iou**IOU_EXPONENT, 0.0
    )
    threshold = tf.math.top_k(alignment, min(positive_count, xyxy.shape[1])).values[..., -1:]
    positive_iou = tf.where((alignment >= threshold) & (alignment > 0), iou, 0.0)
    # A prediction that is a positive of several objects keeps the one that it overlaps most.
    is_positive = (positive_iou > 0) & (iou >= tf.reduce_max(positive_iou, 1, keepdims=True))
    alignment, iou = (tf.where(is_positive, tensor, 0.0) for tensor in (alignment, iou))
    weights = tf.reduce_max(iou, -1, keepdims=True) * tf.math.divide_no_nan(
        alignment, tf.reduce_max(alignment, -1, keepdims=True)
    )
    labels = tf.one_hot(ground_truth.labels, scores.shape[-1])
    targets = tf.minimum(tf.matmul(weights, labels, transpose_a=True), 1.0)
    cross_entropy = -targets * tf.math.log(scores + _EPSILON)
    cross_entropy -= (1 - targets) * tf.math.log(tf.maximum(1 - scores, 0.0) + _EPSILON)
    target_boxes = tf.gather(ground_truth.xyxy, tf.argmax(weights, 1), batch_dims=1)
    box_weights = tf.reduce_max(weights, 1)
    # The other predictions are replaced, because a box of zero size has no finite gradient.
    positive_boxes = tf.where(box_weights[..., None] > 0, xyxy, target_boxes)
    box_loss = tf.reduce_sum(box_weights * (1 - compute_ciou(positive_boxes, target_boxes)), 1)
    loss = BOX_WEIGHT * box_loss + CLASS_WEIGHT * tf.reduce_sum(cross_entropy, [1, 2])
    return loss / tf.maximum(tf.reduce_sum(box_weights, 1), 1.0)
