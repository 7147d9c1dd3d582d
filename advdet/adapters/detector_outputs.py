"""The arguments and outputs of a user's detector, whichever sensors it reads.

`subject` starts each error message, such as "The detector".
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from advdet.attacks.losses import apply_logit_gradient
from advdet.detectors.base import MAX_IMAGE_SIDE
from advdet.errors import UserError
from advdet.structures.boxes import RawPredictions

OUTPUT_NAMES = ("boxes", "scores")
SCORE_EPSILON = 1e-30  # keeps the logarithm of a zero score finite
MAX_NORMALIZED_COORDINATE = 2.0  # boxes whose coordinates all stay below this are not in pixels


def parse_class_names(class_names: Sequence[str]) -> tuple[str, ...]:
    """Return `class_names` as a tuple, or raise `UserError` if it is a string or is empty."""
    if isinstance(class_names, str) or not len(class_names):
        raise UserError(
            "class_names must be a list of names, in the order of the labels; "
            f"received {class_names!r}."
        )
    return tuple(map(str, class_names))


def parse_image_size(image_size: int | tuple[int, int]) -> tuple[int, int]:
    """Return the (height, width) of a side length or a pair, or raise `UserError`."""
    sides = np.ravel(image_size).tolist()
    if len(sides) not in (1, 2) or not all(side in range(1, MAX_IMAGE_SIDE + 1) for side in sides):
        raise UserError(
            f"image_size must be a side length or (height, width), from 1 to {MAX_IMAGE_SIDE}; "
            f"received {image_size!r}."
        )
    return int(sides[0]), int(sides[-1])


def check_finite_outputs(subject: str, xyxy: np.ndarray, scores: np.ndarray) -> None:
    """Raise `UserError` if a box or a score is NaN or infinite."""
    for name, array in zip(OUTPUT_NAMES, (xyxy, scores), strict=True):
        if not np.isfinite(array).all():
            raise UserError(f"{subject}'s {name} contain NaN or infinity.")


def check_output_values(subject: str, xyxy: np.ndarray, scores: np.ndarray) -> None:
    """Reject the format errors that would otherwise look like an inaccurate detector."""
    check_finite_outputs(subject, xyxy, scores)
    if scores.size and not 0 <= scores.min() <= scores.max() <= 1:
        raise UserError(
            f"{subject}'s scores range from {scores.min():.3g} to {scores.max():.3g}; "
            "return probabilities, such as the sigmoid of its logits."
        )
    if xyxy.size and 0 < np.abs(xyxy).max() <= MAX_NORMALIZED_COORDINATE:
        raise UserError(
            f"{subject}'s boxes are fractions; multiply them by the image's width and height."
        )
    if xyxy.size and (xyxy[..., 2:] < xyxy[..., :2] - 1).any(-1).mean() > 0.25:
        raise UserError(f"{subject}'s boxes are inverted; return left, top, right and bottom.")


def convert_outputs(
    subject: str, outputs: Sequence[tf.Tensor], batch_size: int | None, class_count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the boxes [B, N, 4] and the scores [B, N, `class_count`] as float32.

    Raises:
        UserError: An output has another shape.
    """
    # Every op that this traces is part of stored fingerprints.
    xyxy, scores = (tf.cast(output, tf.float32) for output in outputs)
    for name, tensor, shape in (
        ("boxes", xyxy, [batch_size, None, 4]),
        ("scores", scores, [*xyxy.shape[:2], class_count]),
    ):
        if not tensor.shape.is_compatible_with(shape):
            expected = f"[images, candidates, {shape[-1]}]"
            raise UserError(f"{subject}'s {name} have shape {tensor.shape}, not {expected}.")
    return tf.ensure_shape(xyxy, [None, None, 4]), tf.ensure_shape(scores, [None] * 3)


def select_class_scores(xyxy: tf.Tensor, scores: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
    """Convert the results of `convert_outputs` to predictions for the class indices [B, K]."""
    class_scores = tf.gather(scores, classes, axis=2, batch_dims=1)
    return RawPredictions(xyxy, apply_logit_gradient(tf.math.log(class_scores + SCORE_EPSILON)))
