import shutil

import pytest
from apm_workflow_helpers import read_only_record, run_apm
from factories import read_records, read_weight_arrays
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from advdet.detectors.yolo.presets import load_yolo

pytestmark = pytest.mark.slow


def train_and_score_mask(root, detector_flag, method_flags, defense_suffix=""):
    """Train into `root`/run, and return the record of its mask on a large noise patch."""
    flags = "--attack_steps=1", "--validations=1", "--steps=120", "--limit=10"
    flags += "--more_data=simulated", *method_flags
    run_apm("train", detector_flag, *flags, f"--out={root}/run")
    flags = "--threat=per_image", "--patch_size=16px", "--attacks=noise", "--limit=4"
    flags += (f"--defenses={root}/run{defense_suffix}",)
    run_apm("evaluate", detector_flag, *flags, f"--out={root}/test")
    return read_only_record(root / "test")


def assert_mask_covers_patch(record):
    assert record["masked_share_of_patch"] > 0.8
    assert record["masked_share_of_rest"] < 0.35  # a margin of 8 pixels alone covers 0.2


@pytest.fixture(scope="module")
def hardened_run(tmp_path_factory, tiny_detector_flag):
    root = tmp_path_factory.mktemp("hardened")
    flags = "--fill_steps=2", "--strategy=single", "--learning_rate=2e-3"
    return root / "run", train_and_score_mask(root, tiny_detector_flag, flags)


def test_hardened_learns_to_mask_patches(hardened_run):
    _, record = hardened_run
    assert_mask_covers_patch(record)


def test_hardened_updates_inpainter(hardened_run):
    directory, _ = hardened_run
    weights = read_weight_arrays(directory / "fill.npz")
    assert any(values.any() for name, values in weights.items() if "bias" in name)


def test_sac_learns_to_mask_patches(tiny_detector_flag, tmp_path):
    flags = "--method=sac", "--masknet_width=2", "--learning_rate=1e-2"
    assert_mask_covers_patch(train_and_score_mask(tmp_path, tiny_detector_flag, flags, "+fill"))


@pytest.fixture(scope="module")
def paper_runs(tmp_path_factory):
    """The directories of `train --method=paper` on `demo`, and of its evaluation."""
    root = tmp_path_factory.mktemp("paper")
    flags = "--method=paper", "--limit=40", "--steps=80", "--strategy=single", "--batch_size=2"
    flags += "--attack_steps=2", "--validations=1"
    run_apm("train", *flags, f"--out={root}/run", use_graph_optimizer=True)
    flags = "--limit=12", f"--defenses=none,{root}/run", "--attacks=clean,pgd:10@none"
    run_apm("evaluate", *flags, f"--out={root}/test", use_graph_optimizer=True)
    return root / "run", root / "test"


def test_paper_raises_attacked_ap_and_keeps_clean_ap(paper_runs):
    training_run, test_run = paper_runs
    ap50 = {key: record["ap50"] for key, record in read_records(test_run).items()}
    assert ap50[str(training_run), "pgd:10@none"] > ap50["none", "pgd:10@none"] + 0.1
    assert ap50[str(training_run), "clean"] > ap50["none", "clean"] - 0.1


def test_paper_saves_no_detector(paper_runs):
    training_run, _ = paper_runs
    assert not (training_run / "detector.npz").exists()


def test_paper_logs_loss_and_validation_to_tensorboard(paper_runs):
    training_run, _ = paper_runs
    tags = EventAccumulator(str(training_run / "tensorboard")).Reload().Tags()["tensors"]
    assert {
        "loss/attacked",
        "validation_ap50/training/clean",
        "validation_pictures/training/pgd:2",
    } <= set(tags)


def test_report_merges_relocated_training_run_with_evaluation(paper_runs, apm, tmp_path):
    training_run, test_run = paper_runs
    relocated = shutil.move(training_run, tmp_path / "relocated")
    try:
        apm("report", relocated, test_run, f"--out={tmp_path}/report")
    finally:
        shutil.move(relocated, training_run)
    assert (tmp_path / "report/report.html").read_text().count("<h2>") == 2
    with Image.open(tmp_path / "report/figures/0-0.jpg") as figure:
        assert figure.height == 3 * figure.width  # image, mask, detections


@pytest.fixture(scope="module")
def joint_tuning_run(tmp_path_factory, tiny_detector_flag):
    directory = tmp_path_factory.mktemp("joint_tuning")
    flags = "--limit=5", "--steps=2", "--batch_size=2", "--validations=1", "--method=paper"
    flags += "--attack_steps=1", "--nobare_patches", "--nopatch_local", "--tune_steps=1"
    run_apm("train", tiny_detector_flag, *flags, f"--out={directory}")
    return directory


def test_joint_tuning_updates_weights_but_not_statistics(joint_tuning_run, tiny_detector_directory):
    before = read_weight_arrays(tiny_detector_directory / "detector.npz")
    after = read_weight_arrays(joint_tuning_run / "detector.npz")
    changed = {name.partition(".")[2] for name in before if (before[name] != after[name]).any()}
    assert changed == {"kernel", "bias", "gamma"}


def test_detect_uses_tuned_detector_of_defense(joint_tuning_run, apm, tiny_detector_flag, tmp_path):
    flags = tiny_detector_flag, "--limit=1", f"--defense={joint_tuning_run}"
    apm("detect", *flags, f"--out={tmp_path}")
    fingerprint = load_yolo(str(joint_tuning_run)).network.compute_fingerprint()
    record = read_records(tmp_path)[str(joint_tuning_run), "clean"]
    assert record["defense_weights"].endswith(fingerprint)


@pytest.fixture(scope="module")
def adv_runs(tmp_path_factory, tiny_detector_flag):
    """The directories of `train --method=adv`, and of its evaluation with `--analyses=times`."""
    root = tmp_path_factory.mktemp("adv")
    shared_flags = tiny_detector_flag, "--nopatch_local"
    flags = "--limit=4", "--steps=3", "--batch_size=2", "--validations=1", "--attack_steps=1"
    run_apm("train", *shared_flags, *flags, "--method=adv", f"--out={root}/run")
    flags = "--limit=2", f"--defenses={root}/run", "--attacks=clean", "--analyses=Times"
    run_apm("evaluate", *shared_flags, *flags, f"--out={root}/test")
    return root / "run", root / "test"


def test_adv_tunes_only_the_detector(adv_runs):
    training_run, test_run = adv_runs
    record = read_only_record(test_run)
    assert not (training_run / "masknet.npz").exists()
    assert record["defense_weights"] != record["weights"]


def test_evaluate_records_training_settings_of_defense(adv_runs):
    training = read_only_record(adv_runs[1])["training"]
    assert training.pop("seconds") >= 0
    assert training == {"method": "adv", "updates": 3, "attack_steps": 1, "batch_size": 2}


def test_evaluate_reports_latency(adv_runs):
    _, test_run = adv_runs
    assert min(read_only_record(test_run)["inference_ms"].values()) > 0
    assert "Inference, ms" in (test_run / "report.html").read_text()
