"""Parsers of KITTI's label, calibration, ground plane and point cloud files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advdet.data.entry import Annotations, KittiAnnotation
from advdet.data.point_cloud import MAX_POINTS, CameraCalibration, PointCloud
from advdet.data.scene_geometry import SceneGeometry, normalize_plane
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils import console
from advdet.utils.file_io import read_text

# The (label, crowd) rows of each object type. Other types are background.
ROWS_BY_OBJECT_TYPE = {
    "car": [(0, False)],
    "van": [(0, True)],
    "pedestrian": [(1, False)],
    "person_sitting": [(1, True)],
    "cyclist": [(2, False)],
    "dontcare": [(0, True), (1, True), (2, True)],
    "truck": [],
    "tram": [],
    "misc": [],
}
LABEL_FIELD_COUNT = 15  # a score may follow
_OBJECT_TYPE_PATTERN = re.compile(r"[^\W\d][\w./-]*")
# The tracking benchmark's calibration keys, and the object benchmark's keys for the same matrices.
_CALIBRATION_ALIASES = {"r_rect": "r0_rect", "tr_velo_cam": "tr_velo_to_cam"}

# Values per point, as little-endian float32 that start with x, y and z. KITTI adds the reflectance.
# Converters write no reflectance, or add a ring index (nuScenes), an elongation, a time or colors.
KITTI_VALUE_COUNT = 4
_OTHER_VALUE_COUNTS = (3, 5, 6, 7)
_MIN_Z_SCORE = 5
_MAX_COORDINATE = 1e6  # meters
_SAMPLE_BYTES = 1 << 16  # from which the value count is determined
_CHECKSUM_BYTES = 4096


class LabelRow(NamedTuple):
    """One line of a label file."""

    source: str  # the file and the line number, for error messages
    annotation: KittiAnnotation
    box_3d_fields: Sequence[str]  # height, width, length, x, y, z, rotation; parsed on demand


def convert_kitti_boxes(
    source: object, boxes: Iterable[tuple[str, Sequence[float]]]
) -> Annotations:
    """Convert (object type, xyxy) pairs by `ROWS_BY_OBJECT_TYPE`. `source` is for errors."""
    rows = [
        (xyxy, label, crowd)
        for object_type, xyxy in boxes
        for label, crowd in ROWS_BY_OBJECT_TYPE.get(object_type.lower(), ())
    ]
    return Annotations.from_rows(source, rows)


def read_object_labels(path: Path) -> list[LabelRow]:
    """Read the object benchmark's label file of one frame.

    Raises:
        UserError: The file is missing, or a line is malformed.
    """
    return [_parse_label(source, fields) for source, fields in _read_lines(path)]


def read_tracking_labels(path: Path) -> dict[int, list[LabelRow]]:
    """Read the tracking benchmark's label file of one sequence, grouped by frame number.

    Raises:
        UserError: The file is missing, or a line is malformed.
    """
    rows_by_frame: dict[int, list[LabelRow]] = {}
    for source, fields in _read_lines(path):
        row = _parse_label(source, fields, prefix_length=2)  # the frame number and the track id
        if row.annotation.object_type == "person":  # this benchmark's name for Person_sitting
            row = row._replace(annotation=KittiAnnotation("person_sitting", *row.annotation[1:]))
        with wrap_parse_errors(source, "a KITTI label"):
            rows_by_frame.setdefault(int(fields[0]), []).append(row)
    return rows_by_frame


def read_geometry(
    calibration_path: Path, plane_path: Path, labels: Iterable[LabelRow]
) -> SceneGeometry:
    """Read a frame's geometry. Its plane is None if `plane_path` does not exist.

    Raises:
        UserError: A file is malformed, or a car has no 3D box.
    """
    cars = []
    for source, annotation, fields in labels:
        if annotation.object_type == "car":
            with wrap_parse_errors(source, "a KITTI label with a 3D box"):
                height, width, length, x, y, z, rotation = box = np.array(fields, float)
                if not np.isfinite(box).all() or min(height, width, length) <= 0:
                    raise ValueError(
                        f"its box is {' '.join(fields)}; expected finite values and positive sizes"
                    )
            cars.append((x, y, z, length, width, height, rotation))
    plane = _read_plane(plane_path) if plane_path.exists() else None
    return SceneGeometry(_read_matrices(calibration_path)[1], plane, np.reshape(cars, (-1, 7)))


def read_calibration(path: Path) -> CameraCalibration:
    """Read the calibration of the left color camera.

    Raises:
        UserError: The file is missing or malformed.
    """
    return CameraCalibration.from_matrices(*_read_matrices(path))


def read_point_cloud(path: Path, calibration_path: Path) -> PointCloud:
    """Read a .bin file with 3 to 7 float32 values per point.

    Raises:
        UserError: A file is missing, truncated or malformed.
    """
    with wrap_parse_errors(path, "a KITTI point cloud"):
        value_count = _read_value_count(path)
        points = np.fromfile(path, "<f4").reshape(-1, value_count)[:, :3]
    return PointCloud.from_points(points, read_calibration(calibration_path))


def compute_point_cloud_checksum(path: Path, calibration_path: Path) -> bytes:
    """Return the file's size and first bytes, and the calibration.

    Raises:
        UserError: As `read_point_cloud`, so that a bad file is found before any work starts.
    """
    with wrap_parse_errors(path, "a KITTI point cloud"), path.open("rb") as file:
        _read_value_count(path)
        checksum = b"%d" % path.stat().st_size + file.read(_CHECKSUM_BYTES)
    return checksum + read_calibration(calibration_path).flatten().tobytes()


def _read_lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each non-empty line's description for error messages, and its fields."""
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.replace(",", " ").replace(";", " ").split():
            yield f"{path}, line {line_number},", fields


def _parse_label(source: str, fields: list[str], prefix_length: int = 0) -> LabelRow:
    with wrap_parse_errors(source, "a KITTI label"):
        expected_count = prefix_length + LABEL_FIELD_COUNT
        if len(fields) not in (expected_count, expected_count + 1):
            raise ValueError(f"it has {len(fields)} fields; expected {expected_count}")
        object_type, *numbers = fields[prefix_length:]
        if not _OBJECT_TYPE_PATTERN.fullmatch(object_type):
            raise ValueError(f"its type is {object_type!r}; expected a name such as Car")
        truncation, occlusion, _, *xyxy = map(float, numbers[:7])
    annotation = KittiAnnotation(object_type.lower(), truncation, occlusion, xyxy)
    return LabelRow(source, annotation, numbers[7:14])


def _read_plane(path: Path) -> np.ndarray:
    """Read the last line; a header may precede it."""
    lines = [fields for _, fields in _read_lines(path)]
    with wrap_parse_errors(path, "a ground plane"):
        plane = np.array(lines[-1] if lines else [], float)
        if len(plane) != 4 or not np.isfinite(plane).all() or -normalize_plane(plane)[1] < 0.5:
            raise ValueError("its last line must be a, b, c and d of a nearly level plane")
    return normalize_plane(plane)


def _read_matrices(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return P2 [3, 4], and the transform [4, 4] from the LiDAR to the rectified camera frame."""
    lines_by_key: dict[str, set[tuple[str, ...]]] = {}
    for line in read_text(path).splitlines():
        if fields := line.replace(":", " ").replace(",", " ").split():
            key = _CALIBRATION_ALIASES.get(fields[0].lower(), fields[0].lower())
            lines_by_key.setdefault(key, set()).add(tuple(fields[1:]))

    def parse_matrix(key: str, column_count: int) -> np.ndarray:
        if key.lower() not in lines_by_key:
            raise KeyError(key)
        fields, *other_lines = lines_by_key[key.lower()]
        if other_lines:
            raise ValueError(f"it has {1 + len(other_lines)} different lines for {key}")
        matrix = np.array([float(field) for field in fields])
        if matrix.size != 3 * column_count or not np.isfinite(matrix).all():
            raise ValueError(
                f"{key} needs {3 * column_count} finite numbers, "
                f"and has {np.isfinite(matrix).sum()}"
            )
        return matrix.reshape(3, column_count)

    with wrap_parse_errors(path, "a KITTI calibration"):
        projection = parse_matrix("P2", 4)
        to_camera = parse_matrix("R0_rect", 3) @ parse_matrix("Tr_velo_to_cam", 4)
        if abs(determinant := np.linalg.det(to_camera[:, :3])) < 0.5:
            raise ValueError(
                f"R0_rect and Tr_velo_to_cam must be rotations, but their product has the "
                f"determinant {determinant:.3g}"
            )
        if np.linalg.matrix_rank(projection[:, :3]) < 3:
            raise ValueError("the first three columns of P2 are singular")
    return projection, np.vstack([to_camera, [0, 0, 0, 1]])


def _read_value_count(path: Path) -> int:
    """Return the number of values per point, after checking the file's size and value range."""
    values = np.fromfile(path, "<f4", _SAMPLE_BYTES // 4)
    values = np.where(np.isfinite(values), values, 0)
    value_count = _estimate_period(values)
    point_count, remainder = divmod(path.stat().st_size, 4 * value_count)
    if remainder:
        raise ValueError(
            f"it is truncated inside point {point_count + 1:,}, "
            f"at {value_count} float32 values per point"
        )
    if point_count > MAX_POINTS:
        raise UserError(f"{path} has {point_count:,} points; the limit is {MAX_POINTS:,}.")
    # The low half of a float64, read as float32, has an arbitrary exponent.
    x = values[::value_count]
    if np.count_nonzero((np.abs(x) > _MAX_COORDINATE) & (np.abs(x) < 1e38)) > len(x) / 20:
        raise ValueError(
            f"it has coordinates of up to {np.abs(x).max():.1e}; "
            "expected meters as little-endian float32"
        )
    if value_count != KITTI_VALUE_COUNT:
        _log_value_count(path.parent, value_count)
    return value_count


def _estimate_period(values: np.ndarray) -> int:
    """Return the number of values per point, which the file format does not store.

    On average, a value is nearer to the same field of the next point than to any other field, so
    the mean of |values[i + lag] - values[i]| is lowest when the lag is a multiple of the period.
    KITTI's period holds unless a paired z-test shows that another lag is better.
    """
    values = np.clip(values, -1e3, 1e3).astype(float)  # so that no outlier decides
    period = KITTI_VALUE_COUNT
    if (count := len(values) - max(_OTHER_VALUE_COUNTS)) < _MIN_Z_SCORE**2:
        return period

    def compute_distances(lag: int) -> np.ndarray:
        return np.abs(values[lag : lag + count] - values[:count])

    for lag in _OTHER_VALUE_COUNTS:
        gains = compute_distances(period) - compute_distances(lag)
        if gains.mean() > _MIN_Z_SCORE * gains.std() / np.sqrt(count):
            period = lag
    return period


@cache  # once per directory
def _log_value_count(directory: Path, value_count: int) -> None:
    console.log_info(
        f"Point clouds in {directory} have {value_count} values per point instead of KITTI's "
        f"{KITTI_VALUE_COUNT}; the first three are read as x, y and z."
    )
