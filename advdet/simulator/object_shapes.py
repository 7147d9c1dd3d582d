"""The 3D shapes of street objects, built from boxes and ellipsoids.

An `add_*` function appends one object with random details to a `ShapeBuilder`. Its `size` is the
object's length, width and height in meters.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from advdet.simulator.scene import Primitive, Texture, compute_rotation_matrix

type Vector = Sequence[float] | np.ndarray

_TIRE_COLOR = (0.05, 0.05, 0.06)
_GLASS_COLOR = (0.1, 0.15, 0.2)


class ShapeBuilder:
    """Collects primitives given in an object's frame: x forward, y left, z up from the ground.

    Args:
        position: The object's x and y in the world frame.
        heading: Radians from the world's x toward its y.
        actor_index: The object's index in `Scene.actors`, or `SCENERY`.
    """

    def __init__(self, position: Vector, heading: float, actor_index: int) -> None:
        self._origin = np.array([position[0], position[1], 0.0])
        self._heading, self._actor_index = heading, actor_index
        self.primitives: list[Primitive] = []

    def add_primitive(
        self,
        center: Vector,
        size: Vector,
        color: Vector,
        texture: Texture = Texture.PLAIN,
        *,
        is_ellipsoid: bool = False,
        pitch: float = 0.0,
    ) -> None:
        """Append a box or an ellipsoid of full extent `size`, rotated by `pitch` radians."""
        self.primitives.append(
            Primitive(
                self._origin + compute_rotation_matrix(self._heading) @ center,
                np.divide(size, 2),
                compute_rotation_matrix(self._heading, pitch),
                is_ellipsoid,
                np.array(color),
                texture,
                self._actor_index,
            )
        )

    def add_limb(
        self, joint: Vector, length: float, width: float, pitch: float, color: Vector
    ) -> None:
        """Append a box that extends down from `joint`. A positive `pitch` moves its end back."""
        center = np.add(joint, compute_rotation_matrix(0, pitch) @ (0, 0, -length / 2))
        self.add_primitive(center, (width, width, length), color, pitch=pitch)


def sample_color(rng: Generator) -> np.ndarray:
    """Sample an RGB color [3] in [0, 1], biased toward low saturation."""
    return np.clip(rng.uniform(0.1, 0.85) + rng.uniform(0, 0.5) * rng.uniform(-1, 1, 3), 0.02, 0.98)


def add_car(builder: ShapeBuilder, size: np.ndarray, rng: Generator) -> None:
    """Add a body, a cabin, a roof, wheels and lamps."""
    length, width, height = size
    color = sample_color(rng)
    cabin_length, cabin_x = length * rng.uniform(0.45, 0.62), -0.07 * length
    builder.add_primitive((0, 0, 0.4 * height), (length - 0.04, width - 0.06, 0.44 * height), color)
    builder.add_primitive(
        (cabin_x, 0, 0.78 * height), (cabin_length, 0.86 * width, 0.34 * height), _GLASS_COLOR
    )
    builder.add_primitive(
        (cabin_x, 0, 0.97 * height), (cabin_length, 0.88 * width, 0.06 * height), color
    )
    for y_sign in (-1, 1):
        for x_sign, lamp_color in (-1, (0.8, 0.05, 0.05)), (1, (1.0, 1.0, 0.85)):
            wheel_center = (x_sign * 0.31 * length, y_sign * (width / 2 - 0.15), 0.33)
            builder.add_primitive(wheel_center, (0.66, 0.3, 0.66), _TIRE_COLOR, is_ellipsoid=True)
            lamp_center = (x_sign * (length / 2 - 0.03), y_sign * 0.34 * width, 0.5 * height)
            builder.add_primitive(lamp_center, (0.06, 0.32, 0.16), lamp_color)


def _add_person(
    builder: ShapeBuilder, hip_height: float, height: float, torso_pitch: float, rng: Generator
) -> None:
    skin_color = np.array((0.9, 0.68, 0.55)) * rng.uniform(0.35, 1.0)
    shirt_color, pants_color = sample_color(rng), sample_color(rng) * 0.6
    stride_angle = rng.uniform(-0.35, 0.35)
    spine = compute_rotation_matrix(0, torso_pitch) @ (0, 0, height)
    hip = np.array((0, 0, hip_height))
    shirt_texture = Texture(int(rng.choice([Texture.PLAIN, Texture.ROUGH, Texture.STRIPES])))
    torso_size = (0.26, 0.42, 0.35 * height)
    head_size, hair_size = (0.22, 0.2, 0.14 * height), (0.23, 0.22, 0.08 * height)
    builder.add_primitive(
        hip + 0.17 * spine, torso_size, shirt_color, shirt_texture, pitch=torso_pitch
    )
    builder.add_primitive(hip + 0.43 * spine, head_size, skin_color, is_ellipsoid=True)
    builder.add_primitive(
        hip + 0.46 * spine - (0.02, 0, 0), hair_size, skin_color * 0.25, is_ellipsoid=True
    )
    for y_sign in (-1, 1):
        leg_joint = (0, y_sign * 0.11, hip_height)
        builder.add_limb(leg_joint, 0.49 * height, 0.16, y_sign * stride_angle, pants_color)
        shoulder = hip + 0.32 * spine + (0, y_sign * 0.27, 0)
        arm_pitch = -y_sign * stride_angle * (torso_pitch == 0) - 2 * torso_pitch
        builder.add_limb(shoulder, 0.34 * height, 0.1, arm_pitch, shirt_color * 0.85)


def add_pedestrian(builder: ShapeBuilder, size: np.ndarray, rng: Generator) -> None:
    """Add an upright person."""
    _add_person(builder, size[2] / 2, size[2], 0.0, rng)


def add_cyclist(builder: ShapeBuilder, size: np.ndarray, rng: Generator) -> None:
    """Add a leaning person, two wheels, a frame and a handlebar."""
    _add_person(builder, 1.0, (size[2] - 1.0) * 2.1, 0.35, rng)
    for x_sign in (-1, 1):
        wheel_center = (x_sign * (size[0] / 2 - 0.35), 0, 0.35)
        builder.add_primitive(wheel_center, (0.7, 0.12, 0.7), _TIRE_COLOR, is_ellipsoid=True)
    builder.add_primitive((0.05, 0, 0.7), (1.05, 0.07, 0.1), sample_color(rng), pitch=-0.25)
    builder.add_primitive((0.55, 0, 1.02), (0.06, 0.56, 0.06), _TIRE_COLOR)


def add_tree(builder: ShapeBuilder, rng: Generator) -> None:
    """Add a trunk and a spherical crown."""
    trunk_height, crown_diameter = rng.uniform(2.2, 3.2), rng.uniform(2, 3.8)
    builder.add_primitive(
        (0, 0, trunk_height / 2), (0.3, 0.3, trunk_height), (0.3, 0.2, 0.12), Texture.ROUGH
    )
    builder.add_primitive(
        (0, 0, trunk_height + 0.4 * crown_diameter),
        (crown_diameter,) * 3,
        np.array((0.2, 0.42, 0.14)) * rng.uniform(0.6, 1.4, 3),
        Texture.ROUGH,
        is_ellipsoid=True,
    )


def add_sign(builder: ShapeBuilder, rng: Generator) -> None:
    """Add a pole with a square or round plate."""
    height = rng.uniform(2.2, 4)
    builder.add_primitive((0, 0, height / 2), (0.1, 0.1, height), (0.45, 0.45, 0.47))
    color, texture = sample_color(rng), Texture(int(rng.integers(4)))
    builder.add_primitive(
        (0, 0, height), (0.12, 0.7, 0.7), color, texture, is_ellipsoid=rng.random() < 0.5
    )


def add_crate(builder: ShapeBuilder, rng: Generator) -> None:
    """Add one box or ellipsoid on the ground."""
    size = rng.uniform(0.4, 1.3, 3)
    color, texture = sample_color(rng), Texture(int(rng.integers(4)))
    builder.add_primitive(
        (0, 0, size[2] / 2), size, color, texture, is_ellipsoid=rng.random() < 0.3
    )
