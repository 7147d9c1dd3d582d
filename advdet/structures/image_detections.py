"""One image's detections, as Python callers get them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from advdet.structures.boxes import Detections


def convert_to_image_coordinates(
    xyxy: np.ndarray, valid_region: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Convert boxes from network input pixels to an image's own pixels, clipped to it.

    Args:
        xyxy: Boxes [N, 4].
        valid_region: The xyxy [4] of the image inside the network input.
        size: The image's (width, height).
    """
    corner, region_size = valid_region[:2], valid_region[2:] - valid_region[:2]
    fractions = (xyxy - np.tile(corner, 2)) / np.tile(region_size, 2)
    return np.clip(fractions, 0, 1) * (size * 2)


class Found(NamedTuple):
    """One image's detections, by descending score.

    Attributes:
        boxes: [N, 4] left, top, right and bottom, in the image's pixels.
        scores: [N] in 0..1.
        labels: [N] indices into the detector's class names.
        names: [N] class names.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    names: list[str]

    @staticmethod
    def from_arrays(
        boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
    ) -> Found:
        return Found(boxes, scores, labels, [class_names[label] for label in labels])

    @staticmethod
    def from_detections(
        detections: Detections,
        valid_region: np.ndarray,
        size: tuple[int, int],
        class_names: Sequence[str],
        min_score: float,
        row: int = 0,
    ) -> Found:
        """Convert one `row` of a batch, where an image of `size` (w, h) fills `valid_region`."""
        xyxy, labels, scores = (np.asarray(column)[row] for column in detections)
        keep = (scores >= min_score) & (scores > 0)
        boxes = convert_to_image_coordinates(xyxy[keep], valid_region, size)
        return Found.from_arrays(boxes, scores[keep], labels[keep], class_names)
