from pathlib import Path

import pytest

from advdet.errors import UserError
from fusion_tf.cli import PROGRAM
from fusion_tf.workflows.checks import check_inputs


@pytest.fixture(autouse=True)
def create_empty_model_files(tmp_path, monkeypatch):
    """The files are empty, so a check that loaded weights would fail."""
    monkeypatch.chdir(tmp_path)
    for path in map(Path, ["finished/model.npz", "finetuned/detector.npz", "tiny.cfg"]):
        path.parent.mkdir(exist_ok=True)
        path.touch()


def check_command(command):
    config = PROGRAM.parse_command([*command.split(), "--out=o"])
    check_inputs(config, lambda name: name == "pending")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate --models=finished,pending --attacks=image:2@pending,lidar@finished",
        "attack --model=pending",
        "detect --model=finished",
        "train --init=pending --adversary=image@pending",
        "train --init=finished",
        "train --init=finetuned",
        "train --init=tiny.cfg --weights=random",
        "train --init=demo",
        "render",
        "report pending",
    ],
)
def test_check_inputs_accepts_existing_and_pending_models(command):
    check_command(command)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate --models=pending,missing", "missing/model.npz does not exist"),
        ("evaluate --models=pending --attacks=image:2@missing", "missing/model.npz"),
        ("attack --model=missing", "missing/model.npz"),
        ("detect --model=finetuned", "finetuned/model.npz"),
        ("train --adversary=image@missing", "missing/model.npz"),
        ("train --init=missing", "--init=missing is unknown"),
        ("train --init=missing.cfg", "--init=missing.cfg is unknown"),
        ("evaluate --models=pending --attacks=radar", "Invalid attack 'radar'"),
        ("train --adversary=all", "--adversary=all is unknown"),
        ("train --val_data=kitti:missing", "missing"),
        ("render --split=holdout", "holdout"),
    ],
)
def test_check_inputs_rejects_invalid_input(command, message):
    with pytest.raises(UserError, match=message):
        check_command(command)
