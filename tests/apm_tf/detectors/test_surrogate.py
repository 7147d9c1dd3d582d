import numpy as np
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch, build_tiny_detector

from apm_tf.detectors.surrogate import SurrogateDetector

IMAGES = build_random_batch([], []).images


def test_surrogate_scales_boxes_and_matches_classes_by_name():
    source = build_tiny_detector().resize_input((128, 32))
    surrogate = SurrogateDetector(source, ("zebra", "Person"), (IMAGE_SIDE, IMAGE_SIDE))
    actual = surrogate.predict_raw(IMAGES, [[1, 0]] * 2)
    expected = source.predict_raw(tf.image.resize(IMAGES, (128, 32)), tf.constant([[1]] * 2))
    np.testing.assert_allclose(actual.xyxy, expected.xyxy * [2, 0.5, 2, 0.5], 2e-3, 2e-3)
    np.testing.assert_allclose(actual.log_scores[..., :1], expected.log_scores, 2e-3, 2e-3)
    assert not np.exp(actual.log_scores[..., 1]).any()
