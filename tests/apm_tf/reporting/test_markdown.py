import re
from pathlib import Path

import pytest

from advdet.errors import UserError
from advdet.runs.results_io import read_results
from apm_tf.reporting.markdown import render_paper_results
from apm_tf.reporting.result_index import PEOPLE

ROOT = Path(__file__).parents[3]
RUN_DIRECTORIES = sorted(path.parent for path in ROOT.glob("results/apm-small/*/*/results.json"))


@pytest.fixture(scope="module")
def records():
    return [record for directory in RUN_DIRECTORIES for record in read_results(directory)]


def list_table_numbers(page):
    return [int(number) for number in re.findall(r"^## Table (\d):", page, re.MULTILINE)]


def test_report_command_reproduces_docs_page(apm, tmp_path):
    apm("report", "--paper", *RUN_DIRECTORIES, f"--out={tmp_path}")
    assert (tmp_path / "results.md").read_text() == (ROOT / "docs/results.md").read_text()


def test_page_has_all_eight_tables(records):
    assert list_table_numbers(render_paper_results(records)) == list(range(1, 9))


def test_page_is_independent_of_record_order(records):
    assert render_paper_results(records[::-1]) == render_paper_results(records)


def test_page_omits_tables_without_records(records):
    selected = [
        record
        for record in records
        if record["threat"].startswith(PEOPLE) and record["defense"].endswith("/apm")
    ]
    assert list_table_numbers(render_paper_results(selected)) == [8]


def test_page_accepts_short_and_long_fingerprints(records):
    record = records[0] | {"data_fingerprint": records[0]["data_fingerprint"] + ".content"}
    assert render_paper_results([record, *records[1:]]) == render_paper_results(records)


def test_page_states_missing_intervals(records):
    page = render_paper_results([record | {"images": 9} for record in records])
    assert page.count("too few images for an interval") == 2
    assert "widest interval" not in page


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"weights": "other"}, "weights='other' .* one size"),
        ({"data_fingerprint": "other"}, "data_fingerprint='other' .* one size"),
        ({"resize": "stretch"}, "resize='stretch' .* one size"),
        ({"threat": None}, "threat=None; expected per_image or per_object"),
        ({"ap50": None}, "has no AP50"),
    ],
)
def test_page_rejects_records_of_other_experiments(records, fields, expected):
    with pytest.raises(UserError, match=expected):
        render_paper_results([records[0] | fields, *records])
