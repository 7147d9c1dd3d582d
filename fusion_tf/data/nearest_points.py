"""The exact search for the point that is nearest to each pixel's center.

On a CPU it is a k-d tree. On an accelerator it is TensorFlow operations that XLA compiles, so that
an attack step does not wait for the host. The two may differ where two points are equally near.
"""

import math
from functools import lru_cache

import numpy as np
import tensorflow as tf
from pykdtree.kdtree import KDTree

from advdet.runtime.compilation import get_trace_options

COARSEST_ROW_STRIDE = 16  # a power of two
TILE_SIDE = 16  # pixels
BLOCK_SIZE = 64  # points
STRIP_WIDTH = 32  # pixels


def find_nearest_points(
    x: tf.Tensor,
    y: tf.Tensor,
    valid: tf.Tensor,
    valid_region: tf.Tensor,
    image_size: tuple[int, int],
) -> tf.Tensor:
    """Find each pixel's nearest point, among the valid points in `valid_region`.

    Args:
        x: [B, N] float32 pixels.
        y: [B, N] float32 pixels.
        valid: [B, N] bool.
        valid_region: [B, 4] int32 xyxy.
        image_size: H and W.

    Returns:
        [B, H, W] one-based indices into the batch's flattened points. The index is 0 outside
        `valid_region`, and in a frame without such a point.
    """
    x, y = tf.stop_gradient(x), tf.stop_gradient(y)
    left, top, right, bottom = tf.split(tf.cast(valid_region, tf.float32), 4, 1)
    is_visible = valid & (x >= left) & (x < right) & (y >= top) & (y < bottom)
    if get_trace_options().on_accelerator:
        # A power of two, because XLA recompiles for each shape.
        sizes = tf.constant(BLOCK_SIZE << np.arange(20), tf.int32)
        padding = (
            tf.reduce_min(tf.where(sizes >= tf.shape(x)[1], sizes, sizes[-1])) - tf.shape(x)[1]
        )
        padded = (tf.pad(values, [[0, 0], [0, padding]]) for values in (x, y, is_visible))
        indices = search_in_graph(*padded, tf.convert_to_tensor(valid_region), tuple(image_size))
    else:
        inputs = [x, y, is_visible, valid_region, image_size]
        indices = tf.numpy_function(_search_kd_trees, inputs, tf.int32, stateful=False)
    indices = tf.ensure_shape(indices, [None, *image_size])
    first_indices = 1 + tf.range(tf.shape(x)[0]) * tf.shape(x)[1]
    return tf.where(indices >= 0, indices + first_indices[:, None, None], 0)


def _search_kd_trees(
    x: np.ndarray, y: np.ndarray, is_visible: np.ndarray, valid_region: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """Return [B, H, W] indices into each frame's points, or -1."""
    indices = np.full((len(x), *size), -1, np.int32)
    for row, (left, top, right, bottom) in enumerate(valid_region.tolist()):
        if len(visible := np.flatnonzero(is_visible[row])):
            tree = KDTree(np.stack([x[row, visible], y[row, visible]], -1))
            centers = _compute_pixel_centers(left, top, right, bottom)
            indices[row, top:bottom, left:right] = visible[_query_rows(tree, centers)]
    return indices


@lru_cache(8)
def _compute_pixel_centers(left: int, top: int, right: int, bottom: int) -> np.ndarray:
    """Return [h, w] complex64: one element for x and y, which NumPy indexes faster than a pair."""
    return (np.arange(left, right) + 0.5 + 1j * (np.arange(top, bottom)[:, None] + 0.5)).astype("F")


def _query_rows(tree: KDTree, centers: np.ndarray) -> np.ndarray:
    """Return the nearest point [h, w] of `centers`, from coarse rows to fine ones.

    A Voronoi cell is convex, so a pixel between two with the same nearest point needs no query.
    """

    def query_tree(queries: np.ndarray) -> np.ndarray:
        _, nearest = tree.query(queries.view("f").reshape(-1, 2), sqr_dists=True)
        return nearest.reshape(queries.shape)

    nearest, last_row = np.empty(centers.shape, np.uint32), len(centers) - 1
    stride = COARSEST_ROW_STRIDE
    rows = np.append(np.arange(0, last_row, stride), last_row)
    nearest[rows] = query_tree(centers[rows])
    while stride := stride // 2:
        rows = np.arange(stride, last_row, 2 * stride)
        values = nearest[rows - stride]
        if (is_unknown := values != nearest[np.minimum(rows + stride, last_row)]).any():
            values[is_unknown] = query_tree(centers[rows][is_unknown])
        nearest[rows] = values
    return nearest


@tf.function(jit_compile=True, autograph=False)
def search_in_graph(
    x: tf.Tensor,
    y: tf.Tensor,
    is_visible: tf.Tensor,
    valid_region: tf.Tensor,
    image_size: tuple[int, int],
) -> tf.Tensor:
    """Return what `_search_kd_trees` does. N must be a multiple of `BLOCK_SIZE`.

    Frames are searched in turn, so the temporary memory does not grow with the batch.
    """
    return tf.map_fn(
        lambda frame: _search_frame(image_size, *frame),
        (x, y, is_visible, valid_region),
        fn_output_signature=tf.TensorSpec(image_size, tf.int32),
        parallel_iterations=1,
    )


def _search_frame(
    image_size: tuple[int, int],
    x: tf.Tensor,
    y: tf.Tensor,
    is_visible: tf.Tensor,
    valid_region: tf.Tensor,
) -> tf.Tensor:
    """Branch and bound over T tiles of P pixels, and K blocks of S points.

    In each iteration, every tile compares its pixels with the points of the unvisited block whose
    bounding box is nearest. The loop ends when no such box is nearer than a pixel's best point.
    The largest tensors are [T, P, S] and [T, K].
    """
    height, width = image_size
    # Up one vertical strip and down the next, so that consecutive points are close.
    strip = x // STRIP_WIDTH
    keys = strip * height + tf.where(strip % 2 == 0, y, height - y)
    order = tf.argsort(tf.where(is_visible, keys, math.inf), stable=True)
    block_indices = tf.reshape(order, [-1, BLOCK_SIZE])
    block_x, block_y = (tf.gather(tf.where(is_visible, v, math.inf), block_indices) for v in (x, y))

    row_count, column_count = (-(-side // TILE_SIDE) for side in image_size)
    rows, columns = tf.meshgrid(tf.range(row_count), tf.range(column_count), indexing="ij")
    offsets = tf.range(TILE_SIDE**2)
    pixel_x, pixel_y = (
        tf.cast(tf.reshape(tiles, [-1, 1]) * TILE_SIDE + tile_offsets, tf.float32) + 0.5
        for tiles, tile_offsets in ((columns, offsets % TILE_SIDE), (rows, offsets // TILE_SIDE))
    )

    def visit_blocks(
        lower_bounds: tf.Tensor, distances: tf.Tensor, nearest: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        blocks = tf.argmin(lower_bounds, 1, tf.int32)  # [T]
        dx = pixel_x[..., None] - tf.gather(block_x, blocks)[:, None]
        dy = pixel_y[..., None] - tf.gather(block_y, blocks)[:, None]
        pair_distances = dx * dx + dy * dy
        positions = blocks[:, None] * BLOCK_SIZE + tf.argmin(pair_distances, 2, tf.int32)
        block_distances = tf.reduce_min(pair_distances, 2)
        is_visited = tf.range(tf.shape(lower_bounds)[1]) == blocks[:, None]
        return (
            tf.where(is_visited, math.inf, lower_bounds),
            tf.minimum(distances, block_distances),
            tf.where(block_distances < distances, tf.gather(order, positions), nearest),
        )

    def has_nearer_block(lower_bounds: tf.Tensor, distances: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.reduce_min(lower_bounds, 1) < tf.reduce_max(distances, 1))

    # All distances are squared. No point can improve on a distance of 0.
    left, top, right, bottom = tf.unstack(tf.cast(valid_region, tf.float32), 4)
    is_searched = (pixel_x > left) & (pixel_x < right) & (pixel_y > top) & (pixel_y < bottom)
    initial_state = (
        _compute_gaps(pixel_x, block_x) ** 2 + _compute_gaps(pixel_y, block_y) ** 2,
        tf.where(is_searched, math.inf, 0.0),
        tf.fill(tf.shape(is_searched), -1),
    )
    *_, nearest = tf.while_loop(has_nearer_block, visit_blocks, initial_state)
    tiles = tf.reshape(nearest, [row_count, column_count, TILE_SIDE, TILE_SIDE])
    padded = tf.reshape(tf.transpose(tiles, [0, 2, 1, 3]), [row_count * TILE_SIDE, -1])
    return padded[:height, :width]


def _compute_gaps(pixels: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Return the distances [T, K] along one axis between tiles [T, P] and blocks [K, S].

    Hidden points are infinite, and so is the distance to a block that has no others.
    """
    block_starts = tf.reduce_min(points, 1)
    block_ends = tf.reduce_max(tf.where(points < math.inf, points, -math.inf), 1)
    return tf.nn.relu(tf.maximum(block_starts - pixels[:, -1:], pixels[:, :1] - block_ends))
