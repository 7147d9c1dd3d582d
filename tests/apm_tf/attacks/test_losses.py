from functools import cache

import numpy as np
import pytest
import tensorflow as tf
from factories import (
    IMAGE_SIDE,
    build_random_batch,
    build_tiny_detector,
    build_tiny_hard_mask,
    build_tiny_soft_mask,
)
from hypothesis import given
from hypothesis import strategies as st

from advdet.nn.windows import Window, WindowedTensor, crop_window
from advdet.structures.boxes import rasterize_boxes
from apm_tf.attacks.losses import LossWeights, build_patch_loss, compute_total_variation
from apm_tf.defenses.base import GradientMode
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.unet import build_hardened_graph, build_masknet_graph

IMAGE_SIZE = (IMAGE_SIDE, IMAGE_SIDE)
DEFENSE_FACTORIES = {
    "undefended": lambda: None,
    "soft_mask": build_tiny_soft_mask,
    "unet": lambda: build_tiny_soft_mask(build_masknet_graph(2)),
    "hard_mask": lambda: build_tiny_hard_mask(build_hardened_graph(2)),
    "bypassed": lambda: build_tiny_hard_mask(build_hardened_graph(2)),
}


@cache
def build_model(name):
    return DefendedDetector(DEFENSE_FACTORIES[name](), build_tiny_detector(), name == "bypassed")


@st.composite
def draw_patch_box(draw):
    left, top = draw(st.integers(0, IMAGE_SIDE - 1)), draw(st.integers(0, IMAGE_SIDE - 1))
    width, height = draw(st.integers(1, 20)), draw(st.integers(1, 20))
    return left, top, min(left + width, IMAGE_SIDE), min(top + height, IMAGE_SIDE)


def compute_value_and_gradient(function, pixels):
    with tf.GradientTape() as tape:
        tape.watch(pixels)
        value = function(pixels)
    return value, tape.gradient(value, pixels)


@pytest.mark.slow
@given(
    st.sampled_from(list(DEFENSE_FACTORIES)),
    st.lists(draw_patch_box(), min_size=4, max_size=4),
    st.sampled_from(GradientMode),
)
def test_patch_loss_windowed_gradient_equals_full_gradient(model_name, patch_boxes, gradient_mode):
    """Two patches in each of two images, with every term of the loss."""
    batch = build_random_batch([[8, 6, 28, 40], [36, 30, 62, 58]], [[0, 0, 16, 22]])
    patch_boxes = np.int32(patch_boxes).reshape(2, 2, 4)
    patch_mask = rasterize_boxes(patch_boxes, IMAGE_SIZE)
    low, high = patch_boxes[..., 1::-1].min(1), patch_boxes[..., :1:-1].max(1)
    window = Window.create_clamped(
        tf.constant(low), tf.constant((high - low).max(0)), (4, 4), IMAGE_SIZE
    )
    pixels = tf.where(patch_mask, build_random_batch([], [], seed=1).images, batch.images)
    weights = LossWeights(1.0, 0.5, 1.0, 1.0, 0.01, int(gradient_mode))

    def compute_gradient(window):
        loss_fn = build_patch_loss(
            build_model(model_name),
            WindowedTensor(batch.images, window),
            batch.ground_truth,
            patch_mask,
            weights,
        )
        return compute_value_and_gradient(loss_fn, crop_window(pixels, window))[1]

    is_patch = crop_window(patch_mask, window).numpy()[..., 0]
    expected = crop_window(compute_gradient(None), window).numpy()[is_patch]
    actual = compute_gradient(window).numpy()[is_patch]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("gradient_mode", GradientMode)
def test_gradient_mode_matches_its_definition(gradient_mode):
    masknet, images = build_tiny_soft_mask(), build_random_batch([]).images
    _, defend = masknet.build_local_forward(WindowedTensor(images))
    expected = masknet(images)
    reference_fn = {
        GradientMode.TRUE: lambda x: masknet(x).images,
        GradientMode.STRAIGHT: lambda x: (
            x * expected.mask + tf.stop_gradient(x) * masknet(x).logits / 4
        ),
        GradientMode.CONSTANT: lambda x: x * expected.mask,
        GradientMode.BYPASS: lambda x: x * 1,
    }[gradient_mode]
    defended, gradient = compute_value_and_gradient(
        lambda x: defend(x, int(gradient_mode))[0], images
    )
    np.testing.assert_allclose(defended, expected.images, atol=1e-6)
    expected_gradient = compute_value_and_gradient(reference_fn, images)[1]
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)


def test_total_variation_counts_only_pairs_inside_patch():
    pixels = tf.constant([[0.0, 1.0, 9.0], [2.0, 4.0, 9.0]])[None, ..., None]
    patch_mask = tf.constant([[1.0, 1.0, 0.0]] * 2)[None, ..., None]
    assert compute_total_variation(pixels, patch_mask).numpy().tolist() == [1 + 2 + 2 + 3]
