"""LiDAR point clouds and their projection into a camera image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_POINTS = 10_000_000  # per frame
MIN_DEPTH = 1e-3  # meters
# Outside this range of the radial factor, distortion maps off-image points back into the image.
RADIAL_LIMITS = (0.8, 1.2)


class ProjectedPoints(NamedTuple):
    """Points in image coordinates, each field [..., N]. The image's top left corner is (0, 0)."""

    x: Any  # pixels
    y: Any  # pixels
    depth: Any  # meters along the optical axis
    valid: Any  # bool: in front of the camera, and within `RADIAL_LIMITS`


class CameraCalibration(NamedTuple):
    """A pinhole camera with lens distortion. In a batch, each scalar is a tensor [B, 1]."""

    matrix: Any  # [4, 4]: from (x, y, z, 1) to (w * right, w * down, w, depth)
    focal_length: tuple[float, float]  # pixels
    principal_point: tuple[float, float]  # pixels
    distortion: tuple[float, ...] = (0.0,) * 5  # OpenCV's k1, k2, p1, p2, k3

    @staticmethod
    def from_forward_x_frame(to_camera: np.ndarray, *intrinsics: Any) -> CameraCalibration:
        """Create a calibration for a camera frame with x forward, y left and z up.

        Args:
            to_camera: [4, 4] transform from the point cloud's frame to the camera frame.
            *intrinsics: `focal_length`, `principal_point` and, optionally, `distortion`.
        """
        forward, left, up = to_camera[:3]
        return CameraCalibration(np.stack([-left, -up, forward, forward]), *intrinsics)

    @staticmethod
    def from_matrices(projection: np.ndarray, to_camera: np.ndarray) -> CameraCalibration:
        """Create a calibration for a camera frame with x right, y down and z forward.

        Args:
            projection: [3, 4] from the camera frame to homogeneous pixel coordinates.
            to_camera: [4, 4] transform from the point cloud's frame to the camera frame.
        """
        # `projection` includes the intrinsics, and w differs from the depth by its translation.
        matrix = np.vstack([projection @ to_camera, to_camera[2]])
        return CameraCalibration(matrix, (1.0, 1.0), (0.0, 0.0))

    def flatten(self) -> np.ndarray:
        """Return all fields as one vector [25]."""
        return np.concatenate([np.ravel(field) for field in self])

    @staticmethod
    def from_flat(flat: Sequence[Any]) -> CameraCalibration:
        """Invert `flatten`. The 25 elements are scalars, or tensors [B, 1]."""
        matrix = [flat[start : start + 4] for start in range(0, 16, 4)]
        return CameraCalibration(
            matrix, (flat[16], flat[17]), (flat[18], flat[19]), tuple(flat[20:])
        )

    def project(self, points: Any) -> ProjectedPoints:
        """Project `points` [..., N, 3] in meters, an array or a tensor, into the image."""
        x, y, z = (points[..., axis] for axis in range(3))
        right, down, w, depth = (x * m[0] + y * m[1] + z * m[2] + m[3] for m in self.matrix)
        # max(w, MIN_DEPTH), with operators that both NumPy and TensorFlow overload.
        divisor = (w + MIN_DEPTH + abs(w - MIN_DEPTH)) / 2
        u, v = right / divisor, down / divisor
        k1, k2, p1, p2, k3 = self.distortion
        r2 = u * u + v * v
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        valid = (w > MIN_DEPTH) & (radial >= RADIAL_LIMITS[0]) & (radial <= RADIAL_LIMITS[1])
        factor = radial + 2 * (p1 * v + p2 * u)  # includes OpenCV's tangential terms, factored
        u, v = u * factor + p2 * r2, v * factor + p1 * r2
        x = self.principal_point[0] + self.focal_length[0] * u
        y = self.principal_point[1] + self.focal_length[1] * v
        return ProjectedPoints(x, y, depth, valid)

    def find_projectable_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the ascending indices of the finite `points` [N, 3] with a valid projection."""
        # Some drivers write NaN for a beam without a return.
        finite_indices = np.flatnonzero(np.isfinite(points).all(1))
        return finite_indices[self.project(points[finite_indices].astype(float)).valid]


class PointCloud(NamedTuple):
    """The points in front of the camera, including those that project outside its image."""

    points: np.ndarray  # [N, 3] float32 meters; x forward, y left, z up
    pixels: np.ndarray  # [N, 2] float32: each point's x and y in the image
    calibration: CameraCalibration

    @staticmethod
    def from_points(
        points: np.ndarray, calibration: CameraCalibration, pixels: np.ndarray | None = None
    ) -> PointCloud:
        """Create a point cloud from the rows that `find_projectable_indices` selects.

        Args:
            points: [N, 3] in meters.
            calibration: The camera.
            pixels: [N, 2] image coordinates that replace the projection by `calibration`, for
                datasets such as Waymo that store more accurate ones.
        """
        indices = calibration.find_projectable_indices(points)
        points = points[indices]
        if pixels is None:
            pixels = np.stack(calibration.project(points.astype(float))[:2], -1)
        else:
            pixels = pixels[indices]
        return PointCloud(points.astype("f"), pixels.astype("f"), calibration)

    @staticmethod
    def create_empty() -> PointCloud:
        """Create a point cloud with no points and an identity calibration."""
        calibration = CameraCalibration(np.eye(4), (1.0, 1.0), (0.0, 0.0))
        return PointCloud.from_points(np.zeros((0, 3)), calibration)

    def transform_pixels(
        self, scale: Sequence[float], offset: Sequence[float] = (0, 0)
    ) -> PointCloud:
        """Follow an image transform that maps pixel (x, y) to (x, y) * `scale` + `offset`."""
        calibration = self.calibration._replace(
            focal_length=tuple(np.multiply(self.calibration.focal_length, scale)),
            principal_point=tuple(np.multiply(self.calibration.principal_point, scale) + offset),
        )
        pixels = self.pixels * np.array(scale, "f") + np.array(offset, "f")
        return PointCloud(self.points, pixels, calibration)
