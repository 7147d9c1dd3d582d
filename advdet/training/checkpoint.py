"""The state of a training run, in one file that is replaced atomically."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.serialization import load_arrays, save_arrays
from advdet.training.grouped_optimizer import SlotView


class Checkpoint:
    """Saves and restores variables.

    Args:
        path: The `.npz` file.
        variables: Stored by index, so their order is part of the file format.

    Attributes:
        update_seconds: The time spent on updates, summed over every resume. It is NaN after
            restoring a file that does not store it.
    """

    def __init__(self, path: Path, variables: Sequence[keras.Variable | SlotView]) -> None:
        self._path = path
        self._variables = {
            f"variable_{index}": variable for index, variable in enumerate(variables)
        }
        self.update_seconds = 0.0

    def save(self, step: int) -> None:
        """Write the variables, and `step` as the number of completed steps.

        Raises:
            UserError: A value is not finite. The previous file is kept.
        """
        arrays = {name: variable.numpy() for name, variable in self._variables.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise UserError(
                f"A weight is not finite at step {step}; lower --learning_rate and use a new --out."
            )
        save_arrays(self._path, arrays, step=step, seconds=self.update_seconds)

    def restore(self) -> int:
        """Assign the stored values, and return the number of completed steps: 0 without a file.

        Raises:
            UserError: The file is corrupt, or does not match the variables.
        """
        if not self._path.exists():
            return 0
        arrays, metadata = load_arrays(self._path)
        with wrap_parse_errors(self._path, "this run's checkpoint"):
            for name, variable in self._variables.items():
                variable.assign(arrays[name])
            self.update_seconds = float(metadata.get("seconds", "nan"))
            return int(metadata["step"])
