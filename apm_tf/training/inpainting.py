"""Trains an inpainter to restore both the pixels and the detector's scores.

Most masked regions lie on objects, so drawing an object in every region would lower the loss.
Decoy regions, and a high cost on scores that rise where the clean image has none, prevent that.
"""

from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from advdet.attacks.pgd import expand_per_example
from advdet.data.batching import ImageBatch
from advdet.detectors.base import tile_class_indices
from advdet.nn.ops import tile_to_rgb
from advdet.structures.boxes import rasterize_boxes
from advdet.training.phase import LossTerms, TrainingPhase
from advdet.utils.stateless_random import PerImageRandom, fold_in
from apm_tf.defenses.inpainting import Inpainter, expand_to_cells
from apm_tf.training.segmentation import CropTrainingConfig
from apm_tf.training.synthetic_patches import sample_shape_mask

PIXEL_LOSS_WEIGHT = 100.0  # of the mean absolute error in the masked regions
DECOY_PROBABILITY = 0.9  # that a crop also has a masked region at a random position
FABRICATION_LOSS_WEIGHT = 100.0
FABRICATION_SCORE_THRESHOLD = 0.05


class InpaintingBatch(NamedTuple):
    """Clean images, the regions to inpaint, and the detector's output to reproduce."""

    images: tf.Tensor  # [B, H, W, 3]
    inpainting_mask: tf.Tensor  # [B, H, W, 1] bool
    target_log_scores: tf.Tensor  # [B, N, K], on `images`


def build_inpainting_phase(
    inpainter: Inpainter, config: CropTrainingConfig, classes: tuple[int, ...], steps: int
) -> TrainingPhase:
    """Build the phase that trains `inpainter` on clean crops with random masked regions.

    Args:
        inpainter: The inpainter to train.
        config: The detector, threat model and optimization settings.
        classes: The indices of the detector's classes whose scores are restored.
        steps: The number of updates.
    """
    detector, threat = config.detector, config.threat

    def compute_log_scores(images: tf.Tensor) -> tf.Tensor:
        return detector.predict_raw(images, tile_class_indices(classes, images)).log_scores

    def sample_inpainting_batch(batch: ImageBatch) -> InpaintingBatch:
        random = PerImageRandom(fold_in(batch.random_keys, "holes"))
        scaled_threat = threat.scale_size(random.sample_uniform(0.75, 1.25))
        threat_mask, displaced_mask = (
            rasterize_boxes(variant.compute_patch_boxes(batch), config.crop_size)
            for variant in (scaled_threat, replace(scaled_threat, place="random"))
        )
        decoy_mask = sample_shape_mask(batch) & expand_per_example(
            random.sample_uniform() < DECOY_PROBABILITY, threat_mask
        )
        patch_mask = random.sample_choice((0.65, threat_mask), (0.35, displaced_mask))
        inpainting_mask = expand_to_cells(patch_mask | decoy_mask)
        return InpaintingBatch(batch.images, inpainting_mask, compute_log_scores(batch.images))

    def compute_loss_terms(batch: InpaintingBatch) -> LossTerms:
        images, inpainting_mask, target_log_scores = batch
        keep_mask = tf.cast(~inpainting_mask, tf.float32)
        inpainted = images + tile_to_rgb(1 - keep_mask) * (inpainter(images, keep_mask) - images)
        pixel_error = tf.reduce_sum(tf.abs(inpainted - images), [1, 2, 3])
        pixel_error /= tf.maximum(3 * tf.reduce_sum(1 - keep_mask, [1, 2, 3]), 1)
        log_scores = compute_log_scores(inpainted)
        return {
            "pixels": PIXEL_LOSS_WEIGHT * pixel_error,
            "scores": _compute_kl_divergence(target_log_scores, log_scores),
            "invention": FABRICATION_LOSS_WEIGHT
            * _compute_fabrication_loss(target_log_scores, log_scores),
        }

    return config.build_phase(
        "inpainting", steps, inpainter.network, compute_loss_terms, sample_inpainting_batch
    )


def _compute_fabrication_loss(target_log_scores: tf.Tensor, log_scores: tf.Tensor) -> tf.Tensor:
    """Return [B]: the summed excess over the threshold of the scores whose target is near 0."""
    excess = tf.nn.relu(tf.exp(log_scores) - FABRICATION_SCORE_THRESHOLD)
    is_background = tf.exp(target_log_scores) < FABRICATION_SCORE_THRESHOLD / 2
    return tf.reduce_sum(tf.where(is_background, excess, 0.0), [1, 2])


def _compute_kl_divergence(target_log_scores: tf.Tensor, log_scores: tf.Tensor) -> tf.Tensor:
    """Return [B]: the generalized KL divergence, summed over predictions and classes."""
    target_scores = tf.exp(target_log_scores)
    return tf.reduce_sum(
        target_scores * (target_log_scores - log_scores - 1) + tf.exp(log_scores), [1, 2]
    )
