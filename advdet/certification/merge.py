"""The merge of the views' boxes into a detector's output, and the IoU that it guarantees."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from advdet.certification.confirmation import compute_confirmations, is_center_erased
from advdet.detectors.postprocessing import sort_detections
from advdet.structures.boxes import Detections, compute_ioa, compute_pairwise_iou, compute_sizes
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD

MAX_ADDED_SCORE = 0.5  # in the merge's output, before any ranking by confirmation
# How far a box may be from the candidate that it replaces, by the candidate's score: it may lack a
# fraction of the candidate's area, or add a multiple of that area. A larger box is tolerated more,
# since it lowers the IoU with the object less. A confident candidate is well localized.
TOLERANCE_SCORES, MAX_SHRINKAGES, MAX_GROWTHS = (0.75, 0.95), (0.45, 0.28), (1.6, 0.4)
PRIORITY_SCORE_WEIGHT = 0.25  # of a candidate's own score, beside its confirmation
REFINED_IOU = 0.9
_ROUND_COUNT = 3


def compute_tolerances(scores: tf.Tensor | np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the largest shrinkage and the largest growth [...] for candidates with `scores`."""
    low, high = TOLERANCE_SCORES
    weights = tf.clip_by_value((tf.cast(scores, tf.float32) - low) / (high - low), 0.0, 1.0)
    shrinkage, growth = (a + (b - a) * weights for a, b in (MAX_SHRINKAGES, MAX_GROWTHS))
    return shrinkage, growth


def compute_replacement_margin(
    xyxy: tf.Tensor, candidate_xyxy: tf.Tensor, candidate_scores: tf.Tensor
) -> tf.Tensor:
    """Return 1 - shrinkage / its limit - growth / its limit, with broadcasting.

    A box may replace a candidate where that is 0 or more.
    """
    box_area, candidate_area = (
        sizes[..., 0] * sizes[..., 1] for sizes in map(compute_sizes, (xyxy, candidate_xyxy))
    )
    kept_fraction = compute_ioa(candidate_xyxy, xyxy)
    growth = tf.abs(box_area) / tf.maximum(candidate_area, 1e-9) - kept_fraction
    max_shrinkage, max_growth = compute_tolerances(candidate_scores)
    return 1 - (1 - kept_fraction) / max_shrinkage - growth / max_growth


def _find_replacements(boxes: Detections, candidates: Detections) -> tf.Tensor:
    """Return [B, D, C] as 0 or 1: whether the box may replace the candidate."""
    margins = compute_replacement_margin(
        boxes.xyxy[:, :, None], candidates.xyxy[:, None], candidates.scores[:, None]
    )
    is_same_class = boxes.labels[:, :, None] == candidates.labels[:, None]
    return tf.cast((margins >= 0) & is_same_class, tf.float32)


def refine_detections(
    detections: Detections, candidates: Detections, priorities: tf.Tensor
) -> Detections:
    """Move each detection toward its target, until their IoU is about `REFINED_IOU`.

    The target is the candidate of the highest priority that the detection may replace. In a crowd
    one candidate may span several objects, so only the detection that overlaps it most is moved.

    Args:
        detections: [B, D]. Those below `DEFAULT_SCORE_THRESHOLD` replace nothing, and stay.
        candidates: [B, C].
        priorities: [B, C]. A candidate with 0 is no target.
    """
    is_confident = tf.cast(detections.scores >= DEFAULT_SCORE_THRESHOLD, tf.float32)
    replacements = _find_replacements(detections, candidates) * is_confident[..., None]
    iou = compute_pairwise_iou(detections.xyxy, candidates.xyxy) * replacements
    keys = replacements * priorities[:, None]
    is_target = (keys > 0) & (keys >= tf.reduce_max(keys, 2, keepdims=True))
    is_closest = iou >= tf.reduce_max(iou, 1, keepdims=True)
    fractions = tf.nn.relu(1 - (1 - REFINED_IOU) / tf.maximum(1 - iou, 1e-6))
    weights = tf.cast(is_target & is_closest, tf.float32)
    weights *= fractions / tf.maximum(tf.reduce_sum(weights, 2, keepdims=True), 1)  # ties share
    own_weights = 1 - tf.reduce_sum(weights, 2, keepdims=True)
    return detections._replace(xyxy=own_weights * detections.xyxy + weights @ candidates.xyxy)


@dataclass(frozen=True)
class MergeRule:
    """Adds each candidate, unless the output has a box that is nearly the same.

    The invariant: for each candidate with at least `min_score`, the output has a box of its class
    with at least `DEFAULT_SCORE_THRESHOLD`, which is within the candidate's tolerance. That
    tolerance depends on the candidate alone, so the invariant holds whatever the other inputs are.

    Attributes:
        min_score: In (0, 1). Calibration raises it until few false positives are added.
        off_center_penalty: Lowers the score of a box whose center its view does not erase. Such
            a view cannot cover a centered patch, so the box is more often false than useful.
    """

    min_score: float
    off_center_penalty: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.min_score < 1:
            raise ValueError(f"min_score must be in (0, 1), received {self.min_score}")
        if not 0 <= self.off_center_penalty <= 1:
            raise ValueError(
                f"off_center_penalty must be in [0, 1], received {self.off_center_penalty}"
            )

    def rescore_boxes(self, boxes: Detections, rectangles: np.ndarray) -> Detections:
        """Apply the penalty to the boxes [B, V, M] of views that erase `rectangles` [V, 4]."""
        is_off_center = tf.cast(~is_center_erased(boxes.xyxy, rectangles), tf.float32)
        return boxes._replace(
            scores=tf.nn.relu(boxes.scores - self.off_center_penalty * is_off_center)
        )

    def merge_views(
        self, detections: Detections, candidates: Detections, rectangles: np.ndarray
    ) -> Detections:
        """Merge `candidates` [B, V M] of views that erase `rectangles`, by their confirmation.

        Both steps keep a wrong box from replacing a right candidate: each detection first moves
        toward the candidate that it replaces, and better confirmed candidates are added first.
        """
        priorities = compute_confirmations(candidates, candidates, rectangles)
        priorities += PRIORITY_SCORE_WEIGHT * candidates.scores
        priorities *= tf.cast(candidates.scores >= self.min_score, tf.float32)
        return self.merge(
            refine_detections(detections, candidates, priorities), candidates, priorities
        )

    def merge(
        self, detections: Detections, candidates: Detections, priorities: tf.Tensor | None = None
    ) -> Detections:
        """Return [B, D + C] rows by descending score, where unused rows have the score 0.

        Args:
            detections: [B, D] of the unchanged image. All are kept, with their scores.
            candidates: [B, C] of all views, in any order. No limit applies to how many are added,
                since an attacker could fill any limit.
            priorities: [B, C]: a candidate may replace those of a lower one. Default: the scores.
        """
        candidates = sort_detections(candidates, priorities)

        def find_unsuppressed(is_suppressor: tf.Tensor, overlaps: tf.Tensor) -> tf.Tensor:
            counts = tf.matmul(tf.cast(is_suppressor, tf.float32)[:, None], overlaps)
            return counts[:, 0] < 0.5

        is_kept = (candidates.scores >= self.min_score) & find_unsuppressed(
            detections.scores >= DEFAULT_SCORE_THRESHOLD, _find_replacements(detections, candidates)
        )
        ranks = tf.range(tf.shape(candidates.scores)[1])
        overlaps = _find_replacements(candidates, candidates) * tf.cast(
            ranks[:, None] < ranks, tf.float32
        )
        # Greedy NMS in parallel rounds. A candidate that no kept one suppresses is final, and only
        # final ones suppress. After the last round a few duplicates may remain, which is safe.
        for _ in range(_ROUND_COUNT):
            is_final = is_kept & find_unsuppressed(is_kept, overlaps)
            is_kept &= find_unsuppressed(is_final, overlaps)
        slope = (MAX_ADDED_SCORE - DEFAULT_SCORE_THRESHOLD) / (1 - self.min_score)
        scores = DEFAULT_SCORE_THRESHOLD + slope * tf.nn.relu(candidates.scores - self.min_score)
        added = candidates._replace(scores=scores * tf.cast(is_kept, tf.float32))
        return sort_detections(
            Detections(*(tf.concat(f, 1) for f in zip(detections, added, strict=True)))
        )


def compute_overlap_areas(
    boxes: np.ndarray, objects: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the areas of `boxes`, of `objects` and of their intersections, with broadcasting."""
    inner = np.minimum(boxes[..., 2:], objects[..., 2:]) - np.maximum(
        boxes[..., :2], objects[..., :2]
    )
    box_area, object_area, intersection = (
        np.maximum(size, 0).prod(-1, dtype=float)
        for size in (boxes[..., 2:] - boxes[..., :2], objects[..., 2:] - objects[..., :2], inner)
    )
    return box_area, object_area, intersection


def compute_iou_lower_bound(
    boxes: np.ndarray, scores: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """Return the least IoU with an object of any region that may replace a candidate.

    The worst region holds all of the candidate that is outside the object. It either shrinks within
    the candidate, or grows outside both. docs/certified.md has the proof.

    Args:
        boxes: The candidates, as xyxy [..., 4].
        scores: Their scores [...].
        objects: xyxy [..., 4], broadcast against `boxes`.
    """
    max_shrinkage, max_growth = map(np.asarray, compute_tolerances(scores))
    box_area, object_area, intersection = compute_overlap_areas(boxes, objects)
    union = np.maximum(box_area + object_area - intersection, 1e-9)
    shrunk = np.maximum(intersection - max_shrinkage * box_area, 0) / union
    grown = intersection / (union + max_growth * box_area)
    return np.minimum(shrunk, grown)
