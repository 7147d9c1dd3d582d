"""AVOD's bird's-eye-view (BEV) map, with exact values and an optional smoothed gradient."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.nn.ops import keep_gradient_only
from fusion_tf.data.depth_maps import project_points
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.avod.box3d_ops import compute_height
from fusion_tf.models.avod.config import AvodConfig

Y_RANGE = (-5.0, 3.0)  # meters
MIN_HEIGHT = -0.2  # meters above the ground, at which the lowest slice starts
SLICE_HEIGHT = 0.5  # meters
SLICE_COUNT = 5
DENSITY_LOG_BASE = 16  # the density of a cell with N points is min(ln(N + 1) / ln 16, 1)
OBSTACLE_HEIGHT_RANGE = (0.2, 2.0)  # meters; an anchor is occupied if it has a point in this range
SMOOTHING_WIDTH = 0.25  # slices, over which the smooth map fades a point out of a slice

type _Shape = tuple[tf.Tensor, int, int]  # batch size, row count, column count


class BevMap(NamedTuple):
    """A batch of BEV maps."""

    features: tf.Tensor  # [B, rows, columns, 6]: slice heights and density; row 0 is the farthest
    occupied: tf.Tensor  # [B, A] bool: the anchors that contain an obstacle


class _BevPoints(NamedTuple):
    """The N points of a batch that are inside both the image and the map, in grid units."""

    batch_index: tf.Tensor  # [N] int32
    x: tf.Tensor  # [N] cells to the right of the optical axis
    z: tf.Tensor  # [N] cells forward
    height: tf.Tensor  # [N] slices above `MIN_HEIGHT`


def render_bev(
    config: AvodConfig,
    frames: FrameBatch,
    point_offsets: tf.Tensor | None,
    smooth_weight: float | tf.Tensor | None,
) -> BevMap:
    """Render the BEV maps of a batch.

    Args:
        config: Sets the grid and the anchors.
        frames: With ground planes.
        point_offsets: [B, N, 3] in meters. The features are differentiable in it.
        smooth_weight: The exact gradient reaches only the height of each slice's highest point.
            This is the fraction, in [0, 1], of the gradient that comes instead from a map that
            distributes each point over neighboring cells. It does not change the values.
    """
    points = _select_points(config, frames, point_offsets)
    shape = (tf.shape(frames.valid_region)[0], *config.bev_shape)
    cell_indices = _compute_cell_indices(
        points.batch_index, tf.floor(points.x), tf.floor(points.z), shape
    )
    slice_indices = tf.floor(points.height)
    is_in_slices = tf.cast((slice_indices >= 0) & (slice_indices < SLICE_COUNT), tf.float32)
    heights = tf.cast(points.height - slice_indices, tf.float32)
    features = _compute_features(cell_indices, slice_indices, heights, is_in_slices, shape)
    if smooth_weight is not None:
        smooth_features = _compute_smooth_features(points, shape)
        blended = features + tf.minimum(smooth_weight, 1.0) * (smooth_features - features)
        features = tf.stop_gradient(features) + keep_gradient_only(blended)
    low, high = ((height - MIN_HEIGHT) / SLICE_HEIGHT for height in OBSTACLE_HEIGHT_RANGE)
    is_obstacle = tf.cast((points.height > low) & (points.height < high), tf.int32)
    obstacle_counts = _sum_per_cell(is_obstacle, cell_indices, shape)
    return BevMap(features, _find_occupied_anchors(config, obstacle_counts))


def _select_points(
    config: AvodConfig, frames: FrameBatch, point_offsets: tf.Tensor | None
) -> _BevPoints:
    """Convert to grid units in float64, so that a point near a boundary gets the right cell."""
    pixel_x, pixel_y, _, keep_mask = project_points(frames.point_clouds, point_offsets)
    left, top, right, bottom = tf.split(tf.cast(frames.valid_region, tf.float32), 4, -1)
    keep_mask &= (pixel_x >= left) & (pixel_x < right) & (pixel_y >= top) & (pixel_y < bottom)
    points = frames.point_clouds.points
    if point_offsets is not None:
        points = points + point_offsets
    to_camera = tf.convert_to_tensor(frames.geometry.to_camera)[:, :3]
    rotated = tf.matmul(tf.cast(points, tf.float64), to_camera[..., :3], transpose_b=True)
    x, y, z = tf.unstack(rotated + to_camera[:, None, :, 3], 3, -1)
    height = (compute_height(frames.geometry.plane[:, None], x, y, z) - MIN_HEIGHT) / SLICE_HEIGHT
    row_count, column_count = config.bev_shape
    grid_x, grid_z = x / config.cell_size, z / config.cell_size
    keep_mask &= (tf.abs(grid_x) < column_count / 2) & (grid_z > 0) & (grid_z < row_count)
    keep_mask &= (y > Y_RANGE[0]) & (y < Y_RANGE[1])
    indices = tf.where(keep_mask)
    coordinates = tf.gather_nd(tf.stack([grid_x, grid_z, height], -1), indices)
    return _BevPoints(tf.cast(indices[:, 0], tf.int32), *tf.unstack(coordinates, 3, -1))


def _compute_cell_indices(
    batch_index: tf.Tensor, x: tf.Tensor, z: tf.Tensor, shape: _Shape
) -> tf.Tensor:
    """Return indices into the batch's flattened cells for integral `x` and `z`; -1 is outside."""
    _, row_count, column_count = shape
    row, column = row_count - 1 - tf.cast(z, tf.int32), tf.cast(x, tf.int32) + column_count // 2
    is_inside = (row >= 0) & (row < row_count) & (column >= 0) & (column < column_count)
    return tf.where(is_inside, (batch_index * row_count + row) * column_count + column, -1)


def _sum_per_cell(values: tf.Tensor, cell_indices: tf.Tensor, shape: _Shape) -> tf.Tensor:
    return tf.reshape(tf.math.unsorted_segment_sum(values, cell_indices, math.prod(shape)), shape)


def _compute_features(
    cell_indices: tf.Tensor,
    slice_indices: tf.Tensor,
    heights: tf.Tensor,
    point_weights: tf.Tensor,
    shape: _Shape,
) -> tf.Tensor:
    """Return the maximum of `heights` per cell and slice, and the density of `point_weights`."""
    is_inside = (cell_indices >= 0) & (slice_indices >= 0) & (slice_indices < SLICE_COUNT)
    voxels = tf.where(is_inside, cell_indices * SLICE_COUNT + tf.cast(slice_indices, tf.int32), -1)
    # The maximum of an empty segment is the lowest float, which ReLU maps to 0.
    max_heights = tf.nn.relu(
        tf.math.unsorted_segment_max(heights, voxels, math.prod(shape) * SLICE_COUNT)
    )
    point_counts = _sum_per_cell(point_weights, cell_indices, shape)
    density = tf.math.log1p(point_counts) / math.log(DENSITY_LOG_BASE)
    return tf.concat(
        [tf.reshape(max_heights, [*shape, SLICE_COUNT]), tf.minimum(density, 1)[..., None]], -1
    )


def _compute_smooth_features(points: _BevPoints, shape: _Shape) -> tf.Tensor:
    """Distribute each point bilinearly over four cells, and fade it out of the slice below it."""
    x, z, height = (tf.cast(values, tf.float32) for values in points[1:])
    weights, neighbors = 1.0, []
    for values, offsets in (x, (0.0, 1, 0, 1)), (z, (0.0, 0, 1, 1)):
        neighbors.append(tf.floor(values - 0.5) + tf.constant(offsets)[:, None])  # [4, N]
        weights *= 1 - tf.abs(values - 0.5 - neighbors[-1])
    cell_indices = _compute_cell_indices(points.batch_index, neighbors[0], neighbors[1], shape)

    def compute_fraction_below(boundary: float | tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(0.5 + (boundary - height) / SMOOTHING_WIDTH, 0, 1)

    slice_indices = tf.floor(height) - tf.constant([0.0, 1.0])[:, None, None]  # [2, 1, N]
    heights = (
        weights * tf.minimum(height - slice_indices, 1) * compute_fraction_below(slice_indices + 1)
    )
    point_weights = weights * (compute_fraction_below(SLICE_COUNT) - compute_fraction_below(0))
    return _compute_features(cell_indices, slice_indices, heights, point_weights, shape)


def _find_occupied_anchors(config: AvodConfig, obstacle_counts: tf.Tensor) -> tf.Tensor:
    """Return [B, A] bool, from a summed-area table of `obstacle_counts` [B, rows, columns]."""
    row_count, column_count = config.bev_shape
    table = tf.pad(tf.cumsum(tf.cumsum(obstacle_counts[:, ::-1], 1), 2), [[0, 0], [1, 0], [1, 0]])
    table = tf.reshape(table, [-1, (row_count + 1) * (column_count + 1)])
    x, z, dx, _, dz = config.anchors.T / config.cell_size
    (left, right), (near, far) = (
        np.clip([np.floor(center - size / 2), np.ceil(center + size / 2)], 0, end).astype(np.int32)
        for center, size, end in ((x + column_count // 2, dx, column_count), (z, dz, row_count))
    )

    def get_sum(row: np.ndarray, column: np.ndarray) -> tf.Tensor:
        return tf.gather(table, row * (column_count + 1) + column, axis=1)

    return get_sum(far, right) - get_sum(far, left) > get_sum(near, right) - get_sum(near, left)
