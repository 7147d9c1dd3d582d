"""Sensor degradation: night and glare for the camera; range, albedo and dirt for the LiDAR.

The conditions of the two sensors are sampled independently, from the scene's `texture_seed`.
"""

import numpy as np

from advdet.simulator.ray_casting import RayHits, cast_rays
from advdet.simulator.scene import CAR_LABEL, NO_ACTOR, Scene
from advdet.simulator.sensors import Lidar

NIGHT_PROBABILITY, GLARE_PROBABILITY = 0.25, 0.2
HEADLIGHT_RANGE = 7.0  # meters at which the illumination is halved
NIGHT_NOISE_STD = 3.0  # 8-bit levels
# Meters at which half of the rays return from a white surface: in rain, and in clear weather.
LIDAR_RANGE_BOUNDS = (30.0, 100.0)
DIRT_PROBABILITY = 0.25  # that a scan loses a sector
GROUND_ALBEDO = 0.3


def apply_lighting_condition(image: np.ndarray, scene: Scene, hits: RayHits) -> np.ndarray:
    """Apply the scene's lighting condition: night, glare or unchanged daylight.

    Args:
        image: The daylight image [H, W, 3] uint8.
        scene: The scene that `image` shows.
        hits: The camera's ray hits.

    Returns:
        An image [H, W, 3] uint8.
    """
    rng = np.random.default_rng([scene.texture_seed, 1])
    condition_sample = rng.random()
    if condition_sample < NIGHT_PROBABILITY:
        illumination = rng.uniform(0.04, 0.15) + 0.7 / (1 + (hits.distance / HEADLIGHT_RANGE) ** 2)
        noise = NIGHT_NOISE_STD * rng.standard_normal(image.shape)
        degraded = image * illumination[..., None] + noise
    elif condition_sample < NIGHT_PROBABILITY + GLARE_PROBABILITY:
        row, column = np.indices(image.shape[:2]) / len(image)
        sun_row, sun_column = rng.uniform((0.1, 0.2), (0.45, 0.8)) * (1, column.max())
        radius = np.hypot(row - sun_row, column - sun_column) / rng.uniform(0.2, 0.45)
        glare = 255 * rng.uniform(1.0, 1.8) * np.exp(-(radius**2) / 2)
        degraded = image + glare[..., None] * (1.0, 0.96, 0.85)
    else:
        return image
    return np.clip(degraded + 0.5, 0, 255).astype(np.uint8)


def simulate_lidar_scan(scene: Scene, lidar: Lidar) -> np.ndarray:
    """Simulate a scan with dropout and range noise, and return its world points [N, 3]."""
    rng = np.random.default_rng([scene.texture_seed, 2])
    hits = cast_rays(scene, lidar)
    # The last two entries are for the indices SKY and GROUND.
    albedos = np.array(
        [*(primitive.color.mean() for primitive in scene.primitives), 0, GROUND_ALBEDO]
    )
    half_return_range = rng.uniform(*LIDAR_RANGE_BOUNDS) * (
        0.35 + 0.65 * albedos[hits.primitive_indices]
    )
    return_probability = rng.uniform(0.8, 1.0) / (1 + (hits.distance / half_return_range) ** 8)
    car_indices = [
        index
        for index, primitive in enumerate(scene.primitives)
        if primitive.actor_index != NO_ACTOR
        and scene.actors[primitive.actor_index].label == CAR_LABEL
    ]
    return_probability[np.isin(hits.primitive_indices, car_indices)] *= lidar.car_return_fraction
    if rng.random() < DIRT_PROBABILITY:
        start, width = (rng.uniform((0.15, 0.06), (0.75, 0.18)) * lidar.column_count).astype(int)
        return_probability[:, start : start + width] = 0
    has_return = rng.random(return_probability.shape) < return_probability
    distance = hits.distance[has_return] + rng.normal(0, lidar.range_noise_std, has_return.sum())
    return lidar.position + distance[:, None] * lidar.directions[has_return]
