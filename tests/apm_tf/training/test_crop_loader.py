import numpy as np
from factories import IMAGE_SIDE, load_simulated_dataset
from hypothesis import given
from hypothesis import strategies as st

from advdet.data.training_loader import AugmentedImageLoader
from apm_tf.training.crop_loader import RandomCropLoader

LOADER = AugmentedImageLoader(load_simulated_dataset(5), (IMAGE_SIDE, IMAGE_SIDE), seed=0)


def load_box_mask(example_index):
    """Return an example whose pixels are 1 inside its boxes, and 0 elsewhere."""
    (image, annotations, valid_region), random_key = LOADER(example_index)
    image = np.zeros_like(image)
    for left, top, right, bottom in annotations.xyxy.astype(int):
        image[top : bottom + 1, left : right + 1] = 1
    return (image, annotations, valid_region), random_key


@given(st.integers(0, 1000))
def test_crop_boxes_stay_on_their_objects(example_index):
    (image, annotations, valid_region), _ = RandomCropLoader(load_box_mask, (32, 24))(example_index)
    assert image.shape == (32, 24, 3)
    assert 0 <= valid_region.min() <= valid_region.max() <= 32
    for left, top, right, bottom in annotations.xyxy.astype(int):
        assert image[top:bottom, left:right].all()
