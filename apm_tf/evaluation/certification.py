"""Certified recall, and the check that no attack contradicts a certificate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from advdet.certification.certificate import (
    CERTIFIED_IOU,
    CertifiableDetector,
    certify_patches,
    compute_view_guarantees,
    covers_every_position,
)
from advdet.data.batching import ImageBatch
from advdet.evaluation.case import CaseResults, Metric
from advdet.evaluation.soundness import check_guaranteed_iou
from advdet.structures.boxes import Detections, GroundTruth
from apm_tf.attacks.victim import VictimModel
from apm_tf.evaluation.predictor import DefensePredictor, PatchOutcome
from apm_tf.records import CERTIFIED_FIELDS, DefenseRecord

STRICT_IOU = 0.5


class _ImageGuarantees(NamedTuple):
    """One clean image's G objects."""

    view_bounds: dict[str, np.ndarray]  # from `compute_view_guarantees`
    rectangles: np.ndarray  # [V, 4]

    def certify(self, patch_boxes: np.ndarray, measure: str = "iou") -> np.ndarray:
        return certify_patches(self.view_bounds[measure], self.rectangles, patch_boxes)


def _iterate_guarantees(
    predictor: DefensePredictor, batch: ImageBatch
) -> Iterator[_ImageGuarantees]:
    detector = predictor.model.detector
    assert isinstance(detector, CertifiableDetector)
    candidates = predictor.detect_candidates(batch.images)
    for row, (xyxy, labels, valid) in enumerate(zip(*_clip_objects(batch), strict=True)):
        row_candidates = Detections(*(field[row] for field in candidates))
        bounds = compute_view_guarantees(detector, row_candidates, xyxy[valid], labels[valid])
        yield _ImageGuarantees(bounds, detector.rectangles)


@dataclass(frozen=True)
class CertifiedRecallMetric(Metric):
    """Adds the record's `certified_recall` and its variants, from the clean images."""

    victim: VictimModel
    predictor: DefensePredictor

    def process(self, outcome: PatchOutcome) -> Mapping[str, Any]:
        batch, rows = outcome.clean_batch, []
        all_patches = np.asarray(self.victim.compute_patch_boxes(batch))
        for guarantees, patches, region in zip(
            _iterate_guarantees(self.predictor, batch), all_patches, batch.valid_region, strict=True
        ):
            bounds = guarantees.certify(patches)
            counts = {
                "true_objects": len(bounds),
                "certified_recall": np.sum(bounds >= CERTIFIED_IOU),
                "certified_recall_iou50": np.sum(bounds >= STRICT_IOU),
                "certified_recall_any_position": self._count_any_position(
                    guarantees, patches, region
                ),
            }
            if "ioa" in guarantees.view_bounds:
                counts["certified_recall_overlap"] = np.sum(guarantees.certify(patches, "ioa") > 0)
            rows.append(counts)
        return {key: np.array([row[key] for row in rows]) for key in rows[0]}

    def _count_any_position(
        self, guarantees: _ImageGuarantees, patches: np.ndarray, region: np.ndarray
    ) -> int:
        """Count the objects that one patch, of the size of their own, hides at no position."""
        threat_model, count = self.victim.threat_model, 0
        for index, is_certifying in enumerate(guarantees.view_bounds["iou"].T >= CERTIFIED_IOU):
            patch = patches[index * threat_model.count if threat_model.kind == "per_object" else 0]
            size = np.maximum(patch[2:] - patch[:2], 1)
            count += covers_every_position(guarantees.rectangles[is_certifying], size, region)
        return count

    def summarize(self, results: CaseResults) -> DefenseRecord:
        totals = results.log.sum_values(["true_objects", *CERTIFIED_FIELDS])
        logged_keys = next(iter(results.log))["notes"] if totals["true_objects"] else ()
        return {  # type: ignore[return-value]
            key: totals[key] / totals["true_objects"]
            for key in CERTIFIED_FIELDS
            if key in logged_keys
        }


@dataclass(frozen=True)
class SoundnessCheck(Metric):
    """Raises `CertificateViolationError` if an attack does better than a certificate allows."""

    predictor: DefensePredictor

    def process(self, outcome: PatchOutcome) -> Mapping[str, Any]:
        batch, result = outcome.clean_batch, outcome.attack_result
        # An audit also reports the detections of each of its attacks.
        outputs = {
            "the attack": outcome.prediction.detections,
            **result.diagnostics.get("attacks", {}),
        }
        objects = _clip_objects(batch)
        bounds = np.zeros(objects.valid.shape)
        for row, guarantees in enumerate(_iterate_guarantees(self.predictor, batch)):
            extent = _compute_extent(result.inputs.patch_mask[row, ..., 0])
            bounds[row, objects.valid[row]] = guarantees.certify(extent)
        for name, detections in outputs.items():
            check_guaranteed_iou(name, detections, objects, bounds)
        return {}


def list_soundness_checks(predictor: DefensePredictor) -> list[Metric]:
    """Return the metrics that every attack on the model of `predictor` must have."""
    return [SoundnessCheck(predictor)] if predictor.model.is_certifiable else []


def _clip_objects(batch: ImageBatch) -> GroundTruth:
    """Output boxes are clipped to the image, so only an object's part inside it can be bounded."""
    xyxy, labels, valid = map(np.asarray, batch.ground_truth)
    region = np.asarray(batch.valid_region, np.float32)[:, None]
    return GroundTruth(
        np.clip(xyxy, np.tile(region[..., :2], 2), np.tile(region[..., 2:], 2)), labels, valid
    )


def _compute_extent(mask: np.ndarray) -> np.ndarray:
    """Return the box [1, 4] around the true pixels of `mask` [H, W], without area if none is."""
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    return np.array(
        [[columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0] * 4]
    )
