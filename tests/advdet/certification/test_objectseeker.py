from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

from advdet.certification.objectseeker import ObjectSeeker
from advdet.detectors.postprocessing import detect_objects
from advdet.structures.boxes import RawPredictions


@dataclass(frozen=True)
class FixedDetector:
    rows: list  # xyxy and the score
    class_names = ("person",)
    image_size = (62, 124)

    def predict_raw(self, images, classes):
        rows = tf.tile(tf.constant([self.rows], tf.float32), [tf.shape(images)[0], 1, 1])
        return RawPredictions(rows[..., :4], tf.math.log(rows[..., 4:]))


def detect_boxes(base_rows, view_rows):
    detector = ObjectSeeker(
        FixedDetector(base_rows), FixedDetector(view_rows), np.int32([[0, 0, 5, 5]] * 2), 0.8
    )
    xyxy, _, scores = detect_objects(detector, tf.zeros([2, 62, 124, 3]))
    return xyxy[1][scores[1] >= 0.25].numpy().tolist()


def test_views_erase_either_side_of_30_lines_on_each_axis():
    rectangles = ObjectSeeker.from_detector(FixedDetector([])).rectangles.tolist()
    expected = [[0, 0, x, 62] for x in range(4, 124, 4)] + [
        [x, 0, 124, 62] for x in range(4, 124, 4)
    ]
    expected += [[0, 0, 124, y] for y in range(2, 62, 2)] + [
        [0, y, 124, 62] for y in range(2, 62, 2)
    ]
    assert sorted(rectangles) == sorted(expected)


@pytest.mark.parametrize(("left", "expected_count"), [(43, 1), (45, 2)])
def test_view_box_is_dropped_if_60_percent_of_it_is_in_a_detection(left, expected_count):
    assert (
        len(detect_boxes([[0, 0, 50, 50, 0.3]], [[left, 0, left + 10, 10, 0.9]])) == expected_count
    )


def test_nested_view_boxes_become_their_enclosing_box():
    view_rows = [[10, 10, 50, 50, 0.9], [31, 20, 51, 30, 0.95], [70, 10, 80, 20, 0.7]]
    assert detect_boxes([[10, 10, 50, 50, 0.2]], view_rows) == [[10, 10, 51, 50]]


def test_overlap_guarantee_follows_the_paper():
    detector = ObjectSeeker.from_detector(FixedDetector([]))
    box, true_box = np.array([0.0, 0, 10, 10]), np.array([2.0, 0, 22, 10])
    guarantees = detector.compute_guarantees(box, np.array(0.9), true_box)
    assert guarantees["ioa"] == pytest.approx((0.6 * 100 - 20) / 200)
