import numpy as np
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch
from hypothesis import given
from hypothesis import strategies as st

from advdet.structures.boxes import rasterize_boxes
from apm_tf.defenses.sac import SegmentAndComplete, fit_squares
from apm_tf.defenses.unet import build_sac_graph
from apm_tf.threat_model import ThreatModel


def fit_squares_by_brute_force(segmentation, square_sizes):
    for k in range(15):
        union = np.zeros_like(segmentation)
        for size in square_sizes:
            for top, left in np.ndindex(segmentation.shape):
                square = np.zeros_like(segmentation)
                square[top : top + size, left : left + size] = True
                outside_count = size**2 - square.sum()
                if ((square ^ segmentation).sum() + outside_count) / size**2 < 1 - 0.9 * 0.7**k:
                    union |= square
        if union.any():
            break
    return union


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.3, 0.6, 1.0]))
def test_fit_squares_matches_brute_force_search(seed, recall):
    rng = np.random.default_rng(seed)
    top, left = rng.integers(0, 8, 2)
    segmentation = rng.random((14, 12)) < 0.02
    segmentation[top : top + 7, left : left + 7] |= (
        rng.random(segmentation.shape)[:7, : 12 - left][:, :7] < recall
    )
    actual = fit_squares(tf.constant(segmentation), tf.constant([7, 3]))
    np.testing.assert_array_equal(actual, fit_squares_by_brute_force(segmentation, [7, 3]))


def test_sac_completes_each_patch_at_its_size():
    batch = build_random_batch([[2, 4, 22, 40], [30, 24, 60, 60]], [])
    patch_boxes = ThreatModel().compute_patch_boxes(batch)
    patch_mask = rasterize_boxes(patch_boxes, (IMAGE_SIDE, IMAGE_SIDE)).numpy()
    segmentation = patch_mask & (np.random.default_rng(0).random(patch_mask.shape) < 0.7)
    defense = SegmentAndComplete(None, None).bind_threat(batch)
    is_removed = defense.compute_mask(tf.where(segmentation, -1.0, 1.0)).numpy() == 0
    assert is_removed[patch_mask].all()
    assert is_removed.sum() < 1.5 * patch_mask.sum()


def test_sac_graph_has_published_parameter_count():
    graph = build_sac_graph()
    parameter_count = sum(np.prod(graph.get_kernel_shape(index)) for index in graph.convs)
    assert round(parameter_count, -4) == 1_080_000
