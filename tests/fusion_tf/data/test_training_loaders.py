import numpy as np
import pytest
import tensorflow as tf
from factories import SIMULATED_NAMES
from fusion_factories import build_frame_batch, build_random_frame
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, DatasetEntry, Modality, Sample
from advdet.data.point_cloud import PointCloud
from fusion_tf.data.depth_maps import render_batch_maps
from fusion_tf.data.frame_cache import FrameCache
from fusion_tf.data.frames import SensorFrame
from fusion_tf.data.training_loaders import MosaicLoader, PointCloudLoader

BOX = [12, 8, 40, 32]


def build_marked_entry():
    """Return a 128 x 80 frame and its box's mask: white at 5 m, on black at 20 m."""
    calibration = build_random_frame().point_cloud.calibration
    y, x = np.indices((40, 64)) + 0.5
    inside = (x > BOX[0]) & (x < BOX[2]) & (y > BOX[1]) & (y < BOX[3])
    depth = np.where(inside, 5.0, 20.0)
    points = np.stack([depth, (32 - x) * depth / 40, (20 - y) * depth / 40], -1).reshape(-1, 3)
    image = Image.fromarray(inside).convert("RGB").resize((128, 80), Image.Resampling.NEAREST)
    sample = Sample(image, Annotations.from_rows("", [(np.multiply(BOX, 2), 0, False)]))
    cloud = PointCloud.from_points(points, calibration).transform_pixels((2, 2))
    return DatasetEntry("a", 1, lambda: sample, load_point_cloud=lambda: cloud), inside


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    data = DetectionDataset.from_entries([build_marked_entry()[0]], SIMULATED_NAMES)
    cache = FrameCache(data, (64, 64), Modality.POINT_CLOUD, tmp_path_factory.mktemp("cache"))
    cache.populate()
    return cache


def assert_aligned(camera, depth):
    (image,), (depth,) = camera.images, np.asarray(depth)
    is_near = (depth > 0) & (depth < 10)
    assert np.mean(is_near != (image[..., 0] > 0.6)) < 0.04
    for left, top, right, bottom in np.rint(
        camera.ground_truth.xyxy[camera.ground_truth.valid]
    ).astype(int):
        assert is_near[top + 1 : bottom - 1, left + 1 : right - 1].all()


@given(st.integers(0, 10_000))
def test_loaders_keep_images_maps_and_boxes_aligned(cache, example_index):
    assert_aligned(
        (mosaic := MosaicLoader(cache, 0).load_batch([example_index])).camera, mosaic.maps.depth
    )
    frames = PointCloudLoader(cache, 0).load_batch([example_index])
    assert frames.camera.ground_truth.valid.sum() == 1
    assert_aligned(
        frames.camera, render_batch_maps(frames.point_clouds, frames.valid_region, (64, 64)).depth
    )


def test_mosaic_loader_mixes_frames_deterministically(cache):
    first, second = (MosaicLoader(cache, 0).load_batch(range(40)) for _ in range(2))
    np.testing.assert_array_equal(first.maps, second.maps)
    assert {1, 2} <= set(first.camera.ground_truth.valid.sum(1))


def test_compute_statistics_matches_training_frames(cache):
    depth = np.where(build_marked_entry()[1], 5, 20)
    mean, std, box_sizes = cache.compute_statistics()
    np.testing.assert_allclose([mean[0], std[0]], [depth.mean(), depth.std()], rtol=1e-4)
    assert box_sizes.tolist() == [[28, 24]]


def test_edge_gradient_predicts_effect_of_lateral_offset():
    """The near box's right edge moves into a window. The exact gradient of that is zero."""
    frames = build_frame_batch(
        SensorFrame.from_entry(build_marked_entry()[0], Modality.POINT_CLOUD).resize_to_fit(
            (64, 64)
        )
    )
    rightward = tf.constant(
        frames.point_clouds.points[..., :1] * np.float32([0, -1 / 40, 0])
    )  # one pixel

    def sum_window(pixels, edge_weight):
        depth = render_batch_maps(
            frames.point_clouds, frames.valid_region, (64, 64), pixels * rightward, edge_weight
        ).depth
        return tf.reduce_sum(depth[0, 24:40, 30:50])

    zero = tf.constant(0.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(zero)
        exact, estimated = sum_window(zero, None), sum_window(zero, 1.0)
    assert (estimated, tape.gradient(exact, zero)) == (exact, 0)
    np.testing.assert_allclose(tape.gradient(estimated, zero), sum_window(1.0, None) - exact, 1e-3)
