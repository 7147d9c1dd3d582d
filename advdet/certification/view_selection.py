"""Chooses the views that cover a threat's patches and leave the most of each object visible."""

from typing import NamedTuple

import numpy as np

from advdet.certification.views import ViewSet

GRID_SIZE = 40  # a rectangle's edges are multiples of 1 / GRID_SIZE of the input
# An object's utility rises linearly from 0 to 1 between these visible fractions of its area.
MIN_VISIBLE_FRACTION, SUFFICIENT_VISIBLE_FRACTION = 0.2, 0.8
_SWEEP_COUNT = 3
_MIN_MARGIN = 6  # grid cells; a thinner strip of the image shows little, and may hold a patch
_EDGES = np.r_[0, _MIN_MARGIN : GRID_SIZE - _MIN_MARGIN + 1, GRID_SIZE] / GRID_SIZE
_INTERVALS = _EDGES[np.transpose(np.triu_indices(len(_EDGES), 1))]  # [I, 2]: start, end
_FULL_INTERVAL = len(_EDGES) - 2  # the index of (0, 1)


class CoverageSamples(NamedTuple):
    """S attacked objects, with boxes as xyxy in fractions of the network input."""

    objects: np.ndarray  # [S, 4]
    patch_extents: np.ndarray  # [S, 4]: encloses every patch of the object's image
    weights: np.ndarray  # [S]


def select_views(samples: CoverageSamples, view_count: int) -> ViewSet:
    """Maximize the weighted sum over objects of the utility in their best covering view.

    The first sweep adds views greedily. Each later one reoptimizes every view, given the others.
    """
    covers, overlaps = zip(*(_compare_intervals(samples, axis) for axis in (0, 1)), strict=True)
    utilities = np.zeros((view_count, len(samples.weights)), np.float32)
    chosen = np.full((view_count, 2), _FULL_INTERVAL)  # indices of the x and y intervals

    def optimize_axis(indices: np.ndarray, axis: int, baseline: np.ndarray) -> np.ndarray:
        """Set `indices[axis]` to the best interval, and return that rectangle's utilities [S]."""
        other = 1 - axis
        rows = np.flatnonzero(covers[other][indices[other]])
        visible = 1 - overlaps[axis][:, rows] * overlaps[other][indices[other], rows]
        ramp = (visible - MIN_VISIBLE_FRACTION) / (
            SUFFICIENT_VISIBLE_FRACTION - MIN_VISIBLE_FRACTION
        )
        candidates = np.clip(ramp, 0, 1) * covers[axis][:, rows]
        gains = np.maximum(candidates - baseline[rows], 0) @ samples.weights[rows]
        indices[axis] = np.argmax(gains)
        result = np.zeros_like(baseline)
        result[rows] = candidates[indices[axis]]
        return result

    for view in list(range(view_count)) * _SWEEP_COUNT:
        utilities[view] = 0
        baseline, best_total = utilities.max(0), -1.0
        # Starting from a horizontal band, a vertical band, and the current rectangle.
        for start, axes in ((None, (1, 0)), (None, (0, 1)), (chosen[view].copy(), (1, 0))):
            indices = np.full(2, _FULL_INTERVAL) if start is None else start
            _, result = (optimize_axis(indices, axis, baseline) for axis in axes)
            if (total := np.maximum(result, baseline) @ samples.weights) > best_total:
                chosen[view], utilities[view], best_total = indices, result, total
    rectangles = _INTERVALS[chosen].transpose(0, 2, 1).reshape(-1, 4)
    return ViewSet(tuple(dict.fromkeys(map(tuple, rectangles.tolist()))))


def _compare_intervals(samples: CoverageSamples, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return [I, S]: whether an interval covers the patches, and its fraction of the object."""
    start, end = _INTERVALS[:, :1], _INTERVALS[:, 1:]
    patch_start, patch_end = samples.patch_extents[:, axis::2].T
    object_start, object_end = samples.objects[:, axis::2].T
    overlap = np.maximum(np.minimum(end, object_end) - np.maximum(start, object_start), 0)
    fractions = overlap / np.maximum(object_end - object_start, 1e-6)
    return (start <= patch_start) & (end >= patch_end), fractions.astype(np.float32)
