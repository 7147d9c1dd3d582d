"""A running command: its locked directory, devices and trace options."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import tensorflow as tf

from advdet.config.base import RunConfig
from advdet.runs.directory import lock_run_directory
from advdet.runs.manifest import RunManifest
from advdet.runs.results_io import RESULTS_FILE, read_results
from advdet.runtime.compilation import TraceOptions, select_compute_dtype
from advdet.runtime.distribute import DistributedContext, create_distributed_context
from advdet.structures.records import EvaluationRecord
from advdet.utils import console


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What a workflow needs while it holds its run directory.

    Attributes:
        directory: The run directory. Without `--out` it is temporary.
        is_temporary: The directory is deleted when the run ends.
        was_migrated: This process migrated the directory from format 1.
    """

    directory: Path
    distributed: DistributedContext
    trace_options: TraceOptions
    batch_size: int
    seed: int
    is_temporary: bool = False
    was_migrated: bool = False

    @property
    def validation_trace_options(self) -> TraceOptions:
        """Validation always computes in float32."""
        return replace(self.trace_options, compute_dtype=tf.float32)

    def load_finished_records(self) -> list[EvaluationRecord] | None:
        """Return the stored records if the run has finished. Every worker must call this."""
        is_finished = (self.directory / RESULTS_FILE).is_file()
        self.distributed.synchronize_workers()  # so that every worker gets the same answer
        return read_results(self.directory) if is_finished else None


@contextmanager
def connect_workers(
    config: RunConfig, image_count: int | None = None
) -> Iterator[DistributedContext]:
    """Set up the devices of `--strategy`. Inside the context, only the chief prints.

    `image_count` is that of `create_distributed_context`.
    """
    distributed = create_distributed_context(config.strategy, image_count)
    with nullcontext() if distributed.is_chief else console.disable_output():
        yield distributed


@contextmanager
def open_run(
    config: RunConfig,
    fingerprints: Mapping[str, str],
    distributed: DistributedContext,
    *,
    runs_user_code: bool = False,
) -> Iterator[RunContext]:
    """Lock the run directory of `config`, or create a temporary one if `config.out` is unset.

    Args:
        config: The settings, with every default resolved.
        fingerprints: Hashes of the weights and data. A resume requires the same.
        distributed: From `connect_workers`.
        runs_user_code: Turns XLA off, which may lack the operations of a user's function.

    Raises:
        UserError: See `lock_run_directory`.
    """
    manifest = RunManifest.from_config(config, fingerprints)
    options = TraceOptions(
        compute_dtype=select_compute_dtype(config.precision), allow_xla=not runs_user_code
    )
    with (
        nullcontext(config.output_directory)
        if config.out
        else tempfile.TemporaryDirectory() as path,
        lock_run_directory(Path(path), manifest, is_chief=distributed.is_chief) as was_migrated,
    ):
        distributed.synchronize_workers()  # no worker writes before the chief holds the lock
        yield RunContext(
            directory=Path(path),
            distributed=distributed,
            trace_options=options,
            batch_size=config.batch_size,
            seed=config.seed,
            is_temporary=not config.out,
            was_migrated=was_migrated,
        )
