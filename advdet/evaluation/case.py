"""What the evaluator runs: one model under one attack, with its metrics and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from advdet.attacks.base import Attack, AttackResult
from advdet.data.batching import EvaluationLoadFn
from advdet.evaluation.prediction_log import PredictionLog
from advdet.evaluation.worst_case import Variant, VariantRule
from advdet.structures.boxes import Detections
from advdet.structures.records import EvaluationRecord


class Prediction(Protocol):
    """A model's output for a batch."""

    @property
    def detections(self) -> Detections: ...

    def get_input_image(self, row: int) -> np.ndarray:
        """Return the image [H, W, 3] in 0..1 that the model was given."""

    def get_panels(self, row: int) -> tuple[Sequence[np.ndarray], int]:
        """Return a figure's images [h, w, 1 or 3] in 0..1, and which one shows the detections."""


class Predictor[InputT](Protocol):
    def predict(self, inputs: InputT) -> Prediction: ...


@dataclass(frozen=True)
class BatchOutcome[BatchT, InputT, PredictionT]:
    """One batch before the attack, after it, and through the model."""

    clean_batch: BatchT
    attack_result: AttackResult[InputT]
    prediction: PredictionT


@dataclass(frozen=True)
class CaseResults:
    """Every image's result for one case.

    Attributes:
        log: The results of the scored images.
        variant_scores: The score of each variant that the case's `VariantRule` names.
        lowest_variant: The variant that the record reports, if one scores below the log itself.
    """

    log: PredictionLog
    variant_scores: Mapping[Variant, float]
    lowest_variant: Variant | None

    @property
    def reported_log(self) -> PredictionLog:
        return self.log.select_variant(self.lowest_variant)


class Metric:
    """Adds fields to a record. It keeps no state, so a run can resume and be sharded."""

    def process(self, outcome: BatchOutcome[Any, Any, Any]) -> Mapping[str, Any]:
        """Return arrays [B, ...] to log for each image."""
        return {}

    def summarize(self, results: CaseResults) -> EvaluationRecord:
        """Return the record's fields."""
        return {}

    def describe_failure(self, logged_values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the fields of a failure example, from that image's logged values."""
        return {}

    def draw_panels(self, outcome: BatchOutcome[Any, Any, Any], row: int) -> Sequence[np.ndarray]:
        """Return images [h, w, 1 or 3] in 0..1 to append to one image's figure."""
        return ()


class StallMetric(Metric):
    """Counts the images on which no attack step lowered the loss."""

    def process(self, outcome: BatchOutcome[Any, Any, Any]) -> Mapping[str, Any]:
        stalled = outcome.attack_result.stalled
        return {} if stalled is None else {"stalled": stalled}

    def summarize(self, results: CaseResults) -> EvaluationRecord:
        count = results.log.sum_values(["stalled"])["stalled"]
        warning = f"no attack step lowered the loss on {count} of the images."
        return {"stalled": count, "warnings": [warning]} if count else {}


class OutputWriter(Protocol):
    def __call__(self, outcome: BatchOutcome[Any, Any, Any], row: int, dataset_index: int) -> None:
        """Write the files of one image of a batch."""


@dataclass(frozen=True, kw_only=True)
class EvaluationCase:
    """One cell of a results table.

    Attributes:
        model_name: Names the table's column in progress bars and TensorBoard.
        load_batch: Gives batches with a `valid_region` [B, 4], which `attack` takes.
        attack: Gives the inputs of `predictor`.
        metadata: Copied into the record.
        variant_rule: For a worst-case attack, the logged variants that may be reported instead.
    """

    model_name: str
    load_batch: EvaluationLoadFn
    attack: Attack[Any, Any]
    predictor: Predictor[Any]
    metadata: EvaluationRecord
    metrics: Sequence[Metric] = ()
    writers: Sequence[OutputWriter] = ()
    variant_rule: VariantRule | None = None

    def run_batch(self, batch: Any) -> BatchOutcome[Any, Any, Any]:
        attack_result = self.attack.perturb(batch)
        return BatchOutcome(batch, attack_result, self.predictor.predict(attack_result.inputs))
