"""The recipes of docs/pytorch.md, each against its library's own predictions."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from apm_tf.detectors.registry import load_detector

torch = pytest.importorskip("torch")

PAGE = Path(__file__).parents[2] / "docs/pytorch.md"
IMAGES = np.random.default_rng(0).random((2, 64, 96, 3), np.float32)

# Runs in its own process, because importing Ultralytics patches Pillow, NumPy and OpenCV. It also
# imports PyTorch before TensorFlow, and the other tests do the opposite.
ULTRALYTICS_CHECK = """
import copy
import numpy as np
import torch
from ultralytics.utils.ops import xywh2xyxy
from advdet.adapters.loading import get_probe_images

torch.manual_seed(0)
images = torch.tensor(get_probe_images((64, 96))).permute(0, 3, 1, 2).contiguous()
for name, is_nms_free in ("yolov8n", False), ("yolo11n", False), ("yolo26n", True):
    yolo = YOLO(f"{name}.yaml")
    for module in yolo.model.modules():  # calibrated statistics make outputs depend on the images
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    yolo.model.train()(images)
    yolo.model.model[-1].end2end = is_nms_free
    expected = copy.deepcopy(yolo.model).eval()(images)[0].detach()
    detector = wrap_model(yolo, (64, 96))
    detector.validate_outputs()
    assert detector.compute_fingerprint() == detector.compute_fingerprint()
    xyxy, scores = map(np.asarray, detector._compute_outputs(images.permute(0, 2, 3, 1).numpy()))
    assert scores.shape == (2, 126, 80)
    if is_nms_free:  # each row of its top-k is one of the candidates
        rows = expected[0].numpy()
        indices = np.abs(rows[:, None, :4] - xyxy[0]).sum(-1).argmin(1)
        np.testing.assert_allclose(xyxy[0, indices], rows[:, :4], atol=0.01)
        np.testing.assert_allclose(scores[0, indices, np.int32(rows[:, 5])], rows[:, 4], rtol=1e-3)
    else:
        np.testing.assert_allclose(xyxy, xywh2xyxy(expected.mT[..., :4]), atol=0.01)
        np.testing.assert_allclose(scores, expected.mT[..., 4:], rtol=1e-3)
"""


def read_recipe(heading):
    return re.search(rf"# {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


def run_recipe(heading):
    exec(read_recipe(heading), namespace := {})
    return namespace


def predict_with_gradient(detector, images, classes):
    """Return the boxes, the scores of `classes`, and the gradient of the top log score."""
    images = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(images)
        xyxy, log_scores = detector.predict_raw(images, tf.constant([classes] * len(images)))
        loss = tf.reduce_max(log_scores)
    return xyxy.numpy(), np.exp(log_scores), tape.gradient(loss, images).numpy()


@pytest.mark.slow
def test_transformers_recipe_equals_built_in_detr(data_directory):
    pytest.importorskip("transformers")
    detector = run_recipe("transformers")["load_detector"]().resize_input((128, 160))
    reference = load_detector("detr").resize_input((128, 160))
    images = np.float32(Image.open(data_directory / "darknet/dog.jpg").resize((160, 128)))[None]
    actual, expected = (
        predict_with_gradient(model, images / 255, [model.class_names.index("dog")])
        for model in (detector, reference)
    )
    assert expected[1].max() > 0.5
    np.testing.assert_allclose(actual[0], expected[0], atol=0.05)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)
    assert np.corrcoef(actual[2].ravel(), expected[2].ravel())[0, 1] > 0.999


@pytest.mark.slow
def test_torchvision_recipe_equals_model_detections():
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    model = detection.retinanet_resnet50_fpn_v2(
        num_classes=3, min_size=64, max_size=96, score_thresh=0.0
    )
    model.head.classification_head.cls_logits.bias.data[::3] = -20  # the background class
    names = ["__background__", "cat", "dog"]
    detector = run_recipe("torchvision")["wrap_model"](model, names, (64, 96))
    assert detector.class_names == ("cat", "dog")
    xyxy, scores, gradient = predict_with_gradient(detector, IMAGES, [0, 1])
    assert gradient.any()
    with torch.no_grad():
        detections = model(list(torch.tensor(IMAGES).permute(0, 3, 1, 2)))
    for row, expected in enumerate(detections):
        index, label = np.unravel_index(scores[row].argmax(), scores[row].shape)
        assert label + 1 == expected["labels"][0]
        assert scores[row, index, label] == pytest.approx(float(expected["scores"][0]), rel=1e-3)
        box = xyxy[row, index].clip(0, [96, 64, 96, 64])
        np.testing.assert_allclose(box, expected["boxes"][0], atol=0.01)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs the recipes extra")
def test_ultralytics_recipe_equals_model_outputs(tmp_path):
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    script = read_recipe("Ultralytics") + ULTRALYTICS_CHECK
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | offline)


def test_defense_recipe_averages_neighbors():
    defense = run_recipe("`TorchDefense`")["load_defense"]()
    assert defense.compute_fingerprint((64, 96))
    defended = defense(tf.constant(IMAGES)).images
    np.testing.assert_allclose(defended[:, 1, 1], IMAGES[:, :3, :3].mean((1, 2)), atol=1e-6)
