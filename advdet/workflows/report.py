"""The `report` command: merge run directories."""

import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from advdet.config.base import ReportConfig
from advdet.reporting.base import Reporter
from advdet.runs.directory import lock_run_directory
from advdet.runs.manifest import RunManifest
from advdet.runs.results_io import list_figure_files, read_results, write_results
from advdet.structures.records import EvaluationRecord, list_figure_owners
from advdet.utils.file_io import write_atomically


def merge_runs(
    config: ReportConfig,
    reporter: Reporter,
    write_more: Callable[[Path, Sequence[Any]], None] = lambda *_: None,
) -> list[EvaluationRecord]:
    """Copy the records and figures of `config.runs` into one directory, and present them.

    Args:
        config: Names the runs and the output directory.
        reporter: Writes the page and the tables.
        write_more: Writes further files, given the output directory and the records.

    Raises:
        UserError: A run has no results, or `reporter` cannot present them.
    """
    output_directory = config.output_directory
    directories = [Path(name).expanduser() for name in config.runs]
    runs = [(directory, record) for directory in directories for record in read_results(directory)]
    records = [record for _, record in runs]
    reporter.check_records(records)
    fingerprints = {"results": hashlib.sha256(json.dumps(records).encode()).hexdigest()[:16]}
    with lock_run_directory(output_directory, RunManifest.from_config(config, fingerprints)):
        illustrated: list[tuple[Path, Any]] = [
            (directory, item) for directory, r in runs for item in list_figure_owners(r)
        ]
        for item_index, (directory, item) in enumerate(illustrated):
            source_paths = list_figure_files(directory, item)
            item["figures"] = [f"figures/{item_index}-{i}.jpg" for i in range(len(source_paths))]
            for name, source_path in zip(item["figures"], source_paths, strict=True):
                with write_atomically(output_directory / name) as path:
                    shutil.copyfile(source_path, path)
        write_more(output_directory, records)
        write_results(output_directory, records)
        reporter.write_report(output_directory, records)
        reporter.write_table_files(output_directory, runs)
    return records
