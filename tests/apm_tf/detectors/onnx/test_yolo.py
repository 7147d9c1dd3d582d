import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from factories import build_random_batch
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
from onnxruntime import InferenceSession

from advdet.detectors.postprocessing import detect_objects
from advdet.errors import UserError
from advdet.nn.windows import Window, WindowedTensor, WindowScatter
from apm_tf.config import DetectorConfig
from apm_tf.detectors.adapters import NumPyDetector
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.registry import load_detector, load_gradient_source, read_detector_file

IMAGES = np.random.default_rng(0).random((2, SIDE, SIDE, 3), np.float32)
ALL_CLASSES = tf.constant([[0, 1, 2]] * 2)


@pytest.fixture
def load_model(tmp_path):
    return lambda model, **options: load_detector(str(save_model(model, tmp_path)), **options)


def assert_predicts_rows(detector, rows, has_objectness):
    """`rows` [B, N, fields] start with a center and a size."""
    xyxy, log_scores = detector.predict_raw(IMAGES, ALL_CLASSES)
    center, size = rows[..., :2], rows[..., 2:4]
    scores = rows[..., 4:5] * rows[..., 5:] if has_objectness else rows[..., 4:]
    expected_xyxy = np.dstack([center - size / 2, center + size / 2])
    np.testing.assert_allclose(xyxy, expected_xyxy, atol=1e-3, rtol=1e-4)
    np.testing.assert_allclose(np.exp(log_scores), scores, atol=1e-5)


@pytest.mark.parametrize("version", ["v5", "v8"])
def test_ultralytics_predictions_match_onnxruntime(load_model, version):
    model = build_ultralytics_model(version)
    output = run_onnxruntime(model, to_channels_first(IMAGES))[0][:, 0]
    rows = output if version == "v5" else output.transpose(0, 2, 1)
    assert_predicts_rows(load_model(model), rows, has_objectness=version == "v5")


@pytest.mark.parametrize("is_decoded", [False, True])
def test_yolox_predictions_match_graph_that_decodes_bgr_pixels(load_model, is_decoded):
    pixels = to_channels_first(255 * IMAGES[..., ::-1])
    rows = run_onnxruntime(build_yolox_model(is_decoded=True), pixels)[0][:, 0]
    detector = load_model(build_yolox_model(is_decoded=is_decoded), onnx_head="yolox")
    assert_predicts_rows(detector, rows, has_objectness=True)


@pytest.mark.parametrize("version", ["top-k", "nms", "nms-center"])
def test_detections_equal_those_of_file_with_selection(load_model, version):
    model = build_ultralytics_model(version)
    expected = run_onnxruntime(model, to_channels_first(IMAGES[:1]))[0][0, 0]
    xyxy, labels, scores = (f[0].numpy() for f in detect_objects(load_model(model), IMAGES[:1]))
    assert 5 < len(expected) < 84
    actual = np.column_stack([xyxy, scores, labels])[scores > 0]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("version", ["top-k", "nms"])
def test_predict_raw_gives_scores_before_selection(load_model, version):
    actual, expected = (
        load_model(build_ultralytics_model(name)).predict_raw(IMAGES, ALL_CLASSES)
        for name in (version, "v8")
    )
    np.testing.assert_allclose(np.dstack(actual), np.dstack(expected), atol=1e-4)


@pytest.mark.parametrize("names", [str(dict(enumerate(CLASS_NAMES))), str(list(CLASS_NAMES))])
def test_classes_and_input_size_come_from_file(tmp_path, names):
    path = save_model(build_ultralytics_model(names=names), tmp_path)
    handle = DetectorHandle.from_config(DetectorConfig(detector=str(path)))
    assert (handle.class_names, handle.image_size) == (CLASS_NAMES, (SIDE, SIDE))
    assert not handle.runs_user_code


def test_class_names_file_overrides_metadata(load_model, tmp_path):
    (path := tmp_path / "names.txt").write_text("a\nb\nc\n")
    assert load_model(build_ultralytics_model(), class_names=str(path)).class_names == tuple("abc")
    path.write_text("a\nb\n")
    with pytest.raises(UserError, match="3 classes but 2 names"):
        load_model(build_ultralytics_model(), class_names=str(path))


def test_dynamic_file_runs_at_image_size(tmp_path):
    path = save_model(build_yolox_model(is_dynamic=True), tmp_path)
    config = DetectorConfig(detector=str(path), onnx_head="yolox", image_size=32)
    assert DetectorHandle.from_config(config)(IMAGES[:, :32, :32]).xyxy.shape == (2, 21, 4)


def test_fixed_file_pads_training_crop(load_model):
    detector, crops = load_model(build_ultralytics_model()), IMAGES[:, :32, :32]
    padded = np.pad(crops, [(0, 0), (0, 32), (0, 32), (0, 0)], constant_values=128 / 255)
    actual = detector.resize_input((32, 32)).predict_raw(crops, ALL_CLASSES)
    np.testing.assert_allclose(actual.xyxy, detector.predict_raw(padded, ALL_CLASSES).xyxy)


def test_fixed_file_is_surrogate_of_larger_black_box(tmp_path):
    path = save_model(build_ultralytics_model(), tmp_path)
    surrogate = load_gradient_source(NumPyDetector(lambda _: ([], [], []), ["car"], 96, str(path)))
    predictions = surrogate.predict_raw(tf.zeros([1, 96, 96, 3]), tf.constant([[0]]))
    assert predictions.log_scores.shape == (1, 84, 1)


def build_classifier():
    net = ModelBuilder()
    return net.build_model([net.add("Flatten", net.add("GlobalAveragePool", "images"))])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (build_yolox_model(), {}, "no Ultralytics metadata; pass --onnx_head=yolox"),
        (build_yolox_model(), {"onnx_head": "ssd"}, "must be ultralytics or yolox"),
        (build_yolox_model(True), {"onnx_head": "yolox", "image_size": 50}, "multiple of 32"),
        (build_classifier(), {"onnx_head": "ultralytics"}, r"output of shape \[1, 3\]"),
        (build_ultralytics_model(), {"onnx_head": "yolox"}, r"expected YOLOX's \[1, 84, 5"),
        (build_ultralytics_model(), {"image_size": 32}, "fixed input size 64 x 64"),
        (build_ultralytics_model(), {"weights": "random"}, "drop --weights"),
        (build_ultralytics_model(task="pose"), {}, "task 'pose', expected 'detect'"),
        (build_ultralytics_model(names="['a']"), {}, r"expected \[1, 4 \+ 1, N\]"),
        (build_ultralytics_model(names="{1: 'a'}"), {}, "class names by index"),
        (build_ultralytics_model(names="[" * 999), {}, "a Python literal"),
        (build_ultralytics_model(names="1" * 10**6), {}, "at most 200,000 characters"),
        (build_ultralytics_model(imgsz="64"), {}, r"expected \[height, width\]"),
        (build_ultralytics_model("nms", args="{'agnostic_nms': True}"), {}, "class-agnostic"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_or_option_raises_user_error(load_model, model, options, message):
    with pytest.raises(UserError, match=message):
        load_model(model, **options)


def test_metadata_is_not_executed(load_model, tmp_path):
    marker_path = tmp_path / "marker"
    with pytest.raises(UserError, match="expected a Python literal"):
        load_model(build_ultralytics_model(names=f"open({str(marker_path)!r}, 'w')"))
    assert not marker_path.exists()


def test_dfl_weight_is_not_trainable(load_model):
    names = load_model(build_ultralytics_model()).network.weight_names
    assert "model/0.weight" in names
    assert "model.dfl.conv.weight" not in names


def test_fingerprint_distinguishes_weights_and_selection(load_model):
    settings = [("nms-center", 0), ("v8", 0), ("v8", 1), ("v8", 1)]
    fingerprints = [load_model(build_ultralytics_model(*s)).compute_fingerprint() for s in settings]
    assert len(set(fingerprints[:3])) == 3
    assert fingerprints[2] == fingerprints[3]


def test_saved_run_restores_detector(load_model, tmp_path):
    detector = load_model(build_yolox_model(), onnx_head="yolox", resize_mode="stretch")
    detector.copy_with_classes(detector.class_names, seed=0).save(tmp_path / "run/detector.npz")
    restored = load_detector(str(tmp_path / "run"))
    assert restored.resize_mode == "stretch"
    assert restored.compute_fingerprint() == detector.compute_fingerprint()


def test_copy_with_classes_rejects_other_classes(load_model):
    with pytest.raises(UserError, match="an ONNX graph's are fixed"):
        load_model(build_ultralytics_model()).copy_with_classes(["zebra"], seed=0)


def test_training_loss_has_finite_gradients_for_image_without_objects(load_model):
    detector = load_model(build_ultralytics_model()).copy_with_classes(CLASS_NAMES, seed=0)
    batch = build_random_batch([[8, 6, 40, 50]], [])
    with tf.GradientTape() as tape:
        loss = detector.compute_training_loss(batch.images, batch.ground_truth, False)
    gradients = tape.gradient(loss, detector.network.trainable_weights)
    assert all(np.isfinite(gradient).all() and np.any(gradient) for gradient in gradients)


@pytest.mark.slow
def test_adversarial_training_writes_tuned_weights_into_graph(apm, tmp_path):
    path, run = save_model(build_ultralytics_model("top-k"), tmp_path), tmp_path / "run"
    common = [f"--detector={path}", "--data=simulated", "--limit=4", "--strategy=mirrored:2"]
    options = ["--method=adv", "--steps=2", "--attack_steps=1", "--batch_size=2"]
    apm("train", *common, *options, "--learning_rate=0.01", f"--out={run}")
    tuned = read_detector_file(run / "detector.npz")
    initial_rows, tuned_rows = (
        run_onnxruntime(file, to_channels_first(IMAGES))[0][:, 0]
        for file in (path, run / "detector.onnx")
    )
    xyxy, _, scores = (field[:, :20] for field in detect_objects(tuned, IMAGES))
    np.testing.assert_allclose(np.dstack([xyxy, scores]), tuned_rows[..., :5], atol=1e-3)
    assert np.abs(tuned_rows - initial_rows)[..., 4].max() > 1e-3
    apm("evaluate", *common, f"--defenses={run}", "--attacks=clean", f"--out={tmp_path}/scores")
    assert tuned.compute_fingerprint() in (tmp_path / "scores/results.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v8", "top-k"])
def test_exported_pipeline_gives_detections_of_detector(apm, tmp_path, version):
    path = save_model(build_ultralytics_model(version), tmp_path)
    apm("export", f"--detector={path}", "--defense=none", f"--out={tmp_path}/files")
    images = np.rint(255 * IMAGES).astype(np.uint8)
    expected = detect_objects(load_detector(str(path)), images).scores[:, :10]
    interpreter = Interpreter(f"{tmp_path}/files/pipeline.tflite")
    litert_scores = interpreter.get_signature_runner()(picture=images[0])["scores"]
    np.testing.assert_allclose(litert_scores[:10], expected[0], atol=1e-4)
    session = InferenceSession(tmp_path / "files/pipeline.onnx")
    (onnx_scores,) = session.run(["scores"], {"images": images})
    np.testing.assert_allclose(onnx_scores[:, :10], expected, atol=1e-4)


@pytest.mark.parametrize("side", [SIDE, SIDE // 2], ids=["whole input", "padded input"])
@pytest.mark.parametrize("head", ["ultralytics", "yolox"])
def test_local_forward_matches_predict_raw(load_model, head, side):
    model = build_yolox_model() if head == "yolox" else build_ultralytics_model("v8")
    detector = load_model(model, onnx_head=head).resize_input((side, side))
    window = Window.create_clamped(tf.constant([[3, 5], [60, 60]]), [8, 6], (8, 6), (side, side))
    windowed_images = WindowedTensor(tf.constant(IMAGES[:, :side, :side]), window)
    patches = tf.constant(1 - IMAGES[:, :8, :6])
    actual = detector.build_local_forward(windowed_images, ALL_CLASSES)(patches)
    expected = detector.predict_raw(WindowScatter(windowed_images, None)(patches), ALL_CLASSES)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-3, rtol=1e-4)
