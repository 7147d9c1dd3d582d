import numpy as np
import pytest
from PIL import Image

from advdet.data.datasets.simulated import read_simulated
from advdet.data.entry import Sample
from advdet.data.preprocessing import PAD_VALUE, prepare_input_sample
from advdet.structures.image_detections import convert_to_image_coordinates

BOX = [20.0, 10, 60, 30]


def build_sample():
    """Build a black 80 x 40 image with one white box."""
    image = Image.new("RGB", (80, 40))
    image.paste("white", tuple(map(int, BOX)))
    annotations = read_simulated("val").entries[0].load().annotations.select_rows([0])
    return Sample(image, annotations._replace(xyxy=np.array([BOX])))


@pytest.mark.parametrize(
    ("resize_mode", "box", "valid_region"),
    [
        ("letterbox", [10, 35, 30, 45], [0, 30, 40, 50]),
        ("stretch", [10, 20, 30, 60], [0, 0, 40, 80]),
    ],
)
def test_prepare_input_sample_moves_boxes_with_pixels(resize_mode, box, valid_region):
    sample = prepare_input_sample(build_sample(), (80, 40), resize_mode)
    rows, columns = np.nonzero(sample.image[..., 0] > PAD_VALUE)
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == box
    assert sample.annotations.xyxy.tolist() == [box]
    assert sample.valid_region.tolist() == valid_region


@pytest.mark.parametrize("resize_mode", ["letterbox", "stretch"])
def test_convert_to_image_coordinates_inverts_resizing(resize_mode):
    _, annotations, valid_region = prepare_input_sample(build_sample(), (80, 40), resize_mode)
    actual = convert_to_image_coordinates(annotations.xyxy, valid_region, (80, 40))
    np.testing.assert_allclose(actual, [BOX])
