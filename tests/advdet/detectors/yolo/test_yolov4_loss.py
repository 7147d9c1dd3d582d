import keras
import numpy as np
import pytest
import tensorflow as tf
from factories import build_random_batch
from hypothesis import given
from hypothesis import strategies as st

from advdet.detectors.yolo.architectures import build_yolov4
from advdet.detectors.yolo.box_decoding import build_anchor_grid
from advdet.detectors.yolo.yolov4_loss import assign_targets, compute_yolov4_losses
from advdet.structures.boxes import compute_ciou

GRID = build_anchor_grid(build_yolov4(3))


@given(st.integers(0, 1000))
def test_ciou_matches_keras(seed):
    corners, sides = np.random.default_rng(seed).uniform(1, 50, (2, 2, 20, 2)).astype("f")
    boxes = np.concatenate([corners, corners + sides], -1)
    expected = keras.utils.bounding_boxes.compute_ciou(*boxes, "xyxy")
    np.testing.assert_allclose(compute_ciou(*boxes), expected, atol=1e-4)


@pytest.mark.parametrize(("scale_xy", "cell_count"), [(1, 1), (2, 4)])
@given(st.integers(40, 200), st.integers(40, 200), st.integers(1, 150), st.integers(1, 150))
def test_assign_targets_selects_cells_whose_range_contains_center(
    scale_xy, cell_count, x, y, width, height
):
    grid = GRID._replace(scale_xy=np.full_like(GRID.scale_xy, scale_xy))
    positive, _ = assign_targets(
        build_random_batch([[x, y, x + width, y + height]]).ground_truth, grid
    )
    positive_indices = np.flatnonzero(positive)
    assert set(np.unique(grid.anchor[positive_indices], axis=0, return_counts=True)[1]) == {
        cell_count
    }
    offsets = (
        (x + width / 2, y + height / 2) / grid.stride[positive_indices]
        - grid.cell[positive_indices]
        - 0.5
    )
    assert np.abs(offsets).max() <= scale_xy / 2


def test_losses_are_finite_and_per_image_with_empty_or_degenerate_boxes():
    boxes = [[[30, 40, 90, 120], [5, 5, 5, 9]], []]
    raw_outputs = tf.random.stateless_normal([2, len(GRID.cell), 8], [0, 0]) * 5
    with tf.GradientTape() as tape:
        tape.watch(raw_outputs)
        terms = compute_yolov4_losses(raw_outputs, build_random_batch(*boxes).ground_truth, GRID)
    assert np.isfinite(tape.gradient(terms, raw_outputs)).all()
    single_terms = compute_yolov4_losses(raw_outputs[1:], build_random_batch([]).ground_truth, GRID)
    assert (terms["box"][1], terms["class"][1]) == (0, 0)
    assert terms["objectness"][1].numpy() == pytest.approx(
        single_terms["objectness"][0].numpy(), rel=1e-5
    )
