"""Processes that run in alternating time slices."""

import time

import pytest

from benchmarks.processes import SlicedProcess, measure_command

CLOCK_LOGGER = """
import time
with open("times", "w", buffering=1) as log:
    for _ in range(30):
        log.write(f"{time.monotonic()}\\n")
        time.sleep(0.01)
"""


def test_sliced_process_runs_only_during_its_slices(tmp_path):
    (tmp_path / "logger.py").write_text(CLOCK_LOGGER)
    pauses = []
    with SlicedProcess("logger", tmp_path) as process:
        while process.run_slice(0.05):
            time.sleep(0.05)  # the signal is asynchronous
            start_time = time.monotonic()
            time.sleep(0.03)
            pauses.append((start_time, time.monotonic()))
    times = list(map(float, (tmp_path / "times").read_text().split()))
    assert len(times) == 30
    assert pauses
    assert not any(start < value < end for value in times for start, end in pauses)
    assert all(process.get_running_seconds(*pause) == 0 for pause in pauses)
    split_time = times[15]
    parts = process.get_running_seconds(0, split_time), process.get_running_seconds(split_time)
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(process.get_running_seconds())


def test_failure_exits_with_the_output_of_the_process(tmp_path):
    (tmp_path / "failing.py").write_text("raise SystemExit('the cause')")
    with pytest.raises(SystemExit, match="the cause"):
        measure_command("failing", tmp_path)
    with (
        SlicedProcess("failing", tmp_path) as process,
        pytest.raises(SystemExit, match="the cause"),
    ):
        process.run_slice(60)
