"""The pass/fail gate: thresholds on every scored row, and a JUnit file for CI systems."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import isclose
from pathlib import Path
from xml.etree import ElementTree

from advdet.config.base import GateConfig
from advdet.structures.records import EvaluationRecord, get_recall
from advdet.utils import console
from advdet.utils.file_io import write_text

JUNIT_FILE = "junit.xml"
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Gate[RecordT: EvaluationRecord]:
    """Judges the records of one evaluation.

    Attributes:
        config: Has at least one threshold.
        get_model_name: Returns a record's column in the tables.
        list_other_failures: Returns any further reasons why a record fails.
    """

    config: GateConfig
    get_model_name: Callable[[RecordT], str]
    list_other_failures: Callable[[RecordT], Iterable[str]] = lambda _: ()

    def add_verdicts(self, records: Sequence[RecordT]) -> None:
        """Set the `gate` field of each record."""
        for record in records:
            failures = [
                *compare_score("recall", get_recall(record), self.config.min_recall),
                *compare_score("AP50", record["ap50"], self.config.min_ap50),
                *self.list_other_failures(record),
            ]
            record["gate"] = {
                "passed": not failures,
                "failures": failures,
                "min_recall": self.config.min_recall,
                "min_ap50": self.config.min_ap50,
            }

    def report_verdicts(self, directory: Path, records: Sequence[RecordT]) -> None:
        """Write `junit.xml`, with one test case per record, and print each failed row."""
        failed_count = sum(not record["gate"]["passed"] for record in records)
        counts = {"tests": str(len(records)), "failures": str(failed_count), "errors": "0"}
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name=self.config.command)
        for record in records:
            model_name, attack = self.get_model_name(record), record["attack"]
            case = ElementTree.SubElement(suite, "testcase", classname=model_name, name=attack)
            if message := "; ".join(record["gate"]["failures"]):
                ElementTree.SubElement(case, "failure", message=message).text = message
                console.print_result(f"FAILED {model_name} under {attack}: {message}")
        ElementTree.indent(root)
        text = ElementTree.tostring(root, encoding="unicode", xml_declaration=True)
        write_text(directory / JUNIT_FILE, _INVALID_XML_CHARACTERS.sub("\ufffd", text) + "\n")
        console.print_result(
            f"Gate failed in {failed_count} of {len(records)} rows."
            if failed_count
            else f"Gate passed in {len(records)} of {len(records)} rows."
        )


def compare_score(name: str, score: float | None, threshold: float | None) -> list[str]:
    """Return the failure of `score` against an optional `threshold`, both in [0, 1], if any."""
    if threshold is None:
        return []
    if score is None:
        return [f"{name} is undefined, because no object was scored"]
    if score >= threshold or isclose(score, threshold):  # 57.9 / 100 is not exactly 0.579
        return []
    # As in the tables, unless that would read as reaching the threshold.
    digits = 1 if round(100 * score, 1) < round(100 * threshold, 6) else 4
    return [f"{name} {100 * score:.{digits}f}% is below the minimum of {threshold * 100:g}%"]
