"""Inpainting of masked pixels, computed from the kept pixels only."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from advdet.nn.graph_model import GraphModel
from advdet.nn.ops import upsample_nearest

CELL_SIZE = 4  # the side, in pixels, of a block that has one color before smoothing
DISTANCE_EXPONENT = 4  # a kept cell's weight decreases with this power of its distance


def expand_to_cells(patch_mask: tf.Tensor) -> tf.Tensor:
    """Extend a bool mask [B, H, W, 1] to every cell that it overlaps."""
    cells = tf.nn.max_pool2d(tf.cast(patch_mask, tf.float32), CELL_SIZE, CELL_SIZE, "VALID")
    return tf.ensure_shape(upsample_nearest(cells, CELL_SIZE) > 0, patch_mask.shape)


def interpolate_cells(colors: tf.Tensor, keep_mask: tf.Tensor) -> tf.Tensor:
    """Replace masked cells by inverse-distance weighting, mostly along their row and column.

    Args:
        colors: The cells' colors [B, h, w, 3].
        keep_mask: [B, h, w, 1]: 1 for a kept cell, 0 for a masked one.

    Returns:
        Colors [B, h, w, 3]. They are black if no cell is kept.
    """
    weighted = tf.concat([colors * keep_mask, keep_mask], -1)
    y_weights, x_weights = map(_compute_distance_weights, keep_mask.shape[1:3])
    sums = tf.einsum("xj,byjc->byxc", x_weights, tf.einsum("yi,bijc->byjc", y_weights, weighted))
    color_sum, weight_sum = tf.split(sums, [3, 1], -1)
    return tf.where(keep_mask > 0, colors, tf.math.divide_no_nan(color_sum, weight_sum))


@dataclass(frozen=True, eq=False)
class Inpainter:
    """Interpolates the colors of masked cells, and corrects them with a small network."""

    network: GraphModel

    def __call__(self, images: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Compute replacement pixels. A cell that has any masked pixel is not read.

        Args:
            images: [B, H, W, 3] in 0..1.
            mask: [B, H, W, 1]: 1 for a kept pixel, 0 for a masked one.

        Returns:
            Smooth images [B, H, W, 3] in 0..1, for use where `mask` is 0.
        """
        keep_mask = tf.cast(_average_cells(mask) == 1, tf.float32)
        colors = interpolate_cells(_average_cells(images), keep_mask)
        (correction,) = self.network(tf.concat([2 * colors - 1, 1 - keep_mask], -1))
        corrected = tf.clip_by_value(colors + (1 - keep_mask) * correction, 0, 1)
        return tf.image.resize(corrected, images.shape[1:3])


def _average_cells(maps: tf.Tensor) -> tf.Tensor:
    return tf.nn.avg_pool2d(maps, CELL_SIZE, CELL_SIZE, "VALID")


def _compute_distance_weights(cell_count: int) -> np.ndarray:
    """Return the weights [cell_count, cell_count] between the cells along one axis."""
    distance = np.abs(np.arange(cell_count)[:, None] - np.arange(cell_count))
    return ((1 + 2.0 * distance) ** -DISTANCE_EXPONENT).astype(np.float32)
