"""Version 2: a Parquet file for each segment and component. Rows are joined on keys, not order."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from advdet.data.content_hashes import compute_bytes_hash, compute_file_hash
from advdet.data.datasets.waymo import range_image
from advdet.data.datasets.waymo.range_image import FRONT_CAMERA, TOP_LASER
from advdet.data.entry import DatasetEntry, Sample
from advdet.data.point_cloud import PointCloud
from advdet.errors import wrap_parse_errors
from advdet.utils.thread_pool import LOADER_THREAD_COUNT

_TIMESTAMP_KEY = "key.frame_timestamp_micros"
_CAMERA_KEY = "key.camera_name"
_LASER_KEY = "key.laser_name"
_POINT_CLOUD_COMPONENTS = {
    "camera_calibration": "CameraCalibration",
    "lidar": "LiDAR",
    "lidar_calibration": "LiDARCalibration",
    "lidar_pose": "LiDARPose",
    "lidar_camera_projection": "LiDARCameraProjection",
    "vehicle_pose": "VehiclePose",
}
# From a component's directory name to its name in the column names.
_COMPONENTS = {"camera_image": "CameraImage", "camera_box": "CameraBox"} | _POINT_CLOUD_COMPONENTS
_BOX_FIELDS = ("type", "box.center.x", "box.center.y", "box.size.x", "box.size.y")
_CAMERA_FIELDS = (
    *(f"intrinsic.{name}" for name in "f_u f_v c_u c_v k1 k2 p1 p2 k3".split()),
    "extrinsic.transform",
)
_LASER_FIELDS = (
    "extrinsic.transform",
    *(f"beam_inclination.{name}" for name in ("values", "min", "max")),
)
_RANGE_IMAGE_FIELDS = tuple(
    f"range_image_return{number}.{name}" for number in (1, 2) for name in ("values", "shape")
)
_BATCH_SIZE = 4  # rows; a range image takes megabytes
_CACHED_SEGMENT_COUNT = LOADER_THREAD_COUNT + 1  # each thread may be in another segment


# Compared by identity, so that a dataset that is read again gets nothing from the caches below.
@dataclass(frozen=True, eq=False)
class _Segment:
    image_path: Path
    timestamps: frozenset[int] | None = None  # of the requested frames; None requests all
    lock: threading.Lock = field(default_factory=threading.Lock)  # threads share one file pass

    @cached_property
    def image_file_hash(self) -> str:
        return compute_file_hash(self.image_path)

    def get_path(self, component: str) -> Path:
        return self.image_path.parent.parent / component / self.image_path.name

    def read_rows(self, component: str, *fields: str) -> Iterator[tuple[Any, ...]]:
        """Yield the timestamp, laser and `fields` of each requested row.

        The small key columns locate these rows. Of the other columns, a row group is decoded only
        up to its last requested row.
        """
        path = self.get_path(component)
        columns = [f"[{_COMPONENTS[component]}Component].{name}" for name in fields]
        with (
            wrap_parse_errors(path, f"Waymo's {component}", pa.ArrowException),
            pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            names = file.schema_arrow.names
            key_columns = [key for key in (_TIMESTAMP_KEY, _CAMERA_KEY, _LASER_KEY) if key in names]
            for group in range(file.num_row_groups):
                keys = file.read_row_group(group, key_columns).to_pylist()
                requested = {row: key for row, key in enumerate(keys) if self._is_requested(key)}
                batches = file.iter_batches(_BATCH_SIZE, [group], [*key_columns, *columns])
                start = 0
                while requested:
                    batch = next(batches)
                    for row in range(len(batch)):
                        if key := requested.pop(start + row, None):
                            values = (_convert_scalar(batch[column][row]) for column in columns)
                            yield key.get(_TIMESTAMP_KEY), key.get(_LASER_KEY), *values
                    start += len(batch)

    def read_range_images(
        self, component: str, return_count: int
    ) -> Iterator[tuple[tuple[int, int, int], np.ndarray]]:
        """Yield (timestamp, laser, return index) and the array of each non-empty range image."""
        fields = _RANGE_IMAGE_FIELDS[: 2 * return_count]
        for timestamp, laser, *cells in self.read_rows(component, *fields):
            for index, (values, shape) in enumerate(zip(cells[::2], cells[1::2], strict=True)):
                if values is not None and len(values):
                    yield (timestamp, laser, index), values.reshape(shape)

    def _is_requested(self, key: dict[str, int]) -> bool:
        """Calibration rows have no timestamp, and LiDAR rows have no camera."""
        timestamp = key.get(_TIMESTAMP_KEY)
        return key.get(_CAMERA_KEY, FRONT_CAMERA) == FRONT_CAMERA and (
            self.timestamps is None or timestamp is None or timestamp in self.timestamps
        )


def read_entries(image_path: Path, stride: int) -> Iterator[DatasetEntry]:
    """Yield every `stride`-th frame of the segment whose camera_image file is `image_path`."""
    timestamps = sorted({row[0] for row in _Segment(image_path).read_rows("camera_image")})
    segment = _Segment(image_path, frozenset(timestamps[::stride]))
    checksum = b"%d" % image_path.stat().st_size
    point_cloud_paths = tuple(map(segment.get_path, _POINT_CLOUD_COMPONENTS))
    for frame_index, timestamp in list(enumerate(timestamps))[::stride]:
        name = f"{image_path.stem}_{frame_index:03d}"
        yield DatasetEntry(
            name,
            name,
            partial(_load_sample, segment, timestamp),
            checksum,
            partial(_load_point_cloud, segment, timestamp),
            compute_image_hash=partial(_compute_image_hash, segment, timestamp),
            point_cloud_paths=point_cloud_paths,
            annotation_paths=(segment.get_path("camera_box"),),
        )


def _convert_scalar(value: pa.Scalar) -> Any:
    is_list = value.is_valid and hasattr(value, "values")
    return value.values.to_numpy() if is_list else value.as_py()


def _compute_image_hash(segment: _Segment, timestamp: int) -> str:
    """Derive the hash from the file's hash, which is cached on disk, to decode no row."""
    return compute_bytes_hash(f"{segment.image_file_hash} {timestamp}".encode())


def _load_sample(segment: _Segment, timestamp: int) -> Sample:
    with segment.lock:
        jpegs, boxes = _read_images_and_boxes(segment)
    source = f"{segment.image_path}, timestamp {timestamp},"
    return range_image.decode_sample(source, jpegs[timestamp], boxes[timestamp])


def _load_point_cloud(segment: _Segment, timestamp: int) -> PointCloud:
    with (
        segment.lock,
        wrap_parse_errors(segment.get_path("lidar"), "consistent with the other components"),
    ):
        return _read_point_clouds(segment)[timestamp]


@lru_cache(_CACHED_SEGMENT_COUNT)
def _read_images_and_boxes(
    segment: _Segment,
) -> tuple[dict[int, bytes], dict[int, list[list[float]]]]:
    boxes = defaultdict(list)
    for timestamp, _, *box in segment.read_rows("camera_box", *_BOX_FIELDS):
        boxes[timestamp].append(box)
    jpegs = {timestamp: jpeg for timestamp, _, jpeg in segment.read_rows("camera_image", "image")}
    return jpegs, boxes


@lru_cache(_CACHED_SEGMENT_COUNT)
def _read_point_clouds(segment: _Segment) -> dict[int, PointCloud]:
    """Read each file once, and keep only the points that project into the front camera."""
    ((_, _, *intrinsic, extrinsic),) = segment.read_rows("camera_calibration", *_CAMERA_FIELDS)
    lasers = {
        laser: range_image.LaserCalibration(*fields)
        for _, laser, *fields in segment.read_rows("lidar_calibration", *_LASER_FIELDS)
    }
    vehicle_poses = {
        timestamp: pose
        for timestamp, _, pose in segment.read_rows("vehicle_pose", "world_from_vehicle.transform")
    }
    projections = {
        key: range_image.CameraProjections.from_array(array)
        for key, array in segment.read_range_images("lidar_camera_projection", 2)
    }
    # Both returns share the first return's poses.
    cell_poses = {
        key: array[projections[key].rows, projections[key].columns]
        for (timestamp, laser, _), array in segment.read_range_images("lidar_pose", 1)
        for key in ((timestamp, laser, 0), (timestamp, laser, 1))
        if key in projections
    }
    returns: dict[int, dict[tuple[int, int, int], range_image.LidarReturns]] = defaultdict(dict)
    for key, ranges in segment.read_range_images("lidar", 2):
        timestamp, laser, _ = key
        if key not in projections or (laser == TOP_LASER and key not in cell_poses):
            raise ValueError(
                f"laser {laser} at timestamp {timestamp} has no row in "
                + ("lidar_pose" if key in projections else "lidar_camera_projection")
            )
        returns[timestamp][key] = range_image.convert_range_image(
            ranges,
            projections[key],
            lasers[laser],
            cell_poses[key] if laser == TOP_LASER else None,
            vehicle_poses[timestamp],
        )
    calibration = range_image.build_camera_calibration(intrinsic, extrinsic)
    return {
        timestamp: range_image.merge_returns(
            f"{segment.get_path('lidar')}, timestamp {timestamp},",
            [returns[timestamp][key] for key in sorted(returns[timestamp])],
            calibration,
        )
        for timestamp in segment.timestamps or ()
    }
