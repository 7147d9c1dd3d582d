"""Runs commands as soon as their dependencies have finished."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from graphlib import TopologicalSorter

from experiments.gpus import assign_gpus, list_gpus
from experiments.plan import ExperimentCommand

_SINGLE_THREAD_ENVIRONMENT = {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}
_SIGNAL_STATUS_OFFSET = 128  # a shell's exit status for signal N is 128 + N


def run_process(command: ExperimentCommand, variables: Mapping[str, str]) -> int:
    """Run `command` in a new process, with more environment `variables`. Return its status."""
    # -P keeps the working directory off the module path, as the console scripts do.
    arguments = [sys.executable, "-P", "-m", command.package, *command.arguments]
    status = subprocess.run(arguments, env={**os.environ, **variables}, check=False).returncode
    return status if status >= 0 else _SIGNAL_STATUS_OFFSET - status


def run_commands(
    commands: Sequence[ExperimentCommand],
    job_count: int,
    run_command: Callable[[ExperimentCommand, Mapping[str, str]], int] = run_process,
) -> int:
    """Run each command after its dependencies. After a failure, start no further one.

    Args:
        commands: In order of priority. Exclusive ones wait until no other can run.
        job_count: The maximum number of commands that run at the same time. Above 1, each but an
            exclusive one gets one thread and its own share of the GPUs.
        run_command: See `run_process`.

    Returns:
        The exit status of the first command that failed, or 0.
    """
    sorter = TopologicalSorter({c.output_directory: c.dependencies for c in commands})
    sorter.prepare()
    pending = sorted(commands, key=lambda command: command.is_exclusive)
    ready_directories: set[str] = set()
    running: dict[Future[int], ExperimentCommand] = {}
    gpus = list_gpus() if job_count > 1 else []
    gpus_by_command: dict[ExperimentCommand, list[str]] = {}
    with ThreadPoolExecutor(job_count) as executor:  # its exit waits for the running commands
        while sorter.is_active():
            ready_directories.update(sorter.get_ready())
            for command in [c for c in pending if c.output_directory in ready_directories]:
                needs_all_cores = any(c.is_exclusive for c in (command, *running.values()))
                if len(running) >= (1 if needs_all_cores else job_count):
                    break
                pending.remove(command)
                variables: dict[str, str] = {}
                if job_count > 1 and not command.is_exclusive:
                    variables |= _SINGLE_THREAD_ENVIRONMENT
                    used_gpus = [gpu for c in running.values() for gpu in gpus_by_command[c]]
                    gpus_by_command[command] = assign_gpus(gpus, used_gpus, job_count)
                    if gpus:
                        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_by_command[command])
                running[executor.submit(run_command, command, variables)] = command
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                command = running.pop(future)
                if status := future.result():
                    print(
                        f"run_experiments.sh: {command.program_name} {command.name} --out={command}"
                        f" exited with status {status}; no further command is started.",
                        file=sys.stderr,
                    )
                    return status
                sorter.done(command.output_directory)
    return 0
