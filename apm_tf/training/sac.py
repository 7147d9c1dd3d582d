"""A reimplementation of the training of Segment and Complete (Liu et al., 2022)."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from advdet.attacks.pgd import expand_per_example
from advdet.data.batching import ImageBatch
from advdet.nn.graph_model import GraphModel
from advdet.nn.windows import WindowedTensor
from advdet.structures.boxes import rasterize_boxes
from advdet.training.perturbation_replay import ReplayBatch, ReplayResult
from advdet.training.phase import LossTerms, TrainingPhase
from advdet.utils.stateless_random import PerImageRandom, fold_in
from apm_tf.attacks.image_ops import SmoothPerturbation, sample_noise_images
from apm_tf.attacks.losses import LossWeights, build_patch_loss
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.training.segmentation import AttackLossFn, CropTrainingConfig, compute_mask_loss

CLEAN_PROBABILITY = 0.3
DETECTOR_PHASE_FRACTION = 0.25  # of the steps
REPLAY_COUNT = 12
INITIAL_STEP_SIZE = 0.12

# Takes a batch and its patch mask.
type AttackLossBuilder = Callable[[ImageBatch, tf.Tensor], AttackLossFn]


def build_sac_phases(
    network: GraphModel, config: CropTrainingConfig, steps: int
) -> list[TrainingPhase]:
    """Build two phases: on patches that attack the detector, then on ones that attack `network`.

    Args:
        network: The segmenter to train.
        config: The detector, threat model and optimization settings.
        steps: The number of updates of both phases together.
    """
    undefended = DefendedDetector(None, config.detector)

    def build_detector_loss(batch: ImageBatch, patch_mask: tf.Tensor) -> AttackLossFn:
        return build_patch_loss(
            undefended, WindowedTensor(batch.images), batch.ground_truth, patch_mask, LossWeights()
        )

    def build_segmenter_loss(_: ImageBatch, patch_mask: tf.Tensor) -> AttackLossFn:
        return lambda images: -compute_mask_loss(network(images)[0], patch_mask)

    def attack_crops(build_attack_loss: AttackLossBuilder, replay: ReplayBatch) -> ReplayResult:
        batch = replay.replayed_batch
        random = PerImageRandom(fold_in(batch.random_keys, "clean"))
        is_patched = random.sample_uniform() >= CLEAN_PROBABILITY
        patch_mask = rasterize_boxes(config.threat.compute_patch_boxes(batch), config.crop_size)
        patch_mask &= expand_per_example(is_patched, patch_mask)
        noise = sample_noise_images(fold_in(batch.random_keys, "start"), config.crop_size)
        initial_images = tf.where(patch_mask, noise, batch.images)
        perturbation = SmoothPerturbation(initial_images, patch_mask, blur=0.0)
        images, offsets = config.advance_patch(
            replay, perturbation, build_attack_loss(batch, patch_mask), INITIAL_STEP_SIZE
        )
        return ReplayResult((images, patch_mask), offsets)

    def compute_loss_terms(inputs: tuple[tf.Tensor, tf.Tensor]) -> LossTerms:
        images, patch_mask = inputs
        return {"mask": compute_mask_loss(network(images, training=True)[0], patch_mask)}

    detector_steps = round(DETECTOR_PHASE_FRACTION * steps)
    return [
        config.build_phase(
            name,
            phase_steps,
            network,
            compute_loss_terms,
            partial(attack_crops, build_attack_loss),
            REPLAY_COUNT,
        )
        for name, phase_steps, build_attack_loss in (
            ("detector attack", detector_steps, build_detector_loss),
            ("segmenter attack", steps - detector_steps, build_segmenter_loss),
        )
    ]
