"""`pipeline.onnx` in onnxruntime and in OpenCV, against the library's detections."""

import cv2
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from factories import build_tiny_detector, build_tiny_soft_mask, load_simulated_dataset
from PIL import Image

import apm_tf
from advdet.data.entry import Annotations, Sample
from advdet.data.preprocessing import prepare_input_sample
from advdet.detectors.base import list_class_indices
from advdet.detectors.postprocessing import NMS_IOU
from advdet.errors import UserError
from advdet.structures.image_detections import convert_to_image_coordinates
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.registry import load_defense
from apm_tf.deployment.exporter import export_onnx_pipeline
from apm_tf.detectors.adapters import TensorFlowDetector
from apm_tf.detectors.registry import load_detector

pytestmark = pytest.mark.optimized

MIN_SCORE = 0.25
MODEL_BUILDERS = {
    "none": lambda: DefendedDetector(None, load_detector("demo")),
    "soft_mask": lambda: DefendedDetector(build_tiny_soft_mask(), load_detector("demo")),
    "pretrained": lambda: DefendedDetector(
        load_defense("pretrained").defense, load_detector("demo")
    ),
}


def load_patched_scenes(size):
    """Return two scenes [2, H, W, 3] of `size` (W, H), each with a noise patch."""
    entries = load_simulated_dataset(2).entries
    images = np.stack([entry.load().image.resize(size) for entry in entries])
    images[:, 8:48, 16:56] = np.random.default_rng(0).integers(0, 256, (2, 40, 40, 3))
    return images


def predict_expected(model, image, resize_mode="letterbox"):
    """Return the library's boxes, labels and scores from `MIN_SCORE`, and its mask."""
    sample = Sample(Image.fromarray(image), Annotations.from_rows("", []))
    inputs = prepare_input_sample(sample, model.image_size, resize_mode)
    images = tf.constant(inputs.image[None] / np.float32(255))
    prediction = model.predict(images, list_class_indices(model))
    is_kept = prediction.detections.scores[0].numpy() >= MIN_SCORE
    xyxy, labels, scores = (field[0].numpy()[is_kept] for field in prediction.detections)
    boxes = convert_to_image_coordinates(xyxy, inputs.valid_region, image.shape[1::-1])
    return boxes, labels, scores, prediction.defense_mask


def run_session(session, images):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"images": images}), strict=True))


def assert_batch_equals_library(model, session, images, resize_mode="letterbox", atol=1e-4):
    outputs = run_session(session, images)
    assert outputs["scores"].any()
    for row, image in enumerate(images):
        boxes, labels, scores, mask = predict_expected(model, image, resize_mode)
        count = len(scores)
        np.testing.assert_array_equal(outputs["labels"][row, :count], labels)
        np.testing.assert_allclose(outputs["scores"][row, :count], scores, atol=atol)
        np.testing.assert_allclose(outputs["boxes"][row, :count], boxes, atol=0.5)
        assert not any(outputs[name][row, count:].any() for name in ("boxes", "labels", "scores"))
        assert ("mask" in outputs) == (mask is not None)
        if mask is not None and image.shape[:2] == model.image_size:
            np.testing.assert_allclose(outputs["mask"][row], 255 * mask[0, ..., 0], atol=0.6)


def assert_static_equals_library(model, path, image):
    blob = cv2.dnn.blobFromImage(image, 1 / 255)
    runtime_outputs = run_session(onnxruntime.InferenceSession(path), blob)
    net, names = cv2.dnn.readNetFromONNX(str(path)), list(runtime_outputs)
    net.setInput(blob)
    expected_boxes, expected_labels, expected_scores, mask = predict_expected(model, image)
    assert len(expected_scores)
    for outputs in runtime_outputs, dict(zip(names, net.forward(names), strict=True)):
        rows, labels = np.nonzero(outputs["scores"][0] >= MIN_SCORE)
        xyxy, scores = outputs["boxes"][0, rows], outputs["scores"][0, rows, labels]
        xywh = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])
        kept = cv2.dnn.NMSBoxesBatched(xywh, scores, labels, MIN_SCORE, NMS_IOU)
        np.testing.assert_array_equal(labels[kept], expected_labels)
        np.testing.assert_allclose(scores[kept], expected_scores, atol=1e-3)
        np.testing.assert_allclose(xyxy[kept].clip(0, len(image)), expected_boxes, atol=0.05)
        if mask is not None:
            assert np.mean(mask) < 0.99
            np.testing.assert_allclose(outputs["mask"], mask[..., 0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_batch_pipeline_equals_library(name, tmp_path):
    model = MODEL_BUILDERS[name]()
    export_onnx_pipeline(model, "letterbox", MIN_SCORE, path := tmp_path / "pipeline.onnx")
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", "height", "width", 3]
    assert_batch_equals_library(model, session, load_patched_scenes((192, 192)))
    assert_batch_equals_library(model, session, load_patched_scenes((300, 210))[:1], atol=0.02)
    assert not run_session(session, np.zeros((3, 50, 70, 3), np.uint8))["scores"].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_static_pipeline_equals_library(name, tmp_path):
    model, path = MODEL_BUILDERS[name](), tmp_path / "pipeline.onnx"
    export_onnx_pipeline(model, "letterbox", MIN_SCORE, path, static_shapes=True)
    assert_static_equals_library(model, path, load_patched_scenes((192, 192))[0])


@pytest.mark.slow
def test_batch_pipeline_resizes_each_image_by_resize_mode(tmp_path):
    model, images = DefendedDetector(None, build_tiny_detector()), load_patched_scenes((150, 70))
    export_onnx_pipeline(model, "stretch", MIN_SCORE, path := tmp_path / "pipeline.onnx")
    outputs = run_session(onnxruntime.InferenceSession(path), images)
    for row, image in enumerate(images):
        scores = predict_expected(model, image, "stretch")[2][:20]
        np.testing.assert_allclose(outputs["scores"][row, : len(scores)], scores, atol=5e-3)
        assert len(scores)


@pytest.mark.slow
def test_static_pipeline_of_darknet_model_equals_library(data_directory, tmp_path):
    model, path = DefendedDetector(None, load_detector("yolo-fastest")), tmp_path / "pipeline.onnx"
    export_onnx_pipeline(model, "letterbox", MIN_SCORE, path, static_shapes=True)
    image = Image.open(data_directory / "darknet/dog.jpg").resize(model.image_size)
    assert_static_equals_library(model, path, np.asarray(image))


def test_export_names_operation_without_onnx_conversion(tmp_path):
    def predict_boxes(images):
        scores = tf.math.expm1(tf.reduce_mean(images, [1, 2])[:, None, :1] / 2)
        return tf.ones_like(scores) * [2.0, 3.0, 20.0, 30.0], scores

    model = DefendedDetector(None, TensorFlowDetector(predict_boxes, ["object"], 32))
    with pytest.raises(UserError, match="uses Expm1, which"):
        export_onnx_pipeline(model, "stretch", 0.25, tmp_path / "a.onnx", static_shapes=True)
    assert not list(tmp_path.iterdir())


def test_export_rejects_static_shapes_without_detector(tmp_path):
    with pytest.raises(UserError, match="add --detector"):
        apm_tf.export("pretrained", out=tmp_path, static_shapes=True)


@pytest.mark.slow
@pytest.mark.parametrize("static_shapes", [False, True])
def test_pipeline_of_onnx_detector_equals_library(static_shapes, data_directory, tmp_path):
    model = DefendedDetector(None, load_detector(str(data_directory / "onnx/yolo11n.onnx")))
    path = tmp_path / "pipeline.onnx"
    export_onnx_pipeline(model, "letterbox", MIN_SCORE, path, static_shapes=static_shapes)
    image = np.asarray(Image.open(data_directory / "darknet/dog.jpg").resize(model.image_size))
    if static_shapes:
        assert_static_equals_library(model, path, image)
    else:
        images = np.stack([image, image[:, ::-1]])
        assert_batch_equals_library(model, onnxruntime.InferenceSession(path), images)
