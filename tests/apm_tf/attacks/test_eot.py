import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch, can_lower_to_xla

from apm_tf.attacks.eot import TEXTURE_SIZE, render_printed_patch, sample_eot_parameters

BATCH_SIZE = 24
PATCH_BOXES = np.tile(np.int32([[[0, 0, 0, 0], [17, 12, 47, 52]]]), [BATCH_SIZE, 1, 1])


@pytest.fixture(scope="module")
def batch():
    return build_random_batch(*[[]] * BATCH_SIZE)


@pytest.fixture(scope="module")
def parameters(batch):
    return sample_eot_parameters(batch, PATCH_BOXES)


@pytest.fixture(scope="module")
def texture():
    """Red in the top half, green in the left half, and blue in every other row."""
    pixels = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE, 3), np.float32)
    pixels[: TEXTURE_SIZE // 2, :, 0] = pixels[:, : TEXTURE_SIZE // 2, 1] = pixels[::2, :, 2] = 1
    return tf.constant(pixels)


@pytest.fixture(scope="module")
def rendered_images(texture, batch, parameters):
    return render_printed_patch(texture, batch.images, parameters).numpy()


def scatter_texture_coordinates(parameters):
    """Return each pixel's texture coordinates [B, H, W, 2], which are NaN outside the patch."""
    coordinates = np.full((BATCH_SIZE * IMAGE_SIDE * IMAGE_SIDE + 1, 2), np.nan)
    coordinates[parameters.pixel_index] = parameters.texture_coordinates
    return coordinates[:-1].reshape(BATCH_SIZE, IMAGE_SIDE, IMAGE_SIDE, 2)


def compute_patch_masks(parameters):
    return np.isfinite(scatter_texture_coordinates(parameters)[..., 0])


def test_eot_preserves_patch_center(parameters):
    for mask in compute_patch_masks(parameters):
        rows, columns = np.nonzero(mask)
        assert (columns.mean(), rows.mean()) == pytest.approx((31.5, 31.5), abs=0.3)


def test_eot_rotation_spans_bounds(parameters):
    u = scatter_texture_coordinates(parameters)[..., 0]
    angles = np.degrees(np.arctan2(u[:, 33, 32] - u[:, 32, 32], u[:, 32, 33] - u[:, 32, 32]))
    assert -20 <= angles.min() < -10 < 10 < angles.max() <= 20


def test_eot_scale_spans_bounds(parameters):
    scales = np.sqrt(compute_patch_masks(parameters).sum((1, 2)) / (30 * 40))
    assert 0.78 < scales.min() < 0.9 < 1.1 < scales.max() < 1.22


def test_eot_excludes_letterbox_padding(batch, parameters):
    valid_region = np.tile(np.int32([[20, 0, IMAGE_SIDE, IMAGE_SIDE]]), [BATCH_SIZE, 1])
    clipped = sample_eot_parameters(batch._replace(valid_region=valid_region), PATCH_BOXES)
    assert compute_patch_masks(parameters)[:, :, :20].any()
    assert not compute_patch_masks(clipped)[:, :, :20].any()


def test_render_samples_upright_antialiased_texture(texture, batch, parameters):
    without_lighting = parameters._replace(gain=1.0, offset=0.0)
    images = render_printed_patch(texture, batch.images, without_lighting).numpy()
    np.testing.assert_allclose(images[:, 23, 24], [[1, 1, 0.5]] * BATCH_SIZE, atol=0.03)
    np.testing.assert_allclose(images[:, 40, 39], [[0, 0, 0.5]] * BATCH_SIZE, atol=0.03)


def test_render_varies_lighting(rendered_images):
    assert 0.05 < rendered_images[:, 23, 24, 2].std() < 0.2


def test_render_quantizes_to_8_bits(rendered_images):
    levels = rendered_images * 255
    np.testing.assert_allclose(levels, np.rint(levels).clip(0, 255), atol=1e-3)


def test_render_preserves_background(rendered_images, batch, parameters):
    is_background = ~compute_patch_masks(parameters)
    np.testing.assert_array_equal(rendered_images[is_background], batch.images[is_background])


def test_render_gradient_lowers_to_xla(texture, batch, parameters):
    def compute_gradient(texture):
        with tf.GradientTape() as tape:
            tape.watch(texture)
            images = render_printed_patch(texture, batch.images, parameters)
        return tape.gradient(images, texture)

    assert can_lower_to_xla(compute_gradient, texture)
