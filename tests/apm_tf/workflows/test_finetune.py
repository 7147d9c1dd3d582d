import shutil

import pytest
from apm_workflow_helpers import (
    ONE_STEP_FLAGS,
    read_all_files,
    read_detections,
    read_only_record,
    run_apm,
    write_simulated_cars,
)

USER_FILE_NAMES = (
    "figures/plot.jpg",
    "figures/0-0.txt",
    "journal/notes.txt",
    "journal/0/notes.txt",
)


def write_user_files(directory):
    for name in USER_FILE_NAMES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def test_detect_suggests_finetune_for_unknown_classes(apm, tmp_path):
    data_flag = f"--data=yolo:{write_simulated_cars(tmp_path / 'data', 1, 'vehicle')}"
    errors = apm("detect", "--detector=demo", data_flag, f"--out={tmp_path}/out", status=2)
    assert "finetune" in errors


@pytest.mark.slow
def test_finetune_learns_new_class(apm, tmp_path):
    data_flag = f"--data=yolo:{write_simulated_cars(tmp_path / 'data', 20, 'vehicle')}"
    flags = "--steps=40", "--strategy=single", "--learning_rate=1e-3", "--validations=1"
    apm(
        "finetune", "--detector=demo", data_flag, "--split=train", *flags, f"--out={tmp_path}/tuned"
    )
    flags = f"--detector={tmp_path}/tuned", data_flag, "--split=train"
    apm("detect", *flags, f"--out={tmp_path}/out")
    record = read_only_record(tmp_path / "out")
    assert record["images"] == 20
    assert record["ap50"] > 0.8
    assert {d["category"] for d in read_detections(tmp_path / "out")} == {"vehicle"}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_detector_flag):
    directory = tmp_path_factory.mktemp("finetuned")
    run_apm("finetune", tiny_detector_flag, "--limit=3", *ONE_STEP_FLAGS, f"--out={directory}")
    return directory


@pytest.mark.slow
def test_finetune_refuses_directory_with_copied_flags_and_other_files(apm, finished_run, tmp_path):
    shutil.copy(finished_run / "run.flags", tmp_path)
    write_user_files(tmp_path)
    expected_files = read_all_files(tmp_path)
    errors = apm("finetune", f"--flagfile={tmp_path}/run.flags", f"--out={tmp_path}", status=2)
    assert "already holds other files, such as figures" in errors
    assert read_all_files(tmp_path) == expected_files


@pytest.mark.slow
@pytest.mark.parametrize(
    "missing_names",
    [(), ("results.json",), ("results.json", "checkpoint.npz")],
    ids=["finished", "before_results", "before_checkpoint"],
)
def test_finetune_resume_keeps_user_files(missing_names, apm, finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    write_user_files(directory)
    for name in missing_names:
        (directory / name).unlink()
    apm("finetune", f"--flagfile={directory}/run.flags", "--strategy=single", f"--out={directory}")
    assert tuple((directory / name).read_text() for name in USER_FILE_NAMES) == USER_FILE_NAMES
    assert read_only_record(directory)["weights"] == read_only_record(finished_run)["weights"]
