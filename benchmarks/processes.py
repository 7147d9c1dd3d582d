"""Runs and measures command lines in new processes."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
SLICE_SECONDS = 0.5  # long enough that refilling the caches is negligible


class ProcessUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


class LoggedProcess(subprocess.Popen[bytes]):
    """`PYTHON -m COMMAND` in `directory`, with the packages of `checkout`."""

    def __init__(
        self,
        command: str | Sequence[str],
        directory: Path,
        checkout: Path = ROOT,
        python: Path = Path(sys.executable),
    ) -> None:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run would compile every module
        arguments = [python, "-m", *(command.split() if isinstance(command, str) else command)]
        self._description = f"{command} in {checkout}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115, closed on exit
        super().__init__(
            arguments, stdout=self._log, stderr=self._log, cwd=directory, env=environment
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()
        self._log.close()

    def check_status(self, status: int | None) -> None:
        """Exit with the process's output if `status` is a failure."""
        if status:
            self._log.seek(0)
            sys.exit(f"{self._description} failed:\n{self._log.read().decode()}")


def measure_command(command: str, directory: Path, checkout: Path = ROOT) -> ProcessUsage:
    """Run a `LoggedProcess` to its end. Exit if it fails."""
    start_time = time.perf_counter()
    with LoggedProcess(command, directory, checkout) as process:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.check_status(status)
    return ProcessUsage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


class SlicedProcess(LoggedProcess):
    """A process that runs only during `run_slice`, and is suspended otherwise.

    Processes that alternate like this each have all the cores, and see the same changes in the
    speed of a shared machine. So the ratio of their times holds where the times themselves drift.
    """

    def __enter__(self) -> Self:
        self.send_signal(signal.SIGSTOP)
        self._slices: list[tuple[float, float]] = []
        return self

    def run_slice(self, seconds: float = SLICE_SECONDS) -> bool:
        """Return whether the process is unfinished afterwards. Exit if it fails."""
        if self.returncode is None:
            start_time = time.monotonic()
            self.send_signal(signal.SIGCONT)
            try:
                self.check_status(self.wait(seconds))
            except subprocess.TimeoutExpired:
                self.send_signal(signal.SIGSTOP)
                self.check_status(self.returncode)  # set if it ended just before the signal
            self._slices.append((start_time, time.monotonic()))
        return self.returncode is None

    def get_running_seconds(self, start_time: float = 0, end_time: float = float("inf")) -> float:
        """Return how long the process ran between two values of `time.monotonic`."""
        overlaps = (min(end, end_time) - max(start, start_time) for start, end in self._slices)
        return sum(max(overlap, 0) for overlap in overlaps)
