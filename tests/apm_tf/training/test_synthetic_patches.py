import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch

from apm_tf.threat_model import ThreatModel
from apm_tf.training.synthetic_patches import sample_patch_mask, sample_patch_texture

PADDING_WIDTH = 10


@pytest.fixture(scope="module")
def batch():
    unpadded = build_random_batch(*[[[8, 6, 40, 60]]] * 32)
    return unpadded._replace(valid_region=unpadded.valid_region - [0, 0, PADDING_WIDTH, 0])


@pytest.fixture(scope="module")
def masks(batch):
    return sample_patch_mask(ThreatModel(), batch).numpy()


@pytest.fixture(scope="module")
def textures(batch):
    return sample_patch_texture(batch).numpy()


def select_last_image(batch):
    return tf.nest.map_structure(lambda field: field[-1:], batch)


def test_mask_is_independent_of_batch(batch, masks):
    mask = sample_patch_mask(ThreatModel(), select_last_image(batch))[0]
    np.testing.assert_array_equal(mask, masks[-1])


def test_mask_area_varies(masks):
    assert len(set(masks.sum((1, 2, 3)))) > 4


def test_mask_excludes_padding(masks):
    assert not masks[:, :, IMAGE_SIDE - PADDING_WIDTH :].any()


def test_texture_is_independent_of_batch(batch, textures):
    texture = sample_patch_texture(select_last_image(batch))[0]
    np.testing.assert_allclose(texture, textures[-1], atol=1.01 / 255)


def test_texture_contrast_varies(textures):
    assert np.ptp(textures.std((1, 2)).mean(1)) > 0.15
