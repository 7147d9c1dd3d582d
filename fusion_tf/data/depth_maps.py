"""Dense maps from LiDAR points, by nearest-neighbor interpolation (Wang et al., 2022)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from matplotlib import colormaps
from numpy.typing import ArrayLike

from advdet.data.image_io import check_pixel_count
from advdet.data.point_cloud import CameraCalibration, PointCloud, ProjectedPoints
from advdet.errors import UserError
from advdet.nn.ops import keep_gradient_only
from fusion_tf.data.array_validation import convert_to_camera_matrices, convert_to_points
from fusion_tf.data.nearest_points import find_nearest_points

COLORMAP_MAX_DEPTH = 50  # meters at the end of the color scale
_SQRT_EPSILON = 1e-12  # square pixels; the square root has no gradient at 0


class DenseMaps(NamedTuple):
    """Each pixel's values come from the point whose projection is nearest to its center."""

    depth: Any  # [..., H, W] the point's depth, in meters along the optical axis
    distance: Any  # [..., H, W] pixels from the pixel's center to the point's projection


class PointCloudBatch(NamedTuple):
    """Point clouds, padded to one point count."""

    points: Any  # [B, N, 3] meters
    pixels: Any  # [B, N, 2]
    valid: Any  # [B, N] bool
    calibrations: Any  # [B, 25], from `CameraCalibration.flatten`

    @staticmethod
    def from_point_clouds(point_clouds: Sequence[PointCloud]) -> PointCloudBatch:
        """Stack `point_clouds`. N is the largest point count, and at least 1."""
        shape = (len(point_clouds), max(1, *(len(cloud.points) for cloud in point_clouds)))
        padded = np.zeros((*shape, 3), "f"), np.zeros((*shape, 2), "f"), np.zeros(shape, bool)
        for row, cloud in enumerate(point_clouds):
            for array, values in zip(padded, (cloud.points, cloud.pixels, True), strict=True):
                array[row, : len(cloud.points)] = values
        calibrations = np.array([cloud.calibration.flatten() for cloud in point_clouds], "f")
        return PointCloudBatch(*padded, calibrations)


POINT_CLOUD_SIGNATURE = PointCloudBatch(
    tf.TensorSpec([None, None, 3]),
    tf.TensorSpec([None, None, 2]),
    tf.TensorSpec([None, None], tf.bool),
    tf.TensorSpec([None, len(PointCloud.create_empty().calibration.flatten())]),
)


def render_depth_maps(
    points: ArrayLike,
    projection: ArrayLike,
    to_camera: ArrayLike,
    image_size: tuple[int, int],
    point_offsets: tf.Tensor | ArrayLike | None = None,
) -> DenseMaps:
    """Render the depth and distance maps of `points + point_offsets`.

    Only points that project into the image count. If there is none, the depth is 0 and the
    distance is the image's diagonal. The gradient is exact: it reaches the depth and the position
    of each pixel's nearest point, and not the choice of that point.

    Args:
        points: [N, 3] in meters. Further columns, and rows with NaN or infinity, are ignored.
        projection: [3, 4] from the camera frame to pixels; KITTI's P2.
        to_camera: [4, 4] from the frame of `points` to the camera frame, with x right, y down
            and z forward; KITTI's R0_rect · Tr_velo_to_cam.
        image_size: (height, width) of the image that `projection` maps to.
        point_offsets: [N, 3] in meters, one row for each row of `points`, including those behind
            the camera. The maps are differentiable in it, and it is the only argument that may be
            a symbolic tensor in a `tf.function`. On a CPU, XLA cannot compile the search.

    Returns:
        Two float32 tensors [height, width].

    Raises:
        UserError: An argument has another shape, or a matrix is not finite or is singular.
    """
    points = convert_to_points(points)
    calibration = CameraCalibration.from_matrices(
        *convert_to_camera_matrices(projection, to_camera)
    )
    height, width = _convert_to_image_size(image_size)
    is_finite = np.isfinite(points).all(1)
    positions = tf.constant(np.where(is_finite[:, None], points, 0), tf.float64)
    if point_offsets is not None:
        offsets = tf.cast(tf.convert_to_tensor(point_offsets), tf.float64)
        if not offsets.shape.is_compatible_with(points.shape):
            raise UserError(
                f"point_offsets has shape {offsets.shape}; expected {points.shape}, "
                "one row for each row of points."
            )
        positions += offsets
    *coordinates, valid = calibration.project(positions[None])
    x, y, depth = (tf.cast(values, tf.float32) for values in coordinates)
    maps = _interpolate_nearest(
        ProjectedPoints(x, y, depth, valid & is_finite),
        np.array([[0, 0, width, height]], np.int32),
        (height, width),
    )
    return DenseMaps(maps.depth[0], maps.distance[0])


def _convert_to_image_size(image_size: Any) -> tuple[int, int]:
    sides = list(image_size) if np.iterable(image_size) else []
    if len(sides) != 2 or not all(isinstance(s, int | np.integer) and s > 0 for s in sides):
        raise UserError(
            f"image_size is {image_size!r}; expected (height, width) as two positive integers."
        )
    height, width = map(int, sides)
    check_pixel_count("image_size", width, height)
    return height, width


def unpack_calibrations(calibrations: tf.Tensor) -> CameraCalibration:
    """Convert flattened `calibrations` [B, 25] to one calibration whose scalars are [B, 1]."""
    return CameraCalibration.from_flat(tf.unstack(calibrations[..., None], axis=1))


def project_points(
    point_clouds: PointCloudBatch, point_offsets: tf.Tensor | None
) -> ProjectedPoints:
    """Return the projections [B, N] of the points, displaced by `point_offsets` [B, N, 3]."""
    calibration = unpack_calibrations(point_clouds.calibrations)
    x, y = tf.unstack(point_clouds.pixels, 2, -1)
    perturbed = clean = calibration.project(tf.convert_to_tensor(point_clouds.points))
    if point_offsets is not None:
        perturbed = calibration.project(point_clouds.points + point_offsets)
        # Add the difference, so that a zero offset gives exactly the stored pixel.
        x, y = x + (perturbed.x - clean.x), y + (perturbed.y - clean.y)
    return ProjectedPoints(x, y, perturbed.depth, point_clouds.valid & perturbed.valid)


def render_batch_maps(
    point_clouds: PointCloudBatch,
    valid_region: tf.Tensor,
    image_size: tuple[int, int],
    point_offsets: tf.Tensor | None = None,
    edge_weight: float | tf.Tensor | None = None,
) -> DenseMaps:
    """Render the maps of a batch.

    Args:
        point_clouds: With pixel coordinates in the network's input.
        valid_region: [B, 4] int32 xyxy. Only points that project into it count.
        image_size: (height, width) of the maps.
        point_offsets: [B, N, 3] in meters. The maps are differentiable in it.
        edge_weight: The exact gradient omits that a lateral offset also moves depth edges. This
            weights an estimate of that term, and does not change the maps' values.

    Returns:
        Maps [B, height, width]. Outside `valid_region`, and if no point counts, the depth is 0
        and the distance is the maps' diagonal.
    """
    projected = project_points(point_clouds, point_offsets)
    return _interpolate_nearest(projected, valid_region, image_size, edge_weight)


def render_point_cloud(
    point_cloud: PointCloud, image_size: tuple[int, int], point_offsets: tf.Tensor | None = None
) -> DenseMaps:
    """Render one frame's maps of `image_size` (height, width). `point_offsets` is [N, 3]."""
    maps = render_batch_maps(
        PointCloudBatch.from_point_clouds([point_cloud]),
        np.array([[0, 0, *image_size[::-1]]], np.int32),
        image_size,
        None if point_offsets is None else point_offsets[None],
    )
    return DenseMaps(maps.depth[0], maps.distance[0])


def apply_colormap(values: np.ndarray) -> np.ndarray:
    """Map `values` [...] in [0, 1] to RGB colors [..., 3] in [0, 1]."""
    return colormaps["turbo"](values)[..., :3]


def _interpolate_nearest(
    projected: ProjectedPoints,
    valid_region: tf.Tensor,
    image_size: tuple[int, int],
    edge_weight: float | tf.Tensor | None = None,
) -> DenseMaps:
    # The nearest point's index has no gradient; its depth and position have.
    indices = find_nearest_points(
        projected.x, projected.y, projected.valid, valid_region, image_size
    )
    x, y, depth = (
        tf.gather(tf.pad(tf.reshape(values, [-1]), [[1, 0]]), indices) for values in projected[:3]
    )
    if edge_weight is not None:
        depth -= edge_weight * _compute_edge_term(tf.stop_gradient(depth), x, y)
    rows, columns = (np.arange(length, dtype=np.float32) + 0.5 for length in image_size)
    distance = tf.sqrt(tf.square(x - columns) + tf.square(y - rows[:, None]) + _SQRT_EPSILON)
    return DenseMaps(depth, tf.where(indices > 0, distance, np.hypot(*image_size, dtype="f")))


def _compute_edge_term(depth: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Return zeros whose gradients in `x` and `y` are the central differences of `depth`."""
    padded = tf.pad(depth, [[0, 0], [1, 1], [1, 1]], "SYMMETRIC")
    dx = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    dy = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    return (dx * keep_gradient_only(x) + dy * keep_gradient_only(y)) / 2
