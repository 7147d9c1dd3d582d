"""Which objects no patch can hide, decided on the clean image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import tensorflow as tf

from advdet.certification.views import find_covering_views, merge_view_axis, predict_in_views
from advdet.detectors.base import Detector, NmsFn, list_class_indices
from advdet.detectors.postprocessing import predict_and_postprocess
from advdet.structures.boxes import Detections, RawPredictions

CERTIFIED_IOU = 0.25
# Subtracted from what a certificate relies on, since float32 results vary with the batch's shape.
NUMERIC_MARGIN = 1e-3


class CertificateViolationError(AssertionError):
    """An attack hid a certified object. It is a defect of advdet, never of the input."""


@dataclass(frozen=True, eq=False)
class CertifiableDetector(ABC):
    """A detector that adds the boxes of erased views to those of the unchanged image.

    Attributes:
        base: Sees the unchanged image.
        view_detector: Sees the views. It has the classes and the input size of `base`.
        rectangles: [V, 4] int32 xyxy: what each view erases. A tensor after `sample_views`.
    """

    base: Detector
    view_detector: Detector
    rectangles: np.ndarray

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.base.class_names

    @property
    def image_size(self) -> tuple[int, int]:
        return self.base.image_size

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        """Return [B, (1 + V) N] predictions, of the image and then of each view, for attacks."""
        return self.append_view_predictions(self.base.predict_raw(images, classes), images, classes)

    def append_view_predictions(
        self, base_predictions: RawPredictions, images: tf.Tensor, classes: tf.Tensor
    ) -> RawPredictions:
        """Complete `predict_raw`, given the predictions of `base`."""
        if not self.rectangles.shape[0]:
            return base_predictions

        def predict_views(views: tf.Tensor) -> RawPredictions:
            repeats = tf.shape(views)[0] // tf.shape(images)[0]
            return self.view_detector.predict_raw(views, tf.repeat(classes, repeats, 0))

        in_views = predict_in_views(predict_views, images, self.rectangles)
        pairs = zip(base_predictions, in_views, strict=True)
        return RawPredictions(*(tf.concat(pair, 1) for pair in pairs))

    def sample_views(
        self, count: int, seed: tf.Tensor, priorities: tf.Tensor | float = 0.0
    ) -> Self:
        """Return a copy with at most `count` random views, for one attack step.

        Args:
            count: May be 0.
            seed: [2] int32.
            priorities: [V] whole numbers. Views of a higher priority are taken first.
        """
        keys = priorities + tf.random.stateless_uniform([len(self.rectangles)], seed)
        indices = tf.math.top_k(keys, min(count, len(self.rectangles))).indices
        return replace(self, rectangles=tf.gather(self.rectangles, indices))

    def detect_merged(
        self,
        images: tf.Tensor,
        classes: tuple[int, ...],
        nms_fn: NmsFn,
        candidates: Detections | None = None,
    ) -> Detections:
        """Return the final output. `candidates` is `detect_candidates(images)`, if known."""
        detections = predict_and_postprocess(self.base, images, classes, nms_fn)
        candidates = candidates or self.detect_candidates(images)
        return self.merge_candidates(detections, self.list_candidates(candidates, classes))

    def list_candidates(self, candidates: Detections, classes: tuple[int, ...]) -> Detections:
        """Reshape `candidates` [B, V, M] to [B, V M], with the score 0 outside `classes`."""
        candidates = Detections(*map(merge_view_axis, candidates))
        if classes == list_class_indices(self):
            return candidates
        is_requested = tf.reduce_any(candidates.labels[..., None] == classes, -1)
        return candidates._replace(scores=tf.where(is_requested, candidates.scores, 0.0))

    def _clip_boxes(self, detections: Detections) -> Detections:
        limits = tf.constant(self.image_size[::-1] * 2, tf.float32)
        return detections._replace(xyxy=tf.minimum(tf.nn.relu(detections.xyxy), limits))

    @abstractmethod
    def get_min_score(self) -> float:
        """Return the score below which the merge ignores a candidate."""

    @abstractmethod
    def merge_candidates(self, detections: Detections, candidates: Detections) -> Detections:
        """Add `candidates` [B, V M] to the `detections` of the unchanged image."""

    @abstractmethod
    def detect_candidates(self, images: tf.Tensor) -> Detections:
        """Return the boxes [B, V, M] that each view offers to the merge, for every class."""

    @abstractmethod
    def compute_replacement_margin(
        self, xyxy: tf.Tensor, candidate_xyxy: tf.Tensor, candidate_scores: tf.Tensor
    ) -> tf.Tensor:
        """Return a differentiable value [...] that is positive where a box replaces a candidate."""

    @abstractmethod
    def compute_guarantees(
        self, xyxy: np.ndarray, scores: np.ndarray, objects: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return what the final output is certain to have, because of each candidate.

        Args:
            xyxy: The candidates [..., 4].
            scores: Their scores [...].
            objects: Objects [..., 4] of their classes, broadcast against them.

        Returns:
            Lower bounds [...] on the overlap of an output box with the object, by the measure's
            name. `iou` is always present. A candidate that the merge may ignore gives 0.
        """


def compute_view_guarantees(
    detector: CertifiableDetector, candidates: Detections, objects: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each measure's bound [V, G] that holds if a view erases every patch.

    Args:
        detector: It gave `candidates`.
        candidates: [V, M] of one clean image.
        objects: xyxy [G, 4].
        labels: [G].
    """
    xyxy, candidate_labels, scores = (np.asarray(field)[:, :, None] for field in candidates)
    guarantees = detector.compute_guarantees(xyxy, scores, objects)
    return {
        name: np.where(candidate_labels == labels, bounds - NUMERIC_MARGIN, 0).max(1, initial=0)
        for name, bounds in guarantees.items()
    }


def certify_patches(
    view_bounds: np.ndarray, rectangles: np.ndarray, patch_boxes: np.ndarray
) -> np.ndarray:
    """Return each object's bound [G], whatever `patch_boxes` [P, 4] contain.

    `view_bounds` [V, G] is one measure of `compute_view_guarantees`.
    """
    return view_bounds[find_covering_views(rectangles, patch_boxes)].max(0, initial=0)


def covers_every_position(
    rectangles: np.ndarray, patch_size: tuple[int, int], region: np.ndarray
) -> bool:
    """Return whether one of `rectangles` [V, 4] erases the patch, wherever it lies in `region`.

    Args:
        rectangles: Integer xyxy.
        patch_size: The patch's width and height, at most those of `region`.
        region: Integer xyxy [4].
    """
    # One cell for each position of the patch's top left corner.
    is_covered = np.zeros(region[2:] - region[:2] - patch_size + 1, bool)
    starts = np.maximum(rectangles[:, :2] - region[:2], 0)
    ends = np.maximum(rectangles[:, 2:] - region[:2] - patch_size + 1, 0)
    for (left, top), (right, bottom) in zip(starts, ends, strict=True):
        is_covered[left:right, top:bottom] = True
    return bool(is_covered.all())
