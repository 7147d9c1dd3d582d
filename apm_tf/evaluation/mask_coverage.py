"""How much of the patches, and of the rest of each image, a defense masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from advdet.evaluation.case import CaseResults, Metric
from advdet.structures.boxes import rasterize_boxes
from apm_tf.evaluation.predictor import PatchOutcome
from apm_tf.records import DefenseRecord

MASK_THRESHOLD = 0.5  # a pixel counts as masked below it


class MaskCoverageMetric(Metric):
    def process(self, outcome: PatchOutcome) -> Mapping[str, Any]:
        is_masked = np.asarray(outcome.prediction.defense_mask) < MASK_THRESHOLD
        patch_mask = outcome.attack_result.inputs.patch_mask
        valid_region = outcome.clean_batch.valid_region[:, None]
        is_valid = rasterize_boxes(valid_region, is_masked.shape[1:3]).numpy()
        regions = {"patch": is_valid & patch_mask, "rest": is_valid & ~patch_mask}
        regions |= {f"masked_{name}": region & is_masked for name, region in regions.items()}
        return {name: region.sum((1, 2, 3)) for name, region in regions.items()}

    def summarize(self, results: CaseResults) -> DefenseRecord:
        keys = ("patch", "rest", "masked_patch", "masked_rest")
        return self.describe_failure(results.log.sum_values(keys))

    def describe_failure(self, logged_values: Mapping[str, Any]) -> DefenseRecord:
        record: DefenseRecord = {}
        if pixel_count := logged_values["patch"]:
            record["masked_share_of_patch"] = logged_values["masked_patch"] / pixel_count
        if pixel_count := logged_values["rest"]:
            record["masked_share_of_rest"] = logged_values["masked_rest"] / pixel_count
        return record
