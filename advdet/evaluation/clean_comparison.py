"""An attacked case against the same model's detections on the clean images.

A metric enables this by logging the clean `Detections` under `CLEAN_DETECTIONS_KEY`. The case's
batches must then have `images` [B, H, W, 3] in 0..1.
"""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from advdet.evaluation.coco_matching import BoxOutcomes, classify_boxes
from advdet.evaluation.coco_metrics import compute_ap50_metrics
from advdet.evaluation.failure_examples import HARM_KEY
from advdet.evaluation.prediction_log import BoxRow, ImageResult, PredictionLog
from advdet.structures.records import CleanScores, ImageComparison

CLEAN_DETECTIONS_KEY = "clean_detections"
COMPARISON_COUNT = 3  # images for each case

_LOST_COUNT_KEY = "lost_objects"


class BoxComparison(NamedTuple):
    clean: BoxOutcomes
    attacked: BoxOutcomes

    @property
    def lost_objects(self) -> list[BoxRow]:
        """The objects that are detected only in the clean image."""
        missed_objects = list(self.clean.missed_objects)
        lost_objects = []
        for row in self.attacked.missed_objects:
            if row in missed_objects:
                missed_objects.remove(row)  # two objects can have equal boxes
            else:
                lost_objects.append(row)
        return lost_objects


def compare_boxes(result: ImageResult) -> BoxComparison:
    """Match the clean and the attacked detections of a result that has both."""
    return BoxComparison(
        classify_boxes(result["truth"], result["notes"][CLEAN_DETECTIONS_KEY]),
        classify_boxes(result["truth"], result["detections"]),
    )


def add_lost_count(result: ImageResult) -> None:
    """Log the count that ranks `result` as an example, if it has clean detections."""
    if CLEAN_DETECTIONS_KEY in result["notes"]:
        result["notes"][_LOST_COUNT_KEY] = len(compare_boxes(result).lost_objects)


def select_comparison_examples(results: Iterable[ImageResult]) -> list[ImageResult]:
    """Return the images that lost the most objects. Ties go to the most harmed, then the first."""

    def get_rank(result: ImageResult) -> tuple[int, float, bool, int]:
        values = result["notes"]
        has_no_object = not result["truth"]
        return -values[_LOST_COUNT_KEY], -values.get(HARM_KEY, 0), has_no_object, result["place"]

    compared = (result for result in results if _LOST_COUNT_KEY in result["notes"])
    return heapq.nsmallest(COMPARISON_COUNT, compared, get_rank)


def describe_comparison(result: ImageResult, image_name: str) -> ImageComparison:
    """Return an entry of a record's `comparisons`, without its `figures`."""
    clean, attacked = comparison = compare_boxes(result)
    return {
        "image": image_name,
        "objects": len(clean.detected_objects) + len(clean.missed_objects),
        "lost": len(comparison.lost_objects),
        "detected": len(attacked.detected_objects),
        "false_positives": len(attacked.false_positives),
        "clean_detected": len(clean.detected_objects),
        "clean_false_positives": len(clean.false_positives),
    }


def compute_clean_scores(log: PredictionLog, class_names: Sequence[str]) -> CleanScores | None:
    """Score the clean detections. Return `None` if an image has none logged, or without objects."""
    if not all(CLEAN_DETECTIONS_KEY in result["notes"] for result in log.read_summaries()):
        return None
    results = (result | {"detections": result["notes"][CLEAN_DETECTIONS_KEY]} for result in log)
    scores = compute_ap50_metrics(results, class_names)
    if scores["recall"] is None or scores["ap50"] is None:
        return None
    return {"recall": scores["recall"], "ap50": scores["ap50"], "per_class": scores["per_class"]}
