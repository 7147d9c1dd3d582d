"""The data types of a simulated scene.

Lengths are in meters. The world frame has x forward, y left and z up, with the ground at z = 0.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

NO_ACTOR = -1  # the actor index of a primitive that belongs to no actor
CAR_LABEL = 0


class Texture(IntEnum):
    """The procedural pattern of a primitive's surface."""

    PLAIN = 0
    ROUGH = 1
    WINDOWS = 2
    STRIPES = 3


@dataclass(frozen=True)
class Primitive:
    """A box or an ellipsoid."""

    center: np.ndarray  # [3]
    half_size: np.ndarray  # [3]
    rotation: np.ndarray  # [3, 3], from the local frame to the world frame
    is_ellipsoid: bool
    color: np.ndarray  # [3] RGB in [0, 1]
    texture: Texture
    actor_index: int  # the index of its actor in `Scene.actors`, or SCENERY

    def compute_corners(self) -> np.ndarray:
        """Return the corners [8, 3] of the oriented bounding box, in the world frame."""
        signs = np.indices((2, 2, 2)).reshape(3, 8).T * 2 - 1
        return self.center + (signs * self.half_size) @ self.rotation.T


@dataclass(frozen=True)
class Actor:
    """A labeled object and its 3D box."""

    label: int  # 0 car, 1 pedestrian, 2 cyclist
    position: np.ndarray  # [2], the center of the box's bottom face
    size: np.ndarray  # [3] length, width, height
    heading: float  # radians from x toward y


@dataclass(frozen=True)
class Scene:
    """A street with its objects and lighting."""

    primitives: tuple[Primitive, ...]
    actors: tuple[Actor, ...]
    curb_ys: tuple[float, float]  # of the right and the left curb
    sun_direction: np.ndarray  # [3], a unit vector toward the sun
    texture_seed: int


def compute_rotation_matrix(yaw: float, pitch: float = 0.0) -> np.ndarray:
    """Return the matrix [3, 3] that rotates by `pitch` about y, then `yaw` about z, in radians."""
    cos_yaw, sin_yaw, cos_pitch, sin_pitch = np.cos(yaw), np.sin(yaw), np.cos(pitch), np.sin(pitch)
    return np.array(
        [
            [cos_yaw * cos_pitch, -sin_yaw, cos_yaw * sin_pitch],
            [sin_yaw * cos_pitch, cos_yaw, sin_yaw * sin_pitch],
            [-sin_pitch, 0, cos_pitch],
        ]
    )
