"""COCO's AP in bootstrap samples of the images.

A sample is a weight for each image: the number of times it was drawn. The detections are sorted
once, and all samples share that order. Equal scores rank in the order of the dataset.
"""

from collections.abc import Iterable

import numpy as np

from advdet.evaluation.coco_matching import COCO_PARAMS, ClassMatches

BOOTSTRAP_SAMPLE_COUNT = 200
_CHUNK_SIZE = 4_000_000  # detections times samples, in one array of weights


def draw_image_weights(image_count: int, seed: int) -> np.ndarray:
    """Return [S, image_count] int32: how often each of the S samples holds each image."""
    rng = np.random.default_rng(seed)
    samples = rng.integers(image_count, size=(BOOTSTRAP_SAMPLE_COUNT, image_count))
    return np.array([np.bincount(sample, minlength=image_count) for sample in samples], np.int32)


def compute_weighted_aps(classes: Iterable[ClassMatches], image_weights: np.ndarray) -> np.ndarray:
    """Return [S]: each sample's mean AP over thresholds and classes, or NaN without objects."""
    ap_sums, class_counts = np.zeros((2, len(image_weights)))
    for matches in classes:
        object_counts = image_weights[:, matches.object_images].sum(1)
        class_counts += object_counts > 0
        order = np.argsort(-matches.scores, kind="stable")
        ranked = ClassMatches(matches.object_images, *(column[order] for column in matches[1:]))
        step = max(_CHUNK_SIZE // max(len(order), 1), 1)
        for start in range(0, len(image_weights), step):
            rows = slice(start, start + step)
            ap_sums[rows] += _compute_class_aps(ranked, image_weights[rows], object_counts[rows])
    return ap_sums / np.where(class_counts > 0, class_counts, np.nan)


def _compute_class_aps(
    ranked: ClassMatches, image_weights: np.ndarray, object_counts: np.ndarray
) -> np.ndarray:
    """Return [S]: one class's mean AP over the thresholds, or 0 without objects."""
    weights = image_weights.take(ranked.detection_images, 1)  # [S, D]
    detection_counts = weights.cumsum(1, dtype=np.int32)
    aps = []
    for is_true, is_false in zip(
        ranked.is_true_positive.T, ranked.is_false_positive.T, strict=True
    ):
        # Precision peaks at true positives, so only the few rows that are not false are read.
        rows = np.flatnonzero(~is_false)
        row_weights = weights[:, rows]
        true_counts = (row_weights * is_true[rows]).cumsum(1)
        false_counts = detection_counts[:, rows] - row_weights.cumsum(1)
        precision = true_counts / np.maximum(true_counts + false_counts, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        recall = true_counts / np.maximum(object_counts, 1)[:, None]
        # Each of the 101 recall points takes the envelope at the first row that reaches it.
        reached_counts = np.searchsorted(COCO_PARAMS.recThrs, recall, "right")
        point_counts = np.diff(reached_counts, axis=1, prepend=0)
        aps.append((point_counts * envelope).sum(1) / len(COCO_PARAMS.recThrs))
    return np.mean(aps, 0)
