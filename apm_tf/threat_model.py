"""Threat models: where the patches go (APM, section 4, "Settings")."""

import re
from dataclasses import dataclass, replace

import tensorflow as tf

from advdet.data.batching import ImageBatch
from advdet.errors import UserError
from advdet.structures.boxes import compute_centers, compute_sizes
from advdet.utils.stateless_random import fold_in, sample_uniform
from apm_tf.config import ThreatConfig

DEFAULT_SIZES = {"per_object": 0.8, "per_image": 80 / 416}
DEFAULT_PLACEMENTS = {"per_object": "centre", "per_image": "random"}


@dataclass(frozen=True)
class ThreatModel:
    """The size, position and number of the patches.

    Attributes:
        kind: `per_object` puts patches in each ground-truth box, and `per_image` in the image.
        size: The patch's side, as a fraction of the shorter side of the box or the network input.
        in_pixels: `size` is in pixels of the network input instead.
        place: `centre`, `random` or `bottom`.
        aspect: Height over width, at equal area.
        count: Patches in each box or image.
    """

    kind: str = "per_object"
    size: float = 0.8
    in_pixels: bool = False
    place: str = "centre"
    aspect: float = 1.0
    count: int = 1

    @staticmethod
    def from_options(
        kind: str,
        size: str | None = None,
        place: str | None = None,
        aspect: float = 1.0,
        count: int = 1,
    ) -> ThreatModel:
        """Build from the flags' values. `size` is a fraction such as "0.8", or such as "80px".

        Raises:
            UserError: `size` is neither.
        """
        value, in_pixels = DEFAULT_SIZES[kind], False
        if size is not None:
            match = re.fullmatch(r"(\d*\.?\d+)\s*(px)?", size.strip().lower())
            value, in_pixels = (float(match[1]), bool(match[2])) if match else (0, False)
            if value <= 0 or (value > 1 and not in_pixels):
                raise UserError(
                    f"--patch_size={size} must be a fraction in (0, 1], such as 0.8, "
                    "or pixels, such as 80px."
                )
        place = place or (DEFAULT_PLACEMENTS[kind] if count == 1 else "random")
        return ThreatModel(kind, value, in_pixels, place, aspect, count)

    @staticmethod
    def from_config(config: ThreatConfig) -> ThreatModel:
        return ThreatModel.from_options(
            config.threat,
            config.patch_size,
            config.patch_place,
            config.patch_aspect,
            config.patch_count,
        )

    def __str__(self) -> str:
        """The record's `threat`: the kind, and each field that differs from its default."""
        default = ThreatModel.from_options(self.kind)
        size = f"{self.size:g}px" if self.in_pixels else f"{self.size:g}"
        changes = [f"size={size}"] if (self.size, self.in_pixels) != (default.size, False) else []
        for name in ("place", "aspect", "count"):
            if getattr(self, name) != getattr(default, name):
                changes.append(f"{name}={getattr(self, name)}")
        return ":".join([self.kind, *changes])

    def compute_patch_boxes(self, batch: ImageBatch) -> tf.Tensor:
        """Return int32 xyxy [B, P, 4], clipped to each image. An absent patch has no area."""
        region = tf.cast(batch.valid_region, tf.float32)[:, None]
        if self.kind == "per_object":
            parents, is_present = batch.ground_truth.xyxy, batch.ground_truth.valid
            short_side = tf.reduce_min(compute_sizes(parents), -1, keepdims=True)
        else:
            parents, is_present = region, tf.ones_like(region[..., 0], tf.bool)
            short_side = tf.ones_like(region[..., :1]) * min(batch.images.shape[1:3])
        parents, is_present, short_side = (
            tf.repeat(x, self.count, 1) for x in (parents, is_present, short_side)
        )
        side = self.size * (tf.ones_like(short_side) if self.in_pixels else short_side)
        size = tf.maximum(tf.round(side * [self.aspect**-0.5, self.aspect**0.5]), 1)
        # The position within the parent box: -0.5 to 0.5 of the free space in x and y.
        if self.place == "random":
            keys = fold_in(batch.random_keys, "place")
            position = sample_uniform(keys, [tf.shape(parents)[1], 2]) - 0.5
        else:
            position = tf.constant([0.0, 0.5 if self.place == "bottom" else 0.0])
        free_space = tf.maximum(compute_sizes(parents) - size, 0)
        corner = tf.round(compute_centers(parents) - size / 2 + position * free_space)
        low, high = tf.tile(region[..., :2], [1, 1, 2]), tf.tile(region[..., 2:], [1, 1, 2])
        clipped = tf.minimum(tf.maximum(tf.concat([corner, corner + size], -1), low), high)
        return tf.cast(tf.where(is_present[..., None], clipped, 0), tf.int32)

    def scale_size(self, factors: tf.Tensor) -> ThreatModel:
        """Return a model with a patch size for each image: `factors` [B] times this one."""
        return replace(self, size=self.size * factors[:, None, None])

    def convert_for_crops(self, image_size: tuple[int, int]) -> ThreatModel:
        """Return the same patches for crops of an input of `image_size` (height, width)."""
        if self.kind == "per_object" or self.in_pixels:
            return self
        return replace(self, size=self.size * min(image_size), in_pixels=True)

    def estimate_patch_span(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Estimate the height and width of the box around all the patches of one image."""
        height, width = image_size
        if self.kind == "per_image" and self.count == 1:
            side = self.size if self.in_pixels else self.size * min(image_size)
            return round(side * self.aspect**0.5), round(side * self.aspect**-0.5)
        return height // 4, width // 2
