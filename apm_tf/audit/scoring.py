"""The strength of an attack on one image. AP has no value for one image."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.data.batching import ImageBatch
from advdet.evaluation.matching import MatchResult, match_detections
from advdet.evaluation.worst_case import ScoredAttackResult
from advdet.structures.boxes import Detections

# The other images are assumed to add this many false positives above a score s, times -ln(s).
FALSE_POSITIVE_PRIOR = 4.0
FALSE_POSITIVE_WEIGHT = 0.02  # of an image's false positives, for their effect on other images


class MatchedImages(NamedTuple):
    images: tf.Tensor  # [1, H, W, 3]
    matches: MatchResult


type ScoredImage = ScoredAttackResult[MatchedImages]


def estimate_ap_contribution(true_scores: np.ndarray, false_scores: np.ndarray) -> float:
    """Estimate what one image adds to AP50 times the object count. Lower is a stronger attack.

    AP is the mean precision at the true positives, so each adds 1 / (1 + the false positives that
    outrank it). The count is smooth, so that an attack's progress shows before any rank changes.

    Args:
        true_scores: [T] in (0, 1], of the true positives.
        false_scores: [F] in (0, 1], of the false positives.
    """
    true_odds, false_odds = (s / (1 + 1e-6 - s) for s in (true_scores[:, None], false_scores))
    outranking_count = (false_odds / (false_odds + true_odds)).sum(1)
    precisions = 1 / (1 + outranking_count - FALSE_POSITIVE_PRIOR * np.log(true_scores))
    return float(precisions.sum() - FALSE_POSITIVE_WEIGHT * np.log1p(np.square(false_scores).sum()))


def score_detections(
    name: str, images: tf.Tensor, detections: Detections, batch: ImageBatch
) -> ScoredImage:
    """Score the `detections` in `images`, a variant of a batch of one."""
    matches = match_detections(detections, batch.ground_truth)
    score = estimate_ap_contribution(
        matches.object_scores[matches.object_scores > 0],
        np.asarray(detections.scores, float)[matches.is_false_positive],
    )
    return ScoredAttackResult(
        np.array([name]), np.array([score]), detections, MatchedImages(images, matches)
    )


def has_true_positive(result: ScoredImage) -> bool:
    return bool(result.payload.matches.object_scores.any())


def detects_any_object_of(result: ScoredImage, reference: ScoredImage) -> bool:
    """Return whether an object is detected in both."""
    scores = result.payload.matches.object_scores * reference.payload.matches.object_scores
    return bool(scores.any())
