"""The detector's defaults, and the inputs that a resumed run must match."""

import json

import pytest
from apm_workflow_helpers import (
    ONE_STEP_FLAGS,
    read_all_files,
    read_only_record,
    run_apm,
    write_yolo_images,
)
from factories import read_records, write_random_image
from filelock import FileLock
from PIL import Image

from advdet.evaluation.evaluator import Evaluator
from advdet.runs.manifest import FORMAT

TINY_CFG = """
[net]
width=32
height=32
{option}
[maxpool]
size=8
stride=8
[convolutional]
filters=6
size=1
stride=1
activation=linear
[yolo]
mask=0
anchors=8,8
classes=1
num=1
"""
POOLING_ADAPTER = """
import tensorflow as tf
import apm_tf

defense = apm_tf.TensorFlowDefense(lambda images: tf.nn.avg_pool2d(images, {size}, 1, "SAME"))
"""


@pytest.mark.parametrize("command", ["detect", "attack", "evaluate", "train", "finetune", "patch"])
def test_command_requires_detector_for_real_data(command, apm, tmp_path):
    errors = apm(command, f"--data=images:{tmp_path}", f"--out={tmp_path}/out", status=2)
    assert "--detector is required" in errors


@pytest.mark.parametrize("source", ["simulated", "simulated:driving"])
def test_detect_defaults_to_demo_for_simulated_data(source, apm, tmp_path):
    apm("detect", f"--data={source}", "--limit=1", f"--out={tmp_path}")
    assert read_only_record(tmp_path)["detector"] == "demo"


@pytest.mark.parametrize(
    ("cfg_option", "flags", "resize_mode", "image_size"),
    [
        ("", (), "stretch", (32, 32)),
        ("", ("--resize=letterbox",), "letterbox", (32, 24)),
        ("letter_box=1", (), "letterbox", (32, 24)),
        ("letter_box=1", ("--resize=stretch",), "stretch", (32, 32)),
    ],
)
def test_attack_applies_and_records_resize_mode(
    cfg_option, flags, resize_mode, image_size, apm, tmp_path
):
    (tmp_path / "tiny.cfg").write_text(TINY_CFG.format(option=cfg_option))
    data = write_yolo_images(tmp_path / "data", [0])
    flags += f"--detector={tmp_path}/tiny.cfg", "--weights=random", f"--data=yolo:{data}"
    flags += f"--class_names={data}/classes.txt", "--attack=clean"
    apm("attack", *flags, f"--out={tmp_path}/out")
    with Image.open(tmp_path / "out/pictures/00.png") as network_input:
        assert network_input.size == image_size
    assert read_only_record(tmp_path / "out")["resize"] == resize_mode
    assert f"# resize_mode: {resize_mode}\n" in (tmp_path / "out/run.flags").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "flag_name"),
    [(("finetune",), "--detector"), (("train", "--method=roc"), "--defense")],
    ids=["finetune", "roc"],
)
def test_tuned_detector_stores_resize_mode(arguments, flag_name, apm, tiny_detector_flag, tmp_path):
    flags = tiny_detector_flag, "--limit=2"
    apm(*arguments, *flags, *ONE_STEP_FLAGS, "--resize=stretch", f"--out={tmp_path}/tuned")
    flags += (f"{flag_name}={tmp_path}/tuned",)
    apm("detect", *flags, f"--out={tmp_path}/stored")
    apm("detect", *flags, "--resize=letterbox", f"--out={tmp_path}/overridden")
    modes = [read_only_record(tmp_path / name)["resize"] for name in ("stored", "overridden")]
    assert modes == ["stretch", "letterbox"]


def test_resume_refuses_added_image(apm, tiny_detector_flag, tmp_path):
    arguments = "detect", tiny_detector_flag, f"--data=images:{tmp_path}/a", f"--out={tmp_path}/out"
    write_random_image(tmp_path / "a/0.png")
    apm(*arguments)
    write_random_image(tmp_path / "a/1.png")
    assert "the content of its data has changed" in apm(*arguments, status=2)


def test_resume_refuses_image_changed_at_equal_size(apm, tiny_detector_flag, tmp_path):
    arguments = "detect", tiny_detector_flag, f"--data=images:{tmp_path}/a", f"--out={tmp_path}/out"
    byte_count = write_random_image(tmp_path / "a/0.bmp").stat().st_size
    apm(*arguments)
    assert write_random_image(tmp_path / "a/0.bmp", seed=1).stat().st_size == byte_count
    assert "the content of its data has changed" in apm(*arguments, status=2)


def test_resume_refuses_changed_op_attribute_of_defense(apm, tiny_detector_flag, tmp_path):
    path = tmp_path / "pooling.py"
    flags = tiny_detector_flag, f"--defense={path}:defense", "--limit=1", f"--out={tmp_path}/out"
    path.write_text(POOLING_ADAPTER.format(size=3))
    apm("detect", *flags)
    apm("detect", *flags)
    path.write_text(POOLING_ADAPTER.format(size=41))
    assert "its defenses and patches has changed" in apm("detect", *flags, status=2)


@pytest.mark.parametrize(
    "arguments",
    [
        ("detect", "--batch_size=2"),
        pytest.param(("finetune", "--split=train", *ONE_STEP_FLAGS), marks=pytest.mark.slow),
    ],
    ids=["detect", "finetune"],
)
def test_corrupt_image_is_reported_before_any_work(arguments, apm, tiny_detector_flag, tmp_path):
    data = write_yolo_images(tmp_path / "data", range(4))
    arguments += tiny_detector_flag, f"--data=yolo:{data}", f"--out={tmp_path}/out"
    intact_bytes = (data / "03.png").read_bytes()
    (data / "03.png").write_bytes(intact_bytes[:700])
    assert f"{data}/03.png is not a readable image" in apm(*arguments, status=2)
    assert not (tmp_path / "out").exists()
    (data / "03.png").write_bytes(intact_bytes)
    apm(*arguments)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    run_apm("detect", "--limit=1", f"--out={directory}")
    return directory


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("detect --limit=2 --out={}", "--limit was 1, now 2"),
        ("attack --limit=2 --out={}", "other settings"),
        ("train --limit=2 --out={}", "other settings"),
        ("finetune --limit=2 --out={}", "other settings"),
        ("evaluate --limit=2 --out={}", "other settings"),
        ("report {0} --out={0}", "other settings"),
        ("detect --out={}/figures", "other files"),
    ],
)
def test_command_does_not_overwrite_another_run(arguments, cause, apm, finished_run):
    expected_files = read_all_files(finished_run)
    assert cause in apm(*(word.format(finished_run) for word in arguments.split()), status=2)
    assert read_all_files(finished_run) == expected_files


def test_command_refuses_locked_run(apm, finished_run):
    expected_files = read_all_files(finished_run)
    with FileLock(finished_run / ".lock"):
        assert "in use" in apm("detect", "--limit=1", f"--out={finished_run}", status=2)
    assert read_all_files(finished_run) == expected_files


@pytest.fixture
def seeded_run(apm, tmp_path):
    apm("evaluate", "--limit=3", "--attacks=clean,noise", "--seed=5", f"--out={tmp_path}/run")
    return tmp_path / "run"


@pytest.mark.slow
def test_finished_run_is_not_scored_again(apm, seeded_run, monkeypatch):
    expected_records = read_records(seeded_run)
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: pytest.fail("scored again"))
    apm("evaluate", f"--flagfile={seeded_run}/run.flags", f"--out={seeded_run}")
    assert read_records(seeded_run) == expected_records


@pytest.mark.slow
def test_evaluate_resumes_truncated_journal(apm, seeded_run):
    expected_records = read_records(seeded_run)
    (seeded_run / "results.json").unlink()
    journal = seeded_run / "journal/1/worker-0.jsonl"
    *_, last_line = journal.read_text().splitlines()
    journal.write_bytes(journal.read_bytes()[:-20])
    apm("evaluate", f"--flagfile={seeded_run}/run.flags", f"--out={seeded_run}")
    assert read_records(seeded_run) == expected_records
    assert json.loads(journal.read_text().splitlines()[-1]) == json.loads(last_line)


@pytest.mark.slow
def test_run_flags_repeat_the_run_after_a_windows_editor(apm, seeded_run, tmp_path):
    text = (seeded_run / "run.flags").read_text().replace("\n", "  \n\n")
    (tmp_path / "edited.flags").write_text(text, encoding="utf-8-sig", newline="\r\n")
    apm("evaluate", f"--flagfile={tmp_path}/edited.flags", f"--out={tmp_path}/repeated")
    assert read_records(tmp_path / "repeated") == read_records(seeded_run)


def test_resume_refuses_later_format(apm, seeded_run):
    path = seeded_run / "run.flags"
    path.write_text(path.read_text().replace(f"# format: {FORMAT}", "# format: 99"))
    assert "upgrade" in apm("evaluate", f"--flagfile={path}", f"--out={seeded_run}", status=2)


@pytest.mark.slow
def test_run_without_format_line_resumes_as_format_1(apm, seeded_run):
    expected_records, path = read_records(seeded_run), seeded_run / "run.flags"
    text = path.read_text().replace(f"# format: {FORMAT}\n", "")
    path.write_text(text.replace("# resize_mode: letterbox\n", ""))
    assert "Migrating" in apm("evaluate", f"--flagfile={path}", f"--out={seeded_run}")
    assert read_records(seeded_run) == expected_records


def test_patch_requires_a_detector_for_real_test_data(apm, tmp_path):
    errors = apm("patch", "--test_data=pennfudan", f"--out={tmp_path}", status=2)
    assert "--detector is required for pennfudan" in errors
