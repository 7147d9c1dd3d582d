"""The training loop of every method: phases, checkpoints, validation and TensorBoard."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tensorflow as tf

from advdet.data.batching import prefetch_items
from advdet.data.training_loader import BatchLoader
from advdet.runs.tensorboard import open_summary_writer
from advdet.runtime.compilation import TraceOptions
from advdet.runtime.distribute import DistributedContext
from advdet.training.checkpoint import Checkpoint
from advdet.training.phase import TrainingPhase
from advdet.training.train_step import TrainStep
from advdet.utils import console

CHECKPOINT_FILE = "checkpoint.npz"


@dataclass(frozen=True)
class TrainerConfig:
    """The settings that all phases of a run share.

    Attributes:
        batch_size: The number of examples per update, over all replicas.
        weight_decay: Passed to each phase's optimizer factory.
        checkpoint_seconds: The interval between checkpoints. Each validation also saves one.
        validations: The number of validations per phase, evenly spaced, the last at its end.
        trace_options: The precision and compilation options of the training step.
        micro_batch_size: The most examples in one pass of a replica. None sets no limit.
    """

    batch_size: int
    weight_decay: float = 5e-4
    checkpoint_seconds: float = 30.0
    validations: int = 4
    trace_options: TraceOptions = field(default_factory=TraceOptions)
    micro_batch_size: int | None = None


def run_training_loop(
    phases: Sequence[TrainingPhase],
    loader: BatchLoader,
    config: TrainerConfig,
    context: DistributedContext,
    output_directory: Path,
    validate: Callable[[int], None],
) -> float | None:
    """Run `phases` in order, resuming from the checkpoint in `output_directory` if there is one.

    Args:
        phases: Their order is part of the checkpoint format.
        loader: Supplies the training examples.
        config: The settings that the phases share.
        context: The strategy in whose scope the phases' variables were created.
        output_directory: Receives the checkpoint and the TensorBoard events.
        validate: Called on the chief with the number of completed steps, while the summary writer
            is open.

    Returns:
        The seconds spent on updates, excluding compilation, validation and checkpoints. None if a
        restored checkpoint did not store them.

    Raises:
        UserError: The checkpoint does not match `phases`, or the loss is not finite.
    """
    train_steps = [
        TrainStep(
            phase,
            loader,
            context,
            batch_size=config.batch_size,
            weight_decay=config.weight_decay,
            trace_options=config.trace_options,
            micro_batch_size=config.micro_batch_size,
        )
        for phase in phases
    ]
    # A variable that several phases update is stored once.
    state = {id(variable): variable for train_step in train_steps for variable in train_step.state}
    checkpoint = Checkpoint(output_directory / CHECKPOINT_FILE, list(state.values()))
    restored_step = checkpoint.restore()
    context.synchronize_workers()  # every worker reads the checkpoint before the chief replaces it
    if restored_step:
        console.log_info(f"Resuming after step {restored_step}.")

    phase_start, last_save_time = 0, time.monotonic()
    for phase, train_step in zip(phases, train_steps, strict=True):
        step_indices = range(max(phase_start, restored_step), phase_start + phase.steps)
        validation_steps = _compute_validation_steps(phase_start, phase.steps, config.validations)
        completed_count = phase.steps - len(step_indices)
        with (
            open_summary_writer(output_directory if context.is_chief else None),
            console.track_progress(phase.name, phase.steps, completed_count) as advance_progress,
        ):
            prefetched_shards = prefetch_items(train_step.load_shards, step_indices)
            for step_index, shards in enumerate(prefetched_shards, step_indices.start):
                start_time = time.monotonic()
                loss_terms = train_step.run_update(shards, step_index)
                if step_index > step_indices.start:  # the first step includes compilation
                    checkpoint.update_seconds += time.monotonic() - start_time
                advance_progress(1, f"loss {sum(loss_terms.values()):.3f}")
                if not context.is_chief:
                    continue
                step = step_index + 1
                for name, value in loss_terms.items():
                    tf.summary.scalar(f"loss/{name}", value, step)
                if step in validation_steps:
                    validate(step)
                is_save_due = time.monotonic() - last_save_time >= config.checkpoint_seconds
                if step in validation_steps or is_save_due:
                    tf.summary.flush()
                    checkpoint.save(step)
                    last_save_time = time.monotonic()
        phase_start += phase.steps
    return None if math.isnan(checkpoint.update_seconds) else round(checkpoint.update_seconds, 1)


def _compute_validation_steps(phase_start: int, step_count: int, validation_count: int) -> set[int]:
    """Return evenly spaced steps, rounded up, of which the last ends the phase."""
    return {
        phase_start + -(-step_count * number // validation_count)
        for number in range(1, validation_count + 1)
    }
