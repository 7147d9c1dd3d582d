"""Casts a sensor's grid of rays into a scene."""

from typing import NamedTuple, Protocol

import numpy as np

from advdet.simulator.scene import NO_ACTOR, Primitive, Scene

GROUND, SKY = -1, -2  # the primitive index of a ray that hits no primitive
SKY_DISTANCE = 1000  # meters, where a finite value is required


class Sensor(Protocol):
    """A grid of rays with a common origin."""

    @property
    def position(self) -> np.ndarray:
        """The origin [3] of the rays, in the world frame."""

    @property
    def directions(self) -> np.ndarray:
        """Unit vectors [H, W, 3]."""

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the column and row [N, 2] of world points [N, 3] in front of the sensor.

        Ray (0, 0) is at (0.5, 0.5).
        """


class RayHits(NamedTuple):
    """The nearest intersection of each ray."""

    distance: np.ndarray  # [H, W] meters; infinite for the sky
    primitive_indices: np.ndarray  # [H, W]: the index of the scene's primitive, GROUND or SKY
    silhouettes: np.ndarray  # [actors, H, W] bool: each actor's mask, ignoring occlusion

    def compute_points(self, sensor: Sensor) -> np.ndarray:
        """Return the hit points [H, W, 3] in the world frame, with the sky at `SKY_DISTANCE`."""
        distance = np.minimum(self.distance, SKY_DISTANCE)
        return sensor.position + distance[..., None] * sensor.directions


def cast_rays(scene: Scene, sensor: Sensor) -> RayHits:
    """Intersect every ray of `sensor` with the ground plane and the primitives of `scene`."""
    downward = -sensor.directions[..., 2]
    distance = np.where(downward > 0, sensor.position[2] / np.maximum(downward, 1e-9), np.inf)
    primitive_indices = np.where(downward > 0, GROUND, SKY)
    silhouettes = np.zeros((len(scene.actors), *downward.shape), bool)
    for index, primitive in enumerate(scene.primitives):
        corners = sensor.project_points(primitive.compute_corners())
        # One ray of margin: a LiDAR's rows are curved, so corners alone do not bound a primitive.
        bounds = np.maximum([corners.min(0) - 1, corners.max(0) + 2], 0)
        (left, top), (right, bottom) = bounds.astype(int)
        window = np.s_[top:bottom, left:right]
        if distance[window].size == 0:
            continue
        hit_distance = intersect_primitive(primitive, sensor.position, sensor.directions[window])
        is_closer = hit_distance < distance[window]
        np.copyto(distance[window], hit_distance, where=is_closer)
        np.copyto(primitive_indices[window], index, where=is_closer)
        if primitive.actor_index != NO_ACTOR:
            silhouettes[primitive.actor_index][window] |= np.isfinite(hit_distance)
    return RayHits(distance, primitive_indices, silhouettes)


def intersect_primitive(
    primitive: Primitive, origin: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return the distance [H, W] along unit `directions` [H, W, 3], infinite for a miss."""
    to_local = primitive.rotation / primitive.half_size  # to the cube [-1, 1]^3 or the unit sphere
    local_origin = (origin - primitive.center) @ to_local
    local_directions = to_local.T @ directions.reshape(-1, 3).T  # [3, H * W]
    with np.errstate(divide="ignore", invalid="ignore"):
        if primitive.is_ellipsoid:
            # The smaller root t of a t^2 + 2 b t + c = 0, or NaN for a miss.
            a, b = (local_directions * local_directions).sum(0), local_origin @ local_directions
            c = local_origin @ local_origin - 1
            entry_distance = (-b - np.sqrt(b * b - a * c)) / a
            is_hit = entry_distance > 0
        else:
            # The slab method: intersect the ranges of t in which each coordinate is in [-1, 1].
            slab_center = -local_origin[:, None] / local_directions
            slab_radius = np.abs(1 / local_directions)
            entry_distance = (slab_center - slab_radius).max(0)
            is_hit = (entry_distance > 0) & (entry_distance <= (slab_center + slab_radius).min(0))
    return np.where(is_hit, entry_distance, np.inf).reshape(directions.shape[:2])
