"""The interface between any attack and the evaluator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class AttackResult[InputT]:
    """What an attack made of a batch.

    Attributes:
        inputs: The perturbed inputs, as a predictor takes them.
        stalled: [B] bool: no step lowered the loss. `None` if that does not apply.
        diagnostics: Arrays [B, ...] or `Detections`, or dictionaries of them, which are logged for
            each image.
    """

    inputs: InputT
    stalled: np.ndarray | None = None
    diagnostics: Mapping[str, Any] = field(default_factory=dict)


class Attack[BatchT, InputT](Protocol):
    """An attack that is bound to the model that it is optimized against."""

    @property
    def name(self) -> str:
        """The record's `attack`."""

    def perturb(self, batch: BatchT) -> AttackResult[InputT]: ...
