"""`fusion-tf evaluate`, `attack`, `detect` and `report`."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from factories import read_records, write_kitti_dataset
from fusion_factories import (
    build_tiny_avod_model,
    build_tiny_fusion_model,
    record_forward_traces,
    run_in_directory,
    write_tiny_models,
    write_yolo_dataset,
)
from PIL import Image

from advdet.data.registry import load_dataset
from advdet.evaluation.prediction_log import PredictionLog
from advdet.runs.training_images import TrainingImages

SMALL_FLAGS = "--limit=2", "--image_size=128x64"
MARKUP_NAME = "<b>$x"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return write_tiny_models(tmp_path_factory.mktemp("evaluate"))


@pytest.fixture(scope="module")
def run_command(workspace):
    return partial(run_in_directory, workspace)


def read_log(run_directory, case_index):
    """Return the results of a case in dataset order."""
    log = PredictionLog(run_directory / f"journal/{case_index}")
    return sorted(log, key=lambda result: result["place"])


@pytest.fixture(scope="module")
def grid_run(workspace, run_command):
    """Three models under three attacks and noise."""
    model = replace(build_tiny_fusion_model("early"), adversary="car", adversary_epsilons=(2,))
    model.save(workspace / MARKUP_NAME / "model.npz")
    run_command(
        *("evaluate", *SMALL_FLAGS, f"--models=depth,early,{MARKUP_NAME}"),
        *("--attacks=clean,image:2,image:2@rgb", "--out=grid"),
    )
    return workspace / "grid"


@pytest.fixture(scope="module")
def report_page(grid_run, workspace, run_command):
    run_command("report", grid_run.name, "--out=report")
    return (workspace / "report/report.html").read_text()


@pytest.mark.slow
class TestGrid:
    def test_noise_follows_first_attack_at_its_epsilon(self, grid_run):
        attacks = [attack for model, attack in read_records(grid_run) if model == MARKUP_NAME]
        assert attacks == ["clean", "image:2", "image:2:noise", "image:2@rgb"]

    def test_transfer_attack_records_its_source(self, grid_run):
        assert read_records(grid_run)["early", "image:2@rgb"]["made_on"]["detector"] == "rgb"

    def test_image_attack_does_not_affect_depth_model(self, grid_run):
        assert read_log(grid_run, 0) == read_log(grid_run, 1)

    def test_clean_white_box_and_transfer_detections_differ(self, grid_run):
        assert len({json.dumps(read_log(grid_run, index)) for index in (4, 5, 7)}) == 3

    def test_report_has_tables_and_figures(self, report_page):
        for expected in "Cross-channel", "Black-box transfer", "Figures 3 and 5", "jpeg":
            assert expected in report_page

    def test_report_escapes_model_names(self, report_page):
        assert "&lt;b&gt;$x" in report_page
        assert MARKUP_NAME not in report_page


@pytest.mark.slow
def test_sensor_fault_affects_only_models_that_read_its_sensor(run_command, tmp_path):
    run_command(
        *("evaluate", *SMALL_FLAGS, "--attacks=faults,beams:64", "--models=rgb,depth"),
        f"--out={tmp_path}",
    )
    logs = [[result["detections"] for result in read_log(tmp_path, index)] for index in range(12)]
    is_unchanged = [[log == clean for log in faults] for clean, *faults in (logs[:6], logs[6:])]
    assert is_unchanged == [[False, True, True, True, True], [True, False, False, False, True]]


@pytest.mark.slow
def test_worst_reports_variant_with_lowest_ap(run_command, tmp_path):
    """Every other frame has no logged variants. A bootstrap requires ten frames."""
    command = "evaluate", "--models=rgb", "--limit=10", "--nonoise", f"--out={tmp_path}"
    run_command(*command, "--attacks=clean")
    shutil.rmtree(tmp_path / "journal")
    (tmp_path / "results.json").unlink()
    flags_path = tmp_path / "run.flags"
    flags_path.write_text(flags_path.read_text().replace("=clean", "=worst"))
    hit, miss = [0, 0, 9, 9, 0, 0.5], [20, 20, 29, 29, 0, 0.9]
    values = {"stalled": False, "winner": "image:box"}
    variants = {"attempts": {"image:box": [hit], "image:hide": [miss]}}
    for index, notes in enumerate([values | variants, values] * 5):
        result = {"place": index, "truth": [[*hit[:5], 0]], "detections": [hit], "notes": notes}
        PredictionLog(tmp_path / "journal/0").append(result)
    run_command(*command, "--attacks=worst")
    (record,) = read_records(tmp_path).values()
    assert (record["lowest"], record["per_frame_ap"]) == ("image:hide", pytest.approx(1))
    assert record["ap"] == pytest.approx(0.25, abs=0.01)  # half the recall at half the precision
    assert np.mean(record["ap_draws"]) < 0.6


@pytest.fixture(scope="module")
def attack_run(workspace, run_command):
    """An attack on one KITTI frame of the network's size."""
    image_path = write_kitti_dataset(workspace / "kitti") / "training/image_2/000007.png"
    Image.open(image_path).resize((64, 64)).save(image_path)
    run_command(
        "attack", "--model=early", "--data=kitti:kitti", "--attack=image:9+lidar:0.2", "--out=a"
    )
    return workspace / "a"


@pytest.mark.slow
class TestAttack:
    def test_saved_offsets_are_within_epsilon(self, attack_run):
        offsets = np.load(attack_run / "points/000007.npz")["shift"]
        assert 0 < np.abs(offsets).max() <= np.float32(0.2)

    def test_record_has_kitti_ap(self, attack_run):
        assert "car" in read_records(attack_run)["early", "image:9+lidar:0.2"]["r40"]

    def test_results_have_kitti_format(self, attack_run):
        rows = np.loadtxt(attack_run / "kitti/000007.txt", str)
        assert rows.shape[1] == 16
        assert set(rows[:, 0]) <= {"Car", "Pedestrian", "Cyclist"}

    def test_saved_image_and_points_reproduce_detections(self, attack_run, run_command, tmp_path):
        training, testing = (
            attack_run.parent / "kitti/training",
            attack_run.parent / "kitti/testing",
        )
        shutil.copytree(training, testing, ignore=shutil.ignore_patterns("label_2"))
        shutil.copy(attack_run / "pictures/000007.png", testing / "image_2")
        points = np.load(attack_run / "points/000007.npz")["points"]
        np.pad(points, [(0, 0), (0, 1)]).tofile(testing / "velodyne/000007.bin")
        run_command(
            "detect", "--model=early", "--data=kitti:kitti", "--split=test", f"--out={tmp_path}"
        )
        expected, actual = (
            np.loadtxt(run / "kitti/000007.txt", str)[:20, 1:].astype(float)
            for run in (attack_run, tmp_path)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_resume_refuses_point_cloud_changed_at_equal_size(run_command, tmp_path):
    root = write_kitti_dataset(tmp_path / "kitti")
    command = "detect", "--model=early", f"--data=kitti:{root}", f"--out={tmp_path}/out"
    points = np.tile(np.float32([10, 0, 0, 1]), (1000, 1))
    points.tofile(root / "training/velodyne/000007.bin")
    run_command(*command)
    points[-1, 0] = 15
    points.tofile(root / "training/velodyne/000007.bin")
    assert "the content of its data has changed" in run_command(*command, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "attack"), [("early", "lidar:0.3:steps=1"), ("avod", "beams")]
)
def test_cache_does_not_change_results(model_type, attack, run_command, tmp_path):
    model = build_tiny_avod_model() if model_type == "avod" else build_tiny_fusion_model(model_type)
    model.save(tmp_path / "model/model.npz")
    command = (
        *("evaluate", *SMALL_FLAGS, f"--models={tmp_path}/model", f"--attacks={attack}"),
        *("--nonoise", "--strategy=single"),
    )
    run_command(*command, f"--out={tmp_path}/direct")
    run_command(*command, f"--cache={tmp_path}/cache", f"--out={tmp_path}/cached")
    assert len(list(tmp_path.glob("cache/*/*.npz"))) == 2
    assert read_records(tmp_path / "cached") == read_records(tmp_path / "direct")
    assert read_log(tmp_path / "cached", 0) == read_log(tmp_path / "direct", 0)


def test_mixed_precision_traces_bfloat16(run_command, monkeypatch, tmp_path):
    traces = record_forward_traces(monkeypatch)
    run_command("detect", "--model=rgb", "--limit=1", "--precision=mixed", f"--out={tmp_path}")
    assert {(t.method_name, *t.convolution_dtypes) for t in traces} == {("detect", tf.bfloat16)}


@pytest.mark.parametrize("data_format", ["images", "yolo"])
def test_detect_uses_class_names_of_model_if_data_has_none(data_format, run_command, tmp_path):
    root = write_yolo_dataset(tmp_path / "data", 1, class_names=())
    build_tiny_fusion_model("rgb", ("helmet",)).save(tmp_path / "model/model.npz")
    run_command(
        "detect", f"--model={tmp_path}/model", f"--data={data_format}:{root}", f"--out={tmp_path}/d"
    )
    detections = json.loads((tmp_path / "d/detections.json").read_text())
    assert {detection["category"] for detection in detections} == {"helmet"}


@pytest.fixture(scope="module")
def run_on_ten_images(workspace, run_command, tmp_path_factory):
    """A function that runs a command on ten images, of which `trained` was trained on 0 to 5.

    It returns the record, and the index of each image that was processed.
    """
    root = write_yolo_dataset(workspace / "unsplit", 10)
    shutil.copytree(workspace / "rgb", workspace / "trained")
    TrainingImages.from_dataset(load_dataset(f"yolo:{root}", [], ()).take(6)).write(
        workspace / "trained"
    )
    for index in range(10):  # the box's width, in pixels, identifies the image in the log
        row = f"0 0.5 0.5 {(10 + index) / 40} 0.5\n"
        (root / f"labels/{index}.txt").write_text(row + "1 0.5 0.5 0.2 0.2\n" * (index >= 6))

    def run_and_read(*arguments):
        out = tmp_path_factory.mktemp("out")
        run_command(*arguments, "--data=yolo:unsplit", "--strategy=single", f"--out={out}")
        boxes = (result["truth"][0] for result in read_log(out, 0))
        record = next(iter(read_records(out).values()))
        return record, [round(box[2] - box[0]) - 10 for box in boxes]

    return run_and_read


EVALUATE_TRAINED = "evaluate", "--models=trained", "--attacks=clean"


def test_evaluate_excludes_training_images(run_on_ten_images):
    record, indices = run_on_ten_images(*EVALUATE_TRAINED)
    assert (indices, record["images"], record["unscored"]) == ([6, 7, 8, 9], 4, 6)


def test_evaluate_excludes_training_images_of_every_model(run_on_ten_images):
    _, indices = run_on_ten_images("evaluate", "--models=rgb,trained", "--attacks=clean")
    assert indices == [6, 7, 8, 9]


def test_train_split_scores_training_images_under_that_label(run_on_ten_images):
    record, indices = run_on_ten_images(*EVALUATE_TRAINED, "--split=train")
    assert (indices, record["images"], record["split"]) == ([0, 1, 2, 3, 4, 5], 6, "train")


def test_limit_counts_scored_images(run_on_ten_images):
    assert run_on_ten_images(*EVALUATE_TRAINED, "--limit=2")[1] == [6, 7]


def test_sample_counts_scored_images(run_on_ten_images):
    record, indices = run_on_ten_images(*EVALUATE_TRAINED, "--sample=3")
    order = np.random.default_rng(0).permutation(10)
    assert (indices, record["images"]) == (sorted(order[order >= 6][:3]), 3)


def test_detect_processes_sampled_training_images_without_scoring_them(run_on_ten_images):
    record, indices = run_on_ten_images("detect", "--model=trained", "--sample=5")
    assert indices == sorted(np.random.default_rng(0).permutation(10)[:5])
    unseen_count = sum(index >= 6 for index in indices)
    assert (record["images"], record["unscored"]) == (unseen_count, 5 - unseen_count)
    assert record["objects"] == 2 * unseen_count  # a training image has only one
