import numpy as np
from factories import build_random_batch
from hypothesis import given
from hypothesis import strategies as st

from advdet.structures.boxes import compute_iou
from apm_tf.audit.label_leakage import sample_decoy_boxes


@given(st.integers(0, 1000))
def test_decoys_keep_patch_size_and_overlap_no_object(seed):
    batch = build_random_batch([[0, 0, 30, 64], [30, 0, 50, 20]])
    patch_boxes = np.int32([[5, 5, 15, 13], [0, 0, 0, 0], [0, 0, 60, 60]])
    (decoy,) = sample_decoy_boxes(patch_boxes, batch, np.random.default_rng(seed))
    assert (decoy[2:] - decoy[:2]).tolist() == [10, 8]
    assert not compute_iou(np.float32(decoy), batch.ground_truth.xyxy).numpy().any()
