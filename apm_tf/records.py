"""The records that `apm-tf` writes. docs/commands.md describes each field."""

from typing import Literal, NotRequired, TypedDict

from advdet.structures.records import EvaluationRecord

CERTIFIED_FIELDS = (
    "certified_recall",
    "certified_recall_iou50",
    "certified_recall_any_position",
    "certified_recall_overlap",
)


class SuccessRate(TypedDict):
    rate: float
    of: int


class AuditCheck(TypedDict):
    """One test of the audit itself. Records of version 0.5.0 lack `status` and `reason`."""

    check: str
    status: NotRequired[Literal["passed", "failed", "not applicable"]]
    reason: NotRequired[str]  # one sentence
    passed: bool  # False only if the check failed
    ap50: list[float]  # the two compared values, as fractions


class AuditedAttack(TypedDict):
    attack: str
    ap50: float
    wins: int
    mean_steps: NotRequired[float]  # per image of the dataset


class AuditSummary(TypedDict):
    """The details of a `worst` record. Records of version 0.5.0 lack the optional keys."""

    steps: int  # the budget of each image
    mean_steps: NotRequired[float]  # spent of that budget, per image
    clean_ap50: NotRequired[float]
    clean_recall: NotRequired[float]  # at a score of 0.25
    quick: bool
    per_picture_ap50: float
    attacks: list[AuditedAttack]
    ap50_by_steps: list[tuple[int, float]]
    ap50_by_size: list[tuple[float, float]]
    recall_by_size: NotRequired[list[tuple[float, float]]]  # by size factor; 0 is the clean image
    size_steps: int
    controls: dict[str, float]
    checks: list[AuditCheck]
    broken: int
    decoys: int
    false_at_decoys: int


class DefenseRecord(EvaluationRecord, total=False):
    """One defense under one attack."""

    defense: str
    defense_weights: str | None
    surrogate: str
    threat: str | None
    success: dict[str, SuccessRate]
    masked_share_of_patch: float
    masked_share_of_rest: float
    feature_distance: dict[str, float]
    inference_ms: dict[str, float]
    audit: AuditSummary
    # Of `certify`: fractions of the true objects. docs/certified.md defines them.
    certified_recall: float
    certified_recall_iou50: float
    certified_recall_any_position: float
    certified_recall_overlap: float  # ObjectSeeker's own definition
