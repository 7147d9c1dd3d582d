from unittest.mock import create_autospec

import pytest

from advdet.errors import UserError
from advdet.reporting.base import Reporter
from advdet.runs.results_io import read_results, write_results
from advdet.workflows.report import merge_runs
from apm_tf.config import DefenseReportConfig


def write_run(directory, ap50):
    """Write a record and a failure example, each with a figure whose text identifies it."""
    failures = [{"figures": ["failure.jpg"]}]
    scores = {"attack": "clean", "ap50": ap50, "ap": 0, "images": 1}
    write_results(directory, [scores | {"figures": ["first.jpg"], "failures": failures}])
    for stem in "first", "failure":
        (directory / f"{stem}.jpg").write_text(f"{directory.name} {stem}")
    return str(directory)


@pytest.fixture
def merge_two_runs(tmp_path):
    runs = write_run(tmp_path / "a", 0.25), write_run(tmp_path / "b", 0.5)
    config = DefenseReportConfig(runs=runs, out=str(tmp_path / "out"))
    return lambda: merge_runs(config, create_autospec(Reporter, instance=True))


def test_merge_runs_copies_each_figure_under_distinct_name(merge_two_runs, tmp_path):
    records = merge_two_runs()
    assert records == read_results(tmp_path / "out")
    assert [record["ap50"] for record in records] == [0.25, 0.5]
    items = [item for record in records for item in (record, *record["failures"])]
    texts = [(tmp_path / "out" / name).read_text() for item in items for name in item["figures"]]
    assert texts == ["a first", "a failure", "b first", "b failure"]


def test_merge_runs_repeats_for_same_results(merge_two_runs):
    assert merge_two_runs() == merge_two_runs()


def test_merge_runs_refuses_changed_results(merge_two_runs, tmp_path):
    merge_two_runs()
    write_run(tmp_path / "b", 0.75)
    with pytest.raises(UserError, match="the content of its results has changed"):
        merge_two_runs()
