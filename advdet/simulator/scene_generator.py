"""Generates random street scenes."""

import numpy as np
from numpy.random import Generator

from advdet.simulator import object_shapes
from advdet.simulator.object_shapes import ShapeBuilder, sample_color
from advdet.simulator.scene import NO_ACTOR, Actor, Primitive, Scene, Texture

SIDEWALK_WIDTH = 3.5  # meters
STREET_LENGTH = 90.0  # meters

# By class label: the shape function, and the mean length, width and height in meters.
_ACTOR_SHAPE_FNS = (object_shapes.add_car, object_shapes.add_pedestrian, object_shapes.add_cyclist)
_ACTOR_SIZES = ((4.2, 1.8, 1.5), (0.8, 0.66, 1.75), (1.8, 0.66, 1.8))
_PEDESTRIAN_LABEL = 1
_CLUTTER_SHAPE_FNS = (object_shapes.add_tree, object_shapes.add_sign, object_shapes.add_crate)

type DistanceRanges = tuple[tuple[float, float], ...]  # by class label: the range of x, in meters
NEAR_DISTANCE_RANGES: DistanceRanges = ((7.0, 22.0), (4.0, 13.0), (4.5, 13.0))
FAR_DISTANCE_RANGES: DistanceRanges = ((8.0, 38.0), (6.0, 19.0), (6.0, 20.0))


def generate_street_scene(
    rng: Generator, distance_ranges: DistanceRanges = NEAR_DISTANCE_RANGES
) -> Scene:
    """Generate a street with buildings, clutter and 1 to 7 actors within `distance_ranges`."""
    curb_ys = (-rng.uniform(2.5, 6), rng.uniform(2.5, 8))
    actors = _sample_actors(curb_ys, distance_ranges, rng)
    primitives = _generate_buildings(curb_ys, rng) + _generate_clutter(curb_ys, rng)
    for actor_index, actor in enumerate(actors):
        builder = ShapeBuilder(actor.position, actor.heading, actor_index)
        _ACTOR_SHAPE_FNS[actor.label](builder, actor.size, rng)
        primitives += builder.primitives
    sun_vector = np.array([*rng.uniform(-1, 1, 2), rng.uniform(0.5, 1.2)])
    sun_direction = sun_vector / np.linalg.norm(sun_vector)
    return Scene(tuple(primitives), tuple(actors), curb_ys, sun_direction, int(rng.integers(2**31)))


def _sample_actors(
    curb_ys: tuple[float, float], distance_ranges: DistanceRanges, rng: Generator
) -> list[Actor]:
    """Sample actors, discarding each that could intersect an earlier one."""
    actors: list[Actor] = []
    for label in rng.choice(3, rng.integers(2, 8), p=(0.36, 0.38, 0.26)):
        size = _ACTOR_SIZES[label] * rng.uniform(0.9, 1.1, 3)
        x = rng.uniform(*distance_ranges[label])
        margin = SIDEWALK_WIDTH - 1 if label == _PEDESTRIAN_LABEL else -1  # beyond the curbs
        y = rng.uniform(max(curb_ys[0] - margin, -0.5 * x), min(curb_ys[1] + margin, 0.5 * x))
        is_parallel_to_road = label != _PEDESTRIAN_LABEL and rng.random() < 0.65
        heading = rng.normal(np.pi * rng.integers(2), 0.15 if is_parallel_to_road else 3.0)
        actor = Actor(int(label), np.array([x, y]), size, float(heading))
        if all(_are_disjoint(actor, other) for other in actors):
            actors.append(actor)
    return actors


def _are_disjoint(actor1: Actor, actor2: Actor) -> bool:
    """Return whether the bounding circles of two footprints are disjoint."""
    radius_sum = (np.hypot(*actor1.size[:2]) + np.hypot(*actor2.size[:2])) / 2
    return bool(np.linalg.norm(actor1.position - actor2.position) > radius_sum)


def _generate_buildings(curb_ys: tuple[float, float], rng: Generator) -> list[Primitive]:
    builder = ShapeBuilder((0, 0), 0, NO_ACTOR)
    for curb_y in curb_ys:
        x = 2.0
        while x < STREET_LENGTH:
            length, height = rng.uniform(7, 20), rng.uniform(4, 16)
            y = curb_y + np.sign(curb_y) * (SIDEWALK_WIDTH + 5 + rng.uniform(0, 2))
            color = 0.25 + 0.6 * sample_color(rng)
            builder.add_primitive(
                (x + length / 2, y, height / 2), (length, 10, height), color, Texture.WINDOWS
            )
            x += length + rng.choice([0, 0, 4])
    builder.add_primitive(
        (STREET_LENGTH + 15, 0, 5), (10, 60, 10), sample_color(rng), Texture.WINDOWS
    )
    return builder.primitives


def _generate_clutter(curb_ys: tuple[float, float], rng: Generator) -> list[Primitive]:
    primitives = []
    for _ in range(rng.integers(4, 11)):
        curb_y = curb_ys[rng.integers(2)]
        x = rng.uniform(5, 40)
        y = curb_y + np.sign(curb_y) * rng.uniform(0.2, SIDEWALK_WIDTH - 0.5)
        builder = ShapeBuilder((x, y), rng.normal(0, 0.4), NO_ACTOR)
        _CLUTTER_SHAPE_FNS[rng.integers(3)](builder, rng)
        primitives += builder.primitives
    return primitives
