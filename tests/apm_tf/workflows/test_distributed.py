"""One device against two devices, and against two worker processes."""

import time

import numpy as np
import pytest
from apm_workflow_helpers import run_apm
from factories import read_records, read_weight_arrays
from workers import TIMEOUT_SECONDS, wait_for_workers

pytestmark = [pytest.mark.slow, pytest.mark.optimized]  # the workers use the graph optimizer

EVALUATE_ARGUMENTS = (
    "evaluate",
    "--limit=5",
    "--batch_size=4",
    "--attacks=clean,pgd:3",
    "--nopatch_local",
)
SMALL_RUN_FLAGS = ("--limit=6", "--batch_size=3", "--validations=1")


@pytest.fixture(scope="module")
def train_arguments(tiny_detector_flag):
    flags = "--method=paper", "--nobare_patches", "--nopatch_local", "--attack_steps=1", "--steps=1"
    return "train", tiny_detector_flag, *SMALL_RUN_FLAGS, *flags


@pytest.fixture(scope="module")
def single_device_checkpoint(tmp_path_factory, train_arguments):
    directory = tmp_path_factory.mktemp("single_train")
    run_apm(*train_arguments, "--strategy=single", f"--out={directory}", use_graph_optimizer=True)
    return read_weight_arrays(directory / "checkpoint.npz")


@pytest.fixture(scope="module")
def single_device_records(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_evaluate")
    run_apm(
        *EVALUATE_ARGUMENTS, "--strategy=single", f"--out={directory}", use_graph_optimizer=True
    )
    return read_records(directory)


def assert_checkpoint_matches(directory, expected):
    actual = read_weight_arrays(directory / "checkpoint.npz")
    assert actual.keys() == expected.keys()
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=1e-5)


def assert_records_match(directory, expected):
    actual = read_records(directory)
    assert actual.keys() == expected.keys()
    for key, record in actual.items():
        assert (record["images"], record["ap"]) == (5, pytest.approx(expected[key]["ap"], abs=1e-6))


def test_train_on_two_devices_matches_one(apm, train_arguments, single_device_checkpoint, tmp_path):
    apm(*train_arguments, "--strategy=mirrored:2", f"--out={tmp_path}")
    assert_checkpoint_matches(tmp_path, single_device_checkpoint)


def test_train_on_two_workers_matches_one_device(
    start_workers, train_arguments, single_device_checkpoint, tmp_path
):
    with start_workers(*train_arguments, f"--out={tmp_path}/out") as processes:
        assert wait_for_workers(processes, tmp_path).count("Report:") == 1  # only the chief prints
    assert_checkpoint_matches(tmp_path / "out", single_device_checkpoint)


def test_evaluate_on_two_devices_matches_one(apm, single_device_records, tmp_path):
    apm(*EVALUATE_ARGUMENTS, "--strategy=mirrored:2", f"--out={tmp_path}")
    assert_records_match(tmp_path, single_device_records)


def test_evaluate_on_two_workers_matches_one_device(start_workers, single_device_records, tmp_path):
    with start_workers(*EVALUATE_ARGUMENTS, f"--out={tmp_path}/out") as processes:
        assert wait_for_workers(processes, tmp_path).count("Report:") == 1
    assert_records_match(tmp_path / "out", single_device_records)


def test_job_with_killed_worker_resumes_to_same_weights(
    apm, start_workers, tiny_detector_flag, tmp_path
):
    flags = tiny_detector_flag, *SMALL_RUN_FLAGS, "--steps=40", "--checkpoint_seconds=0"
    with start_workers("finetune", *flags, f"--out={tmp_path}/killed") as (chief, other_worker):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (tmp_path / "killed/checkpoint.npz").exists():
            assert chief.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        other_worker.kill()
    assert not (tmp_path / "killed/detector.npz").exists()
    with start_workers("finetune", *flags, f"--out={tmp_path}/killed") as processes:
        assert wait_for_workers(processes, tmp_path).count("Resuming after step") == 1
    apm("finetune", *flags, f"--out={tmp_path}/uninterrupted")
    expected = read_weight_arrays(tmp_path / "uninterrupted/detector.npz")
    for name, values in read_weight_arrays(tmp_path / "killed/detector.npz").items():
        np.testing.assert_allclose(values, expected[name], atol=1e-5)
