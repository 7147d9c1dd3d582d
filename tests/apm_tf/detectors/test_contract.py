"""The behavior that every detector must have, whatever its architecture."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf
from detector_factories import DETECTOR_FACTORIES
from factories import (
    IMAGE_SIDE,
    build_random_batch,
)

from advdet.detectors.base import TrainableDetector, build_local_forward
from advdet.detectors.postprocessing import MAX_DETECTIONS, detect_objects
from advdet.nn.windows import Window, WindowedTensor, WindowScatter
from apm_tf.detectors.registry import read_detector_file

BATCH = build_random_batch([[8, 6, 40, 50]], [[20, 20, 60, 58], [2, 2, 30, 30]])
IMAGES = tf.pad(BATCH.images[:, 7:-7], [[0, 0], [7, 7], [0, 0], [0, 0]], constant_values=128 / 255)
CLASSES = tf.constant([[0, 2], [2, 1]])
IMAGE_SIZE = (IMAGE_SIDE, IMAGE_SIDE)


SLOW_NAMES = ("detr", "keras-cv", "keras-hub")


def parametrize_detectors(*names):
    parameters = [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_NAMES else [])
        for name in names or DETECTOR_FACTORIES
    ]
    return pytest.mark.parametrize("name", parameters)


@pytest.fixture(scope="module")
def get_detector():
    return cache(lambda name: DETECTOR_FACTORIES[name]())


@pytest.fixture
def detector(get_detector, name):
    return get_detector(name)


def assert_all_close(actual, expected):
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_field, expected_field, rtol=2e-3, atol=2e-3)


@parametrize_detectors()
def test_predict_raw_returns_ordered_boxes_and_finite_log_probabilities(detector):
    xyxy, log_scores = detector.predict_raw(IMAGES, CLASSES)
    assert xyxy.shape[:2] == log_scores.shape[:2]
    assert np.all(xyxy[..., 2:] >= xyxy[..., :2])
    assert np.all((log_scores <= 0) & np.isfinite(log_scores))


@parametrize_detectors()
def test_predict_raw_is_independent_of_batch_and_class_order(detector):
    batched = detector.predict_raw(IMAGES, CLASSES)
    xyxy, log_scores = detector.predict_raw(IMAGES[1:], tf.constant([[1, 2]]))
    assert_all_close((xyxy, log_scores[..., ::-1]), (field[1:] for field in batched))


@parametrize_detectors()
def test_gradient_step_lowers_scores(detector):
    with tf.GradientTape() as tape:
        tape.watch(IMAGES)
        predictions = detector.predict_raw(IMAGES, CLASSES)
        loss = tf.reduce_sum(predictions.log_scores)
    attacked = detector.predict_raw(IMAGES - 1e-5 * tf.sign(tape.gradient(loss, IMAGES)), CLASSES)
    assert tf.reduce_sum(attacked.log_scores - predictions.log_scores) < 0


@parametrize_detectors()
def test_local_forward_matches_predict_raw(detector):
    origin, size = tf.constant([[9, 21], [40, 0]]), tf.constant([7, 9])
    window = Window.create_clamped(origin, size, (7, 9), IMAGE_SIZE)
    windowed_images, patch = WindowedTensor(IMAGES, window), tf.ones([2, 7, 9, 3])
    assert_all_close(
        build_local_forward(detector, windowed_images, CLASSES)(patch),
        detector.predict_raw(WindowScatter(windowed_images, None)(patch), CLASSES),
    )


@parametrize_detectors()
def test_detect_objects_returns_sorted_detections_of_requested_classes(detector):
    detections = detect_objects(detector, np.rint(IMAGES * 255).astype(np.uint8), (0, 2))
    assert detections.scores.shape == (2, MAX_DETECTIONS)
    assert np.all(np.diff(detections.scores) <= 0)
    assert set(detections.labels[detections.scores > 0].numpy()) <= {0, 2}


@parametrize_detectors("yolo", "onnx", "onnx-top-k", "keras-cv", "keras-hub")
def test_training_loss_is_independent_of_batch(detector):
    assert isinstance(detector, TrainableDetector)
    batched = detector.compute_training_loss(IMAGES, BATCH.ground_truth, False)
    single = detector.compute_training_loss(
        IMAGES[:1], BATCH.slice_rows(slice(1)).ground_truth, False
    )
    assert_all_close([batched[:1]], [single])


@parametrize_detectors("yolo", "onnx-yolox", *SLOW_NAMES)
def test_features_are_at_two_coarsest_strides(detector):
    _, middle, final = detector.predict_with_features(IMAGES, CLASSES)
    assert middle.shape[1] == 2 * final.shape[1] == 2 * IMAGE_SIDE // detector.size_multiple


@parametrize_detectors()
def test_copy_with_resize_mode_changes_only_copy_and_keeps_fingerprint(detector):
    stretching = detector.copy_with_resize_mode("stretch").resize_input((32, 64))
    assert (detector.resize_mode, stretching.resize_mode) == ("letterbox", "stretch")
    assert stretching.compute_fingerprint() == detector.compute_fingerprint()


@parametrize_detectors("yolo", "keras-cv")
def test_resize_mode_survives_copy_with_classes_and_save(detector, tmp_path):
    path = tmp_path / "detector.npz"
    detector.copy_with_resize_mode("stretch").copy_with_classes(["zebra"], seed=0).save(path)
    assert read_detector_file(path).resize_mode == "stretch"
