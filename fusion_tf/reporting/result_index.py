"""The records of one setting, indexed by model type, training variant and attack."""

from collections import Counter
from dataclasses import dataclass

from advdet.reporting.formatting import has_enough_images
from advdet.reporting.result_matrix import MatrixLayout, ResultMatrix
from fusion_tf.config import ADVERSARIES, BALANCED
from fusion_tf.model_types import MODEL_TYPES, PAPER_EPSILONS, get_paper_epsilons
from fusion_tf.records import FusionRecord

MODEL_LAYOUT = MatrixLayout(column_field="model")

# The paper's four attacks, and the epsilons that it trains with.
PAPER_ATTACKS = {
    f"{sensor}{region_suffix}": epsilon
    for sensor, epsilon in PAPER_EPSILONS.items()
    for region_suffix in ("", "_car")
}

# A training variant is the name of an adversary, or one of these two.
PLAIN = "plain"  # no adversary
CONTROL = "control"  # an adversary's training schedule, with an epsilon of 0

_DISPLAY_ORDER = (*MODEL_TYPES, PLAIN, CONTROL, *ADVERSARIES, BALANCED)


def get_display_rank(name: str) -> int:
    """Return the sort key of a model type or a training variant."""
    return _DISPLAY_ORDER.index(name) if name in _DISPLAY_ORDER else len(_DISPLAY_ORDER)


def get_training_variant(record: FusionRecord) -> str:
    """Return the training variant of the model of `record`."""
    if record["adversary"] == "none":
        return PLAIN
    return record["adversary"] if any(record["adversary_budgets"]) else CONTROL


def format_model_label(record: FusionRecord) -> str:
    """Return the model type of `record`, followed by its training variant unless `PLAIN`."""
    variant = get_training_variant(record)
    return record["detector"] if variant == PLAIN else f"{record['detector']}, {variant}"


def get_ap_samples(record: FusionRecord) -> list[float] | None:
    """Return the measured AP followed by its bootstrap samples, or None without usable samples."""
    ap, samples = record["ap"], record.get("ap_draws")
    return [ap, *samples] if ap is not None and samples and has_enough_images(record) else None


@dataclass(frozen=True)
class ModelResults:
    """The records of one trained model."""

    label: str
    model_type: str
    variant: str
    records: list[FusionRecord]

    @property
    def source_labels(self) -> list[str]:
        """The labels of the source models of its transfer attacks."""
        return list(dict.fromkeys(filter(None, map(_get_source_label, self.records))))

    def build_epsilon_curve(
        self, attack: str, source_label: str | None = None, *, is_noise: bool = False
    ) -> dict[float, FusionRecord]:
        """Return the record with the lowest AP at each epsilon, in ascending order of epsilon.

        Args:
            attack: A key of `PAPER_ATTACKS`. The clean record is at epsilon 0.
            source_label: The source model of a transfer attack, or None for a white-box attack.
            is_noise: Select random noise instead of optimized perturbations.
        """
        curve: dict[float, FusionRecord] = {}
        for record in sorted(self.records, key=lambda record: -(record["ap"] or 0)):
            if "fault" in record:
                continue
            if not record["budgets"]:
                curve[0] = record
            elif (
                list(record["budgets"]) == [attack]
                and _get_source_label(record) == source_label
                and (record["steps"] == 0) == is_noise
            ):
                curve[record["budgets"][attack]] = record
        return dict(sorted(curve.items()))

    def find_record(self, attack: str, source_label: str | None = None) -> FusionRecord | None:
        """Return the record with the lowest AP among the epsilons up to the paper's.

        Args:
            attack: `clean`, or a key of `PAPER_ATTACKS`.
            source_label: The source model of a transfer attack, or None for a white-box attack.

        Returns:
            None if the paper's epsilon itself was not measured.
        """
        curve = self.build_epsilon_curve(attack, source_label)
        paper_epsilon = get_paper_epsilons(self.model_type).get(attack.removesuffix("_car"), 0)
        if paper_epsilon not in curve:
            return None
        smaller = (record for epsilon, record in curve.items() if 0 < epsilon < paper_epsilon)
        return min([curve[paper_epsilon], *smaller], key=lambda record: record["ap"] or 0)


class FusionResultIndex:
    """The models of one result matrix.

    Attributes:
        matrix: The records.
        models: One for each column of `matrix`, sorted by model type and training variant.
    """

    def __init__(self, matrix: ResultMatrix[FusionRecord]) -> None:
        self.matrix = matrix
        columns = {column: matrix.get_column_records(column) for column in matrix.columns}
        label_counts = Counter(format_model_label(records[0]) for records in columns.values())
        self.models: list[ModelResults] = []
        for column, records in columns.items():
            label = format_model_label(records[0])
            if label_counts[label] > 1:
                label += f" ({column})"
            variant = get_training_variant(records[0])
            self.models.append(ModelResults(label, records[0]["detector"], variant, records))
        self.models.sort(
            key=lambda model: (get_display_rank(model.model_type), get_display_rank(model.variant))
        )

    def find_model(self, model_type: str, variant: str) -> ModelResults | None:
        """Return the first model of this type and training variant, if there is one."""
        key = model_type, variant
        return next(
            (model for model in self.models if (model.model_type, model.variant) == key), None
        )

    def find_record(self, model_type: str, variant: str, attack: str) -> FusionRecord | None:
        """Return the white-box `ModelResults.find_record` of the model that `find_model` gives."""
        model = self.find_model(model_type, variant)
        return model.find_record(attack) if model else None

    def list_transfers(self) -> list[tuple[str, ModelResults]]:
        """Return the (source label, target model) pairs of the transfer attacks."""
        return [(source, model) for model in self.models for source in model.source_labels]


def _get_source_label(record: FusionRecord) -> str | None:
    return format_model_label(record["made_on"]) if "made_on" in record else None
