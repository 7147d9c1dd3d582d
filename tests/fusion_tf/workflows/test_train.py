"""`fusion-tf train`, on two replicas unless a test says `--strategy=single`."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from factories import read_records, read_weight_arrays
from fusion_factories import (
    build_tiny_fusion_model,
    record_forward_traces,
    run_in_directory,
    write_tiny_models,
    write_yolo_dataset,
)

from advdet.data.registry import load_dataset
from advdet.runs.training_images import TrainingImages
from advdet.training.checkpoint import Checkpoint
from fusion_tf.models.serialization import load_model
from fusion_tf.training import validation
from fusion_tf.training.catastrophic_overfitting import ValidationScores

pytestmark = pytest.mark.slow

SMALL_FLAGS = "--limit=6", "--image_size=128x64", "--validations=2"
ONE_STEP_FLAGS = "--steps=1", "--batch_size=2", "--strategy=single"
JOINT_COMMAND = (
    *("train", *SMALL_FLAGS),
    *("--init=early", "--adversary=joint_car", "--steps=4", "--batch_size=3"),
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return write_tiny_models(tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def run_command(workspace):
    return partial(run_in_directory, workspace)


@pytest.fixture(scope="module")
def learned_ap50(workspace, run_command):
    """The AP50 on its own training frames of the run `learned`, by attack."""
    data_flags = "--limit=8", "--split=train", "--image_size=256x96"
    run_command(
        *("train", *data_flags, "--val_data=simulated", "--init=tiny.cfg", "--weights=random"),
        *("--batch_norm=train", "--learning_rate=3e-3", "--steps=150", "--validations=1"),
        *("--strategy=single", "--out=learned"),
        optimize_graphs=True,
    )
    run_command(
        *("evaluate", *data_flags, "--models=learned", "--attacks=clean,image:16,lidar:0.3"),
        "--out=scores",
        optimize_graphs=True,
    )
    return {attack: r["ap50"] for (_, attack), r in read_records(workspace / "scores").items()}


def test_train_fits_training_frames(learned_ap50):
    assert learned_ap50["clean"] > 0.5


@pytest.mark.parametrize("attack", ["image:16", "lidar:0.3"])
def test_attack_on_trained_model_is_stronger_than_noise(attack, learned_ap50):
    assert learned_ap50[attack] < learned_ap50[f"{attack}:noise"] / 2


@pytest.fixture(scope="module")
def resume_errors(workspace, run_command):
    """Train `continuous` and `resumed`, and return the standard error of the resume."""
    run_command(*JOINT_COMMAND, "--out=continuous")
    save = Checkpoint.save

    def save_and_interrupt(checkpoint, step):
        save(checkpoint, step)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
        run_command(*JOINT_COMMAND, "--out=resumed", status=130)
    (workspace / "resumed/cache/notes.txt").write_text("a user's file")
    return run_command(*JOINT_COMMAND, "--out=resumed")


def test_resume_gives_weights_of_continuous_run(resume_errors, workspace):
    assert "Resuming after step 2" in resume_errors
    np.testing.assert_equal(
        *(read_weight_arrays(workspace / run / "model.npz") for run in ("resumed", "continuous"))
    )


@pytest.mark.usefixtures("resume_errors")
class TestFinishedRun:
    def test_validation_history_has_each_step_once(self, workspace):
        history = json.loads((workspace / "resumed/probes.json").read_text())
        assert [scores["step"] for scores in history] == [2, 4]

    def test_model_stores_adversary(self, workspace):
        assert load_model(workspace / "resumed").adversary == "joint_car"

    def test_frame_cache_is_deleted(self, workspace):
        assert not (workspace / "continuous/cache").exists()

    def test_user_file_in_frame_cache_is_kept(self, workspace):
        assert [path.name for path in (workspace / "resumed/cache").iterdir()] == ["notes.txt"]

    def test_same_command_trains_nothing(self, resume_errors, run_command):
        assert "done in" in resume_errors
        assert "done in" not in run_command(*JOINT_COMMAND, "--out=resumed")

    def test_changed_flag_is_refused(self, run_command):
        errors = run_command(*JOINT_COMMAND, "--gamma=0.1", "--out=resumed", status=2)
        assert "--gamma was 0.3" in errors


def test_balanced_saves_mean_of_initial_and_final_weights(workspace, run_command):
    run_command(
        *("train", *SMALL_FLAGS, "--init=rgb", "--adversary=balanced", "--learning_rate=0.1"),
        *("--steps=2", "--validations=1", "--strategy=single", "--out=balanced"),
    )
    initial, saved = (
        read_weight_arrays(workspace / run / "model.npz")["conv_1.kernel"]
        for run in ("rgb", "balanced")
    )
    final = read_weight_arrays(workspace / "balanced/checkpoint.npz")["variable_0"]
    assert np.abs(final - initial).max() > 1e-3
    np.testing.assert_allclose(saved, (initial + final) / 2, atol=1e-6)


@pytest.fixture(scope="module")
def collapsed_run(workspace, run_command):
    """Black-box training whose AP under PGD is made to collapse at step 2."""
    scores_by_step = {
        0: ValidationScores(0, 0.5, 0.4, 0.05),  # of the saved model
        1: ValidationScores(1, 0.5, 0.4, 0.3),
        2: ValidationScores(2, 0.5, 0.45, 0.01),
    }
    source_bytes = (workspace / "rgb/model.npz").read_bytes()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(validation, "ValidationScores", lambda step, *_: scores_by_step[step])
        run_command(
            *("train", *SMALL_FLAGS, "--init=early", "--adversary=image@rgb", "--steps=2"),
            *("--strategy=single", "--out=collapsed"),
        )
    return SimpleNamespace(directory=workspace / "collapsed", source_bytes=source_bytes)


def test_collapsed_run_saves_last_weights_that_passed(collapsed_run):
    saved, last_passed, checkpoint = (
        read_weight_arrays(collapsed_run.directory / name)
        for name in ("model.npz", "last_sound.npz", "checkpoint.npz")
    )
    np.testing.assert_equal(saved, last_passed)
    assert (saved["conv_1.kernel"] != checkpoint["variable_0"]).any()


@pytest.mark.parametrize("warning", ["those of step 1", "but not PGD"])
def test_collapsed_run_reports_warning(warning, collapsed_run):
    assert warning in (collapsed_run.directory / "report.html").read_text()


def test_black_box_training_records_source_model_type(collapsed_run):
    assert {r["adversary"] for r in read_records(collapsed_run.directory).values()} == {"image@rgb"}


def test_black_box_training_leaves_source_unchanged(collapsed_run, workspace):
    assert (workspace / "rgb/model.npz").read_bytes() == collapsed_run.source_bytes


@pytest.fixture(scope="module")
def holdout_run(workspace, run_command):
    """The run `holdout`, on ten images without splits."""
    write_yolo_dataset(workspace / "unsplit", 10)
    errors = run_command(
        "train", "--data=yolo:unsplit", "--init=rgb", *ONE_STEP_FLAGS, "--seed=1", "--out=holdout"
    )
    return SimpleNamespace(errors=errors, images=TrainingImages.from_run(workspace / "holdout"))


def test_train_holds_out_a_fifth_of_data_without_splits(holdout_run, workspace):
    dataset = load_dataset(f"yolo:{workspace}/unsplit", ["train"], ())
    assert sum(holdout_run.images.find_members(dataset)) == 8
    assert "2 of the 10 images are held out" in holdout_run.errors


@pytest.mark.usefixtures("holdout_run")
def test_evaluate_after_train_scores_only_holdout(workspace, run_command):
    run_command("evaluate", "--data=yolo:unsplit", "--models=holdout", "--attacks=clean", "--out=e")
    (record,) = read_records(workspace / "e").values()
    assert (record["images"], record["unscored"]) == (2, 8)


def test_train_inherits_training_images_of_init(holdout_run, workspace, run_command):
    run_command("train", "--limit=2", "--init=holdout", *ONE_STEP_FLAGS, "--out=tuned")
    new_images = load_dataset("simulated:driving", ["train"], ()).take(2).compute_image_hashes()
    expected = holdout_run.images.keys | set(new_images)
    assert TrainingImages.from_run(workspace / "tuned").keys == expected


@pytest.fixture(scope="module")
def mixed_precision_traces(workspace, run_command):
    """Train `mixed` with `--split=train`, on five images without splits or class names."""
    write_yolo_dataset(workspace / "unnamed", 5, class_names=())
    build_tiny_fusion_model("rgb", ("helmet",)).save(workspace / "helmet/model.npz")
    with pytest.MonkeyPatch.context() as monkeypatch:
        traces = record_forward_traces(monkeypatch)
        run_command(
            *("train", "--data=yolo:unnamed", "--split=train", "--init=helmet", *ONE_STEP_FLAGS),
            *("--precision=mixed", "--out=mixed"),
        )
    return traces


def test_mixed_precision_applies_to_updates_and_not_to_validation(mixed_precision_traces):
    dtypes = {(t.method_name, *t.convolution_dtypes) for t in mixed_precision_traces}
    assert dtypes == {("compute_losses", tf.bfloat16), ("detect", tf.float32)}


@pytest.mark.usefixtures("mixed_precision_traces")
def test_train_split_uses_all_data_without_splits(workspace):
    assert len(TrainingImages.from_run(workspace / "mixed").keys) == 5


@pytest.mark.usefixtures("mixed_precision_traces")
def test_train_uses_and_reports_class_names_of_init_if_data_has_none(workspace):
    assert load_model(workspace / "mixed").class_names == ("helmet",)
    assert "names no classes" in (workspace / "mixed/report.html").read_text()
