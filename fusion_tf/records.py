"""The records that `fusion-tf` writes. docs/fusion.md describes each field."""

from advdet.structures.records import EvaluationRecord

CERTIFIED_FIELDS = tuple(
    f"certified_recall{suffix}" for suffix in ("", "_iou50", "_image", "_lidar")
)


class FusionRecord(EvaluationRecord, total=False):
    """One model under one attack or sensor fault."""

    model: str
    adversary: str
    adversary_budgets: list[float]
    made_on: FusionRecord  # the model fields of a transfer attack's source
    budgets: dict[str, float]
    steps: int
    step: float
    lidar_step: float
    objective: str
    edges: float
    restarts: int
    sensors: int
    attempts: dict[str, float]
    lowest_recall: float
    winners: dict[str, int]
    lowest: str
    per_frame_ap: float | None
    certified_recall: float
    certified_recall_iou50: float
    certified_recall_image: float
    certified_recall_lidar: float
    fault: str
    kept: float
    ap_draws: list[float]
    r40: dict[str, dict[str, float | None]]
