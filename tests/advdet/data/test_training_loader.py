import numpy as np
import pytest

from advdet.data.datasets.simulated import read_simulated
from advdet.data.training_loader import AugmentedImageLoader


@pytest.mark.parametrize(("resize_mode", "aspect_ratio"), [("letterbox", 1), ("stretch", 3)])
def test_augmented_loader_applies_resize_mode_to_square_images(resize_mode, aspect_ratio):
    loader = AugmentedImageLoader(read_simulated("val"), (100, 300), 0, resize_mode=resize_mode)
    regions = loader.load_batch(range(8)).valid_region
    widths, heights = (regions[:, 2:] - regions[:, :2]).T
    is_uncropped = heights < 100
    assert is_uncropped.any()
    np.testing.assert_allclose((widths / heights)[is_uncropped], aspect_ratio, rtol=0.02)
