import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from apm_tf.attacks.spatial_transform import sample_bilinear


@given(st.integers(0, 1000))
def test_sample_bilinear_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    images = rng.random((2, 5, 7, 3), np.float32)
    coordinates = rng.uniform(-2, 8, (2, 2, 5, 7)).astype(np.float32)
    sampled = sample_bilinear(images, *coordinates).numpy()
    for index, channel in np.ndindex(2, 3):
        expected = map_coordinates(
            images[index, ..., channel], coordinates[:, index], order=1, mode="nearest"
        )
        np.testing.assert_allclose(sampled[index, ..., channel], expected, atol=1e-5)
