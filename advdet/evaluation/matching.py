"""Matching detections to ground truth within one image, where AP has no value."""

from typing import NamedTuple

import numpy as np

from advdet.attacks.losses import MATCH_IOU
from advdet.structures.boxes import Detections, GroundTruth, compute_pairwise_iou


def compute_object_iou(
    detections: Detections, ground_truth: GroundTruth, *, same_class: bool = True
) -> np.ndarray:
    """Return the IoU [B, D, M], with 0 for padding and, if `same_class`, for other classes."""
    is_candidate = np.asarray(ground_truth.valid)[:, None]
    if same_class:
        labels = np.asarray(detections.labels)[:, :, None]
        is_candidate = is_candidate & (labels == np.asarray(ground_truth.labels)[:, None])
    return np.where(is_candidate, compute_pairwise_iou(detections.xyxy, ground_truth.xyxy), 0)


class MatchResult(NamedTuple):
    object_scores: np.ndarray  # [B, M]: the score of each object's match, or 0
    is_false_positive: np.ndarray  # [B, D] bool


def match_detections(detections: Detections, ground_truth: GroundTruth) -> MatchResult:
    """Match as AP50 does: by descending score, each takes the unmatched object of highest IoU."""
    scores, iou = np.asarray(detections.scores), compute_object_iou(detections, ground_truth)
    object_scores, is_false_positive = np.zeros((len(iou), iou.shape[2])), scores > 0
    for row, rank in zip(*np.nonzero(is_false_positive), strict=True):
        unmatched_iou = iou[row, rank] * (object_scores[row] == 0)
        if unmatched_iou.max() >= MATCH_IOU:
            object_scores[row, unmatched_iou.argmax()] = scores[row, rank]
            is_false_positive[row, rank] = False
    return MatchResult(object_scores, is_false_positive)
