import numpy as np
import pytest
import tensorflow as tf
from factories import can_lower_to_xla
from hypothesis import given
from hypothesis import strategies as st

from advdet.nn.windows import WindowedTensor
from apm_tf.defenses.base import GradientMode
from apm_tf.defenses.lgs import LocalGradientSmoothing


def apply_reference_lgs(image, window_size):
    gray = image @ [0.299, 0.587, 0.114]
    magnitude = np.hypot(
        np.diff(gray, axis=0, append=gray[-1:]), np.diff(gray, append=gray[:, -1:])
    )
    magnitude = (magnitude - magnitude.min()) / np.ptp(magnitude)
    selected = np.zeros_like(magnitude)
    for top in range(0, gray.shape[0] - 5, window_size - 5):
        for left in range(0, gray.shape[1] - 5, window_size - 5):
            window = np.s_[top : top + window_size, left : left + window_size]
            if magnitude[window].mean() > 0.1:
                selected[window] = magnitude[window]
    return image * (1 - np.clip(2.3 * selected, 0, 1))[..., None]


def build_patched_image(height, width, seed=0):
    rng = np.random.default_rng(seed)
    image = rng.uniform(0.5, 0.53, (height, width, 3))
    image[-14:, 3:17] = rng.random((14, 14, 3))
    return image.astype(np.float32)


def compute_gradient(function, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = function(images)
    return tape.gradient(outputs, images)


@given(st.integers(20, 70), st.integers(20, 70), st.integers(10, 22), st.integers(0, 99))
def test_lgs_matches_reference_including_truncated_windows(height, width, window_size, seed):
    images = np.stack(
        [build_patched_image(height, width, seed), build_patched_image(height, width)[::-1] / 9]
    )
    defended = LocalGradientSmoothing(window_size)(tf.constant(images)).images
    for actual, image in zip(defended, images, strict=True):
        np.testing.assert_allclose(actual, apply_reference_lgs(image, window_size), atol=1e-3)


def test_lgs_is_identity_on_constant_image():
    lgs, images = LocalGradientSmoothing(), tf.fill([1, 32, 32, 3], 0.5)
    np.testing.assert_array_equal(lgs(images).images, images)
    np.testing.assert_array_equal(compute_gradient(lambda x: lgs(x).images, images), 1)


@pytest.mark.parametrize("mode", GradientMode)
def test_lgs_gradient_matches_reference(mode):
    lgs, images = LocalGradientSmoothing(15), tf.constant(build_patched_image(48, 48)[None])
    output, (_, defend_window) = lgs(images), lgs.build_local_forward(WindowedTensor(images))
    assert np.mean(output.mask[0, -14:, 3:17]) < 0.4 < np.min(output.mask[0, :15])
    np.testing.assert_array_equal(defend_window(images, int(mode))[0], output.images)

    def compute_mode_gradient(inputs):
        return compute_gradient(lambda x: defend_window(x, int(mode))[0], inputs)

    expected = {GradientMode.CONSTANT: np.tile(output.mask, 3), GradientMode.BYPASS: 1}.get(
        mode, compute_gradient(lambda x: lgs(x).images, images)
    )
    is_equal = np.allclose(compute_mode_gradient(images), expected, atol=1e-4)
    assert is_equal == (mode != GradientMode.STRAIGHT)
    assert mode != GradientMode.TRUE or can_lower_to_xla(compute_mode_gradient, images)
