"""`TorchDetector` and `TorchDefense`, against PyTorch's own gradients and TensorFlow functions."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import apm_tf
from advdet.errors import UserError
from apm_tf.defenses.adapters import TensorFlowDefense, TorchDefense
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.deployment.exporter import check_exportable
from apm_tf.detectors.adapters import TensorFlowDetector, TorchDetector

torch = pytest.importorskip("torch")

IMAGE_SIZE = (16, 24)
IMAGES = np.random.default_rng(0).random((2, *IMAGE_SIZE, 3), np.float32)
BOX = [2.0, 3.0, 12.0, 14.0]


class TinyModel(torch.nn.Module):
    """Predicts a box and two scores per cell, and tracks its calls and their activations."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 8, 8), torch.nn.BatchNorm2d(6))
        self.activation_references = []
        self.eval()

    def forward(self, images):
        rows = self.layers(images).flatten(2).transpose(1, 2).sigmoid()
        self.activation_references.append(weakref.ref(rows))
        return rows[..., :4] + rows.new_tensor(BOX), rows[..., 4:]

    def count_live_activations(self):
        gc.collect()
        return sum(reference() is not None for reference in self.activation_references)


def build_detector(function, **options):
    return TorchDetector(function, ["a", "b"], IMAGE_SIZE, **options)


def compute_loss(detector, images):
    xyxy, scores = detector._compute_outputs(images)
    return tf.reduce_sum(xyxy[..., 0]) + tf.reduce_sum(scores**2)


def compute_gradient(detector, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        loss = compute_loss(detector, images)
    return tape.gradient(loss, images)


def compute_expected_gradient(images):
    inputs = torch.tensor(images, requires_grad=True)
    xyxy, scores = TinyModel()(inputs.permute(0, 3, 1, 2))
    (xyxy[..., 0].sum() + scores.square().sum()).backward()
    return inputs.grad.numpy()


def trace_function(function, detector):
    spec = tf.TensorSpec([None, *IMAGE_SIZE, 3])
    return tf.function(lambda images: function(detector, images), [spec], autograph=False)


@pytest.mark.parametrize("is_traced", [False, True])
def test_detector_gradient_equals_autograd_with_one_forward_pass(is_traced):
    detector = build_detector(model := TinyModel())
    if is_traced:
        gradient = trace_function(compute_gradient, detector)(IMAGES)
    else:
        gradient = compute_gradient(detector, tf.constant(IMAGES))
    np.testing.assert_allclose(gradient, compute_expected_gradient(IMAGES), atol=1e-6)
    assert len(model.activation_references) == 1
    assert model.count_live_activations() == 0


def test_detector_gradients_are_independent_across_threads():
    detector = build_detector(model := TinyModel())
    batches = np.random.default_rng(1).random((24, 1, *IMAGE_SIZE, 3), np.float32)
    with ThreadPoolExecutor(4) as executor:
        gradients = list(executor.map(trace_function(compute_gradient, detector), batches))
    for images, gradient in zip(batches, gradients, strict=True):
        np.testing.assert_allclose(gradient, compute_expected_gradient(images), atol=1e-6)
    assert len(model.activation_references) == len(batches)


def test_detector_gradient_of_single_image_equals_finite_difference():
    detector, images = build_detector(TinyModel()), tf.constant(IMAGES[:1])
    step = np.random.default_rng(2).normal(0, 0.01, images.shape).astype(np.float32)
    expected = (compute_loss(detector, images + step) - compute_loss(detector, images - step)) / 2
    assert np.sum(compute_gradient(detector, images) * step) == pytest.approx(
        float(expected), rel=0.01
    )


def test_detector_keeps_no_graph_after_forward_only_calls():
    detector = build_detector(model := TinyModel())
    trace_function(compute_gradient, detector)(IMAGES)
    traced_loss = trace_function(compute_loss, detector)
    traced_loss(IMAGES)
    compute_loss(detector, tf.constant(IMAGES))
    assert model.count_live_activations() == 0


def test_detector_bounds_saved_passes_of_function_with_unused_gradient():
    traced_loss = trace_function(compute_loss, build_detector(model := TinyModel()))
    images = tf.constant(IMAGES)
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = traced_loss(images)
        for _ in range(20):
            traced_loss(images / 2)
        assert model.count_live_activations() <= 8
        gradient = tape.gradient(loss, images)
        np.testing.assert_allclose(gradient, compute_expected_gradient(IMAGES), atol=1e-6)


def test_detector_leaves_model_unchanged():
    model = TinyModel()
    expected_state = copy.deepcopy(model.state_dict())
    detector = build_detector(model)
    detector.validate_outputs()
    compute_gradient(detector, tf.constant(IMAGES))
    torch.testing.assert_close(model.state_dict(), expected_state, rtol=0, atol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_detector_rejects_training_mode_before_statistics_change():
    model = TinyModel()
    model.layers[1].train()
    with pytest.raises(UserError, match=r"BatchNorm2d is in training mode.*eval\(\)"):
        build_detector(lambda images: model(images)).validate_outputs()
    assert model.layers[1].num_batches_tracked == 0
    model(torch.zeros(2, 3, *IMAGE_SIZE))  # the guard does not outlive the call


def test_detector_accepts_in_place_update_and_bfloat16():
    model = TinyModel().bfloat16()
    detector = build_detector(lambda images: model(images.mul_(1).bfloat16()))
    detector.validate_outputs()
    assert detector.compute_fingerprint()
    gradient = compute_gradient(detector, tf.constant(IMAGES))
    np.testing.assert_allclose(gradient, compute_expected_gradient(IMAGES), atol=2e-3)


def test_detector_gradient_ignores_infinite_derivative_of_unused_boxes():
    def predict_boxes(images):
        means = images.mean((2, 3))[:, None]
        return (0 * means[..., :1]).sqrt() + images.new_tensor(BOX), means[..., :2]

    images = tf.constant(IMAGES)
    with tf.GradientTape() as tape:
        tape.watch(images)
        _, scores = build_detector(predict_boxes)._compute_outputs(images)
    expected = np.broadcast_to([1, 1, 0] / np.prod(IMAGE_SIZE), IMAGES.shape)
    np.testing.assert_allclose(tape.gradient(scores, images), expected, rtol=1e-6)


def test_detector_runs_on_device_of_its_parameters():
    pytest.importorskip("torch._lazy.ts_backend").init()  # a device that needs no hardware
    detector = build_detector(TinyModel().to("lazy"))
    detector.validate_outputs()
    gradient = compute_gradient(detector, tf.constant(IMAGES))
    np.testing.assert_allclose(gradient, compute_expected_gradient(IMAGES), atol=1e-6)


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_detector_rejects_unavailable_device(device):
    with pytest.raises(UserError, match=f"device='{device}' is invalid or unavailable"):
        build_detector(TinyModel(), device=device)


def test_detector_fingerprint_covers_weights_statistics_and_constants():
    def compute_fingerprint(model, gain=1.0):
        return build_detector(lambda images: model(gain * images)).compute_fingerprint()

    shifted_model = TinyModel()
    shifted_model.layers[1].running_mean[0] = 1e-6
    fingerprint = compute_fingerprint(TinyModel())
    assert fingerprint == compute_fingerprint(TinyModel())
    assert fingerprint != compute_fingerprint(TinyModel(seed=1))
    assert fingerprint != compute_fingerprint(shifted_model)
    assert fingerprint != compute_fingerprint(TinyModel(), gain=0.5)


@pytest.mark.parametrize(
    ("transform_fn", "message"),
    [
        (lambda xyxy, scores: scores, "must return boxes, scores, and gave Tensor"),
        (lambda xyxy, scores: (xyxy, None), "scores cannot be converted"),
        (lambda xyxy, scores: (xyxy[0], scores), r"boxes have shape \(6, 4\)"),
        (lambda xyxy, scores: (xyxy, scores[..., :1]), r"not \[images, candidates, 2\]"),
        (lambda xyxy, scores: (xyxy, scores + 1), "return probabilities"),
        (lambda xyxy, scores: (xyxy / 24, scores), "boxes are fractions"),
        (lambda xyxy, scores: (xyxy, scores * np.nan), "scores contain NaN"),
        (lambda xyxy, scores: (xyxy, scores.detach()), "no gradient.*torch.no_grad"),
        (lambda xyxy, scores: (xyxy, scores.detach().requires_grad_()), "no gradient"),
    ],
)
def test_detector_rejects_invalid_outputs(transform_fn, message):
    model = TinyModel()
    with pytest.raises(UserError, match=message):
        build_detector(lambda images: transform_fn(*model(images))).validate_outputs()


def test_export_rejects_torch_detector():
    with pytest.raises(UserError, match="TorchDetector cannot be exported"):
        check_exportable(None, DefendedDetector(None, build_detector(TinyModel())))


def test_defense_output_and_gradient_equal_tensorflow():
    images, results = tf.constant(IMAGES), []
    for defense in (
        TorchDefense(lambda x: x.flip(3) * x[:, :1]),
        TensorFlowDefense(lambda x: x[:, :, ::-1] * x[..., :1]),
    ):
        with tf.GradientTape() as tape:
            tape.watch(images)
            defended = defense(images).images
            loss = defended * IMAGES
        results.append([defended, tape.gradient(loss, images)])
    np.testing.assert_allclose(*results, atol=1e-6)


def test_defense_fingerprint_covers_tensor_outside_module():
    first, repeated, changed = (
        TorchDefense(gain.mul).compute_fingerprint(IMAGE_SIZE)
        for gain in map(torch.tensor, [0.5, 0.5, 0.6])
    )
    assert first == repeated != changed


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.permute(0, 2, 3, 1), r"\(2, 16, 24, 3\); expected .* \(2, 3, 16, 24\)"),
        (lambda x: x.double(), "are torch.float64, not torch.float32"),
        (lambda x: 255 * x, r"must stay in 0\.\.1"),
        (lambda x: x.detach(), "no gradient"),
        (torch.nn.BatchNorm2d(3), "training mode"),
    ],
)
def test_defense_rejects_invalid_function(function, message):
    with pytest.raises(UserError, match=message):
        TorchDefense(function).compute_fingerprint(IMAGE_SIZE)


@pytest.mark.slow
@pytest.mark.optimized
def test_attack_through_torch_adapters_equals_tensorflow():
    images = [np.full((*IMAGE_SIZE, 3), 200, np.uint8)] * 2
    weights = np.float32([1, -1, 0])

    def predict_torch(x):
        scores = ((x.mean((2, 3)) * x.new_tensor(weights)).sum(1) + 1).sigmoid()[:, None, None]
        return torch.ones_like(scores) * x.new_tensor(BOX), scores

    def predict_tensorflow(x):
        scores = tf.sigmoid(tf.reduce_sum(tf.reduce_mean(x, [1, 2]) * weights, 1) + 1)
        return tf.ones_like(scores)[:, None, None] * BOX, scores[:, None, None]

    actual, expected = (
        apm_tf.generate_patches(
            images,
            detector_type(function, ["a"], IMAGE_SIZE),
            "pgd:10",
            defense_type(lambda x: x * x),
        ).images
        for detector_type, function, defense_type in (
            (TorchDetector, predict_torch, TorchDefense),
            (TensorFlowDetector, predict_tensorflow, TensorFlowDefense),
        )
    )
    np.testing.assert_array_equal(actual, expected)
    assert np.max(actual[0][..., 1]) == 255


@pytest.mark.slow
def test_evaluate_refuses_resume_with_other_weights(tmp_path):
    def evaluate_model(model):
        images = [np.zeros((*IMAGE_SIZE, 3), np.uint8)]
        return apm_tf.evaluate(images, build_detector(model), attacks=["clean"], out=tmp_path)

    evaluate_model(TinyModel())
    evaluate_model(TinyModel())
    with pytest.raises(UserError, match="weights"):
        evaluate_model(TinyModel(seed=1))


@pytest.mark.slow
def test_api_does_not_import_torch():
    script = "import sys, apm_tf.api; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
