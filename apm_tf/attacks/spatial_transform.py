"""A patch attack that warps the patch's own pixels (after Xiao et al., 2018).

The patch keeps the texture of a natural image.
"""

from collections.abc import Callable

import tensorflow as tf

from advdet.attacks.pgd import OptimizationResult, StepSizeSchedule, minimize_with_pgd
from advdet.nn.ops import tile_to_rgb
from apm_tf.attacks.image_ops import (
    GaussianBlur,
    convert_from_luma_chroma,
    quantize_straight_through,
)

WARP_PLANE_COUNT = 5  # the offsets of luma and two chroma, and the flow in y and x
FLOW_SIGMA_FACTOR = 3.0  # the flow's sigma relative to the luma's


def sample_bilinear(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Interpolate images bilinearly, differentiably in both the images and the coordinates.

    Args:
        images: [B, H, W, 3].
        rows: [B, h, w] in pixels, with pixel centers at integers. Clamped to the image.
        columns: [B, h, w], likewise.

    Returns:
        [B, h, w, 3].
    """
    batch_size, height, width, _ = tf.unstack(tf.shape(images), 4)

    def list_neighbors(
        coordinates: tf.Tensor, length: tf.Tensor
    ) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Return the index and the weight of the two nearest pixels on one axis."""
        floor = tf.stop_gradient(tf.floor(coordinates))
        fraction, floor_index = (coordinates - floor)[..., None], tf.cast(floor, tf.int32)
        return [
            (tf.clip_by_value(floor_index + offset, 0, length - 1), weight)
            for offset, weight in enumerate((1 - fraction, fraction))
        ]

    pixels, row_offsets = tf.reshape(images, [-1, 3]), tf.range(batch_size)[:, None, None] * height
    return tf.add_n(
        [
            tf.gather(pixels, (row_offsets + row) * width + column) * (row_weight * column_weight)
            for row, row_weight in list_neighbors(rows, height)
            for column, column_weight in list_neighbors(columns, width)
        ]
    )


def optimize_warp(
    loss_fn: Callable[[tf.Tensor], tf.Tensor],
    initial_images: tf.Tensor,
    patch_mask: tf.Tensor,
    schedule: StepSizeSchedule,
    blur: float | tf.Tensor,
    flow_scale: float | tf.Tensor,
    initial_offsets: tf.Tensor,
) -> tuple[OptimizationResult, tf.Tensor]:
    """Minimize a loss by PGD on a smooth flow field and a smooth color offset.

    Args:
        loss_fn: Maps images [B, H, W, 3] to losses [B].
        initial_images: [B, H, W, 3] in [0, 1].
        patch_mask: [B, H, W, 1] bool, the pixels that may change.
        schedule: The step count, step sizes and momentum.
        blur: The `sigma` of `GaussianBlur`.
        flow_scale: The displacement in pixels for a step of size 1.
        initial_offsets: [B, H, W, `WARP_PLANE_COUNT`]: zeros, or those of an earlier call.

    Returns:
        A result whose `parameters` are the lowest-loss quantized images, and their offsets.
    """
    _, height, width, _ = tf.unstack(tf.shape(initial_images), 4)
    apply_blur = GaussianBlur(blur, (height, width), (FLOW_SIGMA_FACTOR, FLOW_SIGMA_FACTOR))
    rows, columns = (tf.cast(tf.range(length), tf.float32) for length in (height, width))
    plane_mask = tf.cast(tf.transpose(patch_mask, [0, 3, 1, 2]), tf.float32)
    rgb_mask = tile_to_rgb(patch_mask)

    def render_images(planes: tf.Tensor) -> tf.Tensor:
        color_offset, flow_y, flow_x = tf.split(apply_blur(planes), [3, 1, 1], 1)
        warped = sample_bilinear(
            initial_images,
            rows[:, None] + flow_scale * flow_y[:, 0],
            columns + flow_scale * flow_x[:, 0],
        )
        patches = quantize_straight_through(warped + convert_from_luma_chroma(color_offset))
        return tf.ensure_shape(tf.where(rgb_mask, patches, initial_images), initial_images.shape)

    result = minimize_with_pgd(
        lambda planes: loss_fn(render_images(planes)),
        tf.transpose(initial_offsets, [0, 3, 1, 2]),
        lambda planes: planes * plane_mask,
        schedule,
        keep_best=True,
    )
    offsets = tf.transpose(result.parameters, [0, 2, 3, 1])
    return result._replace(parameters=render_images(result.parameters)), offsets
