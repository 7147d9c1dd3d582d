"""Tests on files that are built from Waymo's published schemas."""

import io
import struct
import zlib
from collections import defaultdict

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from PIL import Image

from advdet.data.datasets.waymo.range_image import build_camera_calibration
from advdet.data.entry import Modality
from advdet.data.registry import TEST_SPLITS, load_dataset
from advdet.errors import UserError

INTRINSIC = {
    "f_u": 40,
    "f_v": 41,
    "c_u": 20,
    "c_v": 15,
    "k1": 0.04,
    "k2": -0.33,
    "p1": 0,
    "p2": 0,
    "k3": 0,
}
BOXES = [[(4, 10, 12, 4, 8), (3, 5, 5, 2, 2), (1, 30, 20, 10, 6)], [], [(2, 8, 8, 2, 6)]]
ROWS, COLUMNS = 4, 40
TIMESTAMP_KEY = "key.frame_timestamp_micros"


def build_transform(yaw, translation):
    matrix = np.eye(4)
    matrix[:2, :2] = [[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]]
    matrix[:3, 3] = translation
    return matrix


CAMERA, VEHICLE = build_transform(0, [1.5, 0, 2]), build_transform(0.5, [3000, -2000, 40])
# Each laser's extrinsic, its listed inclinations, and the limits that apply if none is listed.
LASERS = {
    2: (build_transform(0, [4, 0, 0.7]), [], -0.2, 0.2),
    1: (build_transform(2.5, [1.4, 0, 2.2]), [-0.3, -0.1, 0.0, 0.02], -0.3, 0.02),
}
INCLINATIONS = {2: [0.15, 0.05, -0.05, -0.15], 1: [0.02, 0.0, -0.1, -0.3]}  # by row


def generate_range_image(frame, laser, number):
    """Return a range image, its projections, and the points in the front camera's view."""
    rng = np.random.default_rng([frame, laser, number])
    ranges, projections, points = (
        np.full((ROWS, COLUMNS, 4), -1.0),
        np.zeros((ROWS, COLUMNS, 6), int),
        {},
    )
    for row, column in np.ndindex(ROWS, COLUMNS):
        heading = np.pi - 2 * np.pi * (column + 0.5) / COLUMNS  # in the vehicle's frame
        if rng.random() < 0.7:
            ranges[row, column, 0] = distance = np.float32(rng.uniform(8, 40))
            projections[row, column, :3] = 1 if abs(heading) < 0.3 else 2, column, 5 * row + laser
            inclination = INCLINATIONS[laser][row]
            ray = np.array(
                [
                    np.cos(heading) * np.cos(inclination),
                    np.sin(heading) * np.cos(inclination),
                    np.sin(inclination),
                ]
            )
            vehicle_motion = [
                0.5 * (laser == 1),
                0,
                0,
            ]  # between the frame's time and the top laser's sweep
            if abs(heading) < 0.3:
                points[row, column] = LASERS[laser][0][:3, 3] + distance * ray + vehicle_motion
    return ranges, projections, points


POSES = np.tile([0, 0, 0.5, *(VEHICLE @ [0.5, 0, 0, 1])[:3]], (ROWS, COLUMNS, 1))


def encode_jpeg(gray_level):
    Image.new("RGB", (40, 30), (gray_level,) * 3).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def write_parquet(directory, no_lidar=None):
    """`no_lidar` is how frame 1 lacks its range images: "absent", "null" or "empty"."""
    tables = defaultdict(list)

    def add_row(component, keys, **fields):
        columns = {
            f"[{component[1]}Component].{k.replace('__', '.')}": v for k, v in fields.items()
        }
        tables[component[0]].append({f"key.{k}": v for k, v in keys.items()} | columns)

    def build_range_image_fields(*matrices):
        return {
            f"range_image_return{n}__{part}": values
            for n, matrix in enumerate(matrices, 1)
            for part, values in (("values", np.float32(matrix).ravel()), ("shape", matrix.shape))
        }

    for name, (extrinsic, inclinations, low, high) in LASERS.items():
        inclination_fields = {
            "beam_inclination__values": inclinations or None,
            "beam_inclination__min": low,
            "beam_inclination__max": high,
        }
        add_row(
            ("lidar_calibration", "LiDARCalibration"),
            {"laser_name": name},
            extrinsic__transform=extrinsic.ravel(),
            **inclination_fields,
        )
    intrinsic = {f"intrinsic__{name}": float(value) for name, value in INTRINSIC.items()}
    for camera in 2, 1:
        extrinsic = (CAMERA * camera).ravel()
        add_row(
            ("camera_calibration", "CameraCalibration"),
            {"camera_name": camera},
            extrinsic__transform=extrinsic,
            **intrinsic,
        )
    for frame, boxes in enumerate(BOXES):
        time = {"frame_timestamp_micros": 10**15 + frame}
        add_row(
            ("vehicle_pose", "VehiclePose"), time, world_from_vehicle__transform=VEHICLE.ravel()
        )
        add_row(
            ("lidar_pose", "LiDARPose"), time | {"laser_name": 1}, **build_range_image_fields(POSES)
        )
        for camera, camera_boxes in (2, BOXES[0]), (1, boxes):
            keys = time | {"camera_name": camera}
            add_row(
                ("camera_image", "CameraImage"),
                keys,
                image=encode_jpeg(50 * frame + 100 * (camera - 1)),
            )
            for object_type, x, y, width, height in camera_boxes:
                box = {
                    "box__center__x": x,
                    "box__center__y": y,
                    "box__size__x": width,
                    "box__size__y": height,
                }
                add_row(("camera_box", "CameraBox"), keys, type=object_type, **box)
        for laser in LASERS:
            ranges, projections, _ = zip(
                *(generate_range_image(frame, laser, n) for n in (0, 1)), strict=True
            )
            keys = time | {"laser_name": laser}
            add_row(("lidar", "LiDAR"), keys, **build_range_image_fields(*ranges))
            add_row(
                ("lidar_camera_projection", "LiDARCameraProjection"),
                keys,
                **build_range_image_fields(*projections),
            )
    rng = np.random.default_rng(0)
    for name, rows in tables.items():
        if no_lidar and name.startswith("lidar"):
            for row in [row for row in rows if row.get(TIMESTAMP_KEY) == 10**15 + 1]:
                row |= {key: None if no_lidar == "null" else [] for key in row if "range" in key}
                if no_lidar == "absent":
                    rows[:] = [other for other in rows if other is not row]
        (directory / name).mkdir(parents=True)
        rng.shuffle(rows)
        pq.write_table(pa.Table.from_pylist(rows), directory / name / "17_20.parquet", 5)


def encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_message(*fields):
    """Serialize (field number, value) pairs as protobuf. A list is an unpacked repeated field."""
    content = b""
    for number, values in fields:
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, bytes):
                content += encode_varint(number << 3 | 2) + encode_varint(len(value)) + value
            elif isinstance(value, float):
                content += encode_varint(number << 3 | 1) + struct.pack("<d", value)
            else:
                content += encode_varint(number << 3) + encode_varint(value)
    return content


def write_tfrecord(directory, no_lidar=None):
    def encode_pose(matrix):
        return encode_message((1, matrix.ravel().tolist()))

    def encode_matrix(matrix):
        integers = (
            b"".join(map(encode_varint, matrix.ravel().tolist())) if matrix.dtype == int else None
        )
        values = integers or np.float32(matrix).tobytes()
        return zlib.compress(
            encode_message((1, values), (2, encode_message((1, list(matrix.shape)))))
        )

    def encode_laser(frame, name):
        images = [
            encode_message((2, encode_matrix(r)), (3, encode_matrix(p)))
            for r, p, _ in (generate_range_image(frame, name, n) for n in (0, 1))
        ]
        poses = encode_message((4, encode_matrix(POSES))) if name == 1 else b""
        return encode_message((1, name), (2, images[0] + poses), (3, images[1]))

    def encode_label(object_type, x, y, width, height):
        return encode_message(
            (1, encode_message((1, x * 1.0), (2, y * 1.0), (4, height * 1.0), (5, width * 1.0))),
            (3, object_type),
            (4, b"id"),
        )

    intrinsic = list(map(float, INTRINSIC.values()))
    cameras = [
        encode_message((1, name), (2, intrinsic), (3, encode_pose(CAMERA * name)))
        for name in (2, 1)
    ]
    lasers = [
        encode_message((1, n), (2, b), (3, low), (4, high), (5, encode_pose(m)))
        for n, (m, b, low, high) in LASERS.items()
    ]
    directory.mkdir()
    with tf.io.TFRecordWriter(str(directory / "segment-17_20_with_camera_labels.tfrecord")) as file:
        for frame, boxes in enumerate(BOXES):
            images = [
                encode_message((1, n), (2, encode_jpeg(50 * frame + 100 * (n - 1)))) for n in (2, 1)
            ]
            labels = [
                encode_message((1, n), (2, [encode_label(*box) for box in camera_boxes]))
                for n, camera_boxes in ((2, BOXES[0]), (1, boxes))
            ]
            context = encode_message((1, b"17_20"), (2, cameras), (3, lasers))
            laser_messages = [encode_laser(frame, name) for name in LASERS]
            if no_lidar and frame == 1:
                empty = (
                    encode_message((2, encode_matrix(np.zeros((0, 0, 4)))))
                    if no_lidar == "empty"
                    else b""
                )
                laser_messages = [
                    encode_message((1, name), (2, empty)) for name in LASERS if no_lidar != "absent"
                ]
            file.write(
                encode_message(
                    (1, context),
                    (2, frame),
                    (3, encode_pose(VEHICLE)),
                    (4, images),
                    (5, laser_messages),
                    (8, labels),
                )
            )


@pytest.fixture(params=[write_parquet, write_tfrecord])
def root(request, tmp_path):
    request.param(tmp_path / "validation")
    return tmp_path


def test_read_waymo_matches_each_frame_to_its_image_boxes_and_points(root):
    data = load_dataset(f"waymo:{root}", TEST_SPLITS, ())
    assert [entry.name for entry in data.entries] == ["17_20_000", "17_20_001", "17_20_002"]
    expected = [[(2, [8, 8, 12, 16]), (0, [25, 17, 35, 23])], [], [(1, [7, 5, 9, 11])]]
    for frame, entry in enumerate(data.entries):
        image, annotations = entry.load()
        assert image.getpixel((0, 0)) == (50 * frame,) * 3
        assert (
            list(zip(annotations.labels, annotations.xyxy.tolist(), strict=True)) == expected[frame]
        )
        visible = [
            (laser, *item)
            for laser in (1, 2)
            for n in (0, 1)
            for item in generate_range_image(frame, laser, n)[2].items()
        ]
        cloud = entry.load_point_cloud()
        np.testing.assert_allclose(cloud.points, [point for *_, point in visible], atol=1e-3)
        assert cloud.pixels.tolist() == [
            [x + 0.5, 5 * y + laser + 0.5] for laser, (y, x), _ in visible
        ]


def test_read_waymo_applies_split_stride(root):
    names = [entry.name for entry in load_dataset(f"waymo:{root}", ["val:2"], ()).entries]
    assert names == ["17_20_000", "17_20_002"]
    with pytest.raises(UserError, match="--split=val:0"):
        load_dataset(f"waymo:{root}", ["val:0"], ())


def test_read_waymo_error_names_truncated_file(root):
    (path,) = (*root.glob("*/lidar/*"), *root.glob("*/*.tfrecord"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=str(path)):
        load_dataset(f"waymo:{root}", TEST_SPLITS, ()).entries[0].load_point_cloud()


def test_projection_matches_opencv_within_radial_limits():
    distortion = (0.04, -0.33, 0.002, -0.003, 0.01)
    calibration = build_camera_calibration((2045, 2050, 950, 633, *distortion), np.eye(4))
    points = np.random.default_rng(0).uniform((8, -4, -2), (40, 4, 2), (20, 3))
    matrix = np.array([[2045, 0, 950], [0, 2050, 633], [0, 0, 1.0]])
    expected, _ = cv2.projectPoints(
        points[:, [1, 2, 0]] * (-1, -1, 1), (0.0,) * 3, (0.0,) * 3, matrix, distortion
    )
    np.testing.assert_allclose(calibration.project(points)[:2], expected[:, 0].T, atol=1e-6)
    assert not calibration.project(np.array([[10, -13.5, 0], [-10, 0, 0]])).valid.any()


def test_read_waymo_ignores_case_of_split_and_directory(root):
    (root / "validation").rename(root / "Validation")
    dataset = load_dataset(f"waymo:{root}", ["VAL:2"], ())
    assert (len(dataset), dataset.split) == (2, "val")


@pytest.mark.parametrize("no_lidar", ["absent", "null", "empty"])
@pytest.mark.parametrize("write_segment", [write_parquet, write_tfrecord])
def test_frame_without_lidar_has_empty_point_cloud(write_segment, no_lidar, tmp_path, capsys):
    write_segment(tmp_path / "validation", no_lidar)
    entries = load_dataset(f"waymo:{tmp_path}", TEST_SPLITS, ()).entries
    expected = [
        sum(len(generate_range_image(frame, laser, n)[2]) for laser in LASERS for n in (0, 1))
        for frame in (0, 2)
    ]
    point_counts = [len(entry.load_point_cloud().points) for entry in entries]
    assert point_counts == [expected[0], 0, expected[1]]
    assert capsys.readouterr().err.count("has no LiDAR points") == 1


@pytest.mark.parametrize("row_group_size", [20, 1000])
def test_parquet_reader_stops_after_requested_rows(row_group_size, tmp_path, monkeypatch):
    write_parquet(tmp_path / "validation")
    path = tmp_path / "validation/lidar/17_20.parquet"
    rows = sorted(pq.read_table(path).to_pylist(), key=lambda row: row[TIMESTAMP_KEY])
    pq.write_table(pa.Table.from_pylist(rows + rows[2:] * 50), path, row_group_size)
    row_counts, iter_batches = [], pq.ParquetFile.iter_batches

    def count_rows(*arguments):
        for batch in iter_batches(*arguments):
            if any(name.startswith("[LiDARComponent]") for name in batch.schema.names):
                row_counts.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", count_rows)
    (entry,) = load_dataset(f"waymo:{tmp_path}", ["val:1000"], ()).entries
    assert len(entry.load_point_cloud().points)
    assert row_counts == [4]  # one batch, of 206 rows


@pytest.mark.parametrize(
    ("component", "old", "new"),
    [
        ("camera_image", encode_jpeg(0), encode_jpeg(0).replace(b"JFIF\0\1\1", b"JFIF\0\1\2")),
        ("camera_box", struct.pack("<d", 30), struct.pack("<d", 31)),
        ("lidar_calibration", struct.pack("<d", 0.7), struct.pack("<d", 0.8)),
    ],
    ids=["image", "box", "lidar"],
)
def test_fingerprint_detects_change_at_equal_size(component, old, new, root):
    def compute_fingerprint():
        dataset = load_dataset(f"waymo:{root}", TEST_SPLITS, ())
        return dataset.compute_entry_fingerprints(Modality.POINT_CLOUD)[0]

    (path,) = (*root.glob(f"*/{component}/*"), *root.glob("*/*.tfrecord"))
    if path.suffix == ".parquet":  # store plain float64, in which the bytes can be replaced
        table = pq.read_table(path)
        fields = [f.with_type(pa.float64()) if ".box." in f.name else f for f in table.schema]
        pq.write_table(table.cast(pa.schema(fields)), path, compression="none")
    before = compute_fingerprint()
    path.write_bytes(path.read_bytes().replace(old, new))
    assert compute_fingerprint() != before
