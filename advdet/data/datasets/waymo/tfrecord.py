"""Version 1: a TFRecord file of protocol buffers for each segment."""

import zlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from advdet.data.content_hashes import compute_bytes_hash
from advdet.data.datasets.tfrecord_index import TFRecordLocation, index_tfrecord_file
from advdet.data.datasets.waymo import range_image
from advdet.data.datasets.waymo.range_image import FRONT_CAMERA, TOP_LASER
from advdet.data.entry import DatasetEntry, Sample
from advdet.data.point_cloud import MAX_POINTS, PointCloud
from advdet.errors import wrap_parse_errors

# Only the fields that are read, each as name:number:type. An asterisk marks a repeated field.
_MESSAGES = {
    "Frame": "context:1:Context pose:3:Transform images:4:Image* lasers:5:Laser* labels:8:Labels*",
    "Context": "cameras:2:CameraCalibration* lasers:3:LaserCalibration*",
    "CameraCalibration": "name:1:int32 intrinsic:2:double* extrinsic:3:Transform",
    "LaserCalibration": "name:1:int32 inclinations:2:double* min_inclination:3:double "
    "max_inclination:4:double extrinsic:5:Transform",
    "Transform": "values:1:double*",
    "Image": "name:1:int32 jpeg:2:bytes",
    "Laser": "name:1:int32 return1:2:RangeImage return2:3:RangeImage",
    "RangeImage": "ranges:2:bytes projections:3:bytes poses:4:bytes",
    "MatrixFloat": "values:1:float* shape:2:Shape",
    "MatrixInt32": "values:1:int32* shape:2:Shape",
    "Shape": "dims:1:int32*",
    "Labels": "name:1:int32 labels:2:Label*",
    "Label": "box:1:Box type:3:int32",
    "Box": "x:1:double y:2:double height:4:double width:5:double",  # Waymo's width and length
}
_MAX_MATRIX_BYTES = 24 * MAX_POINTS
_DECODE_ERRORS = (DecodeError, zlib.error)


def read_entries(path: Path, stride: int) -> Iterator[DatasetEntry]:
    """Yield every `stride`-th frame of the segment in `path`."""
    segment_name = path.stem.removeprefix("segment-").removesuffix("_with_camera_labels")
    for frame_index, record in list(enumerate(index_tfrecord_file(path)))[::stride]:
        name, source = f"{segment_name}_{frame_index:03d}", f"{path}, frame {frame_index},"
        yield DatasetEntry(
            name,
            name,
            partial(_load_sample, record, source),
            b"%d" % record.length,
            partial(_load_point_cloud, record, source),
            compute_image_hash=cache(partial(_compute_record_hash, record)),
        )


def _compute_record_hash(record: TFRecordLocation) -> str:
    """Hash a frame's image, labels and LiDAR, without reading the rest of its 1 GB segment."""
    with wrap_parse_errors(record.path, "a readable file"):
        return compute_bytes_hash(record.read_bytes())


@cache
def _build_descriptor_pool() -> DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="waymo")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, declared_type in (field.split(":") for field in fields.split()):
            label = "LABEL_REPEATED" if declared_type.endswith("*") else "LABEL_OPTIONAL"
            field = message.field.add(name=name, number=int(number), label=label)
            if (type_name := declared_type.strip("*")) in _MESSAGES:
                field.type_name = type_name
            else:
                field.type = field.Type.Value(f"TYPE_{type_name.upper()}")
    pool = DescriptorPool()
    pool.Add(file)
    return pool


def _parse_message(message_name: str, serialized: bytes) -> Any:
    descriptor = _build_descriptor_pool().FindMessageTypeByName(message_name)
    return message_factory.GetMessageClass(descriptor).FromString(serialized)


def _parse_matrix(message_name: str, compressed: bytes) -> np.ndarray:
    """Return the decompressed array, which is empty if the field is absent."""
    serialized = zlib.decompressobj().decompress(compressed, _MAX_MATRIX_BYTES)
    matrix = _parse_message(message_name, serialized)
    return np.array(matrix.values).reshape(tuple(matrix.shape.dims) or -1)


def _find_by_name(messages: Any, name: int, description: str) -> Any:
    for message in messages:  # their order is arbitrary
        if message.name == name:
            return message
    raise ValueError(f"it lacks {description}")


def _load_sample(record: TFRecordLocation, source: str) -> Sample:
    with wrap_parse_errors(source, "a Waymo frame", *_DECODE_ERRORS):
        frame = _parse_message("Frame", record.read_bytes())
        jpeg = _find_by_name(frame.images, FRONT_CAMERA, "the front camera's image").jpeg
        labels = _find_by_name(frame.labels, FRONT_CAMERA, "the front camera's labels").labels
    boxes = [
        (label.type, label.box.x, label.box.y, label.box.width, label.box.height)
        for label in labels
    ]
    return range_image.decode_sample(source, jpeg, boxes)


def _load_point_cloud(record: TFRecordLocation, source: str) -> PointCloud:
    with wrap_parse_errors(source, "a Waymo frame", *_DECODE_ERRORS):
        frame = _parse_message("Frame", record.read_bytes())
        camera = _find_by_name(
            frame.context.cameras, FRONT_CAMERA, "the front camera's calibration"
        )
        lasers = sorted(frame.lasers, key=lambda laser: laser.name)
        return range_image.merge_returns(
            source,
            [returns for laser in lasers for returns in _convert_laser(frame, laser)],
            range_image.build_camera_calibration(camera.intrinsic, camera.extrinsic.values),
        )


def _convert_laser(frame: Any, laser: Any) -> Iterator[range_image.LidarReturns]:
    """Yield the points of each of the laser's two returns that has a range image."""
    poses = _parse_matrix("MatrixFloat", laser.return1.poses)  # shared by both returns
    for lidar_return in laser.return1, laser.return2:
        if not (ranges := _parse_matrix("MatrixFloat", lidar_return.ranges)).size:
            continue
        message = _find_by_name(
            frame.context.lasers, laser.name, f"laser {laser.name}'s calibration"
        )
        calibration = range_image.LaserCalibration(
            message.extrinsic.values,
            message.inclinations,
            message.min_inclination,
            message.max_inclination,
        )
        if not lidar_return.projections or (laser.name == TOP_LASER and not poses.size):
            raise ValueError(f"it lacks laser {laser.name}'s camera projections or poses")
        projections = range_image.CameraProjections.from_array(
            _parse_matrix("MatrixInt32", lidar_return.projections)
        )
        cell_poses = (
            poses[projections.rows, projections.columns] if laser.name == TOP_LASER else None
        )
        yield range_image.convert_range_image(
            ranges, projections, calibration, cell_poses, frame.pose.values
        )
