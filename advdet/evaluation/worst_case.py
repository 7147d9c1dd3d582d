"""The worst case over several attacks: for each image, and then for the dataset."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.evaluation.prediction_log import ImageResult, PredictionLog
from advdet.structures.boxes import Detections

type Variant = tuple[str, str]  # the group and name under which an attack logged detections


class ScoredAttackResult[PayloadT](NamedTuple):
    """One attack's effect on a batch. The first axis of every array is the image."""

    names: np.ndarray  # [B] str: the attack
    detection_scores: np.ndarray  # [B]: how well the detector did; lower is a stronger attack
    detections: Detections
    payload: PayloadT  # any nest of arrays, such as the perturbed inputs


def select_worst[PayloadT](
    results: Iterable[ScoredAttackResult[PayloadT]],
) -> ScoredAttackResult[PayloadT]:
    """Return each image's result with the lowest detection score. The earliest wins a tie."""

    def select_lower(
        current: ScoredAttackResult[PayloadT], candidate: ScoredAttackResult[PayloadT]
    ) -> ScoredAttackResult[PayloadT]:
        is_lower = candidate.detection_scores < current.detection_scores
        if is_lower.all() or not is_lower.any():
            return candidate if is_lower.any() else current
        return tf.nest.map_structure(
            lambda old, new: np.where(is_lower, np.transpose(new), np.transpose(old)).T,
            current,
            candidate,
        )

    return reduce(select_lower, results)


@dataclass(frozen=True)
class VariantRule:
    """How a worst-case attack's record is kept at or below each of its own attacks.

    AP ranks detections across images, so the lowest detection score in each image need not give
    the lowest AP.

    Attributes:
        compute_score: AP or AP50 of a log, or `None` if it has no object.
        groups: The logged groups of variants to score.
        is_reportable: False for a variant that is outside the threat model.
    """

    compute_score: Callable[[Iterable[ImageResult]], float | None]
    groups: Collection[str]
    is_reportable: Callable[[Variant], bool] = lambda _: True

    def score_variants(self, log: PredictionLog) -> dict[Variant, float]:
        """Return the score of each logged variant, in the order of logging."""
        variants = dict.fromkeys(
            (group, name)
            for result in log
            for group in self.groups
            for name in result["notes"].get(group, ())
        )
        return {v: self.compute_score(log.select_variant(v)) or 0.0 for v in variants}

    def find_lowest_variant(
        self, log: PredictionLog, scores: dict[Variant, float]
    ) -> Variant | None:
        """Return the variant with the lowest score, if that is below the score of `log`."""
        reportable = ((score, v) for v, score in scores.items() if self.is_reportable(v))
        score, variant = min(reportable, default=(np.inf, None))
        return variant if score < (self.compute_score(log) or 0.0) else None
