"""Conversion of Waymo's images, boxes and range images, shared by both file formats."""

import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from advdet.data.entry import Annotations, Sample
from advdet.data.image_io import read_image
from advdet.data.point_cloud import CameraCalibration, PointCloud
from advdet.utils import console

FRONT_CAMERA = 1  # in Waymo's CameraName
TOP_LASER = 1  # in Waymo's LaserName
TOP_LASER_ORIGIN = (1.43, 0.0, 2.184)  # meters in the vehicle frame
_LABELS_BY_TYPE = {1: 0, 2: 1, 4: 2}  # vehicle, pedestrian and cyclist; type 3 is a sign


class LaserCalibration(NamedTuple):
    """One LiDAR's pose and beam inclinations, in radians."""

    extrinsic: Sequence[float]  # [16]: from the sensor frame to the vehicle frame
    inclinations: Sequence[float] | None  # ascending; if empty, uniform between the limits
    min_inclination: float
    max_inclination: float


class CameraProjections(NamedTuple):
    """The N cells of a range image that project into the front camera's image."""

    rows: np.ndarray  # [N]
    columns: np.ndarray  # [N]
    pixels: np.ndarray  # [N, 2], corrected for the rolling shutter

    @staticmethod
    def from_array(projections: np.ndarray) -> CameraProjections:
        """Select from [H, W, 6]: two (camera, x, y) triples, with the front camera first."""
        rows, columns = np.nonzero(projections[..., 0] == FRONT_CAMERA)
        return CameraProjections(rows, columns, projections[rows, columns, 1:3] + 0.5)


class LidarReturns(NamedTuple):
    """The points of one range image."""

    points: np.ndarray  # [N, 3] meters in the vehicle frame
    pixels: np.ndarray  # [N, 2]


def decode_sample(source: object, jpeg: bytes, boxes: Iterable[Sequence[float]]) -> Sample:
    """Decode an image and its `boxes`, each (type, center x, center y, width, height)."""
    rows = [
        (
            (x - width / 2, y - height / 2, x + width / 2, y + height / 2),
            _LABELS_BY_TYPE[int(object_type)],
            False,
        )
        for object_type, x, y, width, height in boxes
        if object_type in _LABELS_BY_TYPE
    ]
    image = read_image(io.BytesIO(jpeg), name=source)
    return Sample(image, Annotations.from_rows(source, sorted(rows)))


def build_camera_calibration(
    intrinsic: Sequence[float], extrinsic: Sequence[float]
) -> CameraCalibration:
    """Convert Waymo's camera calibration.

    Args:
        intrinsic: f_u, f_v, c_u, c_v, k1, k2, p1, p2 and k3.
        extrinsic: [16], from the camera frame to the vehicle frame.
    """
    f_u, f_v, c_u, c_v, *distortion = intrinsic
    to_camera = np.linalg.inv(np.reshape(extrinsic, (4, 4)))
    return CameraCalibration.from_forward_x_frame(
        to_camera, (f_u, f_v), (c_u, c_v), tuple(distortion)
    )


def convert_range_image(
    ranges: np.ndarray,
    projections: CameraProjections,
    laser: LaserCalibration,
    cell_poses: np.ndarray | None,
    vehicle_pose: Sequence[float],
) -> LidarReturns:
    """Convert the cells that `projections` selects to points.

    Args:
        ranges: [H, W, 4]. Channel 0 is the range in meters, and not positive without a return.
        projections: The N cells to convert.
        laser: The sensor's calibration.
        cell_poses: For the top laser, [N, 6]: the vehicle's roll, pitch, yaw and position in the
            world when each cell was measured. None for other lasers.
        vehicle_pose: [16], from the vehicle frame to the world at the frame's time.
    """
    height, width, _ = ranges.shape
    extrinsic = np.reshape(laser.extrinsic, (4, 4))
    if laser.inclinations is not None and len(laser.inclinations):
        inclinations = np.asarray(laser.inclinations)
    else:
        field_of_view = laser.max_inclination - laser.min_inclination
        inclinations = laser.min_inclination + (np.arange(height) + 0.5) / height * field_of_view
    inclination = inclinations[::-1][projections.rows]
    azimuth = np.pi * (1 - (2 * projections.columns + 1) / width) - np.arctan2(*extrinsic[1::-1, 0])
    horizontal = np.cos(inclination)
    directions = np.stack(
        [horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(inclination)], -1
    )
    distance = ranges[projections.rows, projections.columns, :1]
    points = distance * directions @ extrinsic[:3, :3].T + extrinsic[:3, 3]
    if cell_poses is not None and len(points):  # in float64, because world coordinates are large
        world = Rotation.from_euler("xyz", cell_poses[:, :3]).apply(points) + cell_poses[:, 3:]
        pose = np.reshape(vehicle_pose, (4, 4))
        points = (world - pose[:3, 3]) @ pose[:3, :3]
    has_return = distance[:, 0] > 0
    return LidarReturns(points[has_return], projections.pixels[has_return])


def merge_returns(
    source: object, returns: Sequence[LidarReturns], calibration: CameraCalibration
) -> PointCloud:
    """Concatenate a frame's `returns`. If it has none, report `source` and return no points."""
    if not returns:
        console.log_info(f"{source} has no range image, so it has no LiDAR points.")
        return PointCloud.from_points(np.zeros((0, 3)), calibration)
    points, pixels = map(np.concatenate, zip(*returns, strict=True))
    return PointCloud.from_points(points, calibration, pixels)
