"""The record fields that only `fusion-tf` has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from advdet.data.dataset import DetectionDataset
from advdet.evaluation.case import CaseResults, Metric
from advdet.evaluation.coco_metrics import compute_ap, compute_bootstrap_aps
from advdet.evaluation.kitti_metrics import compute_kitti_r40
from advdet.evaluation.matching import match_detections
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from fusion_tf.attacks.worst_case import VARIANT_GROUP
from fusion_tf.evaluation.predictor import SensorOutcome
from fusion_tf.records import FusionRecord


class ModelOutputMetric(Metric):
    """Logs what a model gives besides its detections, such as 3D boxes."""

    def process(self, outcome: SensorOutcome) -> Mapping[str, Any]:
        return outcome.prediction.logged_values


class WorstCaseMetric(Metric):
    """Adds how often each attack won, and any single attack that scores below `worst`.

    `worst` selects by detection score, so `lowest_recall` takes each frame's least recall instead.
    """

    def process(self, outcome: SensorOutcome) -> Mapping[str, Any]:
        objects = outcome.clean_batch.camera.ground_truth
        counts = [
            (match_detections(boxes, objects).object_scores >= DEFAULT_SCORE_THRESHOLD).sum(1)
            for boxes in outcome.attack_result.diagnostics[VARIANT_GROUP].values()
        ]
        return {"true_objects": np.sum(objects.valid, 1), "least_detected": np.min(counts, 0)}

    def summarize(self, results: CaseResults) -> FusionRecord:
        record: FusionRecord = {"winners": Counter(r["notes"]["winner"] for r in results.log)}
        record["attempts"] = {name: ap for (_, name), ap in results.variant_scores.items()}
        totals = results.log.sum_values(["true_objects", "least_detected"])
        if totals["true_objects"]:
            record["lowest_recall"] = totals["least_detected"] / totals["true_objects"]
        if results.lowest_variant:
            record["lowest"] = results.lowest_variant[1]
            record["per_frame_ap"] = compute_ap(results.log)
        return record


@dataclass(frozen=True)
class StudyMetric(Metric):
    """Adds the bootstrap samples of AP and, on KITTI, the AP at 40 recall points."""

    dataset: DetectionDataset
    seed: int

    def summarize(self, results: CaseResults) -> FusionRecord:
        record: FusionRecord = {}
        if samples := compute_bootstrap_aps(results.reported_log, self.seed):
            record["ap_draws"] = samples
        if r40 := compute_kitti_r40(results.reported_log, self.dataset):
            record["r40"] = r40
        return record


def add_retained_ap(records: Sequence[FusionRecord]) -> None:
    """Give each sensor fault's record `kept`: its AP as a fraction of the clean AP."""
    clean_ap = {r["model"]: r["ap"] for r in records if not r["budgets"] and "fault" not in r}
    for record in records:
        if "fault" in record and (reference := clean_ap.get(record["model"])):
            record["kept"] = (record["ap"] or 0.0) / reference
