"""The loss that a sensor attack minimizes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from advdet.attacks.losses import (
    compute_disappearance_loss,
    compute_fabrication_score,
    compute_weighted_term,
)
from advdet.attacks.pgd import compile_with_input_gradient
from advdet.structures.boxes import GroundTruth
from fusion_tf.models.base import FusionDetector


def compute_attack_loss(
    model: FusionDetector, inputs: Any, ground_truth: GroundTruth, objective: str | tf.Tensor
) -> tf.Tensor:
    """Return each frame's loss [B].

    Args:
        model: The attacked model.
        inputs: From `model.build_inputs`.
        ground_truth: The objects.
        objective: A name in `model.objectives`, or each frame's index [B] into it.
    """
    predictions, terms = model.compute_losses(inputs, ground_truth)
    loss_fns = {
        "box": lambda: -terms["box"],
        "loss": lambda: -sum(terms.values()),
        "hide": lambda: compute_disappearance_loss(predictions, ground_truth),
        "invent": lambda: -compute_fabrication_score(predictions, ground_truth),
        **model.build_merge_loss_fns(predictions, ground_truth),
    }
    if isinstance(objective, str):
        return loss_fns[objective]()
    weights = tf.unstack(tf.one_hot(objective, len(model.objectives)), len(model.objectives), 1)
    return sum(
        compute_weighted_term(weight, loss_fns[name], weight)
        for name, weight in zip(model.objectives, weights, strict=True)
    )


def build_attack_loss_fn(
    model: FusionDetector, ground_truth: GroundTruth, objective: str | tf.Tensor
) -> Callable[[Any], tf.Tensor]:
    """Return `compute_attack_loss` as a function of `inputs`, compiled on an accelerator."""

    def compute_loss(inputs: Any) -> tf.Tensor:
        return compute_attack_loss(model, inputs, ground_truth, objective)

    return compile_with_input_gradient(compute_loss) if model.allow_xla else compute_loss
