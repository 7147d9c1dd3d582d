"""Simulated datasets: near street scenes in daylight, and driving scenes in any conditions."""

from functools import partial

import numpy as np
from PIL import Image

from advdet.data.class_names import DRIVING_CLASS_NAMES
from advdet.data.content_hashes import compute_bytes_hash
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, DatasetEntry, Sample
from advdet.data.point_cloud import CameraCalibration, PointCloud
from advdet.data.scene_geometry import SceneGeometry
from advdet.errors import UserError
from advdet.simulator import sensor_degradation
from advdet.simulator.ray_casting import RayHits, cast_rays
from advdet.simulator.scene import NO_ACTOR, Scene
from advdet.simulator.scene_generator import (
    FAR_DISTANCE_RANGES,
    NEAR_DISTANCE_RANGES,
    DistanceRanges,
    generate_street_scene,
)
from advdet.simulator.sensors import Camera, Lidar
from advdet.simulator.shading import render_image

SCENE_COUNTS = {"train": 4000, "val": 200, "test": 200}  # the order seeds the scenes
# An actor that is less visible or smaller than these is a crowd region, which scoring ignores.
MIN_VISIBLE_FRACTION = 0.4
MIN_SIDE_LENGTH = 6  # pixels
CAMERA, WIDE_CAMERA, LIDAR = Camera(), Camera(96, 256), Lidar()
# Measured on 33 frames of KITTI: rays are 5.3 x 2.3 pixels apart in the image, the range noise is
# 0.013 m, and cars' boxes have 70% of the points per pixel that pedestrians' boxes have.
CALIBRATED_LIDAR = Lidar(16, 132, range_noise_std=0.013, car_return_fraction=0.7)
DRIVING_LIDARS = {
    "driving": LIDAR,
    "calibrated": CALIBRATED_LIDAR,
}  # by the name after "simulated:"


def list_scene_names(split: str) -> list[str]:
    """Return the names of a split's scenes, which are also their seeds."""
    if split not in SCENE_COUNTS:
        raise UserError(f"--split={split} is unknown; expected one of: {', '.join(SCENE_COUNTS)}.")
    return [f"{split}_{index:06d}" for index in range(SCENE_COUNTS[split])]


def build_scene(name: str, distances: DistanceRanges = NEAR_DISTANCE_RANGES) -> Scene:
    """Generate the scene that `name`, such as "val_000003", seeds."""
    split, index = name.split("_")
    return generate_street_scene(
        np.random.default_rng([list(SCENE_COUNTS).index(split), int(index)]), distances
    )


def render_sample(scene: Scene) -> Sample:
    """Render and annotate `scene` from the default camera."""
    hits = cast_rays(scene, CAMERA)
    return Sample(Image.fromarray(render_image(scene, CAMERA, hits)), _annotate_actors(scene, hits))


def _annotate_actors(scene: Scene, hits: RayHits) -> Annotations:
    """Return a box around each actor's silhouette within the image, including occluded parts."""
    actor_indices = np.array(
        [*(solid.actor_index for solid in scene.primitives), NO_ACTOR, NO_ACTOR]
    )[hits.primitive_indices]
    rows = []
    for actor_index, (actor, silhouette) in enumerate(
        zip(scene.actors, hits.silhouettes, strict=True)
    ):
        if visible_pixel_count := np.count_nonzero(actor_indices == actor_index):
            y, x = np.nonzero(silhouette)
            is_crowd = (
                visible_pixel_count < MIN_VISIBLE_FRACTION * len(x)
                or min(np.ptp(x), np.ptp(y)) + 1 < MIN_SIDE_LENGTH
            )
            rows.append(((x.min(), y.min(), x.max() + 1, y.max() + 1), actor.label, bool(is_crowd)))
    return Annotations.from_rows("The simulator", rows)


def _load_street_sample(name: str) -> Sample:
    return render_sample(build_scene(name))


def _load_driving_sample(name: str) -> Sample:
    scene = build_scene(name, FAR_DISTANCE_RANGES)
    hits = cast_rays(scene, WIDE_CAMERA)
    image = sensor_degradation.apply_lighting_condition(
        render_image(scene, WIDE_CAMERA, hits), scene, hits
    )
    return Sample(Image.fromarray(image), _annotate_actors(scene, hits))


def _load_point_cloud(name: str, lidar: Lidar) -> PointCloud:
    to_camera = np.eye(4)
    to_camera[:3, 3] = -WIDE_CAMERA.position
    intrinsics = (WIDE_CAMERA.focal_length,) * 2, tuple(WIDE_CAMERA.principal_point)
    points = sensor_degradation.simulate_lidar_scan(build_scene(name, FAR_DISTANCE_RANGES), lidar)
    return PointCloud.from_points(
        points, CameraCalibration.from_forward_x_frame(to_camera, *intrinsics)
    )


def _load_geometry(name: str) -> SceneGeometry:
    """Return the 3D boxes and no ground plane, so that the plane is fitted as on real frames."""
    to_camera = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], float)
    to_camera[:3, 3] = to_camera[:3, :3] @ -WIDE_CAMERA.position
    cars = [
        [*(to_camera @ (*actor.position, 0, 1))[:3], *actor.size, -np.pi / 2 - actor.heading]
        for actor in build_scene(name, FAR_DISTANCE_RANGES).actors
        if DRIVING_CLASS_NAMES[actor.label] == "car"
    ]
    return SceneGeometry(to_camera, None, np.reshape(cars, (-1, 7)))


def read_simulated(split: str) -> DetectionDataset:
    """Return the street scenes of `split`, which is "train", "val" or "test"."""
    entries = (
        DatasetEntry(
            name,
            image_id,
            partial(_load_street_sample, name),
            compute_image_hash=partial(compute_bytes_hash, f"simulated/{name}".encode()),
            is_simulated=True,
        )
        for image_id, name in enumerate(list_scene_names(split), 1)
    )
    return DetectionDataset.from_entries(entries, DRIVING_CLASS_NAMES, "simulated", split)


def read_driving(split: str, variant: str = "driving") -> DetectionDataset:
    """Return the driving scenes of `split`, with 3D boxes and a LiDAR of `DRIVING_LIDARS`."""
    lidar = DRIVING_LIDARS[variant]
    entries = (
        DatasetEntry(
            name,
            image_id,
            partial(_load_driving_sample, name),
            checksum=variant.encode(),
            load_point_cloud=partial(_load_point_cloud, name, lidar),
            lidar_origin=tuple(lidar.position),
            lidar_beam_count=lidar.beam_count,
            load_geometry=partial(_load_geometry, name),
            compute_image_hash=partial(compute_bytes_hash, f"simulated:driving/{name}".encode()),
            is_simulated=True,
        )
        for image_id, name in enumerate(list_scene_names(split), 1)
    )
    return DetectionDataset.from_entries(entries, DRIVING_CLASS_NAMES, "simulated", split)
