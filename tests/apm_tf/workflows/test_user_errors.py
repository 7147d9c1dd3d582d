"""Invalid input gives exit status 2 and one line, and writes nothing."""

import os
import subprocess
import sys

import pytest
from factories import write_random_image


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            "detect --detector=yolov3-tiny --weights=truncated.weights",
            "truncated.weights has 100 bytes",
        ),
        ("detect --detector=demo --data=images:nowhere", "nowhere does not exist"),
        ("detect --detector=yolo", "--detector=yolo is unknown"),
        ("detect --detector=demo --data=kitty", "--data=kitty is unknown"),
        ("detect --defense=nothing", "'nothing' is unknown"),
        ("detect --image_size=100", "multiple of 32"),
        ("detect --limit=0", "--limit"),
        ("detect --attack=pgd", "attack"),
        ("detect --flagfile=absent.flags", "absent.flags"),
        ("attack --threat=everywhere", "per_object, per_image"),
        ("train --tune_steps=5", "need --method=paper"),
        ("train --method=sac --fill_steps=5", "needs --method=hardened"),
        ("detect --defense=none+fill", "sac or hardened run"),
        ("finetune --detector=demo --data=images:unlabeled", "needs labels"),
        ("report unlabeled", "results.json does not exist"),
        ("train --method=roc --tv_weights=0.01", "need --method=paper or --method=adv"),
        ("train --method=adv --tv_weights=low", "--tv_weights has 'low'"),
        ("train --method=adv --goals=steal", "'steal'"),
        ("finetune --detector=detr --weights=random", "no training loss"),
        ("detect --detector=retinanet-small", "--weights=random"),
        ("detect --detector=absent.keras", "absent.keras does not exist"),
        ("detect --defense=lgs:3", "10 pixels or more"),
        ("attack --attack=pgd:to=car", "needs goal=relabel"),
        ("attack --attack=pgd:classes=dog", "'dog', which the detector lacks"),
        ("evaluate --analyses=speed", "'speed'"),
        ("patch --test_split=night", "has no night split"),
        ("patch --palette=truncated.weights", "not a readable image"),
        ("detect --detector=absent.py:adapter", "absent.py does not exist"),
        ("detect --detector=json:loads", "must take no arguments"),
        ("detect --flagfile=bundled:../a", "expected one of"),
        ("detect --detector=demo --data=video:truncated.weights", "not a readable video"),
        ("export --defense=lgs", "cannot be exported"),
        ("defend", "not a command"),
    ],
)
def test_invalid_command_names_cause_in_one_line(arguments, cause, apm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "truncated.weights").write_bytes(bytes(100))
    write_random_image(tmp_path / "unlabeled/a.png")
    (line,) = apm(*arguments.split(), "--out=out", status=2).splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_path_flag_that_is_not_utf8_is_refused(apm, tiny_detector_flag, tmp_path):
    directory = write_random_image(tmp_path / os.fsdecode(b"caf\xe9") / "a.png").parent
    flags = tiny_detector_flag, f"--data=images:{directory}", f"--out={tmp_path}/out"
    assert "caf%E9 is not valid UTF-8" in apm("detect", *flags, status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_process_prints_one_line_for_corrupt_image_and_runs_after_repair(apm, tmp_path):
    path = write_random_image(tmp_path / "images/a.jpg")
    path.write_bytes(path.read_bytes()[:700])
    arguments = (
        "detect",
        "--detector=demo",
        f"--data=images:{path.parent}",
        f"--out={tmp_path}/out",
    )
    process = subprocess.run(
        [sys.executable, "-m", "apm_tf", *arguments], capture_output=True, text=True
    )
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert line.startswith(f"apm-tf: {path} is not a readable image")
    write_random_image(path)
    apm(*arguments)


def test_help_lists_one_command_without_importing_tensorflow():
    command = [sys.executable, "-X", "importtime", "-m", "apm_tf", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--attack_steps" in process.stdout
    assert "--defenses" not in process.stdout
    assert "absl" in process.stderr
    assert "tensorflow" not in process.stderr
