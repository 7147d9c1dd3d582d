"""The simulated camera and LiDAR. Both face along x, and implement `Sensor`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Camera:
    """A pinhole camera of `height` by `width` pixels."""

    height: int = 192
    width: int = 192
    focal_length: float = 190.0  # the focal length, in pixels

    @cached_property
    def position(self) -> np.ndarray:
        return np.array([0, 0, 1.65])

    @cached_property
    def principal_point(self) -> np.ndarray:
        return np.array([self.width / 2, self.height * 0.42])

    @cached_property
    def directions(self) -> np.ndarray:
        row, column = np.indices((self.height, self.width)) + 0.5
        left, up = self.principal_point[0] - column, self.principal_point[1] - row
        rays = np.stack([np.full_like(left, self.focal_length), left, up], -1)
        return rays / np.linalg.norm(rays, axis=-1, keepdims=True)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        offset = points - self.position
        return self.principal_point - self.focal_length * offset[:, 1:] / np.maximum(
            offset[:, :1], 1e-3
        )


@dataclass(frozen=True)
class Lidar:
    """The forward quarter of a spinning scanner, with the vertical field of view of KITTI's."""

    beam_count: int = 64
    column_count: int = 256
    range_noise_std: float = 0.02  # meters
    car_return_fraction: float = 1.0  # of the returns that any other surface would give

    # Azimuth and elevation.
    _TOP_LEFT_ANGLES = np.radians([45.0, 2.0])
    _FIELD_OF_VIEW = np.radians([90.0, 26.8])

    @cached_property
    def position(self) -> np.ndarray:
        return np.array([-0.27, 0, 1.73])

    @cached_property
    def directions(self) -> np.ndarray:
        row, column = np.indices((self.beam_count, self.column_count)) + 0.5
        azimuth = self._TOP_LEFT_ANGLES[0] - self._FIELD_OF_VIEW[0] * column / self.column_count
        elevation = self._TOP_LEFT_ANGLES[1] - self._FIELD_OF_VIEW[1] * row / self.beam_count
        x, y = np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth)
        return np.stack([x, y, np.sin(elevation)], -1)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        x, y, z = (points - self.position).T
        angles = np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], -1)
        relative_angles = (self._TOP_LEFT_ANGLES - angles) / self._FIELD_OF_VIEW
        return relative_angles * (self.column_count, self.beam_count)
