"""Writes tables as CSV, Markdown and LaTeX, escaping user-supplied names in each format."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

from advdet.reporting.formatting import format_percent, get_ap50_interval
from advdet.reporting.result_matrix import ResultMatrix, get_resize_mode
from advdet.reporting.text_table import TextTable
from advdet.structures.records import EvaluationRecord, get_recall
from advdet.utils import console
from advdet.utils.file_io import write_text

_CSV_COMMON_FIELDS = (
    "truth seed images objects ap50 ap50_low ap50_high ap ap50_pooled missed_share "
    "invented_per_image resize recall version date"
).split()

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def build_metric_table[RecordT: EvaluationRecord](
    matrix: ResultMatrix[RecordT], metric: Literal["ap", "ap50"], title: str, remarks: Iterable[str]
) -> TextTable:
    """Return one metric of `matrix` in percent, captioned with `title` and `remarks`."""
    return TextTable(
        title=" ".join([f"{metric.upper()} in percent: {title}.", *remarks]),
        header=["Attack", *matrix.columns],
        rows=matrix.format_rows(lambda record: format_percent(record[metric])),
    )


def write_table_files(
    directory: Path,
    runs: Sequence[tuple[Path, EvaluationRecord]],
    label_fields: Sequence[str],
    tables: Sequence[TextTable],
    extra_fields: Sequence[str] = (),
) -> None:
    """Write `tables.csv`, `tables.md` and `tables.tex` into `directory`.

    Args:
        directory: The output directory.
        runs: (run directory, record) pairs. Each becomes a CSV row.
        label_fields: The record fields that identify a CSV row. They follow the `run` column.
        tables: The content of the Markdown and LaTeX files.
        extra_fields: The record fields of the last CSV columns.
    """
    fields = ["run", *label_fields, *_CSV_COMMON_FIELDS, *extra_fields]
    write_text(directory / "tables.csv", _format_csv(runs, fields))
    write_text(directory / "tables.md", "\n".join(map(_format_markdown, tables)))
    write_text(directory / "tables.tex", "\n".join(map(_format_latex, tables)))
    console.print_result(f"Tables: {directory / 'tables.csv'}, .md and .tex")


def _format_csv(runs: Sequence[tuple[Path, EvaluationRecord]], fields: Sequence[str]) -> str:
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(fields)
    for run_directory, record in runs:
        row: dict[str, object] = {**record, "run": str(run_directory)}
        row["resize"], row["recall"] = get_resize_mode(record), get_recall(record)
        row["ap50_low"], row["ap50_high"] = get_ap50_interval(record) or (None, None)
        writer.writerow(_escape_formula(row.get(field)) for field in fields)
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\s=+@-]", value) else value


def _escape_table(table: TextTable, escape: Callable[[str], str]) -> tuple[str, list[list[str]]]:
    """Return the escaped title and the escaped rows, header first, without line breaks."""

    def escape_line(text: str) -> str:
        return escape(" ".join(text.split()))

    rows = [list(map(escape_line, row)) for row in (table.header, *table.rows)]
    return escape_line(table.title), rows


def _list_alignments(table: TextTable, left: str, right: str) -> list[str]:
    label_count = table.label_column_count
    return [left] * label_count + [right] * (len(table.header) - label_count)


def _format_markdown(table: TextTable) -> str:
    caption, (header, *rows) = _escape_table(
        table, lambda text: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)
    )
    lines = [header, _list_alignments(table, "---", "--:"), *rows]
    return f"{caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_latex(table: TextTable) -> str:
    caption, rows = _escape_table(table, lambda text: text.translate(_LATEX_ESCAPES))
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{''.join(_list_alignments(table, 'l', 'r'))}}}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
