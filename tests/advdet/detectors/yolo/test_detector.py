from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch, build_tiny_detector

from advdet.detectors.yolo.architectures import build_yolov4
from advdet.detectors.yolo.box_decoding import build_anchor_grid, decode_predictions
from advdet.detectors.yolo.config import YoloArchitecture, YoloHeadConfig
from advdet.detectors.yolo.detector import YoloDetector
from advdet.detectors.yolo.yolov3_loss import compute_yolov3_loss
from advdet.errors import UserError
from advdet.nn.graph import GraphBuilder
from advdet.nn.serialization import load_arrays, save_arrays

DETECTOR = build_tiny_detector()
IMAGES = build_random_batch([], [], []).images


def test_loss_minimum_decodes_to_ground_truth():
    boxes = [[4, 6, 17, 27], [30, 25, 61, 52]]
    ground_truth, grid = (
        build_random_batch(boxes).ground_truth,
        build_anchor_grid(DETECTOR.architecture),
    )
    raw_outputs = tf.Variable(tf.zeros([1, len(grid.cell), 8]))

    @tf.function
    def run_gradient_step():
        with tf.GradientTape() as tape:
            loss = compute_yolov3_loss(raw_outputs, ground_truth, DETECTOR.architecture, grid)
        raw_outputs.assign_sub(0.4 * tape.gradient(loss, raw_outputs))

    for _ in range(300):
        run_gradient_step()
    predictions = decode_predictions(raw_outputs, grid)
    is_confident = np.exp(predictions.log_scores[0]) > 0.5
    assert is_confident.sum(0).tolist() == [2, 0, 0]
    np.testing.assert_allclose(predictions.xyxy[0].numpy()[is_confident[:, 0]], boxes, atol=0.05)


def test_training_loss_is_finite_and_per_image_for_any_box_count():
    corners = np.random.default_rng(0).uniform(0, IMAGE_SIDE - 12, (150, 2))
    many_boxes = np.concatenate([corners, corners + 11], 1).tolist()
    batch = build_random_batch([], many_boxes[:1], many_boxes)
    assert batch.ground_truth.valid.numpy().sum(1).tolist() == [0, 1, 150]
    losses = DETECTOR.compute_training_loss(batch.images, batch.ground_truth, False)
    first_two = build_random_batch([], many_boxes[:1])
    single = DETECTOR.compute_training_loss(first_two.images, first_two.ground_truth, False)
    np.testing.assert_allclose(losses[:2], single, rtol=1e-5)
    assert losses[1] < losses[2] < np.inf


def test_copy_with_classes_keeps_weights_of_shared_classes(tmp_path):
    DETECTOR.copy_with_classes(["zebra", "Person"], seed=1).save(tmp_path / "detector.npz")
    changed = YoloDetector.load(tmp_path / "detector.npz")
    assert changed.class_names == ("zebra", "Person")
    pedestrian = tf.constant([[1]] * 3)
    for new, old in zip(
        changed.predict_raw(IMAGES, pedestrian),
        DETECTOR.predict_raw(IMAGES, pedestrian),
        strict=True,
    ):
        np.testing.assert_allclose(new, old, atol=1e-4)


def test_load_defaults_to_letterbox_without_stored_resize_mode(tmp_path):
    path = tmp_path / "detector.npz"
    DETECTOR.copy_with_resize_mode("stretch").save(path)
    arrays, description = load_arrays(path)
    assert description.pop("resize") == "stretch"
    save_arrays(path, arrays, **description)
    assert YoloDetector.load(path).resize_mode == "letterbox"


def test_memory_limits_accept_yolov4_at_2048_pixels():
    replace(build_yolov4(), image_size=(2048, 2048)).check_memory_limits("YOLOv4", "")


def test_resize_input_rejects_size_above_memory_limits():
    builder = GraphBuilder()
    graph = builder.build_graph(builder.add_conv(0, 6, 1, batch_norm=False, activation="linear"))
    architecture = YoloArchitecture(graph, (YoloHeadConfig(((8, 8),)),), (32, 32))
    with pytest.raises(UserError, match=r"4,194,304 predictions .* smaller --image_size"):
        YoloDetector.create_untrained(architecture, ["car"], 0).resize_input((2048, 2048))
