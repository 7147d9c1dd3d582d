"""ObjectSeeker (Xiang et al., 2023), reimplemented. It needs only a detector's final boxes.

IoA(a, b) is the area of the intersection of a and b, over the area of a.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf
from scipy.sparse.csgraph import connected_components

from advdet.certification.certificate import NUMERIC_MARGIN, CertifiableDetector
from advdet.certification.merge import compute_overlap_areas
from advdet.certification.views import detect_in_views
from advdet.detectors.base import Detector, list_class_indices
from advdet.detectors.postprocessing import apply_nms, predict_and_postprocess, sort_detections
from advdet.structures.boxes import Detections, compute_ioa
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD

LINE_COUNT = 30  # along each axis
PUBLISHED_MIN_SCORE = 0.8
PRUNING_IOA = 0.6
CLUSTER_IOA = 0.9


@dataclass(frozen=True, eq=False)
class ObjectSeeker(CertifiableDetector):
    """Runs one detector on the image and on 120 views, each of which erases a half-plane.

    Attributes:
        min_score: A view's box counts from this score, which is at least `DEFAULT_SCORE_THRESHOLD`.
    """

    min_score: float

    @staticmethod
    def from_detector(detector: Detector, min_score: float = PUBLISHED_MIN_SCORE) -> ObjectSeeker:
        height, width = detector.image_size
        rectangles = []
        for fraction in np.arange(1, LINE_COUNT + 1) / (LINE_COUNT + 1):
            x, y = round(fraction * width), round(fraction * height)
            rectangles += [(0, 0, x, height), (x, 0, width, height)]
            rectangles += [(0, 0, width, y), (0, y, width, height)]
        return ObjectSeeker(detector, detector, np.array(rectangles, np.int32), min_score)

    def get_min_score(self) -> float:
        return self.min_score

    def detect_candidates(self, images: tf.Tensor) -> Detections:
        def detect_view(view: tf.Tensor) -> Detections:
            nms_fn = partial(apply_nms, min_score=self.min_score)
            return predict_and_postprocess(
                self.view_detector, view, list_class_indices(self), nms_fn
            )

        return self._clip_boxes(detect_in_views(detect_view, images, self.rectangles))

    def merge_candidates(self, detections: Detections, candidates: Detections) -> Detections:
        detections = self._clip_boxes(detections)
        dtypes = [field.dtype for field in detections]
        fields = tf.numpy_function(self._merge_batch, [*detections, *candidates], dtypes)
        merged = (
            tf.concat([old, tf.ensure_shape(new, [None, None, *old.shape[2:]])], 1)
            for old, new in zip(detections, fields, strict=True)
        )
        return sort_detections(Detections(*merged))

    def _merge_batch(self, *fields: np.ndarray) -> list[np.ndarray]:
        added = [
            self._cluster_new_boxes(Detections(*row[:3]), Detections(*row[3:]))
            for row in zip(*fields, strict=True)
        ]
        count = max(len(rows) for rows in added)
        padded = np.stack([np.pad(rows, [(0, count - len(rows)), (0, 0)]) for rows in added])
        return [np.float32(padded[..., :4]), np.int32(padded[..., 4]), np.float32(padded[..., 5])]  # type: ignore[list-item]

    def _cluster_new_boxes(self, detections: Detections, candidates: Detections) -> np.ndarray:
        """Return rows (xyxy, label, score) for the candidates that no detection explains."""
        base = Detections(
            *(field[detections.scores >= DEFAULT_SCORE_THRESHOLD] for field in detections)
        )
        new = Detections(*(field[candidates.scores >= self.min_score] for field in candidates))
        is_new = ~(_compute_class_ioa(new, base) >= PRUNING_IOA).any(1)
        new = Detections(*(field[is_new] for field in new))
        count, clusters = connected_components(_compute_class_ioa(new, new) >= CLUSTER_IOA, False)
        rows = []
        for cluster in range(count):
            xyxy, labels, scores = (field[clusters == cluster] for field in new)
            rows.append([*xyxy[:, :2].min(0), *xyxy[:, 2:].max(0), labels[0], scores.max()])
        return np.reshape(rows, (-1, 6))

    def compute_replacement_margin(
        self, xyxy: tf.Tensor, candidate_xyxy: tf.Tensor, candidate_scores: tf.Tensor
    ) -> tf.Tensor:
        return compute_ioa(candidate_xyxy, xyxy) - PRUNING_IOA

    def compute_guarantees(
        self, xyxy: np.ndarray, scores: np.ndarray, objects: np.ndarray
    ) -> dict[str, np.ndarray]:
        """`ioa` is the paper's measure: the fraction of the object that an output box covers."""
        box_area, object_area, intersection = compute_overlap_areas(xyxy, objects)
        overlap = np.maximum(PRUNING_IOA * box_area - (box_area - intersection), 0)
        overlap = overlap * (scores - NUMERIC_MARGIN >= self.min_score)
        # The box that replaces a candidate may be as large as the image, to which it is clipped.
        iou = overlap / np.prod(self.image_size)
        return {"iou": iou, "ioa": overlap / np.maximum(object_area, 1e-9)}


def _compute_class_ioa(boxes: Detections, others: Detections) -> np.ndarray:
    """Return IoA(box, other) [N, M], or 0 where their classes differ."""
    area, _, intersection = compute_overlap_areas(boxes.xyxy[:, None], others.xyxy)
    return intersection / np.maximum(area, 1e-9) * (boxes.labels[:, None] == others.labels)
