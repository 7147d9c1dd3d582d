import numpy as np
import pytest
import tensorflow as tf
from fusion_factories import build_frame_batch, build_random_frame
from hypothesis import given
from hypothesis import strategies as st

from advdet.data.point_cloud import CameraCalibration, PointCloud
from advdet.data.registry import TRAINING_SPLITS, load_dataset
from advdet.errors import UserError
from fusion_tf.data.depth_maps import render_batch_maps, render_depth_maps, render_point_cloud
from fusion_tf.data.frames import SensorFrame

CALIBRATION = CameraCalibration.from_forward_x_frame(np.eye(4), (4.0, 4.0), (3.5, 2.5))


def render_by_brute_force(cloud, size, cells, point_offsets=0.0):
    """Return the depth and distance [2, len(cells)] at (row, column) `cells`, in float64."""
    x, y, depth, _ = cloud.calibration.project(cloud.points.astype(float) + point_offsets)
    is_visible = (depth > 0) & (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])
    distances = np.hypot(x[is_visible] - cells[:, 1:] - 0.5, y[is_visible] - cells[:, :1] - 0.5)
    return np.stack([depth[is_visible][distances.argmin(1)], distances.min(1)])


@given(st.integers(0, 1000))
def test_render_dense_maps_matches_brute_force(seed):
    points = np.random.default_rng(seed).uniform((-5, -9, -6), (20, 9, 6), (60, 3))
    expected = render_by_brute_force(
        PointCloud(points, None, CALIBRATION), (5, 7), np.argwhere(np.ones((5, 7)))
    )
    actual = np.reshape(
        render_point_cloud(PointCloud.from_points(points, CALIBRATION), (5, 7)), (2, -1)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_render_dense_maps_gradient_matches_finite_differences_on_kitti(data_directory):
    cloud = (
        load_dataset(f"kitti:{data_directory}/kitti", TRAINING_SPLITS, ())
        .entries[0]
        .load_point_cloud()
    )
    size, rng = (370, 1224), np.random.default_rng(0)
    cells, weights = rng.integers(size, size=(60, 2)), rng.normal(size=(2, 60))
    point_offsets = tf.zeros_like(cloud.points)
    with tf.GradientTape() as tape:
        tape.watch(point_offsets)
        maps = tf.function(lambda x: render_point_cloud(cloud, size, x), autograph=False)(
            point_offsets
        )
        actual = tf.stack([tf.gather_nd(values, cells) for values in maps])
        total = tf.reduce_sum(actual * weights)
    np.testing.assert_allclose(actual, render_by_brute_force(cloud, size, cells), atol=1e-3)

    gradient = tf.convert_to_tensor(tape.gradient(total, point_offsets)).numpy()
    for axis in np.eye(3):
        direction = rng.normal(size=(len(gradient), 1)) * axis
        forward, backward = (
            render_by_brute_force(cloud, size, cells, h * direction) for h in (1e-7, -1e-7)
        )
        slope = np.sum((forward - backward) * weights) / 2e-7
        assert abs(slope) > 1
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=5e-3)


def test_render_dense_maps_keeps_stored_pixels_at_zero_offset():
    """Waymo's stored pixels include its rolling shutter, which the calibration does not."""
    cloud = PointCloud.from_points(
        np.array([[5.0, 0, 0], [9, 1, 1]]), CALIBRATION, np.array([[0.5, 0.5], [6.5, 4.5]])
    )
    point_offsets = tf.zeros([2, 3])
    with tf.GradientTape() as tape:
        tape.watch(point_offsets)
        maps = render_point_cloud(cloud, (5, 7), point_offsets)
    np.testing.assert_array_equal(maps, render_point_cloud(cloud, (5, 7)))
    assert (maps.depth[0, 0], maps.depth[4, 6]) == (5, 9)
    assert maps.distance[4, 6] < 1e-5
    assert np.isfinite(tape.gradient(maps, point_offsets)).all()


@pytest.mark.parametrize("points", [[], [[-1, 0, 0], [np.nan] * 3], [[1, 50, 0]]])
def test_render_dense_maps_is_empty_without_visible_points(points):
    maps = render_point_cloud(
        PointCloud.from_points(np.reshape(points, (-1, 3)), CALIBRATION), (3, 4)
    )
    assert (np.max(maps.depth), np.min(maps.distance)) == (0, 5)


@given(st.integers(0, 100))
def test_render_batch_maps_applies_offsets_in_flipped_and_padded_frame(seed):
    sample, point_cloud, _ = build_random_frame(seed, points=50)
    offsets = np.random.default_rng(seed).uniform(-1, 1, (50, 3)).astype("f")
    frames = build_frame_batch(SensorFrame(sample, point_cloud.transform_pixels((-1, 1), (64, 0))))
    maps = render_batch_maps(frames.point_clouds, frames.valid_region, (64, 64), offsets[None])
    actual = np.asarray(maps)[:, 0]
    expected = np.asarray(render_point_cloud(point_cloud, (40, 64), offsets))[..., ::-1]
    assert np.mean(np.abs(actual[:, 12:52] - expected) > 1e-3) < 1e-3
    assert not actual[0, :12].any()


PROJECTION = np.array([[4, 0, 3.5, 0.2], [0, 4, 2.5, 0], [0, 0, 1, 0.01]])
TO_CAMERA = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
POINTS = np.random.default_rng(0).uniform((-10, -9, -6), (20, 9, 6), (60, 3)).astype("f")
POINTS[7] = np.nan


def render_with_numpy(points):
    """Return the maps [2, 5, 7] from the matrices, with no code of the library."""
    camera_points = TO_CAMERA @ np.column_stack([points, np.ones(len(points))]).T
    u, v, w = PROJECTION @ camera_points
    x, y = u / w, v / w
    is_visible = (w > 0) & (x >= 0) & (x < 7) & (y >= 0) & (y < 5)
    rows, columns = np.indices((5, 7))[..., None] + 0.5
    distances = np.hypot(x[is_visible] - columns, y[is_visible] - rows)
    return np.stack([camera_points[2, is_visible][distances.argmin(-1)], distances.min(-1)])


@pytest.mark.parametrize("offsets", [None, np.tile([12.0, 0.5, -0.5], (60, 1))])
def test_render_depth_maps_matches_numpy(offsets):
    """The offsets move points from behind the camera into the image."""
    maps = render_depth_maps(POINTS, PROJECTION, TO_CAMERA, (5, 7), offsets)
    expected = render_with_numpy(POINTS if offsets is None else POINTS + offsets)
    np.testing.assert_allclose(maps, expected, atol=1e-5)


def test_render_depth_maps_gradient_matches_finite_differences_for_each_point():
    weights = np.random.default_rng(1).standard_normal((2, 5, 7), np.float32)

    @tf.function(autograph=False)
    def compute_gradient(offsets):
        with tf.GradientTape() as tape:
            tape.watch(offsets)
            maps = render_depth_maps(POINTS, PROJECTION, TO_CAMERA, (5, 7), offsets)
            loss = tf.reduce_sum(tf.stack(maps) * weights)
        return tape.gradient(loss, offsets)

    expected = [
        np.sum((render_with_numpy(POINTS + step) - render_with_numpy(POINTS - step)) * weights)
        / 2e-6
        for step in 1e-6 * np.eye(180).reshape(180, 60, 3)
    ]
    np.testing.assert_allclose(
        compute_gradient(tf.zeros([60, 3])), np.reshape(expected, (60, 3)), atol=1e-4
    )


def test_render_depth_maps_is_empty_without_points():
    depth, distance = render_depth_maps(np.zeros((0, 3)), PROJECTION, TO_CAMERA, (3, 4))
    assert (np.max(depth), np.min(distance)) == (0, 5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("points", POINTS[:, :2], r"points has shape \(60, 2\)"),
        ("points", "000000.bin", "points has type str"),
        ("projection", np.eye(3), r"projection has shape \(3, 3\); expected a 3 x 4"),
        ("projection", np.zeros((3, 4)), "has rank 0"),
        ("to_camera", TO_CAMERA.T, "last row"),
        ("to_camera", TO_CAMERA * np.nan, "to_camera contains NaN"),
        ("image_size", 64, "image_size is 64"),
        ("image_size", (0, 7), r"image_size is \(0, 7\)"),
        ("point_offsets", np.zeros((1, 3)), r"shape \(1, 3\); expected \(60, 3\)"),
    ],
)
def test_render_depth_maps_rejects_invalid_argument(name, value, message):
    arguments = {
        "points": POINTS,
        "projection": PROJECTION,
        "to_camera": TO_CAMERA,
        "image_size": (5, 7),
    }
    with pytest.raises(UserError, match=message):
        render_depth_maps(**arguments | {name: value})
