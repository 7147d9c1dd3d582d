import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from apm_tf.attacks.image_ops import (
    CHROMA_SIGMA_FACTOR,
    GaussianBlur,
    convert_from_luma_chroma,
    convert_to_luma_chroma,
)


@given(st.lists(st.floats(0, 2), min_size=2, max_size=2), st.integers(24, 40))
def test_gaussian_blur_matches_scipy(sigmas, height):
    planes = np.random.default_rng(0).random((2, 3, height, 30), np.float32)
    blurred = GaussianBlur(tf.constant(sigmas), (height, 30))(planes).numpy()
    for image_index, plane_index in np.ndindex(2, 3):
        sigma = sigmas[image_index] * (CHROMA_SIGMA_FACTOR if plane_index else 1)
        expected = gaussian_filter(planes[image_index, plane_index], sigma, mode="constant")
        np.testing.assert_allclose(blurred[image_index, plane_index], expected, atol=1e-3)


def test_luma_chroma_conversion_is_invertible():
    images = np.random.default_rng(0).random((1, 64, 48, 3), np.float32)
    restored = convert_from_luma_chroma(convert_to_luma_chroma(images))
    np.testing.assert_allclose(restored, images, atol=1e-6)


def test_luma_chroma_conversion_maps_white_to_luma():
    planes = convert_to_luma_chroma(tf.ones([1, 1, 1, 3]))
    np.testing.assert_allclose(planes[0, :, 0, 0], [1, 0, 0], atol=1e-6)
