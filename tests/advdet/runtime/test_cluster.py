"""These tests only read variables: they open no connection."""

import json
import os

import pytest

from advdet.errors import UserError
from advdet.runtime.cluster import resolve_cluster

SLURM_VARIABLES = {
    "SLURM_JOB_ID": "5003",
    "SLURM_STEP_NODELIST": "node[9-10]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_TASKS_PER_NODE": "2,1",
}


def set_task_variables(monkeypatch, rank, node_name, local_id, **more_variables):
    variables = {"SLURM_PROCID": rank, "SLURMD_NODENAME": node_name, "SLURM_LOCALID": local_id}
    monkeypatch.setattr(os, "environ", SLURM_VARIABLES | variables | more_variables)


@pytest.mark.parametrize(
    ("task", "expected_index"),
    [(("0", "node9", "0"), 1), (("1", "node9", "1"), 2), (("2", "node10", "0"), 0)],
)
def test_slurm_task_gets_address_on_its_own_node(task, expected_index, monkeypatch):
    set_task_variables(monkeypatch, *task, CUDA_VISIBLE_DEVICES="2,3")
    assert resolve_cluster() == (expected_index, 3)
    cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
    assert cluster == {"worker": ["node10:10048", "node9:10048", "node9:10049"]}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_tf_config_overrides_slurm(monkeypatch):
    cluster = {"worker": ["b:1"], "chief": ["a:1"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    set_task_variables(monkeypatch, "0", "node9", "0", TF_CONFIG=config)
    assert resolve_cluster() == (1, 2)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"SLURM_JOB_ID": "1"}, "started by SLURM's srun"), (SLURM_VARIABLES, "not a job step")],
)
def test_resolve_cluster_refuses_incomplete_variables(variables, cause, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    with pytest.raises(UserError, match=cause):
        resolve_cluster()
