"""The `Reporter` of fusion_tf."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from advdet.reporting import table_formats
from advdet.reporting.html import write_html_report
from advdet.structures.records import EvaluationRecord
from fusion_tf.records import FusionRecord
from fusion_tf.reporting.sections import MAX_EXPANDED_ROW_COUNT, build_sections
from fusion_tf.reporting.validation import check_fusion_records

_CSV_LABEL_FIELDS = "detector model adversary attack data split".split()


class FusionReporter:
    """Presents the records of `fusion-tf` as the fusion paper's tables and plots.

    `advdet.reporting.base.Reporter` documents the methods.
    """

    def check_records(self, records: Sequence[EvaluationRecord]) -> None:
        check_fusion_records(cast(Sequence[FusionRecord], records))

    def write_report(self, directory: Path, records: Sequence[EvaluationRecord]) -> None:
        sections = build_sections(cast(Sequence[FusionRecord], records))
        for section in sections:
            section.print_tables()
        write_html_report(
            directory, "fusion_tf", sections=sections, max_expanded_row_count=MAX_EXPANDED_ROW_COUNT
        )

    def write_table_files(
        self, directory: Path, runs: Sequence[tuple[Path, EvaluationRecord]]
    ) -> None:
        records = [cast(FusionRecord, record) for _, record in runs]
        tables = [section.metric_table for section in build_sections(records)]
        table_formats.write_table_files(directory, runs, _CSV_LABEL_FIELDS, tables)
