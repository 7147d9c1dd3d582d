import shutil

import pytest

from advdet.errors import UserError
from experiments import flag_routing
from experiments.flag_routing import route_flags
from experiments.registry import build_plan
from experiments.validation import parse_command


def parse_experiment(name, *flags):
    return list(map(parse_command, route_flags(build_plan(name), flags)))


def test_route_flags_gives_each_flag_to_the_commands_that_have_it():
    training, _, evaluation = parse_experiment(
        "default", "--steps=3", "--attacks=noise", "--limit=5"
    )
    assert (training.steps, evaluation.attacks) == (3, ("noise",))
    assert (training.limit, evaluation.limit) == (5, 5)


def test_flags_of_mask_training_do_not_reach_the_certified_training():
    mask, certified, _ = parse_experiment(
        "default", "--method=adv", "--attack_steps=7", "--steps=3"
    )
    assert (mask.method, mask.attack_steps, mask.steps) == ("adv", 7, 3)
    assert (certified.method, certified.attack_steps, certified.steps) == ("certified", 0, 3)


def test_route_flags_reads_separate_values_and_negated_booleans():
    *configs, _ = parse_experiment("fusion", "--gamma", "0.2", "--nonoise")
    assert {config.gamma for config in configs if config.command.endswith("train")} == {0.2}
    assert {config.noise for config in configs if config.command.endswith("evaluate")} == {False}


def test_route_flags_expands_a_users_flagfile(tmp_path):
    (path := tmp_path / "my.flags").write_text("# A comment\n--steps=3\n--attacks=noise\n")
    training, _, evaluation = parse_experiment("default", f"--flagfile={path}")
    assert (training.steps, evaluation.attacks) == (3, ("noise",))


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        (
            "default",
            "--stepz=3",
            "No command of default has the flag --stepz. Did you mean --steps",
        ),
        ("default", "--gamma=0.2", "has the flag --gamma"),
        ("detr", "--steps=3", "has the flag --steps"),
        ("default", "--nosteps", "has the flag --nosteps"),
        ("default", "--steps", "--steps requires a value"),
        ("default", "steps=3", "'steps=3' is not a flag"),
    ],
)
def test_route_flags_refuses_an_invalid_argument(name, argument, message):
    with pytest.raises(UserError, match=message):
        route_flags(build_plan(name), [argument])


def test_route_flags_refuses_an_unknown_flag_in_a_config(tmp_path, monkeypatch):
    shutil.copytree(flag_routing.CONFIG_DIRECTORY, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "default.flags").open("a") as file:
        file.write("--stepz=3\n")
    monkeypatch.setattr(flag_routing, "CONFIG_DIRECTORY", tmp_path)
    with pytest.raises(UserError, match=r"--stepz in .*default\.flags"):
        route_flags(build_plan("default"), [])
