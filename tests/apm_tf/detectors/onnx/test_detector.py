import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from onnx_factories import (
    CLASS_NAMES,
    SIDE,
    ModelBuilder,
    build_ultralytics_model,
    build_yolox_model,
    run_onnxruntime,
    save_model,
    to_channels_first,
)

from advdet.errors import UserError
from advdet.nn.onnx.execution import OPERATORS
from apm_tf.detectors.onnx.detector import OnnxDetector
from apm_tf.detectors.registry import load_detector

PAGE = (Path(__file__).parents[4] / "docs/onnx.md").read_text()
ADAPTER_EXAMPLE, TUNING_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
IMAGES = np.random.default_rng(0).random((2, SIDE, SIDE, 3), np.float32)


def decode_rows(rows):
    return rows[..., :4], rows[..., -3:]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """The working directory, with the page's adapter.py and a model.onnx that fits it."""
    net = ModelBuilder()
    features = net.add_conv("images", 3, 8, 1, 64)
    logits, boxes = (
        net.add(
            "Transpose",
            net.add("Reshape", net.add_conv(features, 8, count, swish=False), [1, count, -1]),
            perm=[0, 2, 1],
        )
        for count in (3, 4)
    )
    save_model(net.build_model([logits, net.add("Sigmoid", boxes)], (1, 3, 320, 320)), tmp_path)
    (tmp_path / "adapter.py").write_text(ADAPTER_EXAMPLE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_documented_examples_tune_and_save_graph(example_directory):
    namespace = {}
    exec(ADAPTER_EXAMPLE + TUNING_EXAMPLE, namespace)
    images = np.random.default_rng(0).random((2, 320, 320, 3), np.float32)
    inputs = to_channels_first(np.float32(namespace["normalize_images"](images)))
    initial, tuned = (run_onnxruntime(f"{n}.onnx", inputs)[0][:, 0] for n in ("model", "tuned"))
    predictions = namespace["detector"].predict_raw(images, tf.constant([[0, 1, 2]] * 2))
    np.testing.assert_allclose(np.exp(predictions.log_scores), tf.sigmoid(tuned), atol=1e-5)
    assert np.abs(tuned - initial).max() > 0.01


@pytest.mark.slow
def test_documented_adapter_runs_on_command_line(example_directory, apm):
    options = ["--data=simulated", "--limit=2", "--attacks=clean,pgd:1", "--strategy=single"]
    apm("evaluate", "--detector=adapter.py:detector", *options, "--out=run")
    assert (example_directory / "run/results.json").is_file()


def test_page_lists_every_operator():
    table = PAGE.partition("| Group | Operators |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(OPERATORS)


def test_outputs_selects_tensors_before_nms(tmp_path):
    model = build_ultralytics_model("nms")
    path = save_model(model, tmp_path)
    with pytest.raises(UserError, match="tensors before NMS as `outputs`"):
        OnnxDetector(path, decode_rows, CLASS_NAMES)
    names = [node.output for node in model.graph.node if node.op_type == "Split"][-2]
    detector = load_detector(OnnxDetector(path, lambda *x: x, CLASS_NAMES, outputs=names))
    actual, expected = (
        d.predict_raw(IMAGES, tf.constant([[0, 2]] * 2))
        for d in (detector, load_detector(str(path)))
    )
    np.testing.assert_allclose(np.dstack(actual), np.dstack(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("is_dynamic", "options", "message"),
    [
        (True, {}, "dynamic input size; pass image_size"),
        (False, {"size_multiple": 32}, "drop size_multiple"),
        (False, {"outputs": ["scores"]}, "computes no tensor named 'scores'"),
        (False, {"outputs": "scores"}, "must be a list of tensor names"),
    ],
)
def test_invalid_argument_raises_user_error(tmp_path, is_dynamic, options, message):
    path = save_model(build_yolox_model(is_dynamic), tmp_path)
    with pytest.raises(UserError, match=message):
        OnnxDetector(path, decode_rows, CLASS_NAMES, **options)


def test_fingerprint_covers_preprocess_and_decode(tmp_path):
    path = save_model(build_yolox_model(), tmp_path)
    first, second, *others = (
        OnnxDetector(path, decode, CLASS_NAMES, preprocess=preprocess).compute_fingerprint()
        for decode, preprocess in [
            (decode_rows, None),
            (decode_rows, None),
            (decode_rows, lambda images: 255 * images),
            (lambda rows: decode_rows(rows / 2), None),
        ]
    )
    assert first == second
    assert len({first, *others}) == 3
