"""The tables that compare models: the fusion paper's, and a comparison of training variants."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from advdet.evaluation.coco_metrics import compute_95_interval
from advdet.reporting.formatting import format_percent
from advdet.reporting.text_table import TextTable
from fusion_tf.model_types import get_paper_epsilons
from fusion_tf.records import FusionRecord
from fusion_tf.reporting.claims import check_findings
from fusion_tf.reporting.result_index import (
    PAPER_ATTACKS,
    PLAIN,
    FusionResultIndex,
    ModelResults,
    get_ap_samples,
    get_display_rank,
)


def build_summary_tables(index: FusionResultIndex) -> list[TextTable]:
    """Return each summary table that `index` has records for."""
    builders = (
        _build_findings_table,
        _build_clean_ap_table,
        _build_cross_channel_table,
        _build_transfer_table,
        _build_training_table,
    )
    return [table for build in builders if (table := build(index)).rows]


def _build_findings_table(index: FusionResultIndex) -> TextTable:
    rows = [
        [
            *([f"{number}. {finding.text}", finding.verdict] if row_index == 0 else ["", ""]),
            difference.text,
            _format_difference(difference.value, difference.interval),
        ]
        for number, finding in enumerate(check_findings(index), 1)
        for row_index, difference in enumerate(finding.differences)
    ]
    note = (
        "The paper expects each difference to be above zero. "
        f"The attacks are {_describe_attacks(index)}. "
        "Early and late are averaged unless one is named. A finding is reproduced if every "
        "interval lies above zero, and not reproduced if one lies below. The intervals are paired "
        "by frame, and do not cover the training seed."
    )
    if index.matrix.records[0].get("truth") == "simulated":
        note += (
            " The simulator degrades each sensor independently, so fusion has a higher clean AP "
            "by construction."
        )
    return TextTable(
        title="The paper's findings",
        header=["Finding", "Verdict", "Difference", "AP points [95%]"],
        rows=rows,
        note=note,
        label_column_count=3,
    )


def _build_clean_ap_table(index: FusionResultIndex) -> TextTable:
    model_types = list(dict.fromkeys(model.model_type for model in index.models))
    variants = sorted(dict.fromkeys(model.variant for model in index.models), key=get_display_rank)
    rows = [
        [variant, *(_format_ap(index.find_record(name, variant, "clean")) for name in model_types)]
        for variant in variants
    ]
    has_comparison = len(rows) > 1 and any(cell for row in rows for cell in row[1:])
    return TextTable(
        title="Clean AP by training",
        header=["Training", *model_types],
        rows=rows if has_comparison else [],
        note="The paper's Table 1. A control has an adversary's schedule, and an epsilon of 0.",
    )


def _build_cross_channel_table(index: FusionResultIndex) -> TextTable:
    def format_cell(model: ModelResults, attack: str) -> str:
        record = model.find_record(attack)
        baseline = index.find_record(model.model_type, PLAIN, attack)
        if not record or not baseline or record is baseline:
            return _format_ap(record)
        if record["ap"] is None or baseline["ap"] is None:
            return _format_ap(record)
        return f"{_format_ap(record)} ({_format_points(record['ap'] - baseline['ap'])})"

    attacks = ["clean", *PAPER_ATTACKS]
    rows = [
        [model.label, *(format_cell(model, attack) for attack in attacks)]
        for model in index.models
        if any(map(model.find_record, PAPER_ATTACKS))
    ]
    return TextTable(
        title="Cross-channel matrix",
        header=["Model", *attacks],
        rows=rows if len(rows) > 1 else [],
        note=f"AP under {_describe_attacks(index)}, and its change from the plain model's.",
    )


def _build_transfer_table(index: FusionResultIndex) -> TextTable:
    def format_cell(source_label: str, model: ModelResults, attack: str) -> str:
        transfer_ap = _format_ap(model.find_record(attack, source_label))
        white_box_ap = _format_ap(model.find_record(attack))
        return f"{transfer_ap} ({white_box_ap})" if transfer_ap and white_box_ap else transfer_ap

    return TextTable(
        title="Black-box transfer",
        header=["Source model", "Target model", *PAPER_ATTACKS],
        rows=[
            [source, model.label, *(format_cell(source, model, attack) for attack in PAPER_ATTACKS)]
            for source, model in index.list_transfers()
        ],
        note=f"AP under {_describe_attacks(index)}, optimized against the source model. The AP "
        "under the white-box attack is in parentheses.",
        label_column_count=2,
    )


def _build_training_table(index: FusionResultIndex) -> TextTable:
    """Compare the models scored under `worst`, averaging runs of one type and variant."""
    # By (model type, variant) and attack, for each run: its AP and any bootstrap samples.
    groups = defaultdict[tuple[str, str], dict[str, list[list[float]]]](dict)
    for model in index.models:
        if any(record.get("objective") == "worst" for record in model.records):
            for record in model.records:
                if record["ap"] is not None:
                    runs = groups[model.model_type, model.variant].setdefault(record["attack"], [])
                    runs.append(get_ap_samples(record) or [record["ap"]])

    def format_cell(model_type: str, variant: str, attack: str) -> str:
        if not (runs := groups[model_type, variant].get(attack)):
            return ""
        text = format_percent(float(np.mean([run[0] for run in runs])))
        baseline_runs = groups.get((model_type, PLAIN), {}).get(attack)
        if variant == PLAIN or not baseline_runs:
            return text
        length = min(map(len, runs + baseline_runs))  # 1 if any run has no bootstrap samples
        mean, baseline_mean = (
            np.mean([run[:length] for run in group], 0) for group in (runs, baseline_runs)
        )
        change, *samples = (mean - baseline_mean).tolist()
        interval = compute_95_interval(samples) if samples else None
        return f"{text}, {_format_difference(change, interval)}"

    attacks = dict.fromkeys(attack for group in groups.values() for attack in group)
    rows = [[attack, *(format_cell(*key, attack) for key in groups)] for attack in attacks]
    headings = [
        f"{model_type}, {variant} ({max(map(len, group.values()))})"
        for (model_type, variant), group in groups.items()
    ]
    note = "Mean AP over the number of runs in parentheses, and its change from the plain models'."
    if any(map(get_ap_samples, index.matrix.records)):
        note += " The 95% intervals are paired by frame, and do not cover the training seed."
    return TextTable(
        title="Trainings compared",
        header=["Attack", *headings],
        rows=rows if len(groups) > 1 else [],
        note=note,
    )


def _describe_attacks(index: FusionResultIndex) -> str:
    description = ", ".join(f"{attack}:{epsilon:g}" for attack, epsilon in PAPER_ATTACKS.items())
    if any(model.model_type == "avod" for model in index.models):
        description += f" (for avod, {get_paper_epsilons('avod')['lidar']} m)"
    return description


def _format_ap(record: FusionRecord | None) -> str:
    return format_percent(record["ap"]) if record else ""


def _format_points(difference: float) -> str:
    return f"{100 * difference:+z.1f}"


def _format_difference(difference: float, interval: Sequence[float] | None) -> str:
    text = _format_points(difference)
    return f"{text} [{', '.join(map(_format_points, interval))}]" if interval else text
