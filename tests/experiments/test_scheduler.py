import threading
import time

import pytest

from experiments.gpus import list_gpus
from experiments.plan import ExperimentPlan
from experiments.registry import build_plan
from experiments.scheduler import run_commands, run_process

TIMEOUT_SECONDS = 10


class RecordingRunner:
    """Records, as each command starts, which commands are running and which have finished."""

    def __init__(self):
        self.running, self.finished, self.starts = set(), set(), []
        self.lock = threading.Lock()

    def __call__(self, command, variables):
        with self.lock:
            self.starts.append((command, variables, set(self.running), set(self.finished)))
            self.running.add(command)
        time.sleep(0.002)
        with self.lock:
            self.running.remove(command)
            self.finished.add(str(command))
        return 0


def record_starts(name, job_count):
    runner, commands = RecordingRunner(), list(build_plan(name).commands.values())
    assert run_commands(commands, job_count, runner) == 0
    assert sorted(str(start[0]) for start in runner.starts) == sorted(map(str, commands))
    return runner.starts


@pytest.mark.parametrize("job_count", [1, 3])
@pytest.mark.parametrize("name", ["tables-small", "fusion-study"])
def test_run_commands_obeys_dependencies_and_the_job_count(name, job_count):
    for command, _, running, finished in record_starts(name, job_count):
        assert command.dependencies <= finished
        assert len(running) < job_count


def test_run_commands_runs_an_exclusive_command_alone_on_all_cores():
    for command, variables, running, _ in record_starts("tables-small", 3):
        assert variables.get("OMP_NUM_THREADS") == (None if command.is_exclusive else "1")
        assert not (running and any(c.is_exclusive for c in (command, *running)))


@pytest.mark.parametrize(
    ("visible", "job_count", "share_size", "max_users"),
    [("4,5,7", 3, 1, 1), ("0,1,2,3", 2, 2, 1), ("0,1", 4, 1, 2)],
)
def test_run_commands_shares_a_gpu_only_if_there_are_more_jobs(
    visible, job_count, share_size, max_users, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    starts = record_starts("fusion-study", job_count)
    values = {command: variables.get("CUDA_VISIBLE_DEVICES") for command, variables, *_ in starts}
    for command, _, running, _ in starts:
        if command.is_exclusive:
            assert values[command] is None
            continue
        gpus = [gpu for c in (command, *running) for gpu in values[c].split(",")]
        assert len(gpus) == share_size * (len(running) + 1)
        assert set(gpus) <= set(visible.split(","))
        assert max(map(gpus.count, gpus)) <= max_users


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["GPU-a", "GPU-b"]), ("", []), ("-1", []), ("2, 0,-1,1", ["2", "0"])],
)
def test_list_gpus_prefers_cuda_visible_devices(visible, expected, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list_gpus() == expected


def test_run_commands_does_not_wait_for_an_unrelated_command():
    plan, evaluation_started = ExperimentPlan("example", "apm_tf", "o"), threading.Event()
    slow, fast = (plan.add_command("train", name, []) for name in ("slow", "fast"))
    evaluation = plan.add_command("evaluate", "scores", [], {"defenses": [fast]})

    def run_command(command, _):
        if command == evaluation:
            evaluation_started.set()
        return int(command == slow and not evaluation_started.wait(TIMEOUT_SECONDS))

    assert run_commands([slow, fast, evaluation], 2, run_command) == 0


def test_run_commands_stops_at_the_first_failure(capsys):
    started = []

    def run_command(command, _):
        started.append(str(command))
        return 3

    assert run_commands(list(build_plan("fusion", "o").commands.values()), 1, run_command) == 3
    assert started == ["o/late"]
    assert "fusion-tf train --out=o/late exited with status 3" in capsys.readouterr().err


def test_run_process_returns_the_programs_exit_status(capfd):
    command = ExperimentPlan("example", "apm_tf", "o").add_command("train", "", [], {"steps": 0})
    assert run_process(command, {}) == 2
    assert "apm-tf: --steps must be" in capfd.readouterr().err
