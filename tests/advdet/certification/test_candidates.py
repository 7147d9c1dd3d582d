import numpy as np
import tensorflow as tf

from advdet.certification.candidates import select_candidates
from advdet.structures.boxes import RawPredictions


def test_duplicates_vote_on_the_box_and_other_classes_do_not():
    xyxy = np.float32([[[0, 0, 10, 100], [0, 0, 10, 80], [0, 0, 10, 90], [50, 0, 60, 10]]])
    scores = np.float32([[[0.8, 0.01], [0.4, 0.01], [0.01, 0.6], [0.3, 0.01]]])
    candidates = select_candidates(RawPredictions(tf.constant(xyxy), tf.math.log(scores)))
    np.testing.assert_allclose(candidates.scores, [[0.8, 0.6, 0.3, 0]], atol=1e-6)
    assert candidates.labels[0, :3].numpy().tolist() == [0, 1, 0]
    # The weights are the squared scores: (0.64 * 100 + 0.16 * 80) / 0.8.
    np.testing.assert_allclose(candidates.xyxy[0, :3, 3], [96, 90, 10], rtol=1e-5)
