"""Two worker processes. They listen on every interface, so they run in a network namespace."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

TIMEOUT_SECONDS = 240
ENABLE_LOOPBACK_SCRIPT = (
    "import fcntl, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"  # SIOCSIFFLAGS
    "print(flush=True); sys.stdin.read()"
)


def build_tf_config_variables(index):
    config = {
        "cluster": {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]},
        "task": {"type": "worker", "index": index},
    }
    return {"TF_CONFIG": json.dumps(config)}


def build_slurm_variables(index):
    """Return what `srun --ntasks=2` sets, on one node that is named by its loopback address."""
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURMD_NODENAME": "127.0.0.1",
        "SLURM_PROCID": str(index),
        "SLURM_LOCALID": str(index),
    }


@pytest.fixture
def start_workers(tmp_path):
    """A context manager that runs a command as two workers, in a namespace with only loopback."""
    unshare_command = [
        "unshare",
        "--user",
        "--map-root-user",
        "--net",
        sys.executable,
        "-c",
        ENABLE_LOOPBACK_SCRIPT,
    ]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux network namespaces")

    @contextmanager
    def start_processes(*arguments, package="apm_tf", build_variables=build_tf_config_variables):
        nsenter = [
            "nsenter",
            f"--target={namespace_process.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        command = [*nsenter, sys.executable, "-m", package, *arguments, "--strategy=multi_worker"]
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment.pop("TF_CONFIG", None)
        with ExitStack() as stack:
            log, processes = stack.enter_context((tmp_path / "workers.log").open("a")), []
            for index in 0, 1:
                worker_environment = environment | build_variables(index)
                processes.append(
                    stack.enter_context(
                        subprocess.Popen(command, env=worker_environment, stdout=log, stderr=log)
                    )
                )
                stack.callback(processes[-1].kill)
            yield processes

    with subprocess.Popen(
        unshare_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as namespace_process:
        if not namespace_process.stdout.readline():
            assert not os.environ.get("CI"), "CI must be able to create a network namespace"
            pytest.skip("may not create a network namespace here")
        yield start_processes


def wait_for_workers(processes, tmp_path):
    """Assert that both workers succeed, and return their combined output."""
    statuses = [process.wait(TIMEOUT_SECONDS) for process in processes]
    log = (tmp_path / "workers.log").read_text()
    assert statuses == [0, 0], log
    return log
