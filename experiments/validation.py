"""Checks every command's flags and data before the first command starts."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from advdet.config.base import Config
from advdet.errors import UserError
from experiments.plan import ExperimentCommand

type DataWriters = Mapping[str, Callable[[], None]]


def parse_command(command: ExperimentCommand) -> Config:
    """Return the config that `command` runs with, or raise `UserError`."""
    with _identify_command(command):
        return import_module(f"{command.package}.cli").PROGRAM.parse_command(command.arguments)


def check_commands(commands: Sequence[ExperimentCommand], data_writers: DataWriters) -> None:
    """Check all flags, write the derived datasets that are used, and check all inputs.

    Raises:
        UserError: A command would refuse its flags or its data.
    """
    configs = list(map(parse_command, commands))
    # A separate process, so that no memory of TensorFlow or of the annotations stays allocated.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL)
    ) as executor:
        executor.submit(check_data, commands, configs, data_writers).result()


def check_data(
    commands: Sequence[ExperimentCommand], configs: Sequence[Config], data_writers: DataWriters
) -> None:
    """Do the part of `check_commands` that imports TensorFlow, in this process."""
    from advdet.utils.console import suppress_native_stderr

    sources = {config.to_flags().get("data") for config in configs}
    for write_data in {write for source, write in data_writers.items() if source in sources}:
        write_data()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    for command, config in zip(commands, configs, strict=True):
        with suppress_native_stderr():
            checks = import_module(f"{command.package}.workflows.checks")
        with _identify_command(command):
            checks.check_inputs(config, command.dependencies.__contains__)


@contextmanager
def _identify_command(command: ExperimentCommand) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{command.program_name} {command.name} --out={command}: {error}") from None
