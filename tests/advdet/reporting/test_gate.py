from operator import itemgetter
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from advdet.reporting.gate import Gate
from apm_tf.config import EvaluateConfig


def build_record(ap50=0.9, recall=0.9, **fields):
    scores = {"ap50": ap50} | ({} if recall is None else {"missed_share": 1 - recall})
    return {"defense": "lgs", "attack": "clean", **scores, **fields}


def judge_records(records, list_failures=lambda _: (), **thresholds):
    gate = Gate(EvaluateConfig(**thresholds), itemgetter("defense"), list_failures)
    gate.add_verdicts(records)
    return gate


@given(st.integers(0, 1000), st.integers(0, 1000))
def test_gate_passes_exactly_the_recalls_that_reach_the_threshold(hit_count, required_count):
    record = build_record(recall=hit_count / 1000)
    judge_records([record], min_recall=required_count / 1000)
    assert record["gate"]["passed"] == (hit_count >= required_count)


@pytest.mark.parametrize("recall", [0.1, 0.2, 0.3, 0.7])
def test_gate_passes_a_recall_equal_to_the_threshold(recall):
    record = build_record(recall=recall)
    judge_records([record], min_recall=recall)
    assert record["gate"]["passed"]


def test_gate_names_each_score_below_its_threshold():
    record = build_record(ap50=0.49996, recall=0.25)
    judge_records([record], min_recall=0.8, min_ap50="50%")
    assert record["gate"] == {
        "passed": False,
        "failures": [
            "recall 25.0% is below the minimum of 80%",
            "AP50 49.9960% is below the minimum of 50%",
        ],
        "min_recall": 0.8,
        "min_ap50": 0.5,
    }


@pytest.mark.parametrize("threshold", ["min_recall", "min_ap50"])
def test_gate_fails_a_row_without_objects(threshold):
    record = build_record(ap50=None, recall=None)
    judge_records([record], **{threshold: 0})
    assert "no object was scored" in record["gate"]["failures"][0]


def test_gate_fails_an_invalid_row_whatever_its_scores():
    record = build_record(1, 1)
    judge_records([record], lambda _: ["the attack stalled"], min_ap50=0)
    assert (record["gate"]["passed"], record["gate"]["failures"]) == (False, ["the attack stalled"])


def test_junit_file_has_one_case_per_row(tmp_path, capsys):
    records = [build_record(), build_record(0.1, attack="pgd:30")]
    judge_records(records, min_ap50=0.5).report_verdicts(tmp_path, records)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert [(c.get("classname"), c.get("name"), len(c.findall("failure"))) for c in suite] == [
        ("lgs", "clean", 0),
        ("lgs", "pgd:30", 1),
    ]
    assert "FAILED lgs under pgd:30: AP50 10.0%" in capsys.readouterr().out


def test_junit_file_keeps_markup_and_invalid_characters_out_of_the_xml(tmp_path):
    records = [build_record(defense='<a b="c">&\x1b\udce9')]
    judge_records(records, min_ap50=0).report_verdicts(tmp_path, records)
    case = ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase")
    assert case.get("classname") == '<a b="c">&\ufffd\ufffd'
