"""Boxes stay on their pixels through preprocessing and augmentation."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from advdet.data.augmentation import augment_sample
from advdet.data.entry import Annotations, Sample
from advdet.data.preprocessing import prepare_input_sample
from advdet.structures.image_detections import convert_to_image_coordinates

SIDE_LENGTHS = st.integers(1, 900)


def build_white_box_sample(size, box):
    image = Image.new("RGB", size)
    image.paste("white", box)
    return Sample(image, Annotations.from_rows("a test", [(box, 0, False)]))


@given(SIDE_LENGTHS, SIDE_LENGTHS)
def test_convert_to_image_coordinates_inverts_prepare_input_sample(width, height):
    box = (width // 4, height // 3, width, height)
    input_sample = prepare_input_sample(build_white_box_sample((width, height), box), (64, 96))
    assert input_sample.image.shape == (64, 96, 3)
    restored_boxes = convert_to_image_coordinates(
        input_sample.annotations.xyxy, input_sample.valid_region, (width, height)
    )
    np.testing.assert_allclose(restored_boxes, [box], atol=1e-6)


@given(st.integers(0, 1000))
def test_augment_sample_keeps_boxes_on_their_pixels(seed):
    sample = build_white_box_sample((300, 200), (60, 70, 130, 140))
    input_sample = augment_sample(sample, (96, 96), np.random.default_rng(seed))
    rows, columns = np.nonzero(input_sample.image.min(-1) > 150)
    white_bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(input_sample.annotations.xyxy, [white_bounds], atol=1.1)
