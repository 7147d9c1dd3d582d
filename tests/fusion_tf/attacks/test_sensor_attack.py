import numpy as np
import pytest
import tensorflow as tf
from fusion_factories import (
    CAR,
    PEDESTRIAN,
    build_frame_batch,
    build_mixed_batch,
    build_random_frame,
    build_tiny_fusion_model,
    record_forward_traces,
)
from hypothesis import given
from hypothesis import strategies as st

from advdet.runtime.compilation import TraceOptions
from fusion_tf.attacks.losses import compute_attack_loss
from fusion_tf.attacks.parsing import parse_sensor_attack
from fusion_tf.attacks.sensor_attack import SensorOptimizer

FRAMES = build_mixed_batch()
PADDING = 12  # rows above and below each image
CAR_IN_INPUT = np.add(CAR, (0, PADDING) * 2)


@pytest.fixture(scope="module")
def optimizer():
    return SensorOptimizer(build_tiny_fusion_model("early"))


def run_attack(optimizer, text, frames=FRAMES):
    return optimizer(parse_sensor_attack(text), frames).inputs


def build_inputs(model, frames, point_offsets=None):
    return model.build_inputs(frames.camera.images, model.render_lidar(frames, point_offsets))


def compute_attacked_loss(optimizer, text, objective="box"):
    inputs = build_inputs(optimizer.model, *run_attack(optimizer, text))
    ground_truth = FRAMES.camera.ground_truth
    return compute_attack_loss(optimizer.model, inputs, ground_truth, objective).numpy()


@pytest.mark.slow
@given(st.integers(0, 12), st.sampled_from([0, 0.05, 0.3, 2]), st.booleans(), st.booleans())
def test_attack_respects_regions_and_epsilons(optimizer, epsilon, gamma, car_pixels, car_points):
    text = f"image{'_car' * car_pixels}:{epsilon}+lidar{'_car' * car_points}:{gamma}:steps=2"
    frames, point_offsets = run_attack(optimizer, text)
    levels = np.rint(frames.camera.images * 255)
    np.testing.assert_array_equal(frames.camera.images, levels.astype("f") / np.float32(255))
    assert 0 <= levels.min() <= levels.max() <= 255

    left, top, right, bottom = CAR_IN_INPUT
    is_allowed = np.zeros(levels.shape, bool)
    region = np.s_[:3, top:bottom, left:right] if car_pixels else np.s_[:, PADDING:-PADDING]
    is_allowed[region] = True
    change = np.abs(levels - np.rint(FRAMES.camera.images * 255))
    assert (change[~is_allowed].max(), change[is_allowed].max()) == (0, epsilon)

    x, y = FRAMES.point_clouds.pixels.transpose(2, 0, 1)
    has_car = (np.arange(4) < 3)[:, None]
    is_in_car = (x >= left) & (x < right) & (y >= top) & (y < bottom) & has_car
    is_allowed = FRAMES.point_clouds.valid & (is_in_car | (not car_points))
    change = np.abs(point_offsets)
    assert (change[~is_allowed].max(), *change[is_allowed].max(0)) == (0, *[np.float32(gamma)] * 3)


@pytest.mark.parametrize(("small", "large"), [("image:2", "image:8"), ("lidar:0.05", "lidar:0.3")])
def test_attack_is_stronger_than_noise_and_grows_with_epsilon(optimizer, small, large):
    noise_loss, small_loss, large_loss = (
        compute_attacked_loss(optimizer, text)[:2] for text in (f"{large}:noise", small, large)
    )
    assert (large_loss < small_loss).all()
    assert (small_loss < noise_loss).all()


@pytest.mark.parametrize("text", ["image:8", "lidar:0.3"])
def test_attack_leaves_weights_unchanged(optimizer, text):
    run_attack(optimizer, text)
    expected = build_tiny_fusion_model("early").compute_fingerprint()
    assert optimizer.model.compute_fingerprint() == expected


@pytest.mark.parametrize("objective", ["loss", "hide", "invent"])
def test_attack_lowers_its_objective(optimizer, objective):
    clean_loss, attacked_loss = (
        compute_attacked_loss(optimizer, text, objective)
        for text in ("clean", f"image:8:objective={objective}")
    )
    assert (attacked_loss[:3] < clean_loss[:3]).all()
    assert np.isfinite(attacked_loss).all()


def test_attack_with_zero_epsilon_returns_clean_inputs(optimizer):
    attacked = run_attack(optimizer, "image:0+lidar:0")
    np.testing.assert_array_equal(attacked.frames.camera.images, FRAMES.camera.images)
    actual, expected = (build_inputs(optimizer.model, *inputs) for inputs in (attacked, [FRAMES]))
    np.testing.assert_array_equal(np.concatenate(actual, -1), np.concatenate(expected, -1))


def test_attack_is_independent_of_batching(optimizer):
    single_frame = build_frame_batch(build_random_frame(1, points=300), start_index=1)
    batched, single = (
        run_attack(optimizer, "image:4+lidar:0.3:steps=1", frames)
        for frames in (FRAMES, single_frame)
    )
    assert np.mean(batched.frames.camera.images[1] == single.frames.camera.images[0]) > 0.999
    assert np.mean(batched.point_offsets[1, :300] == single.point_offsets[0]) > 0.99


def test_attack_stalls_on_zero_gradient_unless_frame_has_no_car():
    model = build_tiny_fusion_model("rgb")
    kernel = model.network.blocks[0].kernel
    kernel.assign(0 * kernel)
    frames = build_frame_batch(build_random_frame(), build_random_frame(boxes=[(PEDESTRIAN, 1)]))
    result = SensorOptimizer(model)(parse_sensor_attack("image_car:2"), frames)
    assert result.stalled.tolist() == [True, False]


@pytest.mark.slow
def test_lidar_attack_compiles_network_with_xla(optimizer, monkeypatch):
    text = "image:2+lidar:0.01:steps=2"
    expected, traces = compute_attacked_loss(optimizer, text), record_forward_traces(monkeypatch)
    options = TraceOptions(on_accelerator=True)
    actual = compute_attacked_loss(SensorOptimizer(build_tiny_fusion_model("early"), options), text)
    assert {trace.is_xla for trace in traces} == {True}
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_attack_computes_in_dtype_of_trace_options(monkeypatch):
    traces, options = record_forward_traces(monkeypatch), TraceOptions(compute_dtype=tf.bfloat16)
    run_attack(SensorOptimizer(build_tiny_fusion_model("rgb"), options), "image:2:steps=1")
    assert set().union(*(trace.convolution_dtypes for trace in traces)) == {tf.bfloat16}


@pytest.mark.slow
def test_each_sensor_has_its_own_step_size(optimizer, monkeypatch):
    monkeypatch.setattr("fusion_tf.attacks.config.LIDAR_STEP_SCALE", 0.01)
    start = run_attack(optimizer, "image:8+lidar:1:noise")
    attacked = run_attack(optimizer, "image:8+lidar:1:steps=1:objective=loss")
    image_change = np.abs(attacked.frames.camera.images - start.frames.camera.images)
    assert 255 * image_change.max() == pytest.approx(8, abs=1e-3)
    assert np.abs(attacked.point_offsets - start.point_offsets).max() == pytest.approx(0.01, 1e-3)
