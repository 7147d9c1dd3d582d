"""An attack's goal: hiding objects, inventing them, or changing their class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from advdet.data.class_names import match_classes
from advdet.errors import UserError
from advdet.structures.boxes import GroundTruth

# The values of `LossWeights.hide`, `.invent` and `.relabel`.
GOAL_WEIGHTS = {
    "hide": (1.0, 0.0, 0.0),
    "invent": (0.0, 1.0, 0.0),
    "both": (1.0, 1.0, 0.0),
    "relabel": (0.0, 0.0, 1.0),
}


class AttackGoal(NamedTuple):
    """A goal with class names, as typed."""

    kind: str = "hide"
    classes: tuple[str, ...] = ()  # of the objects to hide, invent or relabel; by default all
    to: tuple[str, ...] = ()  # what they are relabeled as; by default any other class

    def resolve_classes(self, class_names: Sequence[str]) -> ResolvedAttackGoal:
        """Convert the names to indices into a detector's `class_names`.

        Raises:
            UserError: The detector lacks a named class, or has no other class to relabel as.
        """

        def find_indices(names: tuple[str, ...]) -> tuple[int, ...]:
            mapping = match_classes(names, class_names)
            for index, name in enumerate(names):
                if index not in mapping:
                    raise UserError(
                        f"An attack names the class '{name}', which the detector lacks; "
                        f"it has {', '.join(class_names)}."
                    )
            return tuple(sorted(set(mapping.values())))

        sources = find_indices(self.classes)
        if self.kind != "relabel":
            return ResolvedAttackGoal(self.kind, sources, () if self.kind == "hide" else sources)
        if len(class_names) < 2:
            raise UserError("goal=relabel needs a detector with two classes or more.")
        return ResolvedAttackGoal(self.kind, sources, find_indices(self.to or tuple(class_names)))


@dataclass(frozen=True)
class ResolvedAttackGoal:
    """A goal with a detector's class indices."""

    kind: str
    source_classes: tuple[int, ...]  # empty stands for all
    target_classes: tuple[int, ...]  # the classes to invent, or to relabel as

    def select_objects(self, ground_truth: GroundTruth) -> GroundTruth:
        """Return the objects that the attack is about, which stay first in each image."""
        if not self.source_classes and self.kind != "relabel":
            return ground_truth
        labels, valid = tf.convert_to_tensor(ground_truth.labels)[..., None], ground_truth.valid
        if self.source_classes:
            valid = tf.reduce_any(labels == self.source_classes, -1) & valid
        if self.kind == "relabel":
            valid = tf.reduce_any(labels != self.target_classes, -1) & valid
        order = tf.argsort(tf.cast(~valid, tf.int32), stable=True)
        columns = ground_truth._replace(valid=valid)
        return GroundTruth(*(tf.gather(column, order, batch_dims=1) for column in columns))
