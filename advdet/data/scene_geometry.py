"""A frame's ground plane and 3D car boxes.

Coordinates are meters in KITTI's rectified camera frame: x right, y down, z forward.
"""

from typing import Any, NamedTuple

import numpy as np

DEFAULT_GROUND_PLANE = (0.0, -1.0, 0.0, 1.65)
GROUND_SEARCH_EXTENT = (4.0, 40.0)  # meters: the maximum |x| and z of a candidate ground point
MAX_TILT = 0.1  # radians between the fitted normal and the vertical
MAX_HEIGHT_OFFSET = 0.6  # meters between the fitted and the default plane, below the camera
INLIER_DISTANCE = 0.05  # meters
RANSAC_ITERATION_COUNT = 256
RANSAC_POINT_COUNT = 1024


class SceneGeometry(NamedTuple):
    """In a batch, each field has a leading batch axis, and `cars` is padded with zeros."""

    to_camera: Any  # [4, 4] from the point cloud's frame
    plane: Any  # [4]: a point's height is plane · (x, y, z, 1); None until it is fitted
    cars: Any  # [M, 7]: the bottom center's x, y and z; length, width, height; rotation about y

    @staticmethod
    def create_empty() -> SceneGeometry:
        """Create a geometry with the identity transform, the default plane and no cars."""
        return SceneGeometry(np.eye(4), np.array(DEFAULT_GROUND_PLANE), np.zeros((0, 7)))

    def fit_missing_plane(self, points: np.ndarray) -> SceneGeometry:
        """If `plane` is None, fit it to `points` [N, 3] in the point cloud's frame."""
        if self.plane is not None:
            return self
        camera_points = points @ self.to_camera[:3, :3].T + self.to_camera[:3, 3]
        return self._replace(plane=fit_ground_plane(camera_points))

    def flip_horizontal(self) -> SceneGeometry:
        """Negate the camera frame's x axis."""
        signs = np.array([-1, 1, 1, 1])
        cars = self.cars * (-1, 1, 1, 1, 1, 1, -1) + (0, 0, 0, 0, 0, 0, np.pi)
        return SceneGeometry(signs[:, None] * self.to_camera, signs * self.plane, cars)

    def tobytes(self) -> bytes:
        """Return the fields' bytes, for checksums."""
        return b"".join(field.tobytes() for field in self if field is not None)


def normalize_plane(plane: np.ndarray) -> np.ndarray:
    """Scale planes [..., 4] so that each normal has unit length and points up (negative y)."""
    norm = np.linalg.norm(plane[..., :3], axis=-1, keepdims=True)
    return plane / np.copysign(np.maximum(norm, 1e-12), -plane[..., 1:2])


def fit_ground_plane(points: np.ndarray) -> np.ndarray:
    """Fit the ground by RANSAC (Fischler and Bolles, 1981), then least squares on the inliers.

    Args:
        points: [N, 3] in the camera frame.

    Returns:
        The normalized plane [4], or `DEFAULT_GROUND_PLANE` if no hypothesis is within `MAX_TILT`
        and `MAX_HEIGHT_OFFSET` of it.
    """
    x, y, z = points.T
    max_x, max_z = GROUND_SEARCH_EXTENT
    is_low = np.abs(y - DEFAULT_GROUND_PLANE[3]) < MAX_HEIGHT_OFFSET + MAX_TILT * z / 2
    candidates = points[(np.abs(x) < max_x) & (z > 1) & (z < max_z) & is_low]
    if len(candidates) < 3:
        return np.array(DEFAULT_GROUND_PLANE)
    # Point density falls with range. Sampling by squared range gives the far road equal weight.
    rng, weights = np.random.default_rng(0), np.square(candidates[:, 2])
    indices = rng.choice(len(candidates), RANSAC_POINT_COUNT, p=weights / weights.sum())
    samples = np.pad(candidates[indices], [(0, 0), (0, 1)], constant_values=1)
    a, b, c = samples[rng.integers(RANSAC_POINT_COUNT, size=(3, RANSAC_ITERATION_COUNT)), :3]
    normals = np.cross(b - a, c - a)
    planes = normalize_plane(np.column_stack([normals, -np.sum(normals * a, 1)]))
    is_level = -planes[:, 1] > np.cos(MAX_TILT)
    planes = planes[is_level & (np.abs(planes[:, 3] - DEFAULT_GROUND_PLANE[3]) < MAX_HEIGHT_OFFSET)]
    if not len(planes):
        return np.array(DEFAULT_GROUND_PLANE)
    is_inlier = np.abs(planes @ samples.T) < INLIER_DISTANCE
    inliers = samples[is_inlier[is_inlier.sum(1).argmax()]]
    slope_x, slope_z, offset = np.linalg.lstsq(inliers[:, [0, 2, 3]], inliers[:, 1], rcond=None)[0]
    return normalize_plane(np.array([slope_x, -1, slope_z, offset]))
