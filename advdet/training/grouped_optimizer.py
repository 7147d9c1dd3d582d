"""Updates variables of equal name and shape as one stacked variable.

Keras traces an optimizer's equations once per variable, which would dominate a step's graph.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

NO_WEIGHT_DECAY_NAMES = ["bias", "gamma"]


class StackedVariable(keras.Variable):
    """A variable [N, ...] that holds the values of N variables of equal name and shape."""


class VariableGroups:
    """Variables grouped by name and shape, in order of first occurrence.

    Attributes:
        variables: The grouped variables.
        index_groups: The indices in `variables` of each group's members.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self.variables = variables
        indices_by_key: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        for index, variable in enumerate(variables):
            indices_by_key.setdefault((variable.name, variable.shape), []).append(index)
        self.index_groups = list(indices_by_key.values())

    def stack_values(self, values: Sequence[Any]) -> list[tf.Tensor]:
        """Convert one value per variable to one tensor [N, ...] per group."""
        tensors = list(map(tf.convert_to_tensor, values))
        return [tf.stack([tensors[index] for index in indices]) for indices in self.index_groups]

    def assign_stacked(self, stacked_values: Sequence[Any]) -> None:
        """Assign one tensor [N, ...] per group to the variables."""
        for indices, stacked in zip(self.index_groups, stacked_values, strict=True):
            values = tf.unstack(tf.convert_to_tensor(stacked))
            for index, value in zip(indices, values, strict=True):
                self.variables[index].assign(value)


class SlotView(NamedTuple):
    """One variable's row of a stacked optimizer slot, which `Checkpoint` treats as a variable."""

    slot: keras.Variable
    row_index: int

    def numpy(self) -> np.ndarray:
        """Return the row's value."""
        return self.slot.value[self.row_index].numpy()

    def assign(self, value: np.ndarray) -> None:
        """Set the row's value."""
        self.slot.value[self.row_index].assign(value)


class GroupedOptimizer:
    """Runs an optimizer on one device, and assigns its results to every replica's variables.

    Args:
        variables: The variables to update.
        optimizer: An optimizer that is not built yet.
    """

    def __init__(self, variables: Sequence[keras.Variable], optimizer: keras.Optimizer) -> None:
        self.groups, self._optimizer = VariableGroups(variables), optimizer
        self._stacked_variables = [
            StackedVariable(stacked, name=variables[indices[0]].name)
            for indices, stacked in zip(
                self.groups.index_groups, self.groups.stack_values(variables), strict=True
            )
        ]
        optimizer.exclude_from_weight_decay(var_names=NO_WEIGHT_DECAY_NAMES)
        optimizer.build(self._stacked_variables)

    def apply_gradients(self, stacked_gradients: Sequence[tf.Tensor]) -> None:
        """Update the variables, given gradients from `groups.stack_values`."""
        current_values = self.groups.stack_values(self.groups.variables)
        for variable, value in zip(self._stacked_variables, current_values, strict=True):
            variable.assign(value)
        self._optimizer.apply(stacked_gradients, self._stacked_variables)
        self.groups.assign_stacked(self._stacked_variables)

    def get_state(self) -> list[keras.Variable | SlotView]:
        """Return, in checkpoint order, the step, each variable's moments, and Muon's directions."""
        step, *slots = self._optimizer.variables
        index_groups, state = self.groups.index_groups, [step]
        # Keras interleaves Adam's two moments. Any other block has one slot per group.
        for block in batched(slots, 2 * len(index_groups), strict=False):
            slots_by_group = batched(block, len(block) // len(index_groups), strict=True)
            views_by_index = {
                index: [SlotView(slot, row_index) for slot in group_slots]
                for indices, group_slots in zip(index_groups, slots_by_group, strict=True)
                for row_index, index in enumerate(indices)
            }
            state += [view for index in sorted(views_by_index) for view in views_by_index[index]]
        return state
