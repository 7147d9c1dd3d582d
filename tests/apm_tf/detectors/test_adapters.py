import re

import numpy as np
import pytest
import tensorflow as tf

from advdet.errors import UserError
from apm_tf.detectors.adapters import NumPyDetector, TensorFlowDetector


def build_pooling_detector(pool_size):
    threshold = tf.Variable(2.0)

    @tf.function(autograph=False)
    def predict_outputs(images):
        pooled = tf.nn.avg_pool2d(images, pool_size, 1, "SAME")
        means = tf.reduce_mean(pooled * threshold, [1, 2])[:, None, :1]
        boxes = tf.tile(means, [1, 1, 4]) * 50
        return boxes, tf.cond(threshold > 1, lambda: means / 4, lambda: means / 5)

    return TensorFlowDetector(predict_outputs, ["a"], 64)


def compute_black_box_fingerprint(scores):
    boxes = [[index, 1, 20, 30] for index in range(len(scores))]
    outputs = boxes, scores, [0] * len(scores)
    return NumPyDetector(lambda _: outputs, ["a"], 64).compute_fingerprint()


def test_tensorflow_fingerprint_starts_with_that_of_format_1():
    fingerprint = build_pooling_detector(3).compute_fingerprint()
    assert re.fullmatch(r"a3f7e1a6985d42a6\.[0-9a-f]{8}", fingerprint)


def test_tensorflow_fingerprint_changes_with_op_attribute():
    first, repeated, changed = (
        build_pooling_detector(size).compute_fingerprint() for size in (3, 3, 41)
    )
    assert first == repeated != changed


@pytest.mark.parametrize("scores", [[0.9, 0.8, 0.7, 0.6], [0.9, 0.8, 0.7, 0.6, 0.1]])
def test_numpy_fingerprint_changes_with_low_ranked_detection(scores):
    assert compute_black_box_fingerprint(scores) != compute_black_box_fingerprint(
        [0.9, 0.8, 0.7, 0.6, 0.5]
    )


def test_numpy_fingerprint_ignores_floating_point_noise():
    scores = np.array([0.9, 0.8, 0.7, 0.5, 0.5])
    noisy_scores = scores + 1e-6 * np.arange(5)  # also swaps the last two detections
    assert compute_black_box_fingerprint(noisy_scores) == compute_black_box_fingerprint(scores)


@pytest.mark.parametrize("adapter_class", [TensorFlowDetector, NumPyDetector])
def test_adapter_rejects_unknown_resize_mode(adapter_class):
    with pytest.raises(UserError, match="resize must be letterbox or stretch, received 'pad'"):
        adapter_class(abs, ["a"], 64, resize="pad")
