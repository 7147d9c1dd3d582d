import numpy as np
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch, build_tiny_inpainter
from hypothesis import given
from hypothesis import strategies as st

from apm_tf.defenses.inpainting import Inpainter
from apm_tf.defenses.unet import initialize_inpainter_network

INPAINTER = build_tiny_inpainter()
MASK_SHAPE = (1, IMAGE_SIDE, IMAGE_SIDE, 1)


@given(st.integers(0, 1000), st.sampled_from([0.001, 0.05, 1.0]))
def test_inpainter_ignores_masked_pixels(seed, masked_fraction):
    mask = np.float32(np.random.default_rng(seed).random(MASK_SHAPE) >= masked_fraction)
    images, other_images = (build_random_batch([], seed=seed + offset).images for offset in (0, 1))
    expected = INPAINTER(images, mask).numpy()
    actual = INPAINTER(tf.where(mask > 0, images, other_images), mask)
    np.testing.assert_array_equal(actual, expected)
    assert 0 <= expected.min() <= expected.max() <= 1


def test_untrained_inpainter_interpolates_surrounding_colors():
    row = np.linspace(0.2, 0.8, IMAGE_SIDE, dtype=np.float32)[:, None]
    ramp, region = np.tile(row, (1, IMAGE_SIDE, 1, 3)), np.s_[:, 22:40, 25:43]
    mask = np.ones(MASK_SHAPE, np.float32)
    mask[region] = 0
    inpainted = Inpainter(initialize_inpainter_network(0))(ramp * mask, mask).numpy()
    np.testing.assert_allclose(inpainted[region], ramp[region], atol=0.06)
