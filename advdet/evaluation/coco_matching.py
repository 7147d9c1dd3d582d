"""Matching detections to objects, by pycocotools, for one image and for a whole log."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.cocoeval import COCOeval, Params

from advdet.evaluation.prediction_log import BoxRow, ImageResult
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD

COCO_PARAMS = Params("bbox")  # read only
_AREA_RANGE, _MAX_CLASS_DETECTIONS = COCO_PARAMS.areaRng[0], COCO_PARAMS.maxDets[-1]


class ImageMatches(NamedTuple):
    """For M boxes, D detections and T IoU thresholds. A crowd's match is neither true nor false."""

    is_object: np.ndarray  # [M]: False for a crowd region
    is_detected: np.ndarray  # [M], at an IoU of 0.5
    is_true_positive: np.ndarray  # [D, T]
    is_false_positive: np.ndarray  # [D, T]


class ClassMatches(NamedTuple):
    """The N objects and D detections of one class, each in the order of the images."""

    object_images: np.ndarray  # [N]: each object's position among the images
    detection_images: np.ndarray  # [D]
    scores: np.ndarray  # [D]
    is_true_positive: np.ndarray  # [D, T]
    is_false_positive: np.ndarray  # [D, T]


class BoxOutcomes(NamedTuple):
    """One image's boxes as recall counts them. Crowd regions and their matches are in no field."""

    detected_objects: list[BoxRow]
    missed_objects: list[BoxRow]
    true_positives: list[BoxRow]
    false_positives: list[BoxRow]


def convert_to_coco_box(row: BoxRow) -> list[float]:
    """Return x, y, width and height."""
    return [row[0], row[1], row[2] - row[0], row[3] - row[1]]


def _convert_to_coco_rows(rows: Sequence[BoxRow]) -> np.ndarray:
    """Return [N, 6]: x, y, width, height, the label, and the score or crowd flag."""
    array = np.array(rows, float).reshape(-1, 6)
    array[:, 2:4] -= array[:, :2]
    return array


def _is_in_area_range(rows: np.ndarray) -> np.ndarray:
    areas = rows[:, 2] * rows[:, 3]
    return (_AREA_RANGE[0] <= areas) & (areas <= _AREA_RANGE[1])


def _is_within_class_limit(detections: np.ndarray) -> np.ndarray:
    """Return [D]: whether each detection is among the best 100 of its class."""
    is_kept, counts = np.ones(len(detections), bool), Counter[float]()
    if len(detections) > _MAX_CLASS_DETECTIONS:
        for index in np.argsort(-detections[:, 5], kind="stable"):
            counts[detections[index, 4]] += 1
            is_kept[index] = counts[detections[index, 4]] <= _MAX_CLASS_DETECTIONS
    return is_kept


def _run_coco_matching(
    boxes: np.ndarray, detections: np.ndarray, iou: np.ndarray, threshold_count: int
) -> dict[str, Any]:
    """Match `detections`, sorted by descending score. An id in the result is an index plus 1."""
    evaluator = COCOeval(iouType="bbox")
    evaluator.params.iouThrs = COCO_PARAMS.iouThrs[:threshold_count]
    evaluator.ious[0, 0] = iou
    evaluator._gts[0, 0] = [
        {"id": id_, "area": width * height, "iscrowd": is_crowd, "ignore": is_crowd}
        for id_, (_, _, width, height, _, is_crowd) in enumerate(boxes.tolist(), 1)
    ]
    evaluator._dts[0, 0] = [
        {"id": id_, "area": width * height, "score": score}
        for id_, (_, _, width, height, _, score) in enumerate(detections.tolist(), 1)
    ]
    return evaluator.evaluateImg(0, 0, _AREA_RANGE, len(detections))


def _match_image(boxes: np.ndarray, detections: np.ndarray, threshold_count: int) -> ImageMatches:
    """Match rows from `_convert_to_coco_rows`.

    pycocotools loops over every pair in Python, so it gets only the boxes that have a partner of
    their class with an IoU of 0.5 or more. The others match at no threshold.
    """
    is_kept = _is_within_class_limit(detections)
    matches = ImageMatches(
        is_object=(boxes[:, 5] == 0) & _is_in_area_range(boxes),
        is_detected=np.zeros(len(boxes), bool),
        is_true_positive=np.zeros((len(detections), threshold_count), bool),
        is_false_positive=(is_kept & _is_in_area_range(detections))[:, None].repeat(
            threshold_count, 1
        ),
    )
    if not (len(boxes) and len(detections)):
        return matches
    iou = coco_mask.iou(detections[:, :4], boxes[:, :4], boxes[:, 5].astype(np.uint8))
    iou *= is_kept[:, None] & (detections[:, 4, None] == boxes[:, 4])
    can_match = iou >= COCO_PARAMS.iouThrs[0]
    rows, columns = np.flatnonzero(can_match.any(1)), np.flatnonzero(can_match.any(0))
    if len(rows):
        rows = rows[np.argsort(-detections[rows, 5], kind="stable")]
        result = _run_coco_matching(
            boxes[columns], detections[rows], iou[rows][:, columns], threshold_count
        )
        is_matched, is_counted = result["dtMatches"].T > 0, ~result["dtIgnore"].T
        matches.is_detected[columns[np.subtract(result["gtIds"], 1)]] = result["gtMatches"][0] > 0
        matches.is_true_positive[rows] = is_matched & is_counted
        matches.is_false_positive[rows] = ~is_matched & is_counted
    return matches


def match_results(
    results: Iterable[ImageResult], threshold_count: int
) -> tuple[dict[int, ClassMatches], int]:
    """Match every image at the first of COCO's IoU thresholds.

    Returns:
        The matches of each label that has an object or a detection, and the image count.
    """
    columns_by_index = {}
    for result in results:
        boxes, detections = map(_convert_to_coco_rows, (result["truth"], result["detections"]))
        is_object, _, *outcomes = _match_image(boxes, detections, threshold_count)
        columns_by_index[result["place"]] = boxes[is_object, 4], detections[:, 4:].copy(), *outcomes
    if not columns_by_index:
        return {}, 0
    columns = list(zip(*(columns_by_index[i] for i in sorted(columns_by_index)), strict=True))
    object_images, detection_images = (
        np.repeat(np.arange(len(column)), list(map(len, column))) for column in columns[:2]
    )
    object_labels, detections, *outcomes = map(np.concatenate, columns)
    labels, scores = detections.T.copy()
    return {
        int(label): ClassMatches(
            object_images[object_labels == label],
            *(column[rows] for column in (detection_images, scores, *outcomes)),
        )
        for label in np.union1d(object_labels, labels)
        for rows in [np.flatnonzero(labels == label)]
    }, len(columns_by_index)


def classify_boxes(ground_truth: Sequence[BoxRow], detections: Sequence[BoxRow]) -> BoxOutcomes:
    """Match one image's boxes at `DEFAULT_SCORE_THRESHOLD` and an IoU of 0.5."""
    detections = [row for row in detections if row[5] >= DEFAULT_SCORE_THRESHOLD]
    matches = _match_image(
        _convert_to_coco_rows(ground_truth), _convert_to_coco_rows(detections), threshold_count=1
    )
    return BoxOutcomes(
        list(compress(ground_truth, matches.is_object & matches.is_detected)),
        list(compress(ground_truth, matches.is_object & ~matches.is_detected)),
        list(compress(detections, matches.is_true_positive[:, 0])),
        list(compress(detections, matches.is_false_positive[:, 0])),
    )
