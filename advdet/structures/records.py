"""The records of `results.json`. docs/commands.md describes each field."""

from typing import Any, NotRequired, TypedDict

DEFAULT_SCORE_THRESHOLD = 0.25  # Darknet's. Recall and certificates count a box from this score.
MIN_BOOTSTRAP_IMAGES = 10  # fewer images give no confidence interval


class TrainingInfo(TypedDict, total=False):
    method: str
    updates: int
    attack_steps: int
    batch_size: int
    seconds: float | None


class ClassScores(TypedDict):
    objects: int
    recall: float
    ap50: float


class CleanScores(TypedDict):
    """The scores of an attacked record's model on the same images without the attack."""

    recall: float
    ap50: float
    per_class: dict[str, ClassScores]


class ImageComparison(TypedDict):
    """The object counts of one image before and after the attack."""

    image: str
    objects: int
    lost: int  # objects that are detected only in the clean image
    detected: int
    false_positives: int
    clean_detected: int
    clean_false_positives: int
    figures: NotRequired[list[str]]  # the clean image, then the attacked one


class GateResult(TypedDict):
    passed: bool
    failures: list[str]  # one sentence each
    min_recall: float | None
    min_ap50: float | None


class EvaluationRecord(TypedDict, total=False):
    """The fields that every program writes.

    A finished record has `attack`, `ap50`, `ap` and `images`.
    """

    # What was scored.
    attack: str
    detector: str
    weights: str
    training: TrainingInfo
    # The setting.
    data: str
    data_fingerprint: str
    split: str | None
    truth: str
    image_size: list[int]
    resize: str
    seed: int
    precision: str
    version: str  # of advdet
    date: str  # YYYY-MM-DD in UTC, when the record was written
    # The scores.
    ap50: float | None
    ap: float | None
    ap50_interval: list[float]
    ap50_pooled: float
    images: int
    objects: int
    recall: float | None  # at a score of 0.25 and an IoU of 0.5; read it with `get_recall`
    missed_share: float
    invented_per_image: float
    per_class: dict[str, ClassScores]  # by class name, for the classes that have an object
    clean: CleanScores
    gate: GateResult
    # Diagnostics.
    unscored: int
    stalled: int
    warnings: list[str]
    notes: list[str]
    figures: list[str]
    failures: list[dict[str, Any]]
    comparisons: list[ImageComparison]


def get_recall(record: EvaluationRecord) -> float | None:
    """Return the recall in [0, 1], or `None` without objects.

    A stored record may have only `missed_share`.
    """
    if "recall" in record:
        return record["recall"]
    return round(1 - record["missed_share"], 12) if "missed_share" in record else None


def list_figure_owners(record: EvaluationRecord) -> list[Any]:
    """Return `record` and each dictionary in it that can have a `figures` list."""
    return [record, *record.get("failures", ()), *record.get("comparisons", ())]
