"""The certified defense: a detector on the image, and its distilled copy on each view."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from advdet.certification.candidates import select_candidates
from advdet.certification.certificate import NUMERIC_MARGIN, CertifiableDetector
from advdet.certification.confirmation import rank_by_confirmation
from advdet.certification.merge import (
    MergeRule,
    compute_iou_lower_bound,
    compute_replacement_margin,
)
from advdet.certification.views import detect_in_views
from advdet.detectors.base import list_class_indices, tile_class_indices
from advdet.structures.boxes import Detections


@dataclass(frozen=True, eq=False)
class ViewEnsemble(CertifiableDetector):
    """Each view offers its best boxes, `rule` merges them, and the views then rank the result."""

    rule: MergeRule

    def get_min_score(self) -> float:
        return self.rule.min_score

    def detect_candidates(self, images: tf.Tensor) -> Detections:
        classes = list_class_indices(self)

        def detect_view(view: tf.Tensor) -> Detections:
            predictions = self.view_detector.predict_raw(view, tile_class_indices(classes, view))
            return select_candidates(predictions)

        boxes = self._clip_boxes(detect_in_views(detect_view, images, self.rectangles))
        return self.rule.rescore_boxes(boxes, self.rectangles)

    def merge_candidates(self, detections: Detections, candidates: Detections) -> Detections:
        merged = self.rule.merge_views(detections, candidates, self.rectangles)
        return rank_by_confirmation(merged, candidates, self.rectangles)

    def compute_replacement_margin(
        self, xyxy: tf.Tensor, candidate_xyxy: tf.Tensor, candidate_scores: tf.Tensor
    ) -> tf.Tensor:
        return compute_replacement_margin(xyxy, candidate_xyxy, candidate_scores)

    def compute_guarantees(
        self, xyxy: np.ndarray, scores: np.ndarray, objects: np.ndarray
    ) -> dict[str, np.ndarray]:
        scores = scores - NUMERIC_MARGIN
        bounds = compute_iou_lower_bound(xyxy, scores, objects)
        return {"iou": np.where(scores >= self.rule.min_score, bounds, 0)}
