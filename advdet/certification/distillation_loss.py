"""The loss that teaches a detector to give whole boxes from a partly erased image."""

from typing import NamedTuple

import tensorflow as tf

from advdet.certification.candidates import select_distinct_predictions
from advdet.structures.boxes import (
    Detections,
    RawPredictions,
    compute_ciou,
    compute_ioa,
    compute_pairwise_iou,
)

MIN_TARGET_SCORE = 0.05
MIN_VISIBLE_FRACTION = 0.1  # below it, an object could only be memorized
QUALITY_IOUS = (0.5, 0.9)  # a box's quality rises linearly from 0 to 1 between these
ASSIGNMENT_EXPONENT = 4  # concentrates the box loss on the predictions that fit in the teacher
BOX_LOSS_WEIGHT = 10.0


class DistillationTargets(NamedTuple):
    objects: Detections  # [B, T]; a duplicate or an invisible object has the score 0
    assigned_boxes: tf.Tensor  # [B, N, 4]: what each prediction regresses to
    box_weights: tf.Tensor  # [B, N]; they sum to at most its score for each object


def build_targets(teacher: RawPredictions, rectangles: tf.Tensor) -> DistillationTargets:
    """Derive targets from a teacher's predictions on the whole images.

    Args:
        teacher: Scored for every class.
        rectangles: [B, 4] xyxy: the region that the student does not see.
    """
    xyxy, labels, scores = select_distinct_predictions(teacher)
    erased_fraction = compute_ioa(xyxy, tf.cast(rectangles, tf.float32)[:, None])
    is_visible = erased_fraction < 1 - MIN_VISIBLE_FRACTION
    scores = tf.where(is_visible & (scores >= MIN_TARGET_SCORE), scores, 0.0)

    fit = compute_pairwise_iou(teacher.xyxy, xyxy) ** ASSIGNMENT_EXPONENT  # [B, N, T]
    weights = fit / (tf.reduce_sum(fit, 1, keepdims=True) + 1e-9) * scores[:, None]
    assigned_boxes = tf.gather(xyxy, tf.argmax(weights, -1), batch_dims=1)
    objects = Detections(xyxy, labels, scores)
    return DistillationTargets(objects, assigned_boxes, tf.reduce_max(weights, -1))


def compute_distillation_losses(
    student: RawPredictions, targets: DistillationTargets
) -> dict[str, tf.Tensor]:
    """Return each image's `box` and `score` losses [B].

    A prediction's target score is the teacher's score times the quality of the student's own box.
    A guess at a hidden edge therefore scores low, and a threshold can remove it.
    """
    objects, (low, high) = targets.objects, QUALITY_IOUS
    iou = compute_pairwise_iou(tf.stop_gradient(student.xyxy), objects.xyxy)
    values = tf.clip_by_value((iou - low) / (high - low), 0, 1) * objects.scores[:, None]
    labels = tf.gather(objects.labels, tf.argmax(values, -1), batch_dims=1)
    log_scores = student.log_scores
    target_scores = tf.reduce_max(values, -1, keepdims=True) * tf.one_hot(
        labels, tf.shape(log_scores)[-1]
    )
    log_complements = tf.math.log(1e-6 - tf.math.expm1(log_scores))
    cross_entropy = -target_scores * log_scores - (1 - target_scores) * log_complements
    box_losses = targets.box_weights * (1 - compute_ciou(student.xyxy, targets.assigned_boxes))
    return {
        "box": BOX_LOSS_WEIGHT * tf.reduce_sum(box_losses, 1),
        "score": tf.reduce_sum(cross_entropy, [1, 2]),
    }
