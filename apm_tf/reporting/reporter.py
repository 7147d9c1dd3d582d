"""The `Reporter` of apm_tf."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from advdet.reporting import table_formats
from advdet.reporting.html import FigureEmbedder, write_html_report
from advdet.structures.records import EvaluationRecord
from apm_tf.records import CERTIFIED_FIELDS, DefenseRecord
from apm_tf.reporting.audit_charts import plot_size_chart, plot_step_chart
from apm_tf.reporting.sections import build_sections
from apm_tf.reporting.validation import check_defense_record
from apm_tf.reporting.verdict import get_check_status

# The limits on embedded JPEG data: of each defense's main example, and of all other figures.
MAX_MAIN_FIGURE_BYTES = 2_000_000
MAX_OTHER_FIGURE_BYTES = 4_000_000

_CSV_LABEL_FIELDS = "detector model adversary defense attack data split threat".split()


class DefenseReporter:
    """Presents the records of `apm-tf`, and those of `fusion-tf` with a column per model.

    `advdet.reporting.base.Reporter` documents the methods.
    """

    def check_records(self, records: Sequence[EvaluationRecord]) -> None:
        for record in records:
            check_defense_record(cast(DefenseRecord, record))

    def write_report(self, directory: Path, records: Sequence[EvaluationRecord]) -> None:
        sections = build_sections(cast(Sequence[DefenseRecord], records))
        for section in sections:
            section.print_tables()
        write_html_report(
            directory,
            "apm_tf",
            sections=sections,
            main_figures=FigureEmbedder(directory, MAX_MAIN_FIGURE_BYTES),
            other_figures=FigureEmbedder(directory, MAX_OTHER_FIGURE_BYTES),
            plot_size_chart=plot_size_chart,
            plot_step_chart=plot_step_chart,
            get_check_status=get_check_status,
        )

    def write_table_files(
        self, directory: Path, runs: Sequence[tuple[Path, EvaluationRecord]]
    ) -> None:
        records = [cast(DefenseRecord, record) for _, record in runs]
        tables = [section.metric_table for section in build_sections(records)]
        certified_fields = [name for name in CERTIFIED_FIELDS if any(name in r for r in records)]
        table_formats.write_table_files(
            directory, runs, _CSV_LABEL_FIELDS, tables, certified_fields
        )
