"""Sensors that fail without an attacker: lost, with fewer beams, or miscalibrated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from advdet.attacks.base import AttackResult
from advdet.structures.boxes import rasterize_boxes
from fusion_tf.attacks.config import SensorFault
from fusion_tf.attacks.sensor_attack import PerturbedFrames
from fusion_tf.data.frames import FrameBatch

BEAM_COUNT = 64
TOP_ELEVATION, FIELD_OF_VIEW = 2.0, 26.8  # degrees, of KITTI's scanner


def apply_sensor_fault(
    fault: SensorFault,
    frames: FrameBatch,
    lidar_origin: Sequence[float],
    beam_count: int = BEAM_COUNT,
) -> PerturbedFrames:
    """Apply `fault`. `lidar_origin` is the scanner's position in the frame of the points.

    `beams` keeps the same fraction of the scanner's `beam_count` beams as of `BEAM_COUNT`.
    """
    camera, clouds = frames.camera, frames.point_clouds
    rays, offsets = clouds.points - np.array(lidar_origin, "f"), np.zeros_like(clouds.points)
    match fault.name:
        case "no_camera":
            is_valid = rasterize_boxes(camera.valid_region[:, None], camera.images.shape[1:3])
            camera = camera._replace(images=np.where(is_valid, np.float32(0), camera.images))
        case "no_lidar":
            clouds = clouds._replace(valid=np.zeros_like(clouds.valid))
        case "beams":
            # Point clouds carry no beam indices, so a band of elevation stands for a beam.
            elevation = np.degrees(np.arctan2(rays[..., 2], np.hypot(rays[..., 0], rays[..., 1])))
            beam_index = np.floor((TOP_ELEVATION - elevation) / (FIELD_OF_VIEW / beam_count))
            is_kept = beam_index * fault.amount % BEAM_COUNT < fault.amount
            clouds = clouds._replace(valid=clouds.valid & is_kept)
        case "miscalibrated":
            for row, key in enumerate(camera.random_keys):
                axis = np.random.default_rng(key.view(np.uint32)).standard_normal(3)
                rotation = Rotation.from_rotvec(fault.amount * axis / np.linalg.norm(axis), True)
                offsets[row] = rotation.apply(rays[row]) - rays[row]
    return PerturbedFrames(frames._replace(camera=camera, point_clouds=clouds), offsets)


@dataclass(frozen=True)
class SensorFaultAttack:
    """A sensor fault, as the evaluator takes an attack."""

    name: str
    fault: SensorFault
    lidar_origin: Sequence[float]
    beam_count: int = BEAM_COUNT

    def perturb(self, batch: FrameBatch) -> AttackResult[PerturbedFrames]:
        return AttackResult(
            apply_sensor_fault(self.fault, batch, self.lidar_origin, self.beam_count)
        )
