"""The tables that list every record: scores, KITTI's metrics and sensor faults."""

from typing import cast

from advdet.evaluation.coco_metrics import compute_95_interval
from advdet.reporting.formatting import format_percent, format_score, get_ap50_interval
from advdet.reporting.text_table import TextTable
from fusion_tf.records import CERTIFIED_FIELDS, FusionRecord
from fusion_tf.reporting.result_index import FusionResultIndex, get_ap_samples


def build_detail_tables(index: FusionResultIndex) -> list[TextTable]:
    """Return each detail table that `index` has records for."""
    builders = _build_score_table, _build_certificate_table, _build_kitti_table, _build_fault_table
    return [table for build in builders if (table := build(index)).rows]


def _build_score_table(index: FusionResultIndex) -> TextTable:
    rows = [
        [
            column,
            attack,
            format_score(record["ap"], _compute_ap_interval(record)),
            format_score(record["ap50"], get_ap50_interval(record)),
        ]
        for (attack, column), record in index.matrix.cells.items()
    ]
    intervals = ", with 95% intervals over the frames" if index.matrix.has_intervals else ""
    return TextTable(
        title="Scores",
        header=["Model", "Attack", "AP", "AP50"],
        rows=rows,
        note=f"In percent{intervals}. AP is COCO's, over IoU 0.5 to 0.95.",
        label_column_count=2,
    )


def _compute_ap_interval(record: FusionRecord) -> list[float] | None:
    samples = get_ap_samples(record)
    return compute_95_interval(samples[1:]) if samples else None


def _build_certificate_table(index: FusionResultIndex) -> TextTable:
    keys = "recall", *CERTIFIED_FIELDS
    return TextTable(
        title="Certified recall",
        header=["Model", "Clean", "Either sensor", "At IoU 0.5", "Any image", "Any points"],
        rows=[
            [column, *(format_percent(cast("float", record.get(key))) for key in keys)]
            for (_, column), record in index.matrix.cells.items()
            if "certified_recall" in record
        ],
        note="The percentage of the objects that keep a box with an IoU of 0.25, whatever an "
        "attacker does to one sensor. The clean recall is at an IoU of 0.5.",
    )


def _build_kitti_table(index: FusionResultIndex) -> TextTable:
    # By (attack, column) and metric: the AP at each difficulty level.
    cells = {
        key: {
            metric: " / ".join(map(format_percent, levels.values()))
            for metric, levels in record["r40"].items()
        }
        for key, record in index.matrix.cells.items()
        if "r40" in record
    }
    metrics = list(dict.fromkeys(metric for scores in cells.values() for metric in scores))
    return TextTable(
        title="KITTI's R40",
        header=["Model", "Attack", *metrics],
        rows=[
            [column, attack, *(scores.get(metric, "") for metric in metrics)]
            for (attack, column), scores in cells.items()
        ],
        note="Easy / moderate / hard. A level with 40 objects or fewer cannot reach 100.",
        label_column_count=2,
    )


def _build_fault_table(index: FusionResultIndex) -> TextTable:
    cells = {
        model.label: {
            record["attack"]: format_percent(record["kept"])
            for record in model.records
            if "kept" in record
        }
        for model in index.models
    }
    faults = list(dict.fromkeys(fault for scores in cells.values() for fault in scores))
    return TextTable(
        title="Fraction of clean AP kept under faults",
        header=["Model", *faults],
        rows=[
            [label, *(scores.get(fault, "") for fault in faults)]
            for label, scores in cells.items()
            if scores
        ],
        note="In percent.",
    )
