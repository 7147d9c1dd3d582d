"""KITTI's 2D AP at 40 recall points (Simonelli et al., 2019), at its three difficulty levels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from advdet.data.class_names import match_classes
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import KittiAnnotation
from advdet.evaluation.prediction_log import ImageResult

RECALL_POINT_COUNT = 40
IOU_THRESHOLDS = {"car": 0.7, "pedestrian": 0.5, "cyclist": 0.5}
# A detection on an object of the neighboring class is neither a true nor a false positive.
NEIGHBORING_CLASSES = {"car": "van", "pedestrian": "person_sitting"}


class DifficultyLevel(NamedTuple):
    """The limits within which an object must be detected."""

    min_height: float  # pixels
    max_occlusion: int
    max_truncation: float


DIFFICULTY_LEVELS = {
    "easy": DifficultyLevel(40, 0, 0.15),
    "moderate": DifficultyLevel(25, 1, 0.3),
    "hard": DifficultyLevel(25, 2, 0.5),
}


class _MatchCandidates(NamedTuple):
    """One image's G ground-truth boxes and D detections, for one class and difficulty level."""

    iou: np.ndarray  # [G, D]; 0 where it does not exceed the class's threshold
    is_required: np.ndarray  # [G] bool: a false negative unless it is matched
    scores: np.ndarray  # [D]
    is_counted: np.ndarray  # [D] bool: tall enough to be a true or false positive
    is_dont_care: np.ndarray  # [D] bool: inside a DontCare region


def compute_kitti_r40(
    results: Iterable[ImageResult], dataset: DetectionDataset
) -> dict[str, dict[str, float | None]]:
    """Compute the AP of each of KITTI's classes that `dataset` has.

    Args:
        results: Each image's dataset index and detections.
        dataset: The ground truth.

    Returns:
        The AP in [0, 1] by class name and difficulty level, or None for a level without objects.
        Empty if an entry has no `kitti_annotations`.
    """
    if any(entry.kitti_annotations is None for entry in dataset.entries):
        return {}
    images = [
        (
            dataset.entries[result["place"]].kitti_annotations or (),
            np.reshape(result["detections"], (-1, 6)),
        )
        for result in results
    ]
    class_names = list(IOU_THRESHOLDS)
    return {
        class_names[index]: {
            level_name: _compute_average_precision(
                [_build_candidates(*image, class_names[index], label, level) for image in images]
            )
            for level_name, level in DIFFICULTY_LEVELS.items()
        }
        for index, label in sorted(match_classes(class_names, dataset.class_names).items())
    }


def _compute_areas(xyxy: np.ndarray) -> np.ndarray:
    return np.prod(np.maximum(xyxy[..., 2:] - xyxy[..., :2], 0), -1)


def _compute_intersections(
    annotations: Sequence[KittiAnnotation], detections: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intersection areas [G, D] and the annotations' areas [G, 1]."""
    boxes = np.reshape([annotation.xyxy for annotation in annotations], (-1, 1, 4))
    top_left = np.maximum(boxes[..., :2], detections[:, :2])
    bottom_right = np.minimum(boxes[..., 2:], detections[:, 2:4])
    return _compute_areas(np.concatenate([top_left, bottom_right], -1)), _compute_areas(boxes)


def _build_candidates(
    annotations: Sequence[KittiAnnotation],
    detections: np.ndarray,
    class_name: str,
    label: int,
    level: DifficultyLevel,
) -> _MatchCandidates:
    """Select from `detections` [D, 6]: xyxy, label and score."""
    # As in KITTI's tool, a short detection of any class can match a box, which is then not missed.
    is_tall = detections[:, 3] - detections[:, 1] >= level.min_height
    keep_mask = (detections[:, 4] == label) | ~is_tall
    detections = detections[keep_mask]
    object_types = class_name, NEIGHBORING_CLASSES.get(class_name)
    ground_truth = [
        annotation for annotation in annotations if annotation.object_type in object_types
    ]
    is_required = [
        object_type == class_name
        and xyxy[3] - xyxy[1] > level.min_height
        and occlusion <= level.max_occlusion
        and truncation <= level.max_truncation
        for object_type, truncation, occlusion, xyxy in ground_truth
    ]
    areas = np.maximum(_compute_areas(detections[:, :4]), 1e-9)
    intersections, ground_truth_areas = _compute_intersections(ground_truth, detections)
    iou = intersections / (ground_truth_areas + areas - intersections)
    iou[iou <= IOU_THRESHOLDS[class_name]] = 0
    dont_care = [annotation for annotation in annotations if annotation.object_type == "dontcare"]
    covered_areas, _ = _compute_intersections(dont_care, detections)
    is_dont_care = (covered_areas / areas > IOU_THRESHOLDS[class_name]).any(0)
    return _MatchCandidates(
        iou, np.array(is_required, bool), detections[:, 5], is_tall[keep_mask], is_dont_care
    )


def _match_greedily(
    candidates: _MatchCandidates, unmatched: np.ndarray, priorities: np.ndarray
) -> np.ndarray:
    """Match each ground-truth box in turn to its unmatched detection of the highest priority.

    Args:
        candidates: One image.
        unmatched: [T, D] bool, a row for each score threshold. Matches are cleared in place.
        priorities: [G, D].

    Returns:
        [T, D] bool: the true positives.
    """
    true_positives, rows = np.zeros_like(unmatched), np.arange(len(unmatched))
    boxes = zip(candidates.iou, priorities, candidates.is_required, strict=True)
    for iou, priority, is_required in boxes:
        if iou.any():
            masked_priority = np.where(unmatched & (iou > 0), priority, -np.inf)
            has_match = np.isfinite(masked_priority.max(1))
            columns = masked_priority.argmax(1)[has_match]
            unmatched[rows[has_match], columns] = False
            true_positives[rows[has_match], columns] = is_required & candidates.is_counted[columns]
    return true_positives


def _select_score_thresholds(images: Sequence[_MatchCandidates], object_count: int) -> np.ndarray:
    """Return the true positives' scores whose recall is nearest to each recall point."""
    scores: list[float] = []
    for image in images:
        unmatched = np.ones((1, len(image.scores)), bool)
        priorities = np.broadcast_to(image.scores, image.iou.shape)
        (true_positives,) = _match_greedily(image, unmatched, priorities)
        scores += image.scores[true_positives].tolist()
    # `recall_point` is a running sum, so that its rounding breaks ties as in KITTI's tool.
    thresholds, recall_point = [], 0.0
    for rank, score in enumerate(sorted(scores, reverse=True), 1):
        recall, next_recall = rank / object_count, (rank + 1) / object_count
        if next_recall - recall_point >= recall_point - recall or rank == len(scores):
            thresholds.append(score)
            recall_point += 1 / RECALL_POINT_COUNT
    return np.array(thresholds[: RECALL_POINT_COUNT + 1])


def _compute_average_precision(images: Sequence[_MatchCandidates]) -> float | None:
    if not (object_count := sum(int(image.is_required.sum()) for image in images)):
        return None
    thresholds = _select_score_thresholds(images, object_count)
    true_counts, false_counts = np.zeros((2, len(thresholds)))
    for image in images:
        unmatched = image.scores >= thresholds[:, None]
        true_counts += _match_greedily(image, unmatched, image.iou * image.is_counted).sum(1)
        false_counts += (unmatched & image.is_counted & ~image.is_dont_care).sum(1)
    precision = true_counts / np.maximum(true_counts + false_counts, 1)
    return float(np.maximum.accumulate(precision[::-1])[:-1].sum() / RECALL_POINT_COUNT)
