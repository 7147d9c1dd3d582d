"""The recall that no change to one sensor can remove, and the check of attacks against it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from advdet.attacks.losses import MATCH_IOU
from advdet.certification.certificate import CERTIFIED_IOU
from advdet.evaluation.case import CaseResults, Metric
from advdet.evaluation.soundness import check_guaranteed_iou
from advdet.runtime.compilation import TraceOptions, compile_function
from advdet.structures.boxes import Detections
from fusion_tf.attacks.worst_case import CHANGED_SENSORS_KEY, VARIANT_GROUP
from fusion_tf.data.depth_maps import DenseMaps
from fusion_tf.data.frames import FrameBatch
from fusion_tf.evaluation.predictor import SensorOutcome
from fusion_tf.models.redundant import RedundantDetector
from fusion_tf.models.sensor_merge import compute_guaranteed_iou
from fusion_tf.records import CERTIFIED_FIELDS, FusionRecord


class SensorCertifier:
    """Computes the certificates of a model's objects of `class_indices`."""

    def __init__(
        self,
        model: RedundantDetector,
        class_indices: tuple[int, ...],
        trace_options: TraceOptions | None = None,
    ) -> None:
        def detect_by_sensor(frames: FrameBatch) -> dict[str, Detections]:
            maps = cast(DenseMaps, model.render_lidar(frames))
            inputs = model.build_inputs(frames.camera.images, maps)
            _, boxes = model.detect_by_head(inputs, class_indices)
            return dict(zip(model.sensors, boxes, strict=True))

        signature = FrameBatch.build_signature(model.image_size)
        self._detect = compile_function(detect_by_sensor, signature, options=trace_options)

    def compute_bounds(self, frames: FrameBatch) -> dict[str, np.ndarray]:
        """Return, by sensor, the IoU [B, M] that each object keeps while that one is unchanged."""
        return {
            sensor: compute_guaranteed_iou(boxes, frames.camera.ground_truth)
            for sensor, boxes in self._detect(frames).items()
        }


@dataclass(frozen=True)
class CertifiedRecallMetric(Metric):
    """Adds `CERTIFIED_FIELDS`. In the first two, the attacker chooses a sensor for each frame."""

    certifier: SensorCertifier

    def process(self, outcome: SensorOutcome) -> Mapping[str, Any]:
        bounds = self.certifier.compute_bounds(outcome.clean_batch)
        counts, strict_counts = (
            {sensor: (values >= iou).sum(1) for sensor, values in bounds.items()}
            for iou in (CERTIFIED_IOU, MATCH_IOU)
        )
        return {
            "true_objects": np.sum(outcome.clean_batch.camera.ground_truth.valid, 1),
            "certified_recall": np.minimum(*counts.values()),
            "certified_recall_iou50": np.minimum(*strict_counts.values()),
            "certified_recall_image": counts["lidar"],
            "certified_recall_lidar": counts["image"],
        }

    def summarize(self, results: CaseResults) -> FusionRecord:
        totals = results.log.sum_values(["true_objects", *CERTIFIED_FIELDS])
        object_count = totals["true_objects"]
        return {key: totals[key] / object_count for key in CERTIFIED_FIELDS if object_count}  # type: ignore[return-value]


@dataclass(frozen=True)
class SoundnessCheck(Metric):
    """Raises `CertificateViolationError` if an attack on one sensor contradicts the certificate.

    That includes sensor faults, and each single-sensor attempt of `worst`.
    """

    certifier: SensorCertifier

    def process(self, outcome: SensorOutcome) -> Mapping[str, Any]:
        clean, result = outcome.clean_batch, outcome.attack_result
        frames, offsets = result.inputs
        is_changed = {
            "image": (frames.camera.images != clean.camera.images).any((1, 2, 3)),
            "lidar": (offsets.any(2) | (frames.point_clouds.valid != clean.point_clouds.valid)).any(
                1
            ),
        }
        outputs = {"the attack": outcome.prediction.detections}
        outputs |= result.diagnostics.get(VARIANT_GROUP, {})
        changes = {"the attack": is_changed} | result.diagnostics.get(CHANGED_SENSORS_KEY, {})
        all_bounds = self.certifier.compute_bounds(clean)
        for name, detections in outputs.items():
            bounds = np.maximum(
                *(values * ~changes[name][sensor][:, None] for sensor, values in all_bounds.items())
            )
            check_guaranteed_iou(name, detections, clean.camera.ground_truth, bounds)
        return {}
