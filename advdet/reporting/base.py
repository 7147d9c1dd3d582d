"""The interface through which workflows present records, whichever package produced them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from advdet.structures.records import EvaluationRecord


class Reporter(Protocol):
    """Presents the records of one package."""

    def check_records(self, records: Sequence[EvaluationRecord]) -> None:
        """Validate records that were read from a file, before any other method receives them.

        Raises:
            UserError: A record is of a program that this reporter cannot present, lacks a
                required field, or has a field of the wrong type.
        """

    def write_report(self, directory: Path, records: Sequence[EvaluationRecord]) -> None:
        """Print the tables of `records` and write `report.html` into `directory`."""

    def write_table_files(
        self, directory: Path, runs: Sequence[tuple[Path, EvaluationRecord]]
    ) -> None:
        """Write `tables.csv`, `tables.md` and `tables.tex` for (run directory, record) pairs."""
