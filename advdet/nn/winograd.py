"""3 x 3 convolution with fewer multiplications (Lavin and Gray, 2016), for wide layers on a CPU.

Each tile of m x m outputs is A' [(G g G') * (B' d B)] A, for the kernel g and the (m + 2) x (m + 2)
inputs d. That takes (m + 2)^2 products for each pair of channels, instead of 9 m^2.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.runtime.gradients import custom_gradient

_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)  # and infinity; these minimize the rounding error


class _WinogradTransforms(NamedTuple):
    """Kronecker squares, which act on a flattened tile."""

    inputs: np.ndarray  # B'
    kernel: np.ndarray  # G
    outputs: np.ndarray  # A'


@cache
def _build_transforms(tile_size: int) -> _WinogradTransforms:
    def build_evaluation_matrix(term_count: int) -> np.ndarray:
        finite = np.vander(_INTERPOLATION_POINTS[: tile_size + 1], term_count, increasing=True)
        return np.vstack([finite, np.eye(term_count)[-1]])

    matrices = (
        np.linalg.inv(build_evaluation_matrix(tile_size + 2)).T,
        build_evaluation_matrix(3),
        build_evaluation_matrix(tile_size).T,
    )
    return _WinogradTransforms(*(np.kron(matrix, matrix).astype(np.float32) for matrix in matrices))


class WinogradPlan(NamedTuple):
    """How a layer's products are divided into matrix multiplications."""

    tile_size: int  # m
    block_size: int  # filters per multiplication
    group_count: int = 1  # independent operations, which share the (m + 2)^2 cells of a tile


def select_plan(channels: int, filters: int, thread_count: int) -> WinogradPlan | None:
    """Return the fastest plan for a layer, or `None` for direct convolution.

    Larger tiles save more products, but enlarge the kernel, which must stream from memory.
    """
    for min_channel_pairs, tile_size in (512 * 1024, 2), (256 * 512, 3), (128 * 256, 4):
        if channels * filters < min_channel_pairs:
            continue
        if thread_count == 1:  # a product with wider rows takes up to 1.5 times as long
            return WinogradPlan(tile_size, 128)
        # A batched product is slower on several threads than on one. These blocks are so small
        # that TensorFlow gives each one thread, and the groups then run side by side.
        return WinogradPlan(tile_size, 64, min(thread_count, 8)) if tile_size > 2 else None
    return None


class WinogradKernel:
    """A frozen kernel [3, 3, C, K], transformed and divided as `plan` says."""

    def __init__(self, kernel: tf.Tensor, plan: WinogradPlan) -> None:
        self._block_size, flat = plan.block_size, tf.reshape(kernel, [9, -1])
        self._transformed = [
            self._split_filters(tf.reshape(tf.matmul(rows, flat), [-1, *kernel.shape[2:]]))
            for rows in np.array_split(_build_transforms(plan.tile_size).kernel, plan.group_count)
        ]

    @cached_property
    def _transposed(self) -> list[tf.Tensor]:
        """A copy, since a product with `transpose_b` takes up to three times as long."""

        def transpose_group(group: tf.Tensor) -> tf.Tensor:
            cell_count, _, channels, _ = group.shape
            transposed = tf.transpose(group, [0, 1, 3, 2])
            return self._split_filters(tf.reshape(transposed, [cell_count, -1, channels]))

        with tf.init_scope():
            return list(map(transpose_group, self._transformed))

    def _split_filters(self, kernel: tf.Tensor) -> tf.Tensor:
        """Rearrange [cells, C, K] as [cells, K / block size, C, block size]."""
        filters = kernel.shape[-1]
        block_size = filters if filters % self._block_size else self._block_size
        return tf.transpose(tf.reshape(kernel, [*kernel.shape[:2], -1, block_size]), [0, 2, 1, 3])

    def convolve(self, x: tf.Tensor) -> tf.Tensor:
        """Compute `tf.nn.conv2d` of `x` [B, H, W, C] at stride 1 with SAME padding."""

        def compute_gradient(upstream: tf.Tensor) -> tf.Tensor:
            # The adjoint has a flipped kernel, which equals flipping the input and the output.
            flipped = _convolve_tiles(tf.reverse(upstream, [1, 2]), self._transposed)
            return tf.reverse(flipped, [1, 2])

        @custom_gradient
        def convolve_input(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return _convolve_tiles(x, self._transformed), compute_gradient

        return convolve_input(x)


def _convolve_tiles(x: tf.Tensor, kernel_groups: Sequence[tf.Tensor]) -> tf.Tensor:
    _, block_count, channels, block_size = kernel_groups[0].shape
    cell_count = sum(group.shape[0] for group in kernel_groups)
    input_tile_size = math.isqrt(cell_count)
    tile_size = input_tile_size - 2
    transforms = _build_transforms(tile_size)
    batch_size, height, width, _ = tf.unstack(tf.shape(x), 4)
    tile_rows, tile_columns = -(-height // tile_size), -(-width // tile_size)
    padded_height, padded_width = tile_rows * tile_size + 2, tile_columns * tile_size + 2
    padded = tf.pad(
        x, [[0, 0], [1, padded_height - height - 1], [1, padded_width - width - 1], [0, 0]]
    )

    def build_flat_indices(*axes: tf.Tensor) -> tf.Tensor:
        """Return every sum of one offset from each axis, flattened."""
        total = axes[0]
        for axis in axes[1:]:
            total = total[..., None] + axis
        return tf.reshape(total, [-1])

    batch_indices, y_indices, x_indices = tf.range(batch_size), tf.range(height), tf.range(width)
    input_indices = build_flat_indices(
        tf.range(input_tile_size) * padded_width,
        tf.range(input_tile_size),
        batch_indices * (padded_height * padded_width),
        tf.range(tile_rows) * (tile_size * padded_width),
        tf.range(tile_columns) * tile_size,
    )
    tile_count = batch_size * tile_rows * tile_columns
    cell_stride = block_count * tile_count
    output_indices = build_flat_indices(
        batch_indices * (tile_rows * tile_columns),
        y_indices % tile_size * (tile_size * cell_stride) + y_indices // tile_size * tile_columns,
        x_indices % tile_size * cell_stride + x_indices // tile_size,
        tf.range(block_count) * tile_count,
    )
    inputs = tf.reshape(
        tf.gather(tf.reshape(padded, [-1, channels]), input_indices), [cell_count, -1]
    )
    partial_outputs = []
    all_cells = np.array_split(np.arange(cell_count), len(kernel_groups))
    for cells, kernel in zip(all_cells, kernel_groups, strict=True):
        transformed = tf.matmul(transforms.inputs[cells], inputs)
        products = tf.reshape(transformed, [len(cells), 1, -1, channels]) @ kernel
        flat_products = tf.reshape(products, [len(cells), -1])
        partial_outputs.append(tf.matmul(transforms.outputs[:, cells], flat_products))
    outputs = tf.add_n(partial_outputs)
    reordered = tf.gather(tf.reshape(outputs, [-1, block_size]), output_indices)
    return tf.reshape(reordered, [batch_size, height, width, block_count * block_size])
