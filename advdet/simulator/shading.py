"""Renders an image from a camera's ray hits."""

import numpy as np
from numpy.random import Generator

from advdet.simulator.ray_casting import GROUND, SKY, RayHits
from advdet.simulator.scene import Scene, Texture
from advdet.simulator.sensors import Camera

_NOISE_SIDE = 32  # cells on each side of the periodic noise volume


def render_image(scene: Scene, camera: Camera, hits: RayHits) -> np.ndarray:
    """Render the daylight image [H, W, 3] uint8 for the `hits` of `camera` in `scene`."""
    rng = np.random.default_rng(scene.texture_seed)
    noise_volume = rng.uniform(-1, 1, _NOISE_SIDE**3)
    points = hits.compute_points(camera)
    horizon_color = rng.uniform(0.65, 0.9) + rng.uniform(-0.05, 0.05, 3)
    sky_gradient = rng.uniform(0, 1.6) * np.array([1.0, 0.55, 0.0])
    image = horizon_color - sky_gradient * np.maximum(camera.directions[..., 2:], 0)

    is_ground, is_primitive = hits.primitive_indices == GROUND, hits.primitive_indices >= 0
    image[is_ground] = _shade_ground(scene, points[is_ground], noise_volume, rng)
    image[is_primitive] = _shade_primitives(
        scene, hits.primitive_indices[is_primitive], points[is_primitive], noise_volume
    )
    haze = np.where(hits.primitive_indices == SKY, 0, 1 - np.exp(-hits.distance / 250))[..., None]
    image += haze * (horizon_color - image)

    # Lens blur, then exposure and sensor noise.
    image[1:-1] = 0.7 * image[1:-1] + 0.15 * (image[2:] + image[:-2])
    image[:, 1:-1] = 0.7 * image[:, 1:-1] + 0.15 * (image[:, 2:] + image[:, :-2])
    image = image * rng.uniform(0.8, 1.25) + 0.008 * rng.standard_normal(image.shape, np.float32)
    return np.clip(image * 255 + 0.5, 0, 255).astype(np.uint8)


def _look_up_noise(points: np.ndarray, cell_size: float, noise_volume: np.ndarray) -> np.ndarray:
    """Return values [N] in [-1, 1] that are constant within cubes of `cell_size` meters."""
    x, y, z = (np.floor(points / cell_size + 0.37).astype(int) & (_NOISE_SIDE - 1)).T
    return noise_volume[(x * _NOISE_SIDE + y) * _NOISE_SIDE + z]


def _shade_ground(
    scene: Scene, points: np.ndarray, noise_volume: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return the colors [N, 3] of points [N, 3] on the road and the sidewalks."""
    x, y, _ = points.T
    is_road = (y > scene.curb_ys[0]) & (y < scene.curb_ys[1])
    is_tile_joint = (x % 1.2 < 0.08) | (y % 1.2 < 0.06)
    brightness = np.where(
        is_road, rng.uniform(0.22, 0.42), rng.uniform(0.45, 0.65) - 0.12 * is_tile_joint
    )
    is_lane_marking = (np.abs(y - np.mean(scene.curb_ys)) < 0.08) & (x % 5 < 2.5)
    is_curb = np.minimum(*np.abs([y - curb_y for curb_y in scene.curb_ys])) < 0.1
    brightness[is_lane_marking | is_curb] = 0.8
    fine_noise, coarse_noise = (_look_up_noise(points, size, noise_volume) for size in (0.07, 0.9))
    brightness *= 1 + 0.1 * fine_noise + 0.06 * coarse_noise
    for actor in scene.actors:  # a soft shadow under each
        dx, dy = x - actor.position[0], y - actor.position[1]
        cos, sin = np.cos(actor.heading), np.sin(actor.heading)
        local_x = (dx * cos + dy * sin) / actor.size[0]
        local_y = (dy * cos - dx * sin) / actor.size[1]
        brightness *= np.clip(0.3 + 1.6 * (local_x**2 + local_y**2), 0.45, 1)
    return brightness[:, None] * (1 + rng.uniform(-0.05, 0.05, 3))


def _shade_primitives(
    scene: Scene, primitive_indices: np.ndarray, points: np.ndarray, noise_volume: np.ndarray
) -> np.ndarray:
    """Return the colors [N, 3] of points [N, 3] on the primitives `primitive_indices` [N]."""
    attributes = [
        (item.center, item.half_size, item.rotation, item.is_ellipsoid, item.color, item.texture)
        for item in scene.primitives
    ]
    center, half_size, rotation, is_ellipsoid, color, texture = (
        np.array(column)[primitive_indices] for column in zip(*attributes, strict=True)
    )
    local_points = np.einsum("ni,nij->nj", points - center, rotation)
    unit_points = local_points / half_size
    normal = np.where(
        is_ellipsoid[:, None], unit_points / half_size, np.trunc(unit_points * 1.0001)
    )
    normal = np.einsum("nij,nj->ni", rotation, normal)
    normal_length = np.sqrt(np.einsum("ni,ni->n", normal, normal))
    brightness = 0.62 + 0.45 * (normal @ scene.sun_direction) / normal_length

    roughness = np.where(texture == Texture.ROUGH, 0.35, 0.06)
    brightness *= 1 + roughness * _look_up_noise(local_points, 0.13, noise_volume)
    brightness[(texture == Texture.STRIPES) & (local_points[:, 2] % 0.2 < 0.1)] *= 0.5
    is_window = (
        (points[:, 2] % 3 > 1.1)
        & (points[:, 2] % 3 < 2.5)
        & ((local_points[:, 0] + local_points[:, 1]) % 2.4 < 1.3)
    )
    color[(texture == Texture.WINDOWS) & is_window] = (0.16, 0.22, 0.3)
    return color * brightness[:, None]
