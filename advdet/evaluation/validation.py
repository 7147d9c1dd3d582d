"""Validation during training."""

from collections.abc import Sequence

from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.evaluator import Evaluator
from advdet.runs.tensorboard import log_records
from advdet.structures.records import EvaluationRecord

VALIDATION_MODEL_NAME = "training"  # in TensorBoard's tags


class Validator:
    """Scores cases whose models read the live weights, and logs them to TensorBoard."""

    def __init__(self, evaluator: Evaluator, cases: Sequence[EvaluationCase]) -> None:
        self.evaluator, self._cases = evaluator, cases
        self._records: list[EvaluationRecord] = []

    def __call__(self, step: int) -> None:
        self._records = self.evaluator.evaluate_from_scratch(self._cases)
        names = [case.model_name for case in self._cases]
        log_records("validation", names, self._records, self.evaluator.directory, step)

    def get_latest_records(self) -> list[EvaluationRecord]:
        """Return the last validation, or run one if the run resumed after its last step."""
        return self._records or self.evaluator.evaluate_from_scratch(self._cases)
