"""AP, recall and AP's bootstrap interval. Each AP of a whole dataset is pycocotools'."""

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import redirect_stdout

import numpy as np
from pycocotools.cocoeval import COCOeval

from advdet.evaluation.bootstrap import compute_weighted_aps, draw_image_weights
from advdet.evaluation.coco_matching import ClassMatches, match_results
from advdet.evaluation.prediction_log import ImageResult
from advdet.structures.records import (
    DEFAULT_SCORE_THRESHOLD,
    MIN_BOOTSTRAP_IMAGES,
    EvaluationRecord,
)

IOU_THRESHOLD_COUNT = 10  # 0.5 to 0.95


def compute_ap(
    results: Iterable[ImageResult], threshold_count: int = IOU_THRESHOLD_COUNT
) -> float | None:
    """Return the mean AP over the first of COCO's IoU thresholds, or `None` without objects."""
    classes = _select_labeled_classes(match_results(results, threshold_count)[0])
    return float(_accumulate_ap(classes.values()).mean()) if classes else None


def compute_ap50(results: Iterable[ImageResult]) -> float | None:
    return compute_ap(results, threshold_count=1)


def compute_ap50_metrics(
    results: Iterable[ImageResult], class_names: Sequence[str] = ()
) -> EvaluationRecord:
    """Return the scores of `compute_coco_metrics`, except the slower `ap` and `ap50_interval`."""
    return _summarize_matches(*match_results(results, threshold_count=1), class_names)


def compute_coco_metrics(
    results: Iterable[ImageResult], seed: int = 0, class_names: Sequence[str] = ()
) -> EvaluationRecord:
    """Score a log.

    Args:
        results: One per image.
        seed: Of the bootstrap.
        class_names: By label. Without them there is no `per_class`.

    Returns:
        A record's scores, as fractions. `ap50`, `ap` and `recall` are `None` without objects, and
        `ap50_interval` is absent for fewer than `MIN_BOOTSTRAP_IMAGES` images.
    """
    matches_by_label, image_count = match_results(results, IOU_THRESHOLD_COUNT)
    ap50_matches = {
        label: matches._replace(
            is_true_positive=matches.is_true_positive[:, :1],
            is_false_positive=matches.is_false_positive[:, :1],
        )
        for label, matches in matches_by_label.items()
    }
    record = _summarize_matches(ap50_matches, image_count, class_names)
    classes = _select_labeled_classes(matches_by_label)
    record["ap"] = float(_accumulate_ap(classes.values()).mean()) if classes else None
    if classes and image_count >= MIN_BOOTSTRAP_IMAGES:
        weights = draw_image_weights(image_count, seed)
        ap50s = compute_weighted_aps((ap50_matches[label] for label in classes), weights)
        record["ap50_interval"] = compute_95_interval(ap50s)
    return record


def compute_bootstrap_aps(results: Iterable[ImageResult], seed: int) -> list[float]:
    """Return AP at 0.5:0.95 in each bootstrap sample that has an object.

    Two cases on one dataset draw the same samples, so their differences are paired. The list is
    empty for fewer than `MIN_BOOTSTRAP_IMAGES` images.
    """
    matches_by_label, image_count = match_results(results, IOU_THRESHOLD_COUNT)
    if image_count < MIN_BOOTSTRAP_IMAGES:
        return []
    aps = compute_weighted_aps(matches_by_label.values(), draw_image_weights(image_count, seed))
    return [round(ap, 4) for ap in aps.tolist() if not np.isnan(ap)]


def compute_95_interval(values: Sequence[float] | np.ndarray) -> list[float]:
    return np.nanpercentile(values, [2.5, 97.5]).tolist()


def _select_labeled_classes(classes: Mapping[int, ClassMatches]) -> dict[int, ClassMatches]:
    return {label: matches for label, matches in classes.items() if len(matches.object_images)}


def _count_confident(matches: ClassMatches, is_selected: np.ndarray) -> int:
    return int(is_selected[matches.scores >= DEFAULT_SCORE_THRESHOLD].sum())


def _compute_recall(matches: ClassMatches) -> float:
    return _count_confident(matches, matches.is_true_positive) / len(matches.object_images)


def _summarize_matches(
    matches_by_label: Mapping[int, ClassMatches], image_count: int, class_names: Sequence[str]
) -> EvaluationRecord:
    """Return the scores of matches at the one IoU threshold of 0.5."""
    if not (classes := _select_labeled_classes(matches_by_label)):
        return {"ap50": None, "recall": None, "images": image_count, "objects": 0}
    pooled = ClassMatches(*map(np.concatenate, zip(*matches_by_label.values(), strict=True)))
    ap50s, recall = _accumulate_ap(classes.values())[0], _compute_recall(pooled)
    record: EvaluationRecord = {
        "ap50": float(ap50s.mean()),
        # One precision-recall curve for all classes: steadier where many classes have one box.
        "ap50_pooled": _accumulate_ap([pooled]).item(),
        "images": image_count,
        "objects": len(pooled.object_images),
        "recall": recall,
        "missed_share": 1 - recall,
        "invented_per_image": _count_confident(pooled, pooled.is_false_positive) / image_count,
    }
    if class_names:
        record["per_class"] = {
            class_names[label]: {
                "objects": len(matches.object_images),
                "recall": _compute_recall(matches),
                "ap50": float(ap50),
            }
            for (label, matches), ap50 in zip(classes.items(), ap50s, strict=True)
        }
    return record


def _accumulate_ap(classes: Collection[ClassMatches]) -> np.ndarray:
    """Return pycocotools' AP [thresholds, classes]. Each class must have an object."""
    evaluator = COCOeval(iouType="bbox")
    # The limits on area and count were applied in matching, so all images are passed as one.
    evaluator.evalImgs = [
        {
            "dtScores": matches.scores,
            "dtMatches": matches.is_true_positive.T,
            "dtIgnore": ~(matches.is_true_positive | matches.is_false_positive).T,
            "gtIgnore": np.zeros(len(matches.object_images), bool),
        }
        for matches in classes
    ]
    params = evaluator._paramsEval = evaluator.params
    params.catIds, params.imgIds = list(range(len(classes))), [0]
    params.iouThrs = params.iouThrs[: len(evaluator.evalImgs[0]["dtMatches"])]
    params.areaRng, params.maxDets = params.areaRng[:1], [None]
    with redirect_stdout(io.StringIO()):
        evaluator.accumulate()
    return evaluator.eval["precision"][..., 0, 0].mean(1)
