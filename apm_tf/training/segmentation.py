"""What the supervised mask methods share: training on crops, with replayed attacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from advdet.attacks.pgd import StepSizeSchedule
from advdet.detectors.base import LoadedDetector
from advdet.nn.graph_model import GraphModel
from advdet.training.optimizers import OptimizerFactory
from advdet.training.perturbation_replay import ReplayBatch, ReplayConfig
from advdet.training.phase import LossTerms, TrainingPhase
from apm_tf.attacks.image_ops import SmoothPerturbation
from apm_tf.threat_model import ThreatModel
from apm_tf.training.crop_loader import RandomCropLoader

CROP_FRACTIONS = (0.5, 0.4)  # of the input's height and width
CROP_MULTIPLE = 32
MIN_CROP_SIZE = 64  # pixels; in a smaller crop, patches leave too few clean pixels
FINAL_STEP_SIZE_FRACTION = 0.3  # of the initial step size, after an image's last replay

type AttackLossFn = Callable[[tf.Tensor], tf.Tensor]  # from images [B, H, W, 3] to losses [B]


@dataclass(frozen=True)
class CropTrainingConfig:
    """The settings of the phases that train on crops.

    Attributes:
        learning_rate: The peak learning rate.
        attack_steps: The number of PGD steps at each replay.
        full_size_detector: The differentiable detector, at the size of the uncropped images.
        full_size_threat: The threat model of the uncropped images.
        optimizer: Creates the optimizer.
    """

    learning_rate: float
    attack_steps: int
    full_size_detector: LoadedDetector
    full_size_threat: ThreatModel
    optimizer: OptimizerFactory

    @property
    def crop_size(self) -> tuple[int, int]:
        """The height and width of a crop, rounded up to a size that the networks accept."""
        image_size = self.full_size_detector.image_size
        multiple = max(CROP_MULTIPLE, self.full_size_detector.size_multiple)
        height, width = (
            min(-(-max(round(fraction * length), MIN_CROP_SIZE) // multiple) * multiple, length)
            for fraction, length in zip(CROP_FRACTIONS, image_size, strict=True)
        )
        return height, width

    @property
    def detector(self) -> LoadedDetector:
        """The detector for crops."""
        return self.full_size_detector.resize_input(self.crop_size)

    @property
    def threat(self) -> ThreatModel:
        """The threat model for crops, with unchanged patch sizes in pixels."""
        return self.full_size_threat.convert_for_crops(self.full_size_detector.image_size)

    def build_phase(
        self,
        name: str,
        steps: int,
        network: GraphModel,
        loss_fn: Callable[[Any], LossTerms],
        prepare_inputs: Callable[[Any], Any],
        replay_count: int | None = None,
    ) -> TrainingPhase:
        """Build a phase that trains `network` on crops, each used `replay_count` times if set.

        The other arguments are the fields of `TrainingPhase`.
        """
        return TrainingPhase(
            name,
            steps=steps,
            variables=network.trainable_weights,
            loss_fn=loss_fn,
            learning_rate=self.learning_rate,
            prepare_inputs=prepare_inputs,
            batch_norm_variables=network.non_trainable_weights,
            optimizer=self.optimizer,
            wrap_loader=partial(RandomCropLoader, image_size=self.crop_size),
            replay=ReplayConfig((*self.crop_size, 3), replay_count) if replay_count else None,
        )

    def advance_patch(
        self,
        replay: ReplayBatch,
        perturbation: SmoothPerturbation,
        loss_fn: AttackLossFn,
        initial_step_size: float | tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Continue an attack for `attack_steps` steps.

        Args:
            replay: Holds the current offsets, and each image's progress.
            perturbation: Maps offsets to patched images.
            loss_fn: The loss that the attack minimizes.
            initial_step_size: A scalar or [B]. It decays exponentially over an image's replays.

        Returns:
            The patched images [B, H, W, 3], and the updated offsets.
        """
        step_size = initial_step_size * FINAL_STEP_SIZE_FRACTION**replay.progress
        schedule = StepSizeSchedule(self.attack_steps, step_size, step_size, momentum=0.5)
        result = perturbation.optimize(loss_fn, replay.offsets, schedule, keep_best=False)
        return perturbation(result.parameters), result.parameters


def compute_mask_loss(
    logits: tf.Tensor, patch_mask: tf.Tensor, patch_weight: float | tf.Tensor = 1.0
) -> tf.Tensor:
    """Compute each image's mean binary cross-entropy.

    Args:
        logits: [B, H, W, 1]; positive values keep a pixel.
        patch_mask: Bool [B, H, W, 1], True for the pixels to remove.
        patch_weight: A scalar or [B, 1, 1, 1]: the weight of those pixels.

    Returns:
        The losses [B].
    """
    losses = tf.where(patch_mask, patch_weight * tf.nn.softplus(logits), tf.nn.softplus(-logits))
    return tf.reduce_mean(losses, [1, 2, 3])
