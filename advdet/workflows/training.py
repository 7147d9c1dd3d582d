"""The one training workflow: train with validation, then save and present."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from advdet.config.base import TrainingConfig
from advdet.data.training_loader import BatchLoader
from advdet.evaluation.validation import Validator
from advdet.reporting.base import Reporter
from advdet.runs.context import RunContext
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import EvaluationRecord
from advdet.training.phase import TrainingPhase
from advdet.training.trainer import TrainerConfig, run_training_loop
from advdet.workflows.evaluation import present_stored_records, publish_records


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """What one run trains, and how it ends.

    Attributes:
        finish: Called on the chief with the seconds spent on updates. It saves the weights and
            returns the run's records.
    """

    phases: Sequence[TrainingPhase]
    loader: BatchLoader
    validator: Validator
    finish: Callable[[float | None], list[EvaluationRecord]]


def run_training(
    run: RunContext,
    config: TrainingConfig,
    training_images: TrainingImages,
    build_plan: Callable[[], TrainingPlan],
    reporter: Reporter,
    *,
    reuse_results: bool = True,
) -> list[EvaluationRecord]:
    """Train or resume, or present the stored records of a finished run.

    Args:
        run: From `open_run`.
        config: Sets the batch sizes, weight decay, checkpoint interval and validation count.
        training_images: Every image that the weights depend on. Scoring leaves these out.
        build_plan: Called only if there is work left.
        reporter: Presents the records.
        reuse_results: False if `finish` depends on settings that a resume may change.

    Returns:
        The records. Workers other than the chief may get none.
    """
    is_chief = run.distributed.is_chief
    if is_chief:
        training_images.write(run.directory)
    if reuse_results and (records := run.load_finished_records()) is not None:
        return present_stored_records(run, records, reporter)
    plan = build_plan()
    trainer_config = TrainerConfig(
        batch_size=config.batch_size,
        micro_batch_size=config.micro_batch_size,
        weight_decay=config.weight_decay,
        checkpoint_seconds=config.checkpoint_seconds,
        validations=config.validations,
        trace_options=run.trace_options,
    )
    seconds = run_training_loop(
        plan.phases, plan.loader, trainer_config, run.distributed, run.directory, plan.validator
    )
    run.distributed.synchronize_workers()
    records = []
    if is_chief:
        records = plan.finish(seconds)
        publish_records(run, records, reporter)
    run.distributed.synchronize_workers()
    return records
