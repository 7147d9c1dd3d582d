import numpy as np
import pytest

from advdet.data.datasets.in_memory import Labelled, read_in_memory_dataset
from advdet.errors import UserError

IMAGE = np.zeros((30, 40, 3), np.uint8)


def test_read_in_memory_dataset_hashes_pixels_and_shape():
    images = [IMAGE, IMAGE + 1, IMAGE.reshape(40, 30, 3), IMAGE.astype(float)]
    hashes = read_in_memory_dataset(images, ["car"]).compute_image_hashes()
    assert (len(set(hashes)), hashes[0]) == (3, hashes[3])


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([[0.1, 0.1, 0.5, 0.5]], "in fractions"),
        ([[50, 1, 60, 9]], "outside its image"),
        ([1, 2, 3, 4], r"shape \(4,\); expected \(1, 4\)"),
    ],
)
def test_read_in_memory_dataset_rejects_invalid_boxes(boxes, cause):
    with pytest.raises(UserError, match=f"Image 0.*{cause}"):
        read_in_memory_dataset([Labelled(IMAGE, boxes, ["car"])], ())
