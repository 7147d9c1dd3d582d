"""Generates docs/NAME_results.md from experiments/NAME_results.md and the records in results/NAME.

Usage: python -m experiments.result_pages NAME [RUN_DIRECTORY ...]

The records of each given run are first copied to results/NAME.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import jinja2

from advdet.reporting.formatting import format_percent
from advdet.reporting.result_matrix import ResultMatrix
from advdet.runs.results_io import FORMAT, RESULTS_FILE, read_results
from advdet.utils.file_io import read_text, write_text
from apm_tf.reporting.published_results import DEFENSE_SCORES
from apm_tf.reporting.result_index import PEOPLE
from experiments.fusion import STUDY_DIRECTORY
from fusion_tf.records import FusionRecord
from fusion_tf.reporting.claims import check_findings
from fusion_tf.reporting.result_index import MODEL_LAYOUT, FusionResultIndex

ROOT = Path(__file__).parent.parent
_FIGURE_FIELDS = ("figures", "failures", "comparisons")  # they name images that are not copied


def _load_fusion_values(directory: Path) -> dict[str, Any]:
    paths = sorted(directory.rglob(RESULTS_FILE))
    records = [cast(FusionRecord, r) for path in paths for r in read_results(path.parent)]
    by_name = {(r["model"].removeprefix("runs/"), r["attack"]): r for r in records}
    study = [record for record in records if Path(record["model"]).parent.name == STUDY_DIRECTORY]
    return {
        "get_record": lambda model, attack: by_name[model, attack],
        "get_aps": lambda model, attack, objectives: [
            by_name[model, f"{attack}:objective={objective}"]["ap"] for objective in objectives
        ],
        "findings": check_findings(FusionResultIndex(ResultMatrix(study, MODEL_LAYOUT))),
        "milliseconds": json.loads(read_text(directory / "milliseconds.json")),
    }


def _load_inria_values(directory: Path) -> dict[str, Any]:
    return {
        "records": {
            path.parent.name: {record["attack"]: record for record in read_results(path.parent)}
            for path in directory.rglob(RESULTS_FILE)
        },
        "published": DEFENSE_SCORES[PEOPLE],
    }


# By NAME, the function from its directory in results/ to its template's variables.
PAGES: dict[str, Callable[[Path], dict[str, Any]]] = {
    "fusion": _load_fusion_values,
    "inria": _load_inria_values,
}


def get_page_path(name: str) -> Path:
    return ROOT / f"docs/{name}_results.md"


def copy_records(name: str, run_directory: Path) -> None:
    """Copy the results of `runs/A/scores/B` to `results/NAME/A/B`, with one record per line."""
    lines = [
        json.dumps({key: value for key, value in record.items() if key not in _FIGURE_FIELDS})
        for record in read_results(run_directory)
    ]
    parts = (part for part in run_directory.parts[1:] if part != "scores")
    text = f'{{"format": {FORMAT}, "records": [\n{",\n".join(lines)}\n]}}\n'
    write_text(ROOT.joinpath("results", name, *parts, RESULTS_FILE), text)


def render_page(name: str) -> str:
    """Return the page. A record that the template names and that is missing raises an error."""
    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["percent"] = format_percent
    template = environment.from_string(read_text(ROOT / f"experiments/{name}_results.md"))
    return template.render(PAGES[name](ROOT / "results" / name))


if __name__ == "__main__":
    page_name, *run_names = sys.argv[1:]
    for run_name in run_names:
        copy_records(page_name, Path(run_name))
    write_text(get_page_path(page_name), render_page(page_name))
