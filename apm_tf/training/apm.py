"""Adversarial Pixel Masking (Chiang, Chan and Wu, 2021): Algorithm 1, and its baseline ADV."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from advdet.attacks.losses import compute_detection_loss
from advdet.data.batching import ImageBatch
from advdet.detectors.base import LoadedDetector, TrainableDetector, list_class_indices
from advdet.structures.boxes import GroundTruth, rasterize_boxes
from advdet.training.phase import LossTerms, TrainingPhase
from advdet.utils.stateless_random import PerImageRandom, fold_in
from apm_tf.attacks.goals import GOAL_WEIGHTS
from apm_tf.attacks.image_ops import sample_noise_images
from apm_tf.attacks.losses import LossWeights
from apm_tf.attacks.patch_optimizer import PatchOptimizer, build_schedule
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.threat_model import ThreatModel


class ImageVariants(NamedTuple):
    """A batch's images, clean and under each attack."""

    images: dict[str, tf.Tensor]  # [B, H, W, 3], by the name of the loss term
    ground_truth: GroundTruth


@dataclass(frozen=True)
class TrainingAttack:
    """The paper's GenAdvExample.

    Attributes:
        threat: Where the patches are placed.
        steps: The number of PGD steps, the paper's N.
        goals: Keys of `GOAL_WEIGHTS`. Each image samples one.
        tv_weights: Weights of the total variation loss. Each image samples one.
        local: Recompute only the activations that a patch affects.
    """

    threat: ThreatModel
    steps: int
    goals: tuple[str, ...] = ("hide",)
    tv_weights: tuple[float, ...] = (0.0,)
    local: bool = True

    def build_attack_fn(
        self, victims: Mapping[str, DefendedDetector]
    ) -> Callable[[ImageBatch], ImageVariants]:
        """Return a function that gives a batch's `clean` images, and one variant per victim.

        Args:
            victims: Models with equal input size and classes, by the name of their variant.
        """
        first_victim = next(iter(victims.values()))
        image_size = first_victim.image_size
        expected_size = self.threat.estimate_patch_span(image_size) if self.local else None

        def attack_batch(batch: ImageBatch) -> ImageVariants:
            patch_mask = rasterize_boxes(self.threat.compute_patch_boxes(batch), image_size)
            initial_patch = sample_noise_images(fold_in(batch.random_keys, "start"), image_size)
            loss_weights = self._sample_loss_weights(batch.random_keys)
            target_classes = (
                tf.constant(list_class_indices(first_victim)) if "relabel" in self.goals else None
            )
            images = {"clean": batch.images}
            for name, victim in victims.items():
                images[name] = PatchOptimizer(victim, expected_size, keep_best=False)(
                    batch,
                    patch_mask,
                    initial_patch,
                    build_schedule(self.steps),
                    loss_weights,
                    target_classes=target_classes,
                ).parameters
            return ImageVariants(images, batch.ground_truth)

        return attack_batch

    def _sample_loss_weights(self, random_keys: tf.Tensor) -> LossWeights:
        random = PerImageRandom(fold_in(random_keys, "objective"), 2)
        goal_weights, tv_weight = (
            tf.gather(options, tf.cast(random.sample_uniform(0, len(options)), tf.int32))
            for options in ([GOAL_WEIGHTS[name] for name in self.goals], self.tv_weights)
        )
        hide, invent, relabel = tf.unstack(goal_weights, 3, 1)
        return LossWeights(hide, invent, tv=tv_weight, relabel=relabel)


def build_masknet_phase(
    masknet: SoftMaskDefense,
    detector: LoadedDetector,
    attack: TrainingAttack,
    bare_patches: bool,
    steps: int,
    learning_rate: float,
) -> TrainingPhase:
    """Build Algorithm 1: train `masknet` on the detection loss of clean and attacked images.

    Args:
        masknet: The defense to train.
        detector: Its weights are not updated.
        attack: Generates the patches at each step.
        bare_patches: Also train on patches generated against the undefended detector.
        steps: The number of updates.
        learning_rate: The peak learning rate.
    """
    model = DefendedDetector(masknet, detector)

    def compute_loss(images: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
        return compute_detection_loss(model.predict_raw(images, ground_truth.labels), ground_truth)

    return TrainingPhase(
        "mask",
        steps=steps,
        variables=masknet.network.trainable_weights,
        loss_fn=_average_over_variants(compute_loss),
        learning_rate=learning_rate,
        prepare_inputs=attack.build_attack_fn(_build_victims(masknet, detector, bare_patches)),
    )


def build_joint_tuning_phase(
    masknet: SoftMaskDefense,
    detector: TrainableDetector,
    attack: TrainingAttack,
    bare_patches: bool,
    steps: int,
    learning_rate: float,
) -> TrainingPhase:
    """Build the second phase of the paper's footnote 4, which also trains `detector`.

    The arguments are those of `build_masknet_phase`.
    """
    detector.network.trainable = True

    def compute_loss(images: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
        return detector.compute_training_loss(masknet(images).images, ground_truth, False)

    return TrainingPhase(
        "mask and detector",
        steps=steps,
        variables=[*masknet.network.trainable_weights, *detector.network.trainable_weights],
        loss_fn=_average_over_variants(compute_loss),
        learning_rate=learning_rate,
        prepare_inputs=attack.build_attack_fn(_build_victims(masknet, detector, bare_patches)),
    )


def build_adv_phase(
    detector: TrainableDetector, attack: TrainingAttack, steps: int, learning_rate: float
) -> TrainingPhase:
    """Build ADV: `steps` updates of `detector` on clean and attacked images, without a mask."""
    detector.network.trainable = True

    def compute_loss(images: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
        return detector.compute_training_loss(images, ground_truth, False)

    return TrainingPhase(
        "adv",
        steps=steps,
        variables=detector.network.trainable_weights,
        loss_fn=_average_over_variants(compute_loss),
        learning_rate=learning_rate,
        prepare_inputs=attack.build_attack_fn({"attacked": DefendedDetector(None, detector)}),
    )


def _build_victims(
    masknet: SoftMaskDefense, detector: LoadedDetector, bare_patches: bool
) -> dict[str, DefendedDetector]:
    victims = {"attacked": DefendedDetector(masknet, detector)}
    # A patch optimized through a mask near 1 is at a maximum of the loss, where attenuating it
    # slightly has no effect. Such patches alone give the mask almost no gradient.
    if bare_patches:
        victims["attacked_bare"] = DefendedDetector(None, detector)
    return victims


def _average_over_variants(
    loss_fn: Callable[[tf.Tensor, GroundTruth], tf.Tensor],
) -> Callable[[ImageVariants], LossTerms]:
    """Return a loss with one term per variant, computed in one pass. The terms sum to the mean."""

    def compute_loss_terms(variants: ImageVariants) -> LossTerms:
        images, ground_truth = variants
        variant_count = len(images)
        repeated = GroundTruth(*(tf.concat([field] * variant_count, 0) for field in ground_truth))
        losses = loss_fn(tf.concat(list(images.values()), 0), repeated)
        return dict(zip(images, tf.split(losses / variant_count, variant_count), strict=True))

    return compute_loss_terms
