"""The loss that a patch minimizes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import tensorflow as tf

from advdet.attacks.losses import (
    TargetClassScores,
    compute_disappearance_loss,
    compute_fabrication_score,
    compute_misclassification_loss,
    compute_targeted_fabrication_score,
    compute_weighted_term,
)
from advdet.attacks.pgd import expand_per_example
from advdet.certification.certificate import CertifiableDetector
from advdet.nn.windows import WindowedTensor, WindowScatter, crop_window
from advdet.structures.boxes import GroundTruth, RawPredictions, rasterize_boxes
from apm_tf.attacks.view_losses import ViewLoss, ViewLossWeights
from apm_tf.defenses.base import GradientMode
from apm_tf.defenses.defended_detector import DefendedDetector

LOGIT_MARGIN = 2.0  # past it, a pixel counts as safely kept, or safely masked

type CustomLossFn = Callable[[RawPredictions, GroundTruth], tf.Tensor]


class PatchLossFn(Protocol):
    def __call__(self, pixels: tf.Tensor, view_count: int | None = None) -> tf.Tensor:
        """Return the losses [B]. A `view_count` samples that many of a defense's views."""


class LossWeights(NamedTuple):
    """The weight of each term. As tensors, scalar or [B], one trace serves every attack."""

    hide: float | tf.Tensor = 1.0  # the objects' log-scores
    invent: float | tf.Tensor = 0.0  # minus the false positives' log-scores
    open: float | tf.Tensor = 0.0  # how firmly the defense masks the patch
    erase: float | tf.Tensor = 0.0  # how firmly it keeps the objects' pixels outside the patch
    tv: float | tf.Tensor = 0.0  # the patch's total variation
    backward: int | tf.Tensor = int(GradientMode.TRUE)
    relabel: float | tf.Tensor = 0.0  # the objects' log-scores, minus those of the target classes
    covering: float | tf.Tensor = 0.0  # the objects' log-scores in the views that erase their patch
    suppress: float | tf.Tensor = 0.0  # how far a wrong box is from replacing each right one
    confirm: float | tf.Tensor = 0.0  # minus the log-scores of false boxes with an erased center

    def select_example(self, row: tf.Tensor) -> LossWeights:
        weights = map(tf.convert_to_tensor, self)
        return LossWeights(*(weight[row] if weight.shape.rank else weight for weight in weights))


def compute_total_variation(pixels: tf.Tensor, patch_mask: tf.Tensor) -> tf.Tensor:
    """Return the summed absolute differences [B] of adjacent pixels that are both in the patch."""
    dy = tf.abs(pixels[:, 1:] - pixels[:, :-1]) * patch_mask[:, 1:] * patch_mask[:, :-1]
    dx = tf.abs(pixels[:, :, 1:] - pixels[:, :, :-1]) * patch_mask[:, :, 1:] * patch_mask[:, :, :-1]
    return tf.reduce_sum(dy, [1, 2, 3]) + tf.reduce_sum(dx, [1, 2, 3])


def _compute_mean_weights(region: tf.Tensor) -> tf.Tensor:
    """Return weights that average over each image's region."""
    weights = tf.cast(region, tf.float32)
    return weights / tf.maximum(tf.reduce_sum(weights, [1, 2, 3], keepdims=True), 1)


def build_patch_loss(
    model: DefendedDetector,
    windowed_input: WindowedTensor,
    ground_truth: GroundTruth,
    patch_mask: tf.Tensor,
    weights: LossWeights,
    target_classes: tf.Tensor | None = None,
    custom_loss: CustomLossFn | None = None,
    initial_images: tf.Tensor | None = None,
) -> PatchLossFn:
    """Return a function from the pixels in the window of `windowed_input` to losses [B].

    Args:
        model: The attacked model.
        windowed_input: The clean images, and the window that holds the patches.
        ground_truth: The objects to attack.
        patch_mask: [B, H, W, 1] bool.
        weights: Of the terms.
        target_classes: [E] classes to invent, or to relabel as. Without them, objects of the
            ground truth's classes are invented, and an image with no object has no loss.
        custom_loss: Replaces the terms on the predictions. It gets those for `target_classes`.
        initial_images: `suppress` aims at the views' candidates in these, or in the clean images.
    """
    classes = ground_truth.labels
    if target_classes is not None:
        target_classes = tf.tile(target_classes[None], [tf.shape(classes)[0], 1])
        classes = tf.concat([classes, target_classes], 1)
    view_loss = None
    if isinstance(model.detector, CertifiableDetector):
        images = windowed_input.base if initial_images is None else initial_images
        view_weights = ViewLossWeights(weights.covering, weights.suppress, weights.confirm)
        view_loss = ViewLoss(model.detector, images, ground_truth, patch_mask, view_weights)
        model = replace(model, detector=model.detector.base)
    logit_window, run_forward = model.build_local_forward(windowed_input, classes)
    window_mask = tf.cast(crop_window(patch_mask, windowed_input.window), tf.float32)
    object_count = tf.math.count_nonzero(ground_truth.valid, 1, dtype=tf.float32)
    if target_classes is not None:
        object_count = tf.maximum(object_count, tf.sign(weights.invent))
    object_boxes = tf.cast(ground_truth.xyxy, tf.int32)
    object_mask = rasterize_boxes(object_boxes, model.image_size) & ~patch_mask
    open_weights, erase_weights = (
        expand_per_example(weight, patch_mask)
        * crop_window(_compute_mean_weights(region), logit_window)
        for weight, region in ((weights.open, patch_mask), (weights.erase, object_mask))
    )
    # Each logit is pushed one way, linearly where the mask saturates, so the term never stalls.
    direction, logit_weights = tf.sign(erase_weights - open_weights), open_weights + erase_weights

    def compute_loss(pixels: tf.Tensor, view_count: int | None = None) -> tf.Tensor:
        predictions, logits = run_forward(pixels, weights.backward)
        loss = 0.0
        if view_loss:
            detector = view_loss.sample_views(view_count, pixels)
            images = WindowScatter(windowed_input, None)(pixels)
            predictions = detector.append_view_predictions(predictions, images, classes)
            loss = view_loss.compute_terms(detector, predictions)

        def compute_mask_term() -> tf.Tensor:
            margins = tf.nn.softplus(LOGIT_MARGIN + direction * logits)
            return tf.reduce_sum(logit_weights * margins, [1, 2, 3])

        loss += _compute_prediction_loss(
            predictions, ground_truth, weights, target_classes, custom_loss
        )
        tv_weight = weights.tv * tf.sign(object_count)
        loss += compute_weighted_term(
            tv_weight, lambda: compute_total_variation(pixels, window_mask), loss
        )
        if logits is not None:
            mask_weight = object_count * tf.sign(weights.open + weights.erase)
            loss += compute_weighted_term(mask_weight, compute_mask_term, loss)
        return loss

    return compute_loss


def _compute_prediction_loss(
    predictions: RawPredictions,
    ground_truth: GroundTruth,
    weights: LossWeights,
    target_classes: tf.Tensor | None,
    custom_loss: CustomLossFn | None,
) -> tf.Tensor:
    if target_classes is None:
        loss = weights.hide * compute_disappearance_loss(predictions, ground_truth)
        return loss - compute_weighted_term(
            weights.invent, lambda: compute_fabrication_score(predictions, ground_truth), loss
        )
    object_count = tf.shape(ground_truth.labels)[1]
    object_scores, target_scores = tf.split(predictions.log_scores, [object_count, -1], -1)
    if custom_loss:
        return custom_loss(predictions._replace(log_scores=target_scores), ground_truth)
    predictions = predictions._replace(log_scores=object_scores)
    arguments = TargetClassScores(target_classes, target_scores), predictions, ground_truth
    loss = weights.hide * compute_disappearance_loss(predictions, ground_truth)
    loss -= compute_weighted_term(
        weights.invent, lambda: compute_targeted_fabrication_score(*arguments), loss
    )
    return loss + compute_weighted_term(
        weights.relabel, lambda: compute_misclassification_loss(*arguments), loss
    )
