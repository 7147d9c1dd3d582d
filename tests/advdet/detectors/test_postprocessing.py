import cv2
import numpy as np
import pytest
import tensorflow as tf
from factories import build_random_batch, build_tiny_detector

from advdet.detectors.postprocessing import MAX_DETECTIONS, NMS_IOU, SCORE_FLOOR, detect_objects

DETECTOR = build_tiny_detector()
IMAGES = build_random_batch([], [], []).images


def test_detect_objects_on_batch_equals_single_images():
    batched = detect_objects(DETECTOR, IMAGES)
    for row in range(3):
        for actual, single in zip(
            batched, detect_objects(DETECTOR, IMAGES[row : row + 1]), strict=True
        ):
            np.testing.assert_allclose(actual[row], single[0], atol=1e-3)


def test_nms_matches_opencv_within_each_class():
    predictions = DETECTOR.predict_raw(IMAGES[:1], tf.constant([[0, 1, 2]]))
    xyxy, scores = predictions.xyxy[0].numpy(), np.exp(predictions.log_scores[0])
    xywh = np.concatenate([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]], 1).tolist()
    kept = [
        (scores[index, label], label)
        for label in range(3)
        for index in cv2.dnn.NMSBoxes(xywh, scores[:, label].tolist(), SCORE_FLOOR, NMS_IOU)
    ]
    expected = np.array(sorted(kept, reverse=True)[:MAX_DETECTIONS])
    actual = detect_objects(DETECTOR, IMAGES[:1])
    np.testing.assert_allclose(
        np.stack([actual.scores[0], actual.labels[0]], 1), expected, atol=1e-6
    )


def test_detect_objects_accepts_uint8_and_unit_floats():
    pixel_values = np.rint(IMAGES * 255)
    from_bytes = detect_objects(DETECTOR, pixel_values.astype(np.uint8))
    np.testing.assert_allclose(
        from_bytes.scores, detect_objects(DETECTOR, IMAGES).scores, atol=1e-6
    )


def test_detect_objects_rejects_other_ranges_and_dtypes():
    pixel_values = np.rint(IMAGES * 255)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"0\.\.1"):
        detect_objects(DETECTOR, pixel_values)
    with pytest.raises(TypeError, match="uint8"):
        detect_objects(DETECTOR, pixel_values.astype(np.int32))
