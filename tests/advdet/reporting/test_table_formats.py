import csv
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from advdet.reporting.result_matrix import MatrixLayout, ResultMatrix
from advdet.reporting.table_formats import build_metric_table, write_table_files

MARKUP_NAME = "=1+1 <b>a|b</b> \\input{x} 5% [c](d) *é*_\n&"
RECORD = {"attack": "pgd:30", "ap50": 0.5, "ap": 0.25, "images": 10, "ap50_interval": [0.4, 0.6]}


@pytest.fixture
def output_directory(tmp_path):
    runs = [
        (Path("a"), RECORD | {"name": MARKUP_NAME}),
        (Path("b"), RECORD | {"name": "none", "images": 9}),
    ]
    matrix = ResultMatrix([record for _, record in runs], MatrixLayout(column_field="name"))
    table = build_metric_table(matrix, "ap50", MARKUP_NAME, ["Remark."])
    write_table_files(tmp_path, runs, ["name"], [table])
    return tmp_path


def read_csv_column(directory, field):
    with (directory / "tables.csv").open(newline="") as file:
        return [row[field] for row in csv.DictReader(file)]


def test_csv_escapes_formulas(output_directory):
    assert read_csv_column(output_directory, "name") == [f"'{MARKUP_NAME}", "none"]


def test_csv_names_run_directories(output_directory):
    assert read_csv_column(output_directory, "run") == ["a", "b"]


def test_csv_derives_recall_of_stored_record(tmp_path):
    write_table_files(tmp_path, [(Path("a"), RECORD | {"missed_share": 0.9})], [], [])
    assert read_csv_column(tmp_path, "recall") == ["0.1"]


def test_csv_omits_interval_below_ten_images(output_directory):
    assert read_csv_column(output_directory, "ap50_low") == ["0.4", ""]


def test_markdown_escapes_markup(output_directory):
    tokens = MarkdownIt().enable("table").parse((output_directory / "tables.md").read_text())
    texts = [
        [(child.type, child.content) for child in token.children]
        for token in tokens
        if token.type == "inline"
    ]
    name = " ".join(MARKUP_NAME.split())
    caption = f"AP50 in percent: {name}. Remark."
    expected = [caption, "Attack", name, "none", "pgd:30", "50.0", "50.0"]
    assert texts == [[("text", text)] for text in expected]


def test_latex_escapes_markup(output_directory):
    header = (output_directory / "tables.tex").read_text().splitlines()[5]
    assert r"\textbackslash{}input\{x\} 5\% {[}c{]}(d) {*}é{*}\_ \& & none \\" in header
