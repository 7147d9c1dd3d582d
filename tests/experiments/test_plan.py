import pytest

from experiments.plan import ExperimentPlan
from experiments.validation import parse_command


def test_add_command_keeps_one_of_two_equal_commands():
    plan = ExperimentPlan("example", "apm_tf", "o")
    for _ in range(2):
        plan.add_command("train", "apm", ["default"])
    assert list(plan.commands) == ["o/apm"]


def test_add_command_refuses_different_commands_with_one_output_directory():
    plan = ExperimentPlan("example", "apm_tf", "o")
    plan.add_command("train", "apm", ["default"])
    with pytest.raises(ValueError, match="o/apm"):
        plan.add_command("train", "apm", ["default"], {"steps": 1})


def test_add_command_quotes_a_comma_in_a_list_item():
    plan = ExperimentPlan("example", "apm_tf", "a,b")
    masknet = plan.add_command("train", "apm", [])
    evaluation = plan.add_command("evaluate", "scores", [], {"defenses": ["none", masknet]})
    assert parse_command(evaluation).defenses == ("none", "a,b/apm")
