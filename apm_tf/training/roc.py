"""ROC (Saha et al., 2020): a detector learns to ignore the context outside its predicted box."""

import tensorflow as tf

from advdet.attacks.losses import MASKED_LOG_SCORE, find_matching_predictions
from advdet.data.batching import ImageBatch
from advdet.detectors.base import (
    SupportsFeatures,
    TrainableDetector,
    list_class_indices,
    tile_class_indices,
)
from advdet.structures.boxes import GroundTruth, RawPredictions, rasterize_boxes
from advdet.training.phase import LossTerms, TrainingPhase
from advdet.utils.stateless_random import PerImageRandom, fold_in

SALIENCY_EPSILON = 1e-5


def compute_context_fraction(
    detector: SupportsFeatures, images: tf.Tensor, ground_truth: GroundTruth
) -> tf.Tensor:
    """Compute the fraction of an object's saliency that lies outside its predicted box.

    Args:
        detector: Saliency is the gradient of its score with respect to its middle features.
        images: [B, H, W, 3] in 0..1.
        ground_truth: One object per image.

    Returns:
        [B] in 0..1, differentiable in the detector's weights.
    """
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        predictions, features, _ = detector.predict_with_features(
            images, tile_class_indices(list_class_indices(detector), images)
        )
        log_scores = tf.reduce_max(predictions.log_scores, -1, keepdims=True)
        is_match = find_matching_predictions(
            RawPredictions(predictions.xyxy, log_scores), ground_truth
        )
        best_index = tf.argmax(tf.where(is_match, log_scores, MASKED_LOG_SCORE), 1)
        score = tf.exp(tf.gather(log_scores, best_index, batch_dims=1))
    saliency = tf.reduce_sum(tf.abs(tf.cast(tape.gradient(score, features), tf.float32)), -1)
    saliency += SALIENCY_EPSILON
    box = tf.stop_gradient(tf.gather(predictions.xyxy, best_index, batch_dims=1))
    box *= features.shape[1] / images.shape[1]  # in feature cells
    enclosing_box = tf.concat([tf.floor(box[..., :2]), tf.math.ceil(box[..., 2:])], -1)
    is_context = ~rasterize_boxes(enclosing_box, features.shape[1:3])[..., 0]
    context_saliency = tf.reduce_sum(tf.where(is_context, saliency, 0.0), [1, 2])
    return context_saliency / tf.reduce_sum(saliency, [1, 2])


def build_roc_phase(detector: TrainableDetector, steps: int, learning_rate: float) -> TrainingPhase:
    """Build `steps` updates of `detector` on its training loss plus the context penalty.

    Each object needs a backward pass, so the sum over objects is estimated from one sampled object.
    """

    def sample_object(batch: ImageBatch) -> tuple[ImageBatch, GroundTruth]:
        random = PerImageRandom(fold_in(batch.random_keys, "object"), 1)
        index = tf.cast(random.sample_uniform() * _count_objects(batch), tf.int32)
        return batch, GroundTruth(
            *(tf.gather(field, index[:, None], batch_dims=1) for field in batch.ground_truth)
        )

    def compute_loss_terms(inputs: tuple[ImageBatch, GroundTruth]) -> LossTerms:
        batch, sampled_object = inputs
        return {
            "detection": detector.compute_training_loss(batch.images, batch.ground_truth, False),
            "context": _count_objects(batch)
            * compute_context_fraction(detector, batch.images, sampled_object),
        }

    detector.network.trainable = True
    return TrainingPhase(
        "roc",
        steps=steps,
        variables=detector.network.trainable_weights,
        loss_fn=compute_loss_terms,
        learning_rate=learning_rate,
        prepare_inputs=sample_object,
    )


def _count_objects(batch: ImageBatch) -> tf.Tensor:
    return tf.math.count_nonzero(batch.ground_truth.valid, 1, dtype=tf.float32)
