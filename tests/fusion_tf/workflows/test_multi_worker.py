"""`fusion-tf` on two workers that SLURM's variables describe, against one device."""

import json
from functools import partial

import numpy as np
import pytest
from factories import read_records, read_weight_arrays
from fusion_factories import build_tiny_fusion_model
from workers import build_slurm_variables, wait_for_workers

pytestmark = [pytest.mark.slow, pytest.mark.optimized]  # the workers use the graph optimizer


@pytest.fixture
def run_both_ways(fusion, start_workers, tmp_path):
    """A function that runs a command into `workers` and `single`, from the model `initial`."""
    build_tiny_fusion_model("early").save(tmp_path / "initial/model.npz")
    start_tasks = partial(start_workers, package="fusion_tf", build_variables=build_slurm_variables)

    def run_command(*arguments):
        with start_tasks(*arguments, f"--out={tmp_path}/workers") as processes:
            assert wait_for_workers(processes, tmp_path).count("Report:") == 1
        fusion(*arguments, "--strategy=single", f"--out={tmp_path}/single")

    return run_command


def test_train_on_two_workers_matches_one_device(run_both_ways, tmp_path):
    run_both_ways(
        *("train", f"--init={tmp_path}/initial", "--limit=6", "--steps=2", "--batch_size=3"),
        *("--batch_norm=frozen", "--optimizer=sgd", "--validations=1"),
    )
    initial, actual, expected = (
        np.concatenate(list(read_weight_arrays(tmp_path / name / "model.npz").values()), None)
        for name in ("initial", "workers", "single")
    )
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - initial)
    assert not (tmp_path / "workers/cache").exists()


def read_detection_rows(run_directory):
    detections = json.loads((run_directory / "detections.json").read_text())
    return [[d["image_id"], d["category_id"], *d["bbox"], d["score"]] for d in detections]


def test_attack_on_two_workers_matches_one_device(run_both_ways, tmp_path):
    attack_flag = "--attack=image:2+lidar:0.1:steps=1"
    run_both_ways("attack", f"--model={tmp_path}/initial", attack_flag, "--limit=2")
    assert len(list(tmp_path.glob("workers/journal/0/worker-*.jsonl"))) == 2
    assert [record["images"] for record in read_records(tmp_path / "workers").values()] == [2]
    actual, expected = (read_detection_rows(tmp_path / name) for name in ("workers", "single"))
    assert expected
    np.testing.assert_allclose(actual, expected, atol=1e-3)
