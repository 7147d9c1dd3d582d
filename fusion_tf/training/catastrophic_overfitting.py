"""The check for catastrophic overfitting: AP under PGD collapses while AP under one step holds."""

import json
from pathlib import Path
from typing import NamedTuple

from advdet.errors import wrap_parse_errors
from advdet.utils.file_io import read_text, write_text
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.serialization import read_model_file

COLLAPSE_FRACTION = 0.5  # of the best earlier AP under PGD; relative, since AP is often low
RETAINED_FRACTION = 0.8  # of that validation's AP under one step
MIN_PGD_RATIO = 0.25  # AP under PGD over AP under one step; below it only the latter is resisted
MIN_AP = 0.02  # below it there is nothing to lose


class ValidationScores(NamedTuple):
    """One validation's AP. The field names are the keys of `probes.json`."""

    step: int
    clean: float
    one_step: float
    pgd: float


def has_collapsed(history: list[ValidationScores]) -> bool:
    """Return whether the last validation of `history` shows a collapse."""
    *earlier, last = history
    best = max(earlier, key=lambda scores: scores.pgd, default=last)
    has_fallen = best.pgd > MIN_AP and last.pgd < COLLAPSE_FRACTION * best.pgd
    return has_fallen and last.one_step >= RETAINED_FRACTION * best.one_step


def resists_only_one_step(scores: ValidationScores) -> bool:
    """Return whether a model is in the state after a collapse, which may precede any validation."""
    return scores.one_step > MIN_AP and scores.pgd < MIN_PGD_RATIO * scores.one_step


class OverfittingMonitor:
    """Keeps the validation history, and the last weights that passed, in a run directory."""

    def __init__(self, directory: Path) -> None:
        self._history_path = directory / "probes.json"
        self._weights_path = directory / "last_sound.npz"

    def read_history(self) -> list[ValidationScores]:
        if not self._history_path.exists():
            return []
        with wrap_parse_errors(self._history_path, "this run's validation history"):
            return [ValidationScores(**row) for row in json.loads(read_text(self._history_path))]

    def add_validation(self, scores: ValidationScores, model: FusionDetector) -> None:
        history = [*(row for row in self.read_history() if row.step < scores.step), scores]
        if not has_collapsed(history):
            model.save(self._weights_path)
        write_text(self._history_path, json.dumps([row._asdict() for row in history], indent=1))

    def load_fallback(self) -> tuple[FusionDetector, int] | None:
        """Return the last model that passed and its step, if the run ended collapsed."""
        history = self.read_history()
        steps = [row.step for n, row in enumerate(history, 1) if not has_collapsed(history[:n])]
        if steps[-1] == history[-1].step:
            return None
        return read_model_file(self._weights_path), steps[-1]
