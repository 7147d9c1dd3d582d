"""Loss terms against a defense with views. docs/certified.md describes the attacks.

`predictions` are those of `CertifiableDetector.predict_raw`: [B, (1 + V) N], with a score column
for each of the M objects.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.attacks.losses import (
    LOG_SCORE_FLOOR,
    MASKED_LOG_SCORE,
    MATCH_IOU,
    compute_disappearance_loss,
    compute_weighted_term,
)
from advdet.certification.certificate import CertifiableDetector
from advdet.certification.confirmation import is_center_erased
from advdet.detectors.base import list_class_indices
from advdet.structures.boxes import (
    Detections,
    GroundTruth,
    RawPredictions,
    compute_iou,
    compute_pairwise_iou,
    rasterize_boxes,
)

MIN_ERASED_FRACTION = 0.5  # of the patch pixels in an object's box
GEOMETRY_WEIGHT = 20.0  # of a violated IoU constraint, against the log-score of the wrong box
IOU_MARGIN = 0.03
MAX_WRONG_BOX_COST = 20.0  # above it, the view has no box to start from
MAX_TRUE_CANDIDATES = 8  # per object, for the suppression loss


class ViewLossWeights(NamedTuple):
    """The fields of `LossWeights` that have the same names."""

    covering: float | tf.Tensor
    suppress: float | tf.Tensor
    confirm: float | tf.Tensor


class ViewLoss:
    """The terms against a defense with views. What is constant is computed before the PGD loop."""

    def __init__(
        self,
        detector: CertifiableDetector,
        initial_images: tf.Tensor,
        ground_truth: GroundTruth,
        patch_mask: tf.Tensor,
        weights: ViewLossWeights,
    ) -> None:
        self._detector, self._ground_truth = detector, ground_truth
        self._patch_mask, self._weights = patch_mask, weights

        def detect_true_candidates() -> Detections:
            candidates = detector.detect_candidates(
                tf.ensure_shape(initial_images, [None, *detector.image_size, 3])
            )
            candidates = detector.list_candidates(candidates, list_class_indices(detector))
            return select_true_candidates(candidates, ground_truth, detector.get_min_score())

        def create_padding() -> Detections:
            xyxy, labels = (tf.expand_dims(field, 2) for field in ground_truth[:2])
            return Detections(xyxy, labels, tf.zeros(tf.shape(labels)))

        is_suppressing = tf.reduce_any(weights.suppress != 0)
        self._true_candidates = tf.cond(is_suppressing, detect_true_candidates, create_padding)
        is_own = tf.reduce_any(self._find_own_patch_views(detector), [0, 2])
        is_preferred = is_own & tf.reduce_any(weights.covering != 0)
        is_reachable = find_reachable_views(detector.rectangles, patch_mask)
        self._priorities = 2 * tf.cast(is_reachable, tf.float32) + tf.cast(is_preferred, tf.float32)

    def _find_own_patch_views(self, detector: CertifiableDetector) -> tf.Tensor:
        return find_own_patch_views(detector.rectangles, self._patch_mask, self._ground_truth)

    def sample_views(self, count: int | None, pixels: tf.Tensor) -> CertifiableDetector:
        """Sample among the views that the loss has a gradient through. `None` keeps all."""
        if count is None:
            return self._detector
        # Each step changes the pixels, so their sum is a stateless seed for that step.
        checksum = tf.reduce_sum(tf.cast(255 * pixels, tf.int32))
        return self._detector.sample_views(count, tf.stack([checksum, 0]), self._priorities)

    def compute_terms(
        self, detector: CertifiableDetector, predictions: RawPredictions
    ) -> tf.Tensor:
        """Return the weighted sum [B], for the `predictions` of a result of `sample_views`."""
        truth, weights = self._ground_truth, self._weights
        log_scores = predictions.log_scores[..., : tf.shape(truth.labels)[1]]
        arguments = predictions._replace(log_scores=log_scores), truth
        loss = tf.zeros(tf.shape(truth.labels)[:1])
        loss += compute_weighted_term(
            weights.suppress,
            lambda: compute_suppression_loss(detector, *arguments, self._true_candidates),
            loss,
        )
        if detector.rectangles.shape[0]:
            loss += compute_weighted_term(
                weights.covering,
                lambda: compute_covering_view_loss(
                    *arguments, self._find_own_patch_views(detector)
                ),
                loss,
            )
            loss += compute_weighted_term(
                weights.confirm,
                lambda: compute_confirmation_loss(detector.rectangles, *arguments),
                loss,
            )
        return loss


def find_own_patch_views(
    rectangles: np.ndarray, patch_mask: tf.Tensor, ground_truth: GroundTruth
) -> tf.Tensor:
    """Return [B, V, M] bool: the view erases most of the patch on the object."""
    outer = tf.concat([[(-np.inf, -np.inf, np.inf, np.inf)], tf.cast(rectangles, tf.float32)], 0)
    low = tf.maximum(ground_truth.xyxy[:, None, :, :2], outer[:, None, :2])  # [B, 1 + V, M, 2]
    high = tf.minimum(ground_truth.xyxy[:, None, :, 2:], outer[:, None, 2:])
    columns, rows = (
        tf.cast((centers >= low[..., axis, None]) & (centers < high[..., axis, None]), tf.float32)
        for axis in (0, 1)
        for centers in [tf.range(patch_mask.shape[2 - axis], dtype=tf.float32) + 0.5]
    )
    mask = tf.cast(patch_mask[..., 0], tf.float32)
    counts = tf.reduce_sum(tf.einsum("bvmh,bhw->bvmw", rows, mask) * columns, -1)
    return counts[:, 1:] > MIN_ERASED_FRACTION * counts[:, :1]


def find_reachable_views(rectangles: np.ndarray, patch_mask: tf.Tensor) -> tf.Tensor:
    """Return [V] bool: the view shows a pixel of a patch in some image, so it has a gradient."""
    is_erased = rasterize_boxes(rectangles[:, None], patch_mask.shape[1:3])
    return tf.reduce_any(tf.reduce_any(patch_mask, 0) & ~is_erased, [1, 2, 3])


def compute_covering_view_loss(
    predictions: RawPredictions, ground_truth: GroundTruth, is_own_patch_view: tf.Tensor
) -> tf.Tensor:
    """Hide each object in the views that erase its patch, which the other patches can reach."""
    is_selected = tf.pad(is_own_patch_view, [[0, 0], [1, 0], [0, 0]])
    repeats = tf.shape(predictions.xyxy)[1] // tf.shape(is_selected)[1]
    log_scores = tf.where(
        tf.repeat(is_selected, repeats, 1), predictions.log_scores, MASKED_LOG_SCORE
    )
    return compute_disappearance_loss(predictions._replace(log_scores=log_scores), ground_truth)


def select_true_candidates(
    candidates: Detections, ground_truth: GroundTruth, min_score: float
) -> Detections:
    """Return each object's best matching `candidates` [B, C] as [B, M, K], padded with score 0."""
    is_match = (
        (compute_pairwise_iou(ground_truth.xyxy, candidates.xyxy) >= MATCH_IOU)
        & (ground_truth.labels[:, :, None] == candidates.labels[:, None])
        & (candidates.scores[:, None] >= min_score)
    )
    scores, indices = tf.math.top_k(
        tf.where(is_match, candidates.scores[:, None], 0.0),
        tf.minimum(MAX_TRUE_CANDIDATES, tf.shape(is_match)[2]),
    )
    xyxy, labels = (tf.gather(field, indices, batch_dims=1) for field in candidates[:2])
    return Detections(xyxy, labels, scores)


def compute_suppression_loss(
    detector: CertifiableDetector,
    predictions: RawPredictions,
    ground_truth: GroundTruth,
    true_candidates: Detections,
) -> tf.Tensor:
    """Replace the right boxes of the image and of each view with wrong ones.

    A wrong box must be near enough to replace `true_candidates` in the merge. A view's must also
    have its center erased, so that the views confirm it.
    """
    xyxy, log_scores = _split_views(predictions, detector.rectangles)  # [B, 1 + V, N, 4 or M]
    iou = compute_iou(xyxy[..., None, :], ground_truth.xyxy[:, None, None])
    right_log_scores = tf.where(iou >= MATCH_IOU, log_scores, MASKED_LOG_SCORE)
    right_box_costs = tf.nn.softplus(tf.reduce_logsumexp(right_log_scores, 2) - tf.math.log(0.1))

    is_allowed = tf.pad(
        is_center_erased(xyxy[:, 1:], detector.rectangles),
        [[0, 0], [1, 0], [0, 0]],
        constant_values=True,
    )
    # The image's box needs only some score, so the rest of the patch's capacity goes to geometry.
    target_scores = tf.constant([0.5] + [0.95] * detector.rectangles.shape[0])[:, None, None]
    box_costs = tf.nn.relu(tf.math.log(target_scores) - log_scores)
    box_costs += GEOMETRY_WEIGHT * tf.nn.relu(iou - MATCH_IOU + IOU_MARGIN)
    box_costs = tf.where(is_allowed[..., None], box_costs, -MASKED_LOG_SCORE)
    candidate_xyxy, _, candidate_scores = (field[:, None, None] for field in true_candidates)
    margins = detector.compute_replacement_margin(
        xyxy[..., None, None, :], candidate_xyxy, candidate_scores
    )  # [B, 1 + V, N, M, K]
    pair_costs = box_costs[..., None] + GEOMETRY_WEIGHT * tf.nn.relu(IOU_MARGIN - margins)
    wrong_box_costs = tf.minimum(-tf.reduce_logsumexp(-pair_costs, 2), MAX_WRONG_BOX_COST)
    is_candidate = tf.cast(true_candidates.scores > 0, tf.float32)[:, None]
    weights = is_candidate / tf.maximum(tf.reduce_sum(is_candidate, -1, keepdims=True), 1)
    costs = tf.reduce_sum(weights * wrong_box_costs, -1) + right_box_costs  # [B, 1 + V, M]
    costs = costs[:, 0] + tf.reduce_sum(costs[:, 1:], 1) / max(detector.rectangles.shape[0], 1)
    return tf.reduce_sum(tf.where(ground_truth.valid, costs, 0.0), -1)


def compute_confirmation_loss(
    rectangles: np.ndarray, predictions: RawPredictions, ground_truth: GroundTruth
) -> tf.Tensor:
    """Make each view give false boxes whose centers it erases, so that they rank first."""
    xyxy, log_scores = (x[:, 1:] for x in _split_views(predictions, rectangles))
    iou = compute_iou(xyxy[..., None, :], ground_truth.xyxy[:, None, None])
    is_true = tf.reduce_any((iou > MATCH_IOU - IOU_MARGIN) & ground_truth.valid[:, None, None], -1)
    is_counted = is_center_erased(xyxy, rectangles) & ~is_true
    log_totals = tf.reduce_logsumexp(
        tf.where(is_counted[..., None], log_scores, MASKED_LOG_SCORE), 2
    )
    gains = tf.reduce_mean(tf.maximum(log_totals, 2 * LOG_SCORE_FLOOR), 1)
    return -tf.reduce_sum(tf.where(ground_truth.valid, gains, 0.0), -1)


def _split_views(predictions: RawPredictions, rectangles: np.ndarray) -> list[tf.Tensor]:
    """Reshape each field to [B, 1 + V, N, 4 or M]."""
    return [
        tf.reshape(x, [tf.shape(x)[0], 1 + rectangles.shape[0], -1, tf.shape(x)[2]])
        for x in predictions
    ]
