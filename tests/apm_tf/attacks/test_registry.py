import pytest

from advdet.errors import UserError
from apm_tf.attacks.registry import load_attack


def test_load_attack_parses_options_and_source():
    attack = load_attack(" PGD:7:tv=0.01:goal=invent:step=0.1:last_step=0.1@Runs/a")
    assert (attack.schedule[:3], attack.source) == ((7, 0.1, 0.1), "Runs/a")
    assert (attack.weights.hide, attack.weights.invent, attack.weights.tv) == (0, 1, 0.01)


@pytest.mark.parametrize(
    ("options", "expected_levels"),
    [("", 51), (":epsilon=10", 4), (":epsilon=1", 1), (":epsilon=10:step=0.2", 51)],
)
def test_default_step_size_scales_with_epsilon(options, expected_levels):
    step_size = load_attack(f"pgd{options}").schedule.initial_step_size
    assert step_size * 255 == pytest.approx(expected_levels)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fgsm", "unknown"),
        ("pgd:0", "STEPS"),
        ("pgd:5:tvv=1", "'tvv' is not one of"),
        ("pgd:5:open=nan", "open must be"),
        ("pgd:5:step=0.001", "step must be"),
        ("pgd:epsilon=0", r"epsilon must be an integer in \[1, 255\], received '0'"),
        ("search:epsilon=0.03", "epsilon must be an integer"),
        ("worst:epsilon=256", "epsilon must be an integer"),
        ("noise:3", "takes no"),
        ("worst:10", r"STEPS must be an integer in \[50,"),
        ("worst@none", "worst takes no @SOURCE"),
        ("patch:missing.png", "missing.png does not exist"),
    ],
)
def test_load_attack_names_cause_of_error(text, cause):
    with pytest.raises(UserError, match=cause):
        load_attack(text)
