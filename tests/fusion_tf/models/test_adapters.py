"""The adapters, and the examples of docs/own_fusion_model.md."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
from fusion_factories import PROJECTION, TO_CAMERA, build_random_frame
from fusion_user_models import IMAGE_SIZE, TorchModel, run_tensorflow_model

import fusion_tf
from advdet.attacks.losses import compute_localization_loss
from advdet.data.entry import Modality
from advdet.data.registry import load_dataset
from advdet.errors import UserError
from advdet.structures.boxes import GroundTruth, RawPredictions
from fusion_tf.data.frames import build_frame_load_fn
from fusion_tf.model_types import OBJECTIVES

PAGE = Path(__file__).parents[3] / "docs/own_fusion_model.md"
FRAMEWORKS = "TensorFlow", "PyTorch"
ADAPTER_CLASSES = [fusion_tf.TensorFlowFusionModel, fusion_tf.TorchFusionModel]
FRAME = build_random_frame()
ARRAYS = np.asarray(FRAME.sample.image), FRAME.point_cloud.points, PROJECTION, TO_CAMERA
BOXES = np.float32([[[8, 6, 30, 28]]])


def read_example(heading, language="python"):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1]
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_example(framework):
    model = run_tensorflow_model if framework == "TensorFlow" else TorchModel()
    exec(read_example(framework), namespace := {"model": model})
    return namespace


def build_adapter(adapter_class, compute_scores, boxes=BOXES, **options):
    """Return an adapter with one box, and the score `compute_scores(image_mean, point_mean)`."""
    is_torch = adapter_class is fusion_tf.TorchFusionModel
    mean, convert = (torch.mean, torch.tensor) if is_torch else (tf.reduce_mean, tf.constant)

    def predict(images, points, point_mask, projections):
        means = mean(images, (1, 2, 3))[:, None, None], mean(points, (1, 2))[:, None, None]
        return convert(boxes) + 0 * means[0], compute_scores(*means)

    return adapter_class(predict, ["car"], 64, **options)


@pytest.fixture(autouse=True)
def isolate_example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_projections_map_real_points_to_their_letterboxed_pixels(data_directory):
    dataset = load_dataset(f"kitti:{data_directory / 'kitti'}", ["val"], ())
    frames, _ = build_frame_load_fn(dataset, (256, 512), 0, Modality.POINT_CLOUD)([0, 1])
    adapter = run_example("TensorFlow")["adapter"]
    _, points, mask, projections = map(
        np.asarray, adapter.build_inputs(frames.camera.images, adapter.render_lidar(frames))
    )
    uvw = np.pad(points, [(0, 0), (0, 0), (0, 1)], constant_values=1) @ projections.mT
    is_compared = mask & (uvw[..., 2] > 1)
    assert is_compared.sum() > 30_000
    pixels = uvw[is_compared][:, :2] / uvw[is_compared][:, 2:]
    np.testing.assert_allclose(pixels, frames.point_clouds.pixels[is_compared], 1e-4, 0.01)
    assert not points[~mask].any()


@pytest.mark.slow
def test_both_frameworks_give_the_same_attack():
    text = "image:8+lidar:0.3:steps=2"
    expected, actual = (
        fusion_tf.SensorAttack(run_example(framework)["adapter"], text, min_score=0)(
            *ARRAYS, boxes=BOXES[0], names=["car"]
        )
        for framework in FRAMEWORKS
    )
    assert np.mean(actual.image == expected.image) > 0.99
    assert np.mean(np.isclose(actual.point_offsets, expected.point_offsets)) > 0.98
    np.testing.assert_allclose(
        actual.detections_after.scores, expected.detections_after.scores, atol=1e-3
    )
    assert np.abs(actual.point_offsets).max() == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
def test_attack_reaches_the_optimum_of_a_linear_model(adapter_class):
    adapter = build_adapter(adapter_class, lambda image, point: 0.5 + image / 4 - point / 100)
    attack = fusion_tf.SensorAttack(adapter, "image:2+lidar:0.3:objective=hide")
    result = attack(*ARRAYS, boxes=[[8, 0, 30, 16]], names=["car"])  # BOXES, without the padding
    np.testing.assert_array_equal(result.image, np.maximum(ARRAYS[0], 2) - 2)
    np.testing.assert_allclose(result.point_offsets, 0.3, atol=0.01)  # the loss is float32


@pytest.mark.slow
def test_evaluate_example_scores_attacks_and_faults():
    example = run_example("TensorFlow")
    exec(read_example("Attack and score it").replace("limit=16", "limit=1"), example)
    records = example["records"]
    assert {(record["model"], record["detector"]) for record in records} == {("mine", "custom")}
    assert [record["attack"] for record in records] == (
        "clean image:2 image:2:noise lidar:0.3 lidar:0.3:noise no_camera no_lidar beams "
        "miscalibrated"
    ).split()
    assert "custom" in Path("runs/mine/report.html").read_text()


@pytest.mark.slow
def test_command_example_runs_on_kitti_and_refuses_changed_weights(fusion, data_directory):
    code = "from fusion_user_models import TorchModel\nmodel = TorchModel()\n"
    Path("my_model.py").write_text(code + read_example("PyTorch"))
    Path("data").symlink_to(data_directory)
    _, *arguments = shlex.split(read_example("Attack and score it", "sh"))
    arguments += ["--limit=1", "--attacks=clean,worst:steps=1:restarts=0,no_lidar", "--nonoise"]
    fusion(*arguments)
    _, worst, _ = json.loads(Path("runs/kitti/results.json").read_text())["records"]
    ((winner, _),) = worst["winners"].items()
    assert (worst["model"], winner.split(":")[1] in OBJECTIVES) == ("my_model.py:adapter", True)
    fusion(*arguments)
    fusion("report", "runs/kitti", "--out=runs/report")

    Path("my_model.py").write_text(f"{code}model.kernel.data += 1\n{read_example('PyTorch')}")
    assert "weights has changed" in fusion(*arguments, status=2)


def test_tensorflow_fingerprint_depends_on_constants():
    fingerprints = [
        build_adapter(ADAPTER_CLASSES[0], lambda x, _, k=k: x * k).compute_fingerprint()
        for k in (0.5, 0.5, 0.25)
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
@pytest.mark.parametrize(
    ("compute_scores", "boxes", "message"),
    [
        (lambda x, _: x[..., 0], BOXES, r"scores have shape \(2, 1\), not \[images, candidates, 1"),
        (lambda x, _: x, BOXES[..., :3], r"boxes have shape \(2, 1, 3\)"),
        (lambda x, _: x - 2, BOXES, "return probabilities"),
        (lambda x, _: x, BOXES / 64, "boxes are fractions"),
    ],
)
def test_adapter_rejects_invalid_outputs(adapter_class, compute_scores, boxes, message):
    with pytest.raises(UserError, match=f"The model's .*{message}"):
        fusion_tf.Pipeline(build_adapter(adapter_class, compute_scores, boxes))


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
def test_only_a_gradient_attack_needs_a_gradient(adapter_class):
    adapter = build_adapter(adapter_class, lambda image_mean, _: image_mean)
    for text in "image:2", "lidar:0.3:noise":
        fusion_tf.SensorAttack(adapter, text)
    with pytest.raises(UserError, match="with respect to the points, and the model has none"):
        fusion_tf.SensorAttack(adapter, "image:2+lidar:0.3")
    with pytest.raises(UserError, match=r"lidar:0\.3 needs a gradient"):
        fusion_tf.evaluate("simulated", [adapter], ["clean", "lidar:0.3"], out="run")
    assert not Path("run").exists()


def test_pipeline_reports_nan_on_a_frame_without_points():
    adapter = build_adapter(ADAPTER_CLASSES[0], lambda image, point: image * point / point)
    pipeline = fusion_tf.Pipeline(adapter)
    assert pipeline(*ARRAYS).names == ["car"]
    with pytest.raises(UserError, match="scores contain NaN"):
        pipeline(ARRAYS[0], np.zeros((0, 3)), *ARRAYS[2:])


def test_adapter_rejects_a_function_of_images_alone():
    with pytest.raises(UserError, match="must take images, points, point_mask, projections"):
        fusion_tf.TensorFlowFusionModel(lambda images: images, ["car"], 64)


def test_evaluate_rejects_two_adapters_of_one_name():
    adapters = [build_adapter(ADAPTER_CLASSES[0], lambda x, _: x, name="a") for _ in range(2)]
    with pytest.raises(UserError, match="Two models are named 'a'"):
        fusion_tf.evaluate("simulated", adapters, ["clean"])


def test_resize_input_needs_size_multiple():
    fixed, free = (
        build_adapter(ADAPTER_CLASSES[0], lambda x, _: x, size_multiple=m) for m in (None, 32)
    )
    assert (free.resize_input(IMAGE_SIZE).image_size, free.image_size) == (IMAGE_SIZE, (64, 64))
    with pytest.raises(UserError, match="--image_size=256x96 differs from the adapter's 64x64"):
        fixed.resize_input(IMAGE_SIZE)


def test_localization_loss_weights_nearby_predictions_by_score():
    """The predictions have IoUs of 1, 0.5 and 0 with the only valid box."""
    xyxy = tf.constant([[[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]]], tf.float32)
    log_scores = tf.math.log([[[0.2] * 2, [0.6] * 2, [0.9] * 2]])
    ground_truth = GroundTruth(xyxy[:, :2], tf.zeros((1, 2), tf.int32), [[True, False]])
    loss = compute_localization_loss(RawPredictions(xyxy, log_scores), ground_truth)
    np.testing.assert_allclose(loss, [1 - (0.2 * 1 + 0.6 * 0.5) / 0.8], rtol=1e-6)
