import numpy as np
import pytest
import tensorflow as tf
from factories import build_random_batch, build_tiny_hard_mask

from advdet.nn.windows import WindowedTensor
from apm_tf.defenses.base import GradientMode


def test_hard_mask_leaves_kept_pixels_unchanged():
    images = build_random_batch([]).images.numpy()
    defended, mask, _ = map(np.asarray, build_tiny_hard_mask()(images))
    assert set(np.unique(mask)) == {0, 1}
    np.testing.assert_array_equal(defended * mask, images * mask)


@pytest.mark.parametrize("mode", GradientMode)
def test_hard_mask_gradient_matches_reference(mode):
    defense, images = build_tiny_hard_mask(), build_random_batch([]).images
    output = defense(images)
    difference = images - defense.inpainter(images, output.mask)
    reference_fn = {
        GradientMode.STRAIGHT: lambda x: defense(x).images + difference * defense(x).logits / 4,
        GradientMode.BYPASS: lambda x: x * 1,
    }.get(mode, lambda x: defense(x).images)  # the default includes the inpainter's gradient
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        _, defend_window = defense.build_local_forward(WindowedTensor(images))
        actual, expected = defend_window(images, mode)[0], reference_fn(images)
    np.testing.assert_allclose(actual, output.images, atol=1e-6)
    np.testing.assert_allclose(
        tape.gradient(actual, images), tape.gradient(expected, images), atol=1e-3
    )
