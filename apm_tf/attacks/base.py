"""The interface of patch attacks. docs/extending.md shows how to add one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from advdet.attacks.base import AttackResult
from advdet.data.batching import ImageBatch
from advdet.runs.training_images import TrainingImages
from advdet.utils.stateless_random import fold_in
from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.goals import AttackGoal, ResolvedAttackGoal
from apm_tf.attacks.victim import VictimModel


class PatchRequest(NamedTuple):
    """What an attack may change, and to what end."""

    batch: ImageBatch  # the clean images, with only the objects that the goal is about
    patch_boxes: tf.Tensor  # [B, P, 4] int32 xyxy; an absent patch has no area
    patch_mask: tf.Tensor  # [B, H, W, 1] bool
    goal: ResolvedAttackGoal


class PatchedImages(NamedTuple):
    images: tf.Tensor  # [B, H, W, 3] in 0..1, at 8-bit levels
    patch_mask: tf.Tensor  # [B, H, W, 1] bool: every pixel that may differ from the clean image
    stalled: tf.Tensor | None = None  # [B] bool: no step lowered the loss


class PatchedBatch(NamedTuple):
    """The input of a predictor."""

    batch: ImageBatch  # with the attacked images
    patch_mask: np.ndarray  # [B, H, W, 1] bool


@dataclass(frozen=True, kw_only=True)
class AttackSpec:
    """A parsed entry of `--attacks`, which depends on no model.

    Attributes:
        syntax: How the type is written, for error messages.
        name: The record's `attack`.
        source: The defense or detector to optimize against, if not the scored one.
    """

    syntax: ClassVar[str]

    name: str
    source: str | None = None
    goal: AttackGoal = field(default_factory=AttackGoal)

    @classmethod
    def parse(cls, arguments: AttackArguments) -> Self:
        """Take this type's arguments. The caller refuses any that are left."""
        return cls(name=arguments.text, source=arguments.take_source())

    @property
    def needs_gradient(self) -> bool:
        return False

    def compute_fingerprint(self, image_size: tuple[int, int], class_count: int) -> str | None:
        """Hash what decides the result, apart from `name`."""
        return None

    def get_training_images(self) -> TrainingImages:
        """Return the images that the attack was trained on."""
        return TrainingImages()


@dataclass(frozen=True, kw_only=True)
class PatchAttack(AttackSpec, ABC):
    """One way to fill the patches. `restart` selects an independent stream of random numbers."""

    restart: int = 0

    @abstractmethod
    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages: ...

    def build_request(
        self, victim: VictimModel, batch: ImageBatch, patch_boxes: tf.Tensor | None = None
    ) -> PatchRequest:
        """Place the patches by the threat model, unless `patch_boxes` [B, P, 4] are given."""
        goal = self.goal.resolve_classes(victim.model.class_names)
        selected = batch._replace(ground_truth=goal.select_objects(batch.ground_truth))
        if patch_boxes is None:  # an attack on chosen objects puts no patch on the others
            patch_boxes = victim.compute_patch_boxes(batch if goal.kind == "invent" else selected)
        selected = selected._replace(random_keys=fold_in(batch.random_keys, self.restart))
        return PatchRequest(selected, patch_boxes, victim.rasterize_boxes(patch_boxes), goal)

    def __call__(
        self, victim: VictimModel, batch: ImageBatch, patch_boxes: tf.Tensor | None = None
    ) -> PatchedImages:
        return self.generate(victim, self.build_request(victim, batch, patch_boxes))


@dataclass(frozen=True)
class BoundPatchAttack:
    """A patch attack and its victim, as the evaluator takes them."""

    attack: PatchAttack
    victim: VictimModel

    @property
    def name(self) -> str:
        return self.attack.name

    def perturb(self, batch: ImageBatch) -> AttackResult[PatchedBatch]:
        images, patch_mask, stalled = self.attack(self.victim, batch)
        patched_batch = PatchedBatch(batch._replace(images=images), np.asarray(patch_mask))
        return AttackResult(patched_batch, None if stalled is None else np.asarray(stalled))
