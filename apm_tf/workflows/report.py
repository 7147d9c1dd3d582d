"""`report`."""

from collections.abc import Sequence
from pathlib import Path

from advdet.structures.records import EvaluationRecord
from advdet.utils import console
from advdet.utils.file_io import write_text
from advdet.workflows.report import merge_runs
from apm_tf.config import DefenseReportConfig
from apm_tf.records import DefenseRecord
from apm_tf.reporting.markdown import MARKDOWN_FILE, render_paper_results
from apm_tf.reporting.reporter import DefenseReporter


def merge_defense_runs(config: DefenseReportConfig) -> list[EvaluationRecord]:
    """Merge runs into one report. With `config.paper`, also write the paper's tables."""

    def write_paper_tables(directory: Path, records: Sequence[DefenseRecord]) -> None:
        if config.paper:
            write_text(directory / MARKDOWN_FILE, render_paper_results(records))
            console.print_result(f"The paper's tables: {directory / MARKDOWN_FILE}")

    return merge_runs(config, DefenseReporter(), write_paper_tables)
