"""`results.json`: the records that every table and page is drawn from."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from advdet.errors import UserError, wrap_parse_errors
from advdet.structures.records import EvaluationRecord
from advdet.utils.file_io import MAX_JSON_BYTES, read_text, write_text

FORMAT = 1
RESULTS_FILE = "results.json"
_REQUIRED_FIELDS = ("attack", "ap50", "ap", "images")


def write_results(directory: Path, records: Sequence[EvaluationRecord]) -> None:
    text = json.dumps({"format": FORMAT, "records": records}, indent=1, allow_nan=False)
    write_text(directory / RESULTS_FILE, text + "\n")


def read_results(directory: Path) -> list[EvaluationRecord]:
    """Return the records of a run directory.

    Raises:
        UserError: The file is missing, malformed, or of a later format.
    """
    path = directory / RESULTS_FILE
    with wrap_parse_errors(path, "an advdet results file"):
        content = json.loads(read_text(path, MAX_JSON_BYTES))
        if content["format"] > FORMAT:
            raise UserError(f"{path} has format {content['format']}; upgrade advdet to read it.")
        for record in content["records"]:
            for name in _REQUIRED_FIELDS:
                if not isinstance(record, dict) or name not in record:
                    raise KeyError(name)
        return list(content["records"])


def list_figure_files(directory: Path, record: Mapping[str, Any]) -> list[Path]:
    """Return the figures of a record or failure example that exist.

    A results file may come from anyone, so it can name only JPEG files inside its own directory.
    """
    paths = [(directory / name).resolve() for name in record.get("figures", [])]
    root = directory.resolve()
    return [p for p in paths if p.is_relative_to(root) and p.suffix == ".jpg" and p.is_file()]
