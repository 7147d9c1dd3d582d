"""The content of a `fusion-tf` report: one section for each setting."""

from collections.abc import Sequence

from advdet.reporting.remarks import list_remarks
from advdet.reporting.result_matrix import ResultMatrix, group_records
from advdet.reporting.table_formats import build_metric_table
from advdet.reporting.text_table import TextTable, print_table
from advdet.utils import console
from fusion_tf.records import FusionRecord
from fusion_tf.reporting.detail_tables import build_detail_tables
from fusion_tf.reporting.paper_tables import build_summary_tables
from fusion_tf.reporting.plots import render_plots
from fusion_tf.reporting.result_index import MODEL_LAYOUT, FusionResultIndex, ModelResults

# A longer table of records is collapsed in HTML, and replaced by the summaries in the terminal.
MAX_EXPANDED_ROW_COUNT = 40
EXAMPLE_ATTACKS = ("clean", "image", "image_car", "lidar")  # as in the paper's Figure 1


class FusionSection:
    """The tables, plots and text of one result matrix."""

    def __init__(self, matrix: ResultMatrix[FusionRecord]) -> None:
        self._matrix, self._index = matrix, FusionResultIndex(matrix)
        self.title = matrix.describe_data()
        self.remarks = list_remarks(matrix)
        self.summary_tables = build_summary_tables(self._index)
        self.detail_tables = build_detail_tables(self._index)

    @property
    def metric_table(self) -> TextTable:
        """The table of `tables.md` and `tables.tex`."""
        return build_metric_table(self._matrix, "ap", self.title, self.remarks)

    @property
    def plots(self) -> list[tuple[str, bytes]]:
        """The (title, PNG) pairs."""
        return list(render_plots(self._index))

    @property
    def example_records(self) -> list[tuple[str, list[FusionRecord]]]:
        """For each model, its label and the records whose first figure is displayed."""
        return [(model.label, _select_example_records(model)) for model in self._index.models]

    def print_tables(self) -> None:
        """Print the section to standard output."""
        console.print_result(self.title)
        is_long = len(self._matrix.cells) > MAX_EXPANDED_ROW_COUNT
        for table in self.summary_tables if is_long and self.summary_tables else self.detail_tables:
            print_table(table)
        for remark in self.remarks:
            console.print_result(remark)


def build_sections(records: Sequence[FusionRecord]) -> list[FusionSection]:
    """Return one section for each setting of `records`."""
    return [FusionSection(matrix) for matrix in group_records(records, MODEL_LAYOUT)]


def _select_example_records(model: ModelResults) -> list[FusionRecord]:
    """Return the records of `EXAMPLE_ATTACKS` or, with fewer than two, the first records."""
    records = list(filter(None, map(model.find_record, EXAMPLE_ATTACKS)))
    return records if len(records) > 1 else model.records[: len(EXAMPLE_ATTACKS)]
