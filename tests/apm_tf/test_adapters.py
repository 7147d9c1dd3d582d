"""Custom detectors and defenses, through the commands and the Python API."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from factories import (
    IMAGE_SIDE,
    SIMULATED_NAMES,
    build_tiny_detector,
    build_tiny_soft_mask,
    read_records,
    read_weight_arrays,
)

import apm_tf
from apm_tf.defenses.serialization import save_defense

ADAPTERS = """
import pathlib
import tensorflow as tf
import apm_tf

pathlib.Path("imported").touch()

def detector():
    yolo = apm_tf.load_detector("demo")

    def predict(images):
        xyxy, log_scores = yolo(images)
        return xyxy, tf.exp(log_scores)

    return apm_tf.TensorFlowDetector(predict, yolo.class_names, 192)

def black_box():
    pipeline = apm_tf.Pipeline("demo", "none", min_score=0)
    return apm_tf.NumPyDetector(lambda x: pipeline(x).found[:3], pipeline.class_names, 192, "demo")

coarse = apm_tf.NumPyDefense(lambda image: image // 8 * 8)
"""
BOXES = tf.constant([[[4.0, 5, 30, 40]]])


@pytest.fixture
def adapter_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "adapters.py").write_text(ADAPTERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("detector", "defense"),
    [("adapters.py:detector", "adapters:coarse"), ("adapters.py:black_box", "none")],
)
def test_evaluate_scores_and_attacks_adapter(detector, defense, apm, adapter_file, tmp_path):
    arguments = f"--detector={detector}", f"--defenses={defense}", "--limit=3"
    apm("evaluate", *arguments, "--attacks=clean,noise,pgd:20", "--out=out")
    clean, noise, pgd = read_records(tmp_path / "out").values()
    assert clean["ap50"] > 0.9
    assert pgd["ap50"] < noise["ap50"] - 0.3
    page = (tmp_path / "out/report.html").read_text()
    assert ("only an upper bound on its robustness" in page) == ("black_box" in detector)


def test_run_directory_imports_no_code(apm, adapter_file, tmp_path):
    save_defense(tmp_path / "run", build_tiny_soft_mask())
    build_tiny_detector().save(tmp_path / "run/detector.npz")
    (tmp_path / "run/run.flags").write_text("--detector=adapters.py:detector\n")
    shutil.copytree("run", "adapters.py:detector")
    apm("detect", "--detector=adapters.py:detector", "--defense=run", "--limit=1", "--out=out")
    apm("report", "out", "--out=report")
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_hardened_trains_with_fixed_size_detector(tmp_path):
    kernel = tf.Variable(np.random.default_rng(0).normal(0, 0.02, (192 * 192 * 3, 3)).astype("f"))

    def dense(images):
        scores = tf.sigmoid(tf.reshape(images, [-1, kernel.shape[0]]) @ kernel)[:, None]
        return BOXES + 0 * scores[..., :1], scores

    detector, before = apm_tf.TensorFlowDetector(dense, SIMULATED_NAMES, 192), kernel.numpy()
    flags = {"limit": 3, "steps": 2, "batch_size": 2, "validations": 1, "masknet_width": 2}
    out = apm_tf.train("simulated", detector, out=tmp_path, **flags)
    assert read_weight_arrays(out / "fill.npz")
    assert read_records(out)[str(out), "clean"]["detector"] == "<dense>"
    np.testing.assert_array_equal(kernel, before)


def compute_scores(images):
    return tf.reduce_mean(images, [1, 2])[:, None]


def compute_boxes(images):
    return BOXES + 0 * compute_scores(images)[..., :1]


def build_pooling_detector(pool_size):
    def predict(images):
        pooled = tf.nn.avg_pool2d(images, pool_size, 1, "SAME")
        return compute_boxes(pooled), compute_scores(pooled)

    return apm_tf.TensorFlowDetector(predict, SIMULATED_NAMES, IMAGE_SIDE)


def test_resume_refuses_changed_op_attribute_of_detector(tmp_path):
    def evaluate_detector(pool_size):
        detector = build_pooling_detector(pool_size)
        return apm_tf.evaluate("simulated", detector, attacks=["clean"], limit=1, out=tmp_path)

    assert evaluate_detector(3) == evaluate_detector(3)
    with pytest.raises(apm_tf.UserError, match="the content of its weights has changed"):
        evaluate_detector(41)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (compute_scores, "boxes, scores"),
        (lambda x: (compute_scores(x), compute_boxes(x)), "boxes have shape"),
        (lambda x: (compute_boxes(x), compute_scores(x)[..., :2]), "scores have shape"),
        (lambda x: (compute_boxes(x), 9 * compute_scores(x)), "return probabilities"),
        (lambda x: (compute_boxes(x) / IMAGE_SIDE, compute_scores(x)), "fractions"),
        (lambda x: (compute_boxes(x)[..., ::-1], compute_scores(x)), "inverted"),
        (lambda x: (compute_boxes(x), compute_scores(x).numpy()), "no gradient"),
        (lambda x: (compute_boxes(x) * np.nan, compute_scores(x)), "boxes contain NaN"),
    ],
)
def test_tensorflow_detector_error_names_invalid_output(function, cause):
    with pytest.raises(apm_tf.UserError, match=cause):
        apm_tf.Pipeline(apm_tf.TensorFlowDetector(function, SIMULATED_NAMES, IMAGE_SIDE), "none")


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (([[4, 5, 30]], [0.5], [0]), "boxes have shape"),
        (([[4, 5, 30, 40]], [0.5], [3]), "from 0 to 2"),
        (([[4, 5, 30, 40]], [0.5], ["car"]), "labels are not numbers"),
        (([[4, 5, 30, 40]], [50], [0]), "return probabilities"),
    ],
)
def test_numpy_detector_error_names_invalid_output(outputs, cause):
    with pytest.raises(apm_tf.UserError, match=cause):
        apm_tf.Pipeline(
            apm_tf.NumPyDetector(lambda _: outputs, SIMULATED_NAMES, IMAGE_SIDE), "none"
        )


def test_numpy_detector_error_names_invalid_output_after_validation():
    def detect_objects(image):
        return ([], [], []) if image.any() else ([[4, 5, 30, 40]], [0.5], [7])

    pipeline = apm_tf.Pipeline(
        apm_tf.NumPyDetector(detect_objects, SIMULATED_NAMES, IMAGE_SIDE), "none"
    )
    assert not pipeline(np.ones((IMAGE_SIDE, IMAGE_SIDE, 3))).found.names
    with pytest.raises(apm_tf.UserError, match="from 0 to 2"):
        pipeline(np.zeros((IMAGE_SIDE, IMAGE_SIDE, 3)))


@pytest.mark.parametrize(
    ("defense", "cause"),
    [
        (apm_tf.TensorFlowDefense(lambda x: x[:, 1:]), "shape"),
        (apm_tf.TensorFlowDefense(lambda x: 255 * x), "0..1"),
        (apm_tf.TensorFlowDefense(tf.stop_gradient), "no gradient"),
        (apm_tf.NumPyDefense(lambda x: x / 255), "float64, not uint8"),
    ],
)
def test_defense_error_names_invalid_output(defense, cause):
    with pytest.raises(apm_tf.UserError, match=cause):
        apm_tf.Pipeline("demo", defense)


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (np.zeros((8, 8, 3), np.uint8), {}, "received one image"),
        ([np.zeros((3, 8, 8), np.uint8)], {}, "Image 0 has shape"),
        ([np.full((8, 8, 3), 200.0)], {}, r"floating point in \[0, 1\]"),
        ([apm_tf.Labelled(np.zeros((8, 8, 3)), [[1, 2, 3, 4]], [])], {}, "for each name"),
        ("simulated", {"steps": 3}, "steps"),
    ],
)
def test_evaluate_error_names_invalid_argument(data, flags, cause, tmp_path):
    with pytest.raises(apm_tf.UserError, match=cause):
        apm_tf.evaluate(data, "demo", out=tmp_path, **flags)
