"""Real exports against onnxruntime. With `-rP`, the tests print the figures of docs/onnx.md."""

from functools import cache

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnx_factories import run_onnxruntime, to_channels_first
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from advdet.data.registry import TEST_SPLITS, load_dataset
from advdet.detectors.postprocessing import detect_objects
from advdet.runs.results_io import read_results
from apm_tf.detectors.registry import load_detector

pytestmark = pytest.mark.slow
HEADS_BY_NAME = {"yolo11n": None, "yolo26n": None, "yolox_nano": "yolox"}


@pytest.fixture(scope="module")
def load_export(data_directory):
    @cache
    def load_detector_and_images(name):
        path = data_directory / f"onnx/{name}.onnx"
        detector = load_detector(str(path), onnx_head=HEADS_BY_NAME[name])
        image = Image.open(data_directory / "darknet/dog.jpg").resize(detector.image_size)
        return path, detector, tf.constant(np.asarray(image)[None] / np.float32(255))

    return load_detector_and_images


@pytest.mark.parametrize("name", HEADS_BY_NAME)
def test_raw_outputs_match_onnxruntime(load_export, name):
    path, detector, images = load_export(name)
    inputs = 255 * images[..., ::-1] if name == "yolox_nano" else images
    model = onnx.load(path)
    model.graph.output[0].CopyFrom(
        onnx.helper.make_empty_tensor_value_info(detector.network.graph.output_names[0])
    )
    expected = run_onnxruntime(model, to_channels_first(inputs))[0][:, 0]
    errors = np.abs(detector.network(inputs)[0] - expected)
    errors = errors if name == "yolox_nano" else errors.transpose(0, 2, 1)
    box_error, score_error = errors[..., :4].max(), errors[..., 4:].max()
    print(f"{name}: box fields differ by {box_error:.1e}, and scores by {score_error:.1e}")
    assert score_error < 2e-5
    # Ultralytics' box fields are in pixels, where float32's rounding grows with the input size.
    assert box_error < (1e-3 if name == "yolox_nano" else 1e-5 * detector.image_size[0])


@pytest.mark.parametrize("name", HEADS_BY_NAME)
def test_input_gradient_matches_finite_differences(load_export, name):
    _, detector, images = load_export(name)

    def compute_dog_score(images):
        return tf.reduce_sum(detector.function(images)[1][..., detector.class_names.index("dog")])

    with tf.GradientTape() as tape:
        tape.watch(images)
        score = compute_dog_score(images)
    gradient = tape.gradient(score, images)
    weights = np.random.default_rng(0).uniform(0, 2, images.shape)
    step = 5e-4 * tf.math.l2_normalize(gradient * weights)
    difference = float(compute_dog_score(images + step) - compute_dog_score(images - step)) / 2
    relative_error = abs(difference / np.sum(gradient * step) - 1)
    print(f"{name}: the directional derivatives differ by {relative_error:.2%}")
    assert relative_error < 0.02


def test_yolo26_detections_equal_those_of_file(load_export):
    path, detector, images = load_export("yolo26n")
    expected = run_onnxruntime(path, to_channels_first(images))[0][0, 0]
    xyxy, labels, scores = (field[0].numpy() for field in detect_objects(detector, images))
    actual = np.column_stack([xyxy, scores, labels])
    np.testing.assert_allclose(actual[scores > 0.01], expected[expected[:, 4] > 0.01], atol=5e-3)
    assert "dog" in [detector.class_names[label] for label in labels[scores > 0.5]]


def detect_people_as_exporter_does(name, session, image):
    """Return boxes (left, top, width, height) and scores, by the exporter's validation settings."""
    side, is_yolox = session.get_inputs()[0].shape[-1], name == "yolox_nano"
    scale = side / max(image.size)
    width, height = ((int if is_yolox else round)(length * scale) for length in image.size)
    left, top = (0, 0) if is_yolox else ((side - width) // 2, (side - height) // 2)
    canvas = np.full((1, side, side, 3), 114, np.float32)
    resized = cv2.resize(np.asarray(image), (width, height))
    canvas[0, top : top + height, left : left + width] = resized
    inputs = to_channels_first(canvas[..., ::-1] if is_yolox else canvas / 255)
    rows = session.run(None, {"images": np.ascontiguousarray(inputs)})[0][0]
    if name == "yolo26n":
        rows = rows[rows[:, 5] == 0]
        corners, sizes, scores, iou = rows[:, :2], rows[:, 2:4] - rows[:, :2], rows[:, 4], 1.0
    elif is_yolox:
        grid = np.array([(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex((side // s,) * 2)])
        sizes, scores, iou = np.exp(rows[:, 2:4]) * grid[:, 2:], rows[:, 4] * rows[:, 5], 0.65
        corners = (rows[:, :2] + grid[:, :2]) * grid[:, 2:] - sizes / 2
    else:
        corners, sizes, scores, iou = (rows[:2] - rows[2:4] / 2).T, rows[2:4].T, rows[4], 0.7
    boxes = np.hstack([corners - (left, top), sizes]) / scale
    kept_indices = cv2.dnn.NMSBoxes(boxes, scores, 0.001, iou)
    return [(boxes[index].tolist(), float(scores[index])) for index in kept_indices]


def compute_reference_ap50(name, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    entries = load_dataset("pennfudan", TEST_SPLITS, ["person"]).entries
    annotations, detections = [], []
    for index, entry in enumerate(entries):
        sample, keys = entry.load(), {"image_id": index, "category_id": 1}
        for left, top, right, bottom in sample.annotations.xyxy.tolist():
            fields = {"id": len(annotations) + 1, "area": 1, "iscrowd": 0}
            annotations.append(keys | fields | {"bbox": [left, top, right - left, bottom - top]})
        for box, score in detect_people_as_exporter_does(name, session, sample.image):
            detections.append(keys | {"bbox": box, "score": score})
    ground_truth, images = COCO(), [{"id": index} for index in range(len(entries))]
    ground_truth.dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    return 100 * evaluation.eval["precision"][0, :, 0, 0, -1].mean()


@pytest.mark.parametrize("name", HEADS_BY_NAME)
def test_clean_ap50_is_within_one_point_of_onnxruntime(data_directory, apm, tmp_path, name):
    path = data_directory / f"onnx/{name}.onnx"
    options = [f"--onnx_head={head}"] if (head := HEADS_BY_NAME[name]) else []
    options += ["--data=pennfudan", "--attacks=clean", "--strategy=single", f"--out={tmp_path}"]
    apm("evaluate", f"--detector={path}", *options)
    (record,), expected = read_results(tmp_path), compute_reference_ap50(name, path)
    print(f"{name}: AP50 is {100 * record['ap50']:.2f}, and {expected:.2f} with onnxruntime")
    assert record["images"] == 74
    assert 100 * record["ap50"] == pytest.approx(expected, abs=1)
