"""Attacks whose patch does not depend on the attacked image."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import tensorflow as tf
from PIL import Image

from advdet.data.batching import ImageBatch
from advdet.data.image_io import read_image
from advdet.runs.training_images import TrainingImages
from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.base import PatchAttack, PatchedImages, PatchRequest
from apm_tf.attacks.eot import TEXTURE_SIZE, render_printed_patch, sample_eot_parameters
from apm_tf.attacks.initialization import initialize_patches
from apm_tf.attacks.victim import PATCH_BOXES_SPEC, VictimModel

TRAINED_PATCH_FILE = "patch.png"  # in the directory of a `patch` run


class NoAttack(PatchAttack):
    syntax = "clean"

    def __call__(
        self, victim: VictimModel, batch: ImageBatch, patch_boxes: tf.Tensor | None = None
    ) -> PatchedImages:
        return PatchedImages(batch.images, np.zeros((*batch.images.shape[:3], 1), bool))

    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages:
        return self(victim, request.batch)


class NoisePatch(PatchAttack):
    syntax = "noise"
    content: ClassVar[str] = "noise"

    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages:
        return PatchedImages(initialize_patches(self.content, victim, request), request.patch_mask)


class BlackPatch(NoisePatch):
    """What a perfect mask would leave."""

    syntax = "oracle"
    content = "black"


class UniversalPatch(NoisePatch):
    """One patch, optimized on the dataset's first images."""

    syntax = "universal"
    content = "universal"

    @property
    def needs_gradient(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class FilePatch(PatchAttack):
    """An image, stretched over each patch. `path` is its file, if it has one."""

    syntax = "patch:FILE"

    image: Image.Image
    path: Path | None = None

    @classmethod
    def parse(cls, arguments: AttackArguments) -> Self:
        path = Path(arguments.take_path()).expanduser()
        return cls(name=arguments.text, image=read_image(path), path=path)

    def compute_fingerprint(self, image_size: tuple[int, int], class_count: int) -> str:
        return hashlib.sha256(self.image.tobytes()).hexdigest()[:16]

    def get_training_images(self) -> TrainingImages:
        """Those of the `patch` run that wrote the file."""
        if self.path and self.path.name == TRAINED_PATCH_FILE:
            return TrainingImages.from_run(self.path.parent)
        return TrainingImages()

    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages:
        return PatchedImages(initialize_patches(self.image, victim, request), request.patch_mask)


class PrintedPatch(FilePatch):
    """An image under random rotation, scale, lighting and noise, as a camera would see a print."""

    syntax = "print:FILE"

    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages:
        def render_images(texture: tf.Tensor, batch: ImageBatch, boxes: tf.Tensor) -> tf.Tensor:
            return render_printed_patch(texture, batch.images, sample_eot_parameters(batch, boxes))

        texture_spec = tf.TensorSpec([TEXTURE_SIZE, TEXTURE_SIZE, 3])
        signature = texture_spec, victim.batch_signature, PATCH_BOXES_SPEC
        texture = self.image.resize((TEXTURE_SIZE, TEXTURE_SIZE), Image.Resampling.BILINEAR)
        images = victim.get_compiled("print", render_images, *signature)(
            np.asarray(texture) / np.float32(255), request.batch, request.patch_boxes
        )
        return PatchedImages(images, np.any(images != request.batch.images, -1, keepdims=True))
