"""Supervised training of a hard mask, on patches that attack the detector and evade the mask."""

from typing import NamedTuple

import tensorflow as tf

from advdet.attacks.pgd import expand_per_example
from advdet.data.batching import ImageBatch
from advdet.nn.graph_model import GraphModel
from advdet.nn.windows import WindowedTensor
from advdet.training.optimizers import create_muon
from advdet.training.perturbation_replay import ReplayBatch, ReplayResult
from advdet.training.phase import LossTerms, TrainingPhase
from advdet.utils.stateless_random import PerImageRandom, fold_in
from apm_tf.attacks.image_ops import SmoothPerturbation, quantize_pixels
from apm_tf.attacks.losses import LossWeights, build_patch_loss
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.inpainting import expand_to_cells
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.threat_model import ThreatModel
from apm_tf.training.segmentation import CropTrainingConfig, compute_mask_loss
from apm_tf.training.synthetic_patches import sample_patch_mask, sample_patch_texture

REPLAY_COUNT = 18
LOW_AMPLITUDE_PROBABILITY = 0.65  # that an attack starts from the image's own pixels
CLEAN_PROBABILITY = 0.45  # that an auxiliary or calibration image has no patch
SYNTHETIC_PROBABILITY = 0.6  # that an auxiliary image's patch is synthetic
# A patch's loss weight rises from 0 to 1 between these RMS pixel changes.
ZERO_WEIGHT_CHANGE, FULL_WEIGHT_CHANGE = 2 / 255, 8 / 255
LOSS_SCALE = 10.0
MAX_CALIBRATION_STEPS = 280
CALIBRATION_RATE_FRACTION = 0.1  # of the segmentation phase's learning rate


class SegmentationBatch(NamedTuple):
    """Images with their segmentation targets."""

    images: tf.Tensor  # [B, H, W, 3]
    patch_mask: tf.Tensor  # [B, H, W, 1] bool
    patch_weight: tf.Tensor  # [B, 1, 1, 1]: the loss weight of the patch's pixels


def build_segmentation_phase(
    network: GraphModel, config: CropTrainingConfig, steps: int
) -> TrainingPhase:
    """Build the main phase, on replayed adversarial crops and as many fresh auxiliary crops.

    Args:
        network: The mask network to train.
        config: The detector, threat model and optimization settings.
        steps: The number of updates.
    """
    victim = DefendedDetector(SoftMaskDefense(network), config.detector, bypass_defense=True)

    def attack_crops(replay: ReplayBatch) -> ReplayResult:
        batch = replay.replayed_batch
        random = PerImageRandom(fold_in(batch.random_keys, "attack"))
        patch_mask = sample_patch_mask(config.threat, batch)
        is_low_amplitude = random.sample_bernoulli(LOW_AMPLITUDE_PROBABILITY)
        initial_images = tf.where(
            patch_mask & expand_per_example(is_low_amplitude == 0, patch_mask),
            sample_patch_texture(batch),
            batch.images,
        )
        is_blurred = random.sample_bernoulli(0.7 + 0.2 * is_low_amplitude)
        blur = is_blurred * random.sample_log_uniform(0.7, 4)
        step_size = tf.where(
            is_low_amplitude > 0,
            random.sample_log_uniform(0.01, 0.05),
            random.sample_log_uniform(0.02, 0.15),
        )
        loss_weights = LossWeights(
            invent=random.sample_bernoulli(0.25),
            open=random.sample_bernoulli(0.95) * random.sample_log_uniform(0.5, 10),
            erase=(1 - is_low_amplitude)
            * random.sample_bernoulli(0.2)
            * random.sample_log_uniform(3, 30),
        )
        attack_loss_fn = build_patch_loss(
            victim, WindowedTensor(batch.images), batch.ground_truth, patch_mask, loss_weights
        )
        perturbation = SmoothPerturbation(initial_images, patch_mask, blur)
        images, offsets = config.advance_patch(replay, perturbation, attack_loss_fn, step_size)
        batches = {
            "attacked": _label_images(batch.images, images, patch_mask),
            "companion": _build_auxiliary_batch(
                config.threat, replay.fresh_batch, images - initial_images, patch_mask
            ),
        }
        return ReplayResult(batches, offsets)

    def compute_loss_terms(batches: dict[str, SegmentationBatch]) -> LossTerms:
        fields = (tf.concat(tensors, 0) for tensors in zip(*batches.values(), strict=True))
        losses = _compute_segmentation_loss(network, SegmentationBatch(*fields))
        return dict(zip(batches, tf.split(losses, len(batches)), strict=True))

    return config.build_phase(
        "mask", steps, network, compute_loss_terms, attack_crops, REPLAY_COUNT
    )


def build_calibration_phase(
    network: GraphModel, threat: ThreatModel, steps: int, learning_rate: float
) -> TrainingPhase:
    """Build the final phase, on full images that are clean except for synthetic patches.

    Half of the segmentation phase's crops have a low-amplitude patch, which biases the mask toward
    removing clean texture. This phase restores the true prior.

    Args:
        network: The mask network to train.
        threat: Where the synthetic patches are placed.
        steps: The segmentation phase's. This phase takes half, up to `MAX_CALIBRATION_STEPS`.
        learning_rate: The segmentation phase's. This phase takes `CALIBRATION_RATE_FRACTION`.
    """

    def apply_synthetic_patches(batch: ImageBatch) -> SegmentationBatch:
        patch_mask = sample_patch_mask(threat, batch)
        random = PerImageRandom(fold_in(batch.random_keys, "settle"))
        patch_mask &= expand_per_example(random.sample_uniform() >= CLEAN_PROBABILITY, patch_mask)
        images = tf.where(patch_mask, sample_patch_texture(batch), batch.images)
        return _label_images(batch.images, images, patch_mask)

    return TrainingPhase(
        "calibration",
        steps=min(MAX_CALIBRATION_STEPS, steps // 2),
        variables=network.trainable_weights,
        loss_fn=lambda batch: {"whole": _compute_segmentation_loss(network, batch)},
        learning_rate=CALIBRATION_RATE_FRACTION * learning_rate,
        prepare_inputs=apply_synthetic_patches,
        optimizer=create_muon,
    )


def _compute_segmentation_loss(network: GraphModel, batch: SegmentationBatch) -> tf.Tensor:
    (logits,) = network(batch.images)
    return LOSS_SCALE * compute_mask_loss(logits, batch.patch_mask, batch.patch_weight)


def _label_images(
    clean_images: tf.Tensor, images: tf.Tensor, patch_mask: tf.Tensor
) -> SegmentationBatch:
    """Attach targets to `images`. A patch that barely differs from the clean image has no loss."""
    squared_sum, value_count = (
        tf.reduce_sum(tensor, [1, 2, 3], keepdims=True)
        for tensor in ((images - clean_images) ** 2, 3 * tf.cast(patch_mask, tf.float32))
    )
    rms_change = tf.sqrt(tf.math.divide_no_nan(squared_sum, value_count))
    weight = (rms_change - ZERO_WEIGHT_CHANGE) / (FULL_WEIGHT_CHANGE - ZERO_WEIGHT_CHANGE)
    return SegmentationBatch(images, expand_to_cells(patch_mask), tf.clip_by_value(weight, 0, 1))


def _build_auxiliary_batch(
    threat: ThreatModel, batch: ImageBatch, perturbation: tf.Tensor, attack_mask: tf.Tensor
) -> SegmentationBatch:
    """Give each fresh crop no patch, a synthetic one, or `perturbation` inside `attack_mask`."""
    random = PerImageRandom(fold_in(batch.random_keys, "companion"))
    is_synthetic = expand_per_example(random.sample_uniform() < SYNTHETIC_PROBABILITY, attack_mask)
    patch_mask = tf.where(is_synthetic, sample_patch_mask(threat, batch), attack_mask)
    patch_mask &= expand_per_example(random.sample_uniform() >= CLEAN_PROBABILITY, patch_mask)
    patch = tf.where(
        is_synthetic, sample_patch_texture(batch), quantize_pixels(batch.images + perturbation)
    )
    return _label_images(batch.images, tf.where(patch_mask, patch, batch.images), patch_mask)
