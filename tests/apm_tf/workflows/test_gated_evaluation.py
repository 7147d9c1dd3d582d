"""`evaluate --min_recall --min_ap50`, from the command line to the exit status."""

import json
from xml.etree import ElementTree

import pytest
from factories import read_records

pytestmark = pytest.mark.slow

ARGUMENTS = "evaluate", "--limit=4", "--strategy=single"


def count_junit_failures(directory):
    return len(ElementTree.parse(directory / "junit.xml").findall(".//failure"))


def test_failed_gate_exits_with_status_3_after_writing_all_results(apm, tmp_path):
    apm(
        *ARGUMENTS, "--attacks=clean,oracle,pgd:10", "--min_ap50=0.9", f"--out={tmp_path}", status=3
    )
    records = read_records(tmp_path)
    assert records["none", "clean"]["gate"]["passed"]
    assert not records["none", "pgd:10"]["gate"]["passed"]
    assert count_junit_failures(tmp_path) == sum(r["ap50"] < 0.9 for r in records.values())
    assert (tmp_path / "report.html").is_file()


def test_finished_run_is_judged_again_with_new_thresholds(apm, tmp_path):
    arguments = *ARGUMENTS, "--attacks=noise", f"--out={tmp_path}"
    apm(*arguments)
    assert not (tmp_path / "junit.xml").exists()
    results = json.loads((tmp_path / "results.json").read_text())
    results["records"][0] |= {"missed_share": 0.5, "recall": 0.5}  # a rerun would overwrite this
    (tmp_path / "results.json").write_text(json.dumps(results))
    apm(*arguments, "--min_recall=51", status=3)
    assert count_junit_failures(tmp_path) == 1
    apm(*arguments, "--min_recall=50")
    assert count_junit_failures(tmp_path) == 0


def test_failed_audit_check_fails_the_gate(apm, tmp_path):
    arguments = *ARGUMENTS, "--limit=1", "--attacks=worst:50", f"--out={tmp_path}"
    apm(*arguments)
    results = json.loads((tmp_path / "results.json").read_text())
    checks = results["records"][0]["audit"]["checks"]
    for is_passed, status in ((True, 0), (False, 3)):
        for check in checks:
            check |= {"passed": is_passed, "status": "passed" if is_passed else "failed"}
        (tmp_path / "results.json").write_text(json.dumps(results))
        apm(*arguments, "--min_ap50=0", status=status)
    assert checks[0]["check"] in read_records(tmp_path)["none", "worst:50"]["gate"]["failures"][0]
