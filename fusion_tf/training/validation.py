"""Validation during training, and the model that a run keeps."""

from collections.abc import Sequence

import numpy as np

from advdet.data.batching import EvaluationLoadFn
from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.evaluator import Evaluator
from advdet.evaluation.validation import VALIDATION_MODEL_NAME, Validator
from advdet.runtime.compilation import TraceOptions
from advdet.structures.records import EvaluationRecord
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.evaluation.cases import EvaluatedFusionModel
from fusion_tf.models.base import FusionDetector
from fusion_tf.training.catastrophic_overfitting import (
    OverfittingMonitor,
    ValidationScores,
    resists_only_one_step,
)


class FusionValidator(Validator):
    """Scores a model as it trains: clean and, with an adversary, under one step and under PGD."""

    def __init__(
        self,
        model: FusionDetector,
        adversary: SensorAttackConfig | None,
        evaluator: Evaluator,
        load_batch: EvaluationLoadFn,
        trace_options: TraceOptions | None = None,
    ) -> None:
        self._model, self._load_batch, self._trace_options = model, load_batch, trace_options
        self._class_indices = evaluator.dataset.class_indices
        self._monitor = OverfittingMonitor(evaluator.directory) if adversary else None
        self._attacks = [SensorAttackConfig("clean")]
        if adversary:
            self._attacks += [adversary.to_one_step(), adversary.to_white_box()]
        super().__init__(evaluator, self._build_cases(model))

    def _build_cases(self, model: FusionDetector) -> list[EvaluationCase]:
        evaluated = EvaluatedFusionModel(
            model, self._class_indices, trace_options=self._trace_options
        )
        return [
            evaluated.build_case(attack, self._load_batch, {"model": VALIDATION_MODEL_NAME})
            for attack in self._attacks
        ]

    def __call__(self, step: int) -> None:
        super().__call__(step)
        if self._monitor:
            self._monitor.add_validation(_get_scores(step, self.get_latest_records()), self._model)

    def select_final_model(
        self, initial_weights: Sequence[np.ndarray], initial_fraction: float | None
    ) -> tuple[FusionDetector, list[EvaluationRecord]]:
        """Return the model to keep, mixed with the initial weights, and its records."""
        model, warnings = self._model, []
        if fallback := self._monitor and self._monitor.load_fallback():
            model, step = fallback
            warnings.append(f"catastrophic overfitting; the weights are those of step {step}.")
        if initial_fraction:
            pairs = zip(initial_weights, model.network.get_weights(), strict=True)
            model.network.set_weights([new + initial_fraction * (old - new) for old, new in pairs])
        if fallback or initial_fraction:
            records = self.evaluator.evaluate_from_scratch(self._build_cases(model))
        else:
            records = self.get_latest_records()
        if self._monitor and resists_only_one_step(_get_scores(0, records)):
            warnings.append("the model resists one step of its training attack, but not PGD.")
        if warnings:
            records[-1].setdefault("warnings", []).extend(warnings)
        return model, records


def _get_scores(step: int, records: Sequence[EvaluationRecord]) -> ValidationScores:
    return ValidationScores(step, *(record["ap"] or 0.0 for record in records))
