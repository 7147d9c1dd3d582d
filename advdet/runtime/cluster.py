"""The workers of a `multi_worker` job, from `TF_CONFIG` or from SLURM."""

import json
import os
from typing import Any, NamedTuple

import tensorflow as tf

from advdet.errors import UserError, wrap_parse_errors

# Each job gets its own ports, below Linux's ephemeral range, since jobs may share a node.
FIRST_PORT, PORTS_PER_JOB, PORT_RANGE_COUNT = 10_000, 16, 1000


class WorkerRole(NamedTuple):
    worker_index: int
    worker_count: int


def resolve_cluster() -> WorkerRole:
    """Read `TF_CONFIG`. Inside a SLURM job step without one, first set it.

    Raises:
        UserError: Neither describes a cluster that this process is a task of.
    """
    if "TF_CONFIG" not in os.environ:
        if "SLURM_STEP_NODELIST" not in os.environ:
            raise UserError(
                "--strategy=multi_worker needs the TF_CONFIG variable, or to be started by "
                "SLURM's srun; see docs/distributed.md."
            )
        os.environ["TF_CONFIG"] = json.dumps(_build_slurm_config())
    with wrap_parse_errors("TF_CONFIG", "a cluster of workers", AttributeError):
        config = json.loads(os.environ["TF_CONFIG"])
        tasks = [
            (task_type, index)
            for task_type in ("chief", "worker")
            for index in range(len(config["cluster"].get(task_type, [])))
        ]
        if (task := (config["task"]["type"], int(config["task"]["index"]))) not in tasks:
            raise UserError(
                f"TF_CONFIG names the task {task[0]} {task[1]}, which its cluster lacks."
            )
    return WorkerRole(tasks.index(task), len(tasks))


def _build_slurm_config() -> dict[str, Any]:
    environment = os.environ
    with wrap_parse_errors("The SLURM environment", "a job step", RuntimeError):
        port = FIRST_PORT + int(environment["SLURM_JOB_ID"]) % PORT_RANGE_COUNT * PORTS_PER_JOB
        # SLURM assigns the GPUs. These counts only keep the resolver from calling nvidia-smi.
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
            port_base=port,
            gpus_per_node=int(environment["SLURM_STEP_NUM_TASKS"]),
            gpus_per_task=1,
            auto_set_gpu=False,
        )
        addresses = resolver.cluster_spec().job_tasks("worker")
        # The resolver's own index is the rank, but it sorts the hosts: node10 precedes node9.
        address = f"{environment['SLURMD_NODENAME']}:{port + int(environment['SLURM_LOCALID'])}"
        task = {"type": "worker", "index": addresses.index(address)}
    return {"cluster": {"worker": addresses}, "task": task}
