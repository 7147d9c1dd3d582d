"""How often an attack reaches its goal, at the default score threshold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advdet.attacks.losses import MATCH_IOU
from advdet.evaluation.case import CaseResults, Metric
from advdet.evaluation.clean_comparison import CLEAN_DETECTIONS_KEY
from advdet.evaluation.failure_examples import HARM_KEY
from advdet.evaluation.matching import compute_object_iou
from advdet.structures.boxes import Detections, GroundTruth
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from apm_tf.attacks.goals import ResolvedAttackGoal
from apm_tf.evaluation.predictor import DefensePredictor, PatchOutcome
from apm_tf.records import DefenseRecord, SuccessRate

# For each goal, the logged counts of its successes and of its trials.
_COUNT_KEYS = {
    "hide": ("hidden", "found"),
    "invent": ("invented", "pictures"),
    "relabel": ("relabelled", "right"),
}


class _ObjectStates(NamedTuple):
    is_detected: np.ndarray  # [B, M]: a detection of the object's class overlaps it
    top_labels: np.ndarray  # [B, M]: the class of the best detection on it, or -1
    false_positive_count: np.ndarray  # [B]: of the goal's source classes


def _compute_object_states(
    goal: ResolvedAttackGoal, detections: Detections, objects: GroundTruth
) -> _ObjectStates:
    labels = np.asarray(detections.labels)
    is_confident = np.asarray(detections.scores) >= DEFAULT_SCORE_THRESHOLD
    overlaps = compute_object_iou(detections, objects, same_class=False) >= MATCH_IOU
    overlaps &= is_confident[..., None]
    matches = overlaps & (labels[..., None] == objects.labels[:, None])
    top_labels = np.where(overlaps.any(1), np.take_along_axis(labels, overlaps.argmax(1), 1), -1)
    is_counted = np.isin(labels, goal.source_classes) | (not goal.source_classes)
    false_positive_count = (is_confident & ~matches.any(2) & is_counted).sum(1)
    return _ObjectStates(matches.any(1), top_labels, false_positive_count)


def count_outcomes(
    goal: ResolvedAttackGoal, clean: Detections, attacked: Detections, ground_truth: GroundTruth
) -> dict[str, np.ndarray]:
    """Return each image's counts [B] of hidden, added and relabeled objects, by log key."""
    objects = GroundTruth(*map(np.asarray, goal.select_objects(ground_truth)))
    before, after = (_compute_object_states(goal, d, objects) for d in (clean, attacked))
    added_count = after.false_positive_count - before.false_positive_count
    was_correct = before.top_labels == objects.labels
    is_relabeled = (after.top_labels != objects.labels) & np.isin(
        after.top_labels, goal.target_classes
    )
    hidden_count = (before.is_detected & ~after.is_detected).sum(1)
    return {
        HARM_KEY: hidden_count + np.maximum(added_count, 0),
        "found": before.is_detected.sum(1),
        "hidden": hidden_count,
        "added": added_count,
        "invented": added_count > 0,
        "pictures": np.ones_like(added_count),
        "right": was_correct.sum(1),
        "relabelled": (was_correct & is_relabeled).sum(1),
    }


def compute_success_rates(goal_kind: str, totals: Mapping[str, int]) -> dict[str, SuccessRate]:
    """Return each goal's rate, and the count of objects or images that it is a fraction of."""
    return {
        kind: {"rate": totals[successes] / totals[trials], "of": totals[trials]}
        for kind in (("hide", "invent") if goal_kind == "both" else (goal_kind,))
        for successes, trials in [_COUNT_KEYS[kind]]
        if totals[trials]
    }


@dataclass(frozen=True)
class OutcomeCountMetric(Metric):
    """Logs the clean detections, and the counts that select and describe the failure examples."""

    goal: ResolvedAttackGoal
    predictor: DefensePredictor

    def process(self, outcome: PatchOutcome) -> Mapping[str, Any]:
        clean = self.predictor.predict_batch(outcome.clean_batch).detections
        attacked, values = outcome.prediction.detections, {CLEAN_DETECTIONS_KEY: clean}
        if not set(self.goal.target_classes) <= set(self.predictor.class_indices):
            predict = self.predictor.predict_all_classes
            attacked = predict(outcome.attack_result.inputs.batch).detections
            clean = predict(outcome.clean_batch).detections
        return values | count_outcomes(self.goal, clean, attacked, outcome.clean_batch.ground_truth)

    def describe_failure(self, logged_values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {key: logged_values[key] for key in ("found", "hidden", "added")}


class SuccessRateMetric(OutcomeCountMetric):
    """Also adds the record's `success`."""

    def summarize(self, results: CaseResults) -> DefenseRecord:
        totals = results.log.sum_values([key for keys in _COUNT_KEYS.values() for key in keys])
        rates = compute_success_rates(self.goal.kind, totals)
        return {"success": rates} if rates else {}
