import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from advdet.data.entry import Annotations, Sample
from advdet.data.preprocessing import prepare_input_sample
from apm_tf.deployment.resizing import InputMapping, halve_image

IMAGE_SIZE = (64, 96)
RESIZE_MODES = st.sampled_from(["letterbox", "stretch"])


def build_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@given(st.integers(1, 180), st.integers(1, 180), RESIZE_MODES)
def test_resize_image_matches_pillow(height, width, resize_mode):
    image = build_noise_image(height, width)
    sample = Sample(Image.fromarray(image), Annotations.from_rows("", []))
    expected = prepare_input_sample(sample, IMAGE_SIZE, resize_mode).image
    actual = InputMapping.from_image(image, IMAGE_SIZE, resize_mode).resize_image(np.float32(image))
    np.testing.assert_allclose(255 * actual[0], expected, atol=2.01)


@given(st.integers(20, 300), st.integers(20, 300), RESIZE_MODES)
def test_resize_mask_removes_every_pixel_that_reads_a_masked_one(height, width, resize_mode):
    image, mask = np.float32(build_noise_image(height, width)), np.ones((height, width, 1), "f")
    mask[5:12, 7:9] = 0
    mapping = InputMapping.from_image(image, IMAGE_SIZE, resize_mode)
    resized_mask = mapping.resize_mask(mask).numpy()
    np.testing.assert_array_equal(
        mapping.resize_image(image * mask) * resized_mask,
        mapping.resize_image(image) * resized_mask,
    )
    assert resized_mask.mean() > 0.9


def test_halve_image_matches_pillow_inside_border():
    image = build_noise_image(40, 60)
    expected = np.asarray(Image.fromarray(image).resize((30, 20), Image.Resampling.BILINEAR))
    actual = halve_image(tf.cast(image, tf.float32))
    np.testing.assert_allclose(actual[1:-1, 1:-1], expected[1:-1, 1:-1], atol=1)
