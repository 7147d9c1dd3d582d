import numpy as np
import pytest
from factories import build_random_batch
from hypothesis import given
from hypothesis import strategies as st

from advdet.errors import UserError
from apm_tf.threat_model import ThreatModel


def test_per_object_patch_is_centered_with_four_fifths_of_shorter_side():
    batch = build_random_batch([[10, 0, 30, 60], [0, 50, 60, 60]], [])
    assert ThreatModel.from_options("per_object").compute_patch_boxes(batch).numpy().tolist() == [
        [[12, 22, 28, 38], [26, 51, 34, 59]],
        [[0, 0, 0, 0], [0, 0, 0, 0]],
    ]


@given(st.integers(0, 1000))
def test_per_image_patch_is_80_pixels_at_416_and_excludes_padding(seed):
    batch = build_random_batch([], side=416, seed=seed)
    batch = batch._replace(valid_region=np.int32([[0, 100, 416, 316]]))
    patch_boxes = ThreatModel.from_options("per_image").compute_patch_boxes(batch)
    ((left, top, right, bottom),) = patch_boxes.numpy()[0]
    assert (right - left, bottom - top) == (80, 80)
    assert min(left, top - 100, 416 - right, 316 - bottom) >= 0


def test_patch_boxes_follow_size_aspect_and_count():
    threat_model = ThreatModel.from_options("per_image", "20PX", aspect=4, count=3)
    patch_boxes = threat_model.compute_patch_boxes(build_random_batch([])).numpy()[0]
    assert (patch_boxes[:, 2:] - patch_boxes[:, :2]).tolist() == [[10, 40]] * 3
    assert len(np.unique(patch_boxes, axis=0)) == 3


def test_from_options_rejects_pixel_size_without_unit():
    with pytest.raises(UserError, match="80px"):
        ThreatModel.from_options("per_image", "80")
