"""The one evaluation workflow: run or resume the cases, then write and present the records."""

from collections.abc import Callable, Sequence
from typing import Any

from advdet.evaluation.case import EvaluationCase
from advdet.evaluation.evaluator import Evaluator
from advdet.reporting.base import Reporter
from advdet.reporting.gate import Gate
from advdet.runs.context import RunContext
from advdet.runs.results_io import write_results
from advdet.runs.tensorboard import log_records, open_summary_writer
from advdet.structures.records import EvaluationRecord, list_figure_owners
from advdet.workflows.data_selection import ScoredData


def create_evaluator(run: RunContext, data: ScoredData) -> Evaluator:
    return Evaluator(
        dataset=data.dataset,
        distributed=run.distributed,
        directory=run.directory,
        batch_size=run.batch_size,
        seed=run.seed,
        excluded_indices=data.excluded_indices,
    )


def publish_records(run: RunContext, records: list[EvaluationRecord], reporter: Reporter) -> None:
    """Write `results.json`, which marks the run as finished, and then the report."""
    write_results(run.directory, records)
    reporter.write_report(run.directory, records)


def present_stored_records(
    run: RunContext, records: list[EvaluationRecord], reporter: Reporter
) -> list[EvaluationRecord]:
    """Write the report of a finished run again, and return its `records`."""
    reporter.check_records(records)
    if run.distributed.is_chief:
        reporter.write_report(run.directory, records)
    return records


def run_evaluation(
    run: RunContext,
    build_cases: Callable[[], tuple[Evaluator, Sequence[EvaluationCase]]],
    reporter: Reporter,
    finish: Callable[[Evaluator, list[EvaluationRecord]], None] = lambda *_: None,
    gate: Gate[Any] | None = None,
) -> list[EvaluationRecord]:
    """Evaluate, or present the stored records of a finished run.

    Args:
        run: From `open_run`.
        build_cases: Called only if there is work left.
        reporter: Presents the records, unless the directory is temporary.
        finish: Called on the chief before the records are written. It may add fields or files.
        gate: Judges the records, also those of a finished run, whose verdicts it replaces.

    Returns:
        The records, in the order of the cases. Workers other than the chief may get none.
    """
    # A migrated run is scored again from its log, since format 1 could write wrong files.
    records = run.load_finished_records()
    if records is not None and not (run.was_migrated and run.distributed.worker_count == 1):
        if not gate:
            return present_stored_records(run, records, reporter)
        reporter.check_records(records)
        gate.add_verdicts(records)
        if run.distributed.is_chief:
            publish_records(run, records, reporter)
            gate.report_verdicts(run.directory, records)
        return records
    evaluator, cases = build_cases()
    records = evaluator.evaluate(cases)
    if gate:
        gate.add_verdicts(records)
    if run.distributed.is_chief:
        finish(evaluator, records)
        if run.is_temporary:
            _remove_figure_names(records)
        else:
            with open_summary_writer(run.directory):
                log_records("test", [c.model_name for c in cases], records, run.directory, step=0)
            publish_records(run, records, reporter)
            if gate:
                gate.report_verdicts(run.directory, records)
    run.distributed.synchronize_workers()
    return records


def _remove_figure_names(records: Sequence[EvaluationRecord]) -> None:
    for record in records:
        for owner in list_figure_owners(record):
            del owner["figures"]
