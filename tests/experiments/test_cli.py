"""Whole experiments, from the arguments to the exit status."""

import shutil

import pytest
from factories import read_records, write_kitti_dataset

from advdet.data.datasets.simulated import read_driving
from advdet.data.datasets.waymo import dataset as waymo
from experiments import cli, validation
from experiments.cli import run_cli


@pytest.fixture
def started_commands(tmp_path, monkeypatch):
    """Records the commands instead of running them. The data is checked in this process."""
    commands = []

    def record_commands(planned_commands, _):
        commands.extend(planned_commands)
        return 0

    def check_in_process(planned_commands, data_writers):
        configs = list(map(validation.parse_command, planned_commands))
        validation.check_data(planned_commands, configs, data_writers)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADVDET_DATA", str(tmp_path))
    monkeypatch.setattr(cli, "run_commands", record_commands)
    monkeypatch.setattr(cli, "check_commands", check_in_process)
    return commands


@pytest.fixture
def kitti_directory(tmp_path, monkeypatch):
    """KITTI with its lists, beside simulated frames that replace Waymo's."""
    monkeypatch.setattr(
        waymo, "read_waymo", lambda _, splits: read_driving(splits[0].split(":")[0])
    )
    write_kitti_dataset(root := tmp_path / "kitti")
    shutil.copy(root / "ImageSets/val.txt", root / "ImageSets/train.txt")
    return root


def test_fusion_paper_starts_with_valid_data(started_commands, kitti_directory):
    assert run_cli(["fusion-paper"]) == 0
    assert str(started_commands[0]) == "runs/fusion-paper/waymo/late"


def test_fusion_paper_starts_nothing_without_kittis_lists(
    started_commands, kitti_directory, capsys
):
    shutil.rmtree(kitti_directory / "ImageSets")
    assert (run_cli(["fusion-paper"]), started_commands) == (2, [])
    (line,) = capsys.readouterr().err.splitlines()
    assert "fusion-tf train --out=runs/fusion-paper/kitti/late: " in line
    assert "ImageSets" in line


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gama=0.2", "has the flag --gama"),
        ("--gamma=far", "--gamma must be a number"),
        ("--steps=10", "--steps or --epochs"),
        ("--attacks=radar:2", "radar"),
    ],
)
def test_fusion_paper_starts_nothing_with_an_invalid_flag(
    started_commands, kitti_directory, capsys, flag, message
):
    assert (run_cli(["fusion-paper", flag]), started_commands) == (2, [])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--attacks=pgd:0", "pgd:0"),
        ("--attacks=pgd:1@yolov9", "'yolov9' is unknown"),
        ("--attacks=patch:missing.png", "missing.png"),
        ("--defenses=pretraind", "The defense 'pretraind' is unknown"),
        ("--defenses=yolov3", "The defense 'yolov3' is unknown"),
        ("--detector=lgs", "--detector=lgs is unknown"),
        ("--weights=missing.weights", "--weights=missing.weights does not exist"),
        ("--split=holdout", "holdout"),
        ("--val_data=coco:missing.json", "missing.json does not exist"),
        ("--more_data=coco:missing.json", "missing.json does not exist"),
        ("--patch_size=large", "large"),
    ],
)
def test_apm_experiment_starts_nothing_with_an_invalid_input(
    started_commands, capsys, flag, message
):
    assert (run_cli([flag]), started_commands) == (2, [])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["default", "retinanet", "fusion-study", "avod", "balanced"])
def test_check_accepts_pending_outputs_and_starts_nothing(started_commands, name):
    assert (run_cli([name, "--check"]), started_commands) == (0, [])


@pytest.mark.slow
def test_missing_data_ends_with_one_line_and_no_output_directory(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ADVDET_DATA", str(tmp_path))
    assert run_cli(["fusion-paper", f"--out={tmp_path}/out"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert f"{tmp_path}/waymo/training has no frames" in line
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_default_experiment_scores_the_defenses_that_it_trained(tmp_path):
    flags = "--steps=1 --attack_steps=0 --limit=2 --batch_size=1 --image_size=64 --nobare_patches"
    arguments = [*flags.split(), "--strategy=single", "--attacks=clean", f"--out={tmp_path}"]
    assert run_cli(arguments) == 0
    expected = [
        ("none", "clean"),
        *((f"{tmp_path}/{name}", "clean") for name in ("apm", "certified")),
    ]
    assert list(read_records(tmp_path / "evaluation")) == expected
