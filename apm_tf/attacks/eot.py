"""Expectation over transformation for a printed patch (Thys et al., 2019).

The patch is rendered with a random rotation, scale, contrast, brightness and sensor noise.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from advdet.data.batching import ImageBatch
from advdet.structures.boxes import compute_centers, compute_sizes, rasterize_boxes
from advdet.utils.stateless_random import fold_in, sample_uniform
from apm_tf.attacks.image_ops import quantize_straight_through
from apm_tf.attacks.spatial_transform import sample_bilinear

TEXTURE_SIZE = 256  # the side of a square texture in pixels; other shapes have the same area
MIPMAP_LEVEL_COUNT = 6  # each has half the resolution, so that a small patch does not alias
LENGTH_BUCKET_COUNT = 16  # the number of padded lengths K, for each of which XLA compiles again

# Each is sampled uniformly between minus and plus this value.
MAX_ROTATION = math.radians(20)
MAX_SCALE_CHANGE, MAX_CONTRAST_CHANGE, MAX_BRIGHTNESS_CHANGE, MAX_NOISE = 0.2, 0.2, 0.1, 0.1


class EotParameters(NamedTuple):
    """How to render each pixel that a patch covers. The K rows include padding."""

    pixel_index: tf.Tensor  # [K], in the flattened [B, H, W]; B * H * W for padding
    texture_coordinates: tf.Tensor  # [K, 2]: x and y in [0, 1]
    mipmap_level: tf.Tensor  # [K]
    gain: tf.Tensor  # [K, 1]
    offset: tf.Tensor  # [K, 3]


def sample_eot_parameters(batch: ImageBatch, patch_boxes: tf.Tensor) -> EotParameters:
    """Sample a transformation for each patch.

    Args:
        batch: Provides the image size, the valid regions and the random keys.
        patch_boxes: [B, P, 4] in pixels. A later patch occludes an earlier one.
    """
    (height, width), boxes = batch.images.shape[1:3], tf.cast(patch_boxes, tf.float32)
    samples = 2 * sample_uniform(fold_in(batch.random_keys, "print"), [tf.shape(boxes)[1], 4]) - 1
    bounds = [MAX_ROTATION, MAX_SCALE_CHANGE, MAX_CONTRAST_CHANGE, MAX_BRIGHTNESS_CHANGE]
    angle, scale_change, lighting = tf.split(samples * bounds, [1, 1, 2], -1)
    poses = tf.concat(
        [compute_centers(boxes), compute_sizes(boxes) * (1 + scale_change) + 1e-6, angle], -1
    )
    patch_index_map = _rasterize_patch_indices(poses, batch)

    covered_pixels = tf.cast(tf.where(patch_index_map >= 0), tf.int32)
    image_index, row, column = tf.unstack(covered_pixels, 3, 1)
    patch_indices = tf.stack([image_index, tf.gather_nd(patch_index_map, covered_pixels)], 1)
    pixel_poses = tf.gather_nd(poses, patch_indices)
    contrast_change, brightness_change = tf.split(tf.gather_nd(lighting, patch_indices), 2, 1)
    mipmap_level = tf.math.log(TEXTURE_SIZE / tf.reduce_max(pixel_poses[:, 2:4], 1)) / math.log(2)
    noise_images = sample_uniform(fold_in(batch.random_keys, "grain"), [height, width, 3])
    noise = 2 * tf.gather_nd(noise_images, covered_pixels) - 1
    parameters = EotParameters(
        (image_index * height + row) * width + column,
        tf.stack(_transform_to_patch_frame(pixel_poses, column, row), 1) + 0.5,
        tf.clip_by_value(tf.cast(mipmap_level, tf.int32), 0, MIPMAP_LEVEL_COUNT - 1),
        1 + contrast_change,
        brightness_change + MAX_NOISE * noise,
    )
    return _pad_to_bucket(parameters, tf.size(patch_index_map))


def _pad_to_bucket(parameters: EotParameters, pixel_count: tf.Tensor) -> EotParameters:
    """Pad K to a multiple of `pixel_count // LENGTH_BUCKET_COUNT`."""
    bucket_size = tf.maximum(pixel_count // LENGTH_BUCKET_COUNT, 1)
    padding = [0, -tf.size(parameters.pixel_index) % bucket_size]
    return EotParameters(
        tf.pad(parameters.pixel_index, [padding], constant_values=pixel_count),
        *(tf.pad(field, [padding, [0, 0]][: field.shape.rank]) for field in parameters[1:]),
    )


def _transform_to_patch_frame(
    poses: tf.Tensor, column: tf.Tensor, row: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Map pixel indices to coordinates in which the patch spans [-0.5, 0.5] on both axes.

    A pose [..., 5] is the center's x and y, the width and height, and the angle in radians.
    """
    center_x, center_y, width, height, angle = tf.unstack(poses, 5, -1)
    x, y = tf.cast(column, tf.float32) + 0.5 - center_x, tf.cast(row, tf.float32) + 0.5 - center_y
    cos, sin = tf.cos(angle), tf.sin(angle)
    return x * (cos / width) + y * (sin / width), y * (cos / height) - x * (sin / height)


def _rasterize_patch_indices(poses: tf.Tensor, batch: ImageBatch) -> tf.Tensor:
    """Return [B, H, W]: the index of the last of `poses` [B, P, 5] that covers a pixel, or -1."""
    rows, columns = np.ogrid[: batch.images.shape[1], : batch.images.shape[2]]
    is_valid = rasterize_boxes(batch.valid_region[:, None], batch.images.shape[1:3])[..., 0]

    def draw_patch(index: tf.Tensor, index_map: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        u, v = _transform_to_patch_frame(poses[:, index, None, None], columns, rows)
        is_covered = is_valid & (tf.maximum(tf.abs(u), tf.abs(v)) < 0.5)
        return index + 1, tf.ensure_shape(tf.where(is_covered, index, index_map), index_map.shape)

    empty_map = -tf.ones_like(is_valid, tf.int32)
    return tf.while_loop(lambda index, _: index < tf.shape(poses)[1], draw_patch, (0, empty_map))[1]


def resize_bilinear(image: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Resize `image` [h, w, 3] to `size`, a height and a width, with Pillow's bilinear filter.

    The filter is applied as two matrix products, which XLA can compile.
    """
    vertical_matrix, horizontal_matrix = (
        np.asarray(
            Image.fromarray(np.eye(input_length, dtype=np.float32)).resize(
                (input_length, output_length), Image.Resampling.BILINEAR
            )
        )
        for input_length, output_length in zip(image.shape[:2], size, strict=True)
    )
    planes = tf.transpose(image, [2, 0, 1])
    return tf.transpose(vertical_matrix @ planes @ horizontal_matrix.T, [1, 2, 0])


def render_printed_patch(
    texture: tf.Tensor, images: tf.Tensor, parameters: EotParameters
) -> tf.Tensor:
    """Composite a patch onto images, differentiably in `texture`.

    Args:
        texture: The patch [h, w, 3] in [0, 1].
        images: [B, H, W, 3] in [0, 1].
        parameters: The result of `sample_eot_parameters` for these images.

    Returns:
        [B, H, W, 3], with the patch's pixels quantized to 8 bits.
    """
    # The atlas stacks the mipmap levels vertically.
    level_sizes = TEXTURE_SIZE >> np.arange(MIPMAP_LEVEL_COUNT)
    level_tops = np.cumsum(level_sizes) - level_sizes
    levels = [
        tf.pad(resize_bilinear(texture, (size, size)), [[0, 0], [0, TEXTURE_SIZE - size], [0, 0]])
        for size in level_sizes
    ]
    atlas = tf.concat(levels, 0)
    size = tf.gather(level_sizes.astype(np.float32), parameters.mipmap_level)
    top = tf.gather(level_tops.astype(np.float32), parameters.mipmap_level)
    columns, rows = (
        tf.minimum(tf.maximum(coordinate * size - 0.5, 0), size - 1)[None, None]
        for coordinate in tf.unstack(parameters.texture_coordinates, 2, 1)
    )
    colors = sample_bilinear(atlas[None], top + rows, columns)[0, 0]
    colors = tf.clip_by_value(colors * parameters.gain + parameters.offset, 0, 1)

    # An extra pixel receives the updates of the padding rows.
    pixels = tf.pad(tf.reshape(images, [-1, 3]), [[0, 1], [0, 0]])
    pixels = tf.tensor_scatter_nd_update(
        pixels, parameters.pixel_index[:, None], quantize_straight_through(colors)
    )
    return tf.reshape(tf.split(pixels, [-1, 1])[0], [-1, *images.shape[1:]])
