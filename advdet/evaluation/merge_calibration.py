"""Calibration of a view ensemble, so that it adds few false positives to clean images."""

import bisect
from collections.abc import Iterable
from functools import partial

import numpy as np
import tensorflow as tf

from advdet.certification.ensemble import ViewEnsemble
from advdet.certification.merge import MergeRule
from advdet.data.batching import ImageBatch, build_batch_signature
from advdet.detectors.postprocessing import detect_objects
from advdet.evaluation.matching import match_detections
from advdet.runtime.compilation import TraceOptions, compile_function
from advdet.structures.boxes import Detections, GroundTruth
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD

# Per image. The goal on unseen images is 0.1, and a count of about ten is too noisy to aim at that.
MAX_ADDED_FALSE_POSITIVES = 0.05
_MIN_SCORES = (np.arange(5, 100) / 100).tolist()

# One batch: the detections on the unchanged images, all views' candidates, and the objects.
type CalibrationSample = tuple[Detections, Detections, GroundTruth]


def collect_calibration_samples(
    ensemble: ViewEnsemble,
    batches: Iterable[ImageBatch],
    classes: tuple[int, ...],
    options: TraceOptions,
) -> list[CalibrationSample]:
    """Run `ensemble` up to its merge. `classes` are those that the batches label."""

    def run_networks(images: tf.Tensor) -> tuple[Detections, Detections]:
        candidates = ensemble.list_candidates(ensemble.detect_candidates(images), classes)
        return detect_objects(ensemble.base, images, classes), candidates

    signature = build_batch_signature(ensemble.image_size).images
    predict = compile_function(run_networks, signature, options=options)
    samples = []
    for batch in batches:
        detections, candidates = predict(batch.images)
        samples.append((detections, candidates, batch.ground_truth))
    return samples


def calibrate_min_score(samples: list[CalibrationSample], rectangles: np.ndarray) -> float:
    """Return the lowest `MergeRule.min_score` that keeps to `MAX_ADDED_FALSE_POSITIVES`."""
    image_count = sum(len(ground_truth.valid) for *_, ground_truth in samples)
    limit = MAX_ADDED_FALSE_POSITIVES * image_count
    limit += sum(_count_false_positives(detections, truth) for detections, _, truth in samples)

    def is_within_limit(min_score: float) -> bool:
        merge = partial(MergeRule(min_score).merge_views, rectangles=rectangles)
        return sum(_count_false_positives(merge(d, c), truth) for d, c, truth in samples) <= limit

    index = bisect.bisect_left(_MIN_SCORES, True, hi=len(_MIN_SCORES) - 1, key=is_within_limit)
    return _MIN_SCORES[index]


def _count_false_positives(detections: Detections, ground_truth: GroundTruth) -> int:
    scores = np.asarray(detections.scores)
    confident = detections._replace(scores=scores * (scores >= DEFAULT_SCORE_THRESHOLD))
    return int(match_detections(confident, ground_truth).is_false_positive.sum())
