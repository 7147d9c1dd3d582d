"""Renders `results.md`: the paper's tables as measured, and the verdict on each of its claims."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast

import jinja2

from advdet.errors import UserError
from advdet.reporting.formatting import get_ap50_interval
from advdet.reporting.validation import check_field_type, check_required_fields
from advdet.structures.records import EvaluationRecord, TrainingInfo
from apm_tf.records import DefenseRecord
from apm_tf.reporting.claims import FAILED, HELD, UNDECIDED
from apm_tf.reporting.paper_tables import build_paper_tables
from apm_tf.reporting.result_index import (
    SETTING_NAMES,
    DefenseResultIndex,
    get_base_threat,
    get_defense_name,
)

MARKDOWN_FILE = "results.md"

_REQUIRED_FIELDS = ("defense", "detector", "weights", "data", "image_size", "seed")


class _SettingSummary(NamedTuple):
    record: DefenseRecord  # any record of the setting
    trainings: dict[str, TrainingInfo]  # by defense name
    max_half_width: float | None  # of the intervals of AP50, if there are any


def render_paper_results(records: Sequence[EvaluationRecord]) -> str:
    """Return the text of `results.md`.

    Args:
        records: The records of the APM experiments, in any order, as validated by
            `DefenseReporter.check_records`. Tables without records are omitted.

    Raises:
        UserError: A record is not from those experiments, or the records mix experiment sizes.
    """
    defense_records = cast(Sequence[DefenseRecord], records)
    for record in defense_records:
        _check_paper_record(record)
    paper_tables = list(build_paper_tables(DefenseResultIndex(defense_records)))
    verdict_counts = Counter(claim.verdict for table in paper_tables for claim in table.claims)
    threats = sorted(set(map(get_base_threat, defense_records)))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("apm_tf", "assets"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["format_code"] = _format_code
    return environment.get_template(MARKDOWN_FILE).render(
        paper_tables=paper_tables,
        held_count=verdict_counts[HELD],
        failed_count=verdict_counts[FAILED],
        undecided_count=verdict_counts[UNDECIDED],
        settings={
            SETTING_NAMES[threat]: _summarize_setting(threat, defense_records) for threat in threats
        },
    )


def _check_paper_record(record: DefenseRecord) -> None:
    if get_base_threat(record) not in SETTING_NAMES:
        raise UserError(
            f"--paper received a record with threat={record.get('threat')!r}; expected "
            f"{' or '.join(SETTING_NAMES)}. Pass the scores/ directories of one size of "
            "run_experiments.sh's tables."
        )
    check_required_fields(record, _REQUIRED_FIELDS)
    check_field_type(record["image_size"], tuple[int, int], "image_size")
    if record["ap50"] is None:
        raise UserError(
            f"--paper received a run on {record['data']!r}, which has no AP50. "
            "Pass only runs on images with labeled objects."
        )


def _summarize_setting(threat: str, records: Sequence[DefenseRecord]) -> _SettingSummary:
    """Summarize the records of `threat`, or of its variants if there are only those."""
    variants = [record for record in records if get_base_threat(record) == threat]
    selected = [record for record in variants if record["threat"] == threat] or variants
    trainings = {
        get_defense_name(record): record["training"] for record in selected if "training" in record
    }
    intervals = filter(None, map(get_ap50_interval, selected))
    max_half_width = max(((high - low) / 2 for low, high in intervals), default=None)
    return _SettingSummary(selected[0], dict(sorted(trainings.items())), max_half_width)


def _format_code(text: str) -> str:
    """Format as a code span, without the characters that would end the span or a table cell."""
    return "`{}`".format(re.sub(r"[`|\s]+", " ", text))
