"""A reimplementation of Segment and Complete (Liu et al., 2022), which fits squares to a mask."""

from dataclasses import dataclass, field, replace

import tensorflow as tf

from advdet.data.batching import ImageBatch
from advdet.structures.boxes import compute_sizes
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.threat_model import ThreatModel

EXTRA_SIZE_FRACTIONS = (0.25, 0.5, 0.75)  # of the largest patch's side length
DISTANCE_THRESHOLDS = [1 - 0.9 * 0.7**k for k in range(15)]  # the paper's gamma
KMEANS_ITERATIONS = 5


@dataclass(frozen=True, eq=False)
class SegmentAndComplete(HardMaskDefense):
    """A hard mask per pixel, with shape completion once `bind_threat` has set `patch_sizes`.

    Attributes:
        threat: Gives each image's true patch count and sizes.
        patch_sizes: [B, P] side lengths in pixels; 0 for an absent patch.
    """

    threat: ThreatModel = field(default_factory=ThreatModel)
    patch_sizes: tf.Tensor | None = None

    def bind_threat(self, batch: ImageBatch) -> SegmentAndComplete:
        """Return a copy with the `patch_sizes` of the images of `batch`."""
        box_sizes = compute_sizes(self.threat.compute_patch_boxes(batch))
        return replace(self, patch_sizes=tf.reduce_max(box_sizes, -1))

    def compute_mask(self, logits: tf.Tensor) -> tf.Tensor:
        """Convert logits [B, H, W, 1] to a mask: 1 keeps a pixel, 0 removes it."""
        segmentation = logits[..., 0] < 0
        if self.patch_sizes is not None:
            segmentation = tf.map_fn(
                lambda example: complete_shapes(*example),
                (segmentation, self.patch_sizes),
                fn_output_signature=tf.bool,
            )
        return tf.ensure_shape(tf.cast(~segmentation, tf.float32)[..., None], logits.shape)


def complete_shapes(segmentation: tf.Tensor, patch_sizes: tf.Tensor) -> tf.Tensor:
    """Split a segmentation into one cluster per patch, and add the squares that fit each cluster.

    Args:
        segmentation: Bool [H, W], True for a patch pixel.
        patch_sizes: Int32 [P] side lengths in pixels; 0 for an absent patch.

    Returns:
        Bool [H, W], a superset of `segmentation`.
    """
    patch_sizes = tf.sort(patch_sizes, direction="DESCENDING")
    cluster_count = tf.math.count_nonzero(patch_sizes, dtype=tf.int32)
    cluster_count *= tf.cast(tf.reduce_any(segmentation), tf.int32)
    extra_sizes = tf.round(tf.cast(patch_sizes[0], tf.float32) * EXTRA_SIZE_FRACTIONS)
    square_sizes = tf.maximum(tf.concat([patch_sizes, tf.cast(extra_sizes, tf.int32)], 0), 1)
    cluster_indices = _assign_clusters(segmentation, cluster_count, tf.size(patch_sizes))

    def add_squares(index: tf.Tensor, union: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        squares = fit_squares(segmentation & (cluster_indices == index), square_sizes)
        return index + 1, tf.ensure_shape(union | squares, segmentation.shape)

    return tf.while_loop(lambda index, _: index < cluster_count, add_squares, (0, segmentation))[1]


def fit_squares(segmentation: tf.Tensor, square_sizes: tf.Tensor) -> tf.Tensor:
    """Find the squares below the lowest threshold on the Hamming distance that any square meets.

    Args:
        segmentation: Bool [H, W].
        square_sizes: Int32 [S] side lengths in pixels.

    Returns:
        Bool [H, W], the union of those squares.
    """
    indicator = tf.cast(segmentation, tf.float32)
    areas = tf.cast(square_sizes**2, tf.float32)[:, None, None]
    indicators = tf.broadcast_to(indicator, [tf.size(square_sizes), *segmentation.shape])
    overlaps = _compute_box_sums(indicators, 0 * square_sizes, square_sizes)
    # [S, H, W], indexed by a square's top left corner.
    distances = (areas + tf.reduce_sum(indicator) - 2 * overlaps) / areas
    thresholds = tf.constant(DISTANCE_THRESHOLDS)
    threshold = tf.reduce_min(
        tf.where(thresholds > tf.reduce_min(distances), thresholds, thresholds[-1])
    )
    corners = tf.cast(distances < threshold, tf.float32)
    coverage = _compute_box_sums(corners, 1 - square_sizes, tf.ones_like(square_sizes))
    return tf.reduce_any(coverage > 0, 0)


def _compute_box_sums(
    maps: tf.Tensor, start_offsets: tf.Tensor, end_offsets: tf.Tensor
) -> tf.Tensor:
    """Sum maps [S, H, W] at each pixel over the offsets `start <= dy, dx < end`, each [S]."""
    for _ in range(2):
        cumulative = tf.pad(tf.cumsum(maps, 1), [[0, 0], [1, 0], [0, 0]])
        length = maps.shape[1]
        start_sums, end_sums = (
            tf.gather(
                cumulative,
                tf.clip_by_value(tf.range(length) + offsets[:, None], 0, length),
                batch_dims=1,
            )
            for offsets in (start_offsets, end_offsets)
        )
        maps = tf.transpose(tf.ensure_shape(end_sums - start_sums, maps.shape), [0, 2, 1])
    return maps


def _assign_clusters(
    segmentation: tf.Tensor, cluster_count: tf.Tensor, max_cluster_count: tf.Tensor
) -> tf.Tensor:
    """Return [H, W]: each pixel's nearest k-means center, from a farthest-point initialization."""
    axes = (tf.range(length, dtype=tf.float32) for length in segmentation.shape)
    rows, columns = (tf.reshape(grid, [-1]) for grid in tf.meshgrid(*axes, indexing="ij"))
    indicator = tf.reshape(tf.cast(segmentation, tf.float32), [-1])
    points = tf.stack([rows * indicator, columns * indicator, indicator], 1)
    unused_penalty = tf.where(tf.range(max_cluster_count) < cluster_count, 0.0, 1e12)[:, None]

    def compute_squared_distances(centers: tf.Tensor) -> tf.Tensor:
        return (rows - centers[:, :1]) ** 2 + (columns - centers[:, 1:]) ** 2 + unused_penalty

    def add_center(index: tf.Tensor, centers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        nearest_distances = tf.reduce_min(compute_squared_distances(centers), 0)
        farthest = points[tf.argmax(indicator * nearest_distances), :2]
        return index + 1, tf.where(tf.range(max_cluster_count)[:, None] == index, farthest, centers)

    initial_centers = tf.tile(points[tf.argmax(indicator), :2][None], [max_cluster_count, 1])
    shape_invariants = (tf.TensorShape([]), tf.TensorShape([None, 2]))
    centers = tf.while_loop(
        lambda index, _: index < cluster_count, add_center, (1, initial_centers), shape_invariants
    )[1]
    for _ in range(KMEANS_ITERATIONS):
        distances = compute_squared_distances(centers)
        sums = tf.cast(distances == tf.reduce_min(distances, 0), tf.float32) @ points
        centers = tf.where(
            sums[:, 2:] > 0, tf.math.divide_no_nan(sums[:, :2], sums[:, 2:]), centers
        )
    nearest_centers = tf.argmin(compute_squared_distances(centers), 0, tf.int32)
    return tf.reshape(nearest_centers, segmentation.shape)
