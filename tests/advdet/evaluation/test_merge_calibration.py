import numpy as np
import tensorflow as tf

from advdet.evaluation.merge_calibration import calibrate_min_score
from advdet.structures.boxes import Detections, GroundTruth

IMAGE_COUNT = 40  # so that two false positives may be added


def build_detections(box, scores):
    xyxy = tf.tile(tf.constant([[box]], tf.float32), [IMAGE_COUNT, 1, 1])
    return Detections(
        xyxy, tf.zeros([IMAGE_COUNT, 1], tf.int32), tf.constant(scores, tf.float32)[:, None]
    )


def calibrate_on_candidates(box, scores):
    """Each image has one missed object, and one false positive of the detector's own."""
    false_positives = build_detections([50, 50, 60, 60], np.ones(IMAGE_COUNT))
    xyxy, labels, _ = build_detections([0, 0, 10, 10], np.ones(IMAGE_COUNT))
    truth = GroundTruth(xyxy, labels, tf.ones([IMAGE_COUNT, 1], tf.bool))
    samples = [(false_positives, build_detections(box, scores), truth)]
    return calibrate_min_score(samples, np.int32([[0, 0, 40, 40]]))


def test_threshold_admits_one_false_positive_in_twenty_images():
    scores = np.r_[0.9, 0.8, 0.615, np.full(IMAGE_COUNT - 3, 0.5)]
    assert calibrate_on_candidates([20, 20, 30, 30], scores) == 0.62


def test_recovered_objects_do_not_raise_the_threshold():
    assert calibrate_on_candidates([0, 0, 10, 10], np.full(IMAGE_COUNT, 0.5)) == 0.05
