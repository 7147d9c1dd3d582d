"""The patch attack as a building block for a user's own graph."""

from typing import Any

import tensorflow as tf

from advdet.data.batching import ImageBatch
from advdet.errors import UserError
from advdet.runtime.compilation import TraceOptions
from advdet.structures.boxes import GroundTruth
from apm_tf.attacks.adapters import AttackLoss
from apm_tf.attacks.base import PatchedImages
from apm_tf.attacks.iterative_attack import IterativeAttack
from apm_tf.attacks.registry import load_attack
from apm_tf.attacks.victim import VictimModel
from apm_tf.config import AttackConfig, ThreatConfig
from apm_tf.loading import DefenseLike, DetectorLike, load_defense, load_detector
from apm_tf.threat_model import ThreatModel

_GRAPH_INITIALIZATIONS = ("noise", "picture", "grey")  # the others need NumPy and a dataset


class PatchGenerator:
    """Optimizes patches for a batch: GenAdvExample of APM's Algorithm 1.

    It can be called eagerly, in a `tf.function`, and in a replica of a `MirroredStrategy`. It
    changes no variable.

    Args:
        detector: As for `load_detector`.
        attack: A `pgd` or `search` attack without `@SOURCE`, or an `AttackLoss`.
        defense: As for `load_defense`. A `MaskNet` is attacked with its current weights.
        **threat: `threat`, `patch_size`, `patch_place`, `patch_aspect`, `patch_count` and
            `patch_local`, as the flags of those names.

    Raises:
        UserError: An argument is invalid, or the attack needs more than the batch.
    """

    def __init__(
        self,
        detector: DetectorLike,
        attack: str | AttackLoss = "pgd:30",
        defense: DefenseLike = "none",
        **threat: Any,
    ) -> None:
        config = ThreatConfig.from_keywords(threat)
        spec = load_attack(AttackConfig.from_keywords({"attack": attack}).attack)
        if (
            not isinstance(spec, IterativeAttack)
            or spec.source
            or spec.initialization not in _GRAPH_INITIALIZATIONS
        ):
            raise UserError(
                f"PatchGenerator cannot run '{spec.name}'; expected pgd or search, without @SOURCE "
                f"and with start={' or '.join(_GRAPH_INITIALIZATIONS)}. Use generate_patches."
            )
        detector_handle, defense_handle = load_detector(detector), load_defense(defense)
        spec.compute_fingerprint(detector_handle.image_size, len(detector_handle.class_names))
        threat_model = ThreatModel.from_config(config)
        runs_user_code = detector_handle.runs_user_code or defense_handle.runs_user_code
        self._attack = spec
        self._victim = VictimModel(
            defense_handle.attach(detector_handle, threat_model).model,
            threat_model,
            use_local_inference=config.patch_local,
            surrogate=detector_handle.gradient_source if detector_handle.black_box else None,
            trace_options=TraceOptions(allow_xla=not (runs_user_code or spec.custom_loss)),
        )

    def __call__(
        self,
        images: tf.Tensor,
        ground_truth: GroundTruth,
        valid_region: tf.Tensor | None = None,
        random_keys: tf.Tensor | None = None,
    ) -> PatchedImages:
        """Attack a batch. The arguments are the fields of an `ImageBatch`, in order.

        Args:
            images: Float32 [B, H, W, 3] in 0..1, at the detector's input size.
            ground_truth: The objects, in input pixels. Each image's valid boxes come first.
            valid_region: Int32 xyxy [B, 4]: the part of each image that is not padding. By
                default all of it.
            random_keys: Int32 [B, 2] seeds. By default they are drawn from `tf.random`.

        Returns:
            The patched `images`, without a gradient; the `patch_mask` [B, H, W, 1]; and `stalled`
            [B], which is true where no step lowered the loss.

        Raises:
            UserError: `images` has another shape or dtype.
        """
        images, (height, width) = tf.convert_to_tensor(images), self._victim.model.image_size
        if not self._victim.batch_signature.images.is_compatible_with(images):
            raise UserError(
                f"images must be float32 [B, {height}, {width}, 3], received {images.dtype.name} "
                f"{images.shape}."
            )
        batch_size = tf.shape(images)[0]
        if valid_region is None:
            valid_region = tf.tile([[0, 0, width, height]], [batch_size, 1])
        if random_keys is None:
            random_keys = tf.random.uniform([batch_size, 2], 0, tf.int32.max, tf.int32)
        batch = ImageBatch(images, GroundTruth(*ground_truth), valid_region, random_keys)
        result = self._attack(self._victim, batch)
        return result._replace(images=tf.stop_gradient(result.images))
