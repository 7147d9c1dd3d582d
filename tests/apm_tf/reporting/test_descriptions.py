from dataclasses import asdict

import pytest

from apm_tf.attacks.registry import ATTACK_TYPES
from apm_tf.reporting.descriptions import AttackCategory, describe_attack, parse_threat
from apm_tf.threat_model import ThreatModel


@pytest.mark.parametrize("kind", ["per_object", "per_image"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": "0.4"},
        {"size": "0.00001"},
        {"size": "80px", "place": "bottom"},
        {"place": "centre", "aspect": 0.5},
        {"count": 3},
    ],
)
def test_parse_threat_recovers_threat_model(kind, options):
    threat_model = ThreatModel.from_options(kind, **options)
    assert asdict(parse_threat(str(threat_model))) == asdict(threat_model)


@pytest.mark.parametrize("text", ["", "sticker", "per_object:size=big", "per_image:angle=3"])
def test_parse_threat_returns_none_for_unknown_string(text):
    assert parse_threat(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "per_object",
            "The attacker puts one square patch at the center of every object. "
            "The patch's side is 80% of the object's shorter side.",
        ),
        (
            "per_image",
            "The attacker puts one square patch at a random position in every image. "
            "The patch's side is 19.2% of the network input's shorter side.",
        ),
        (
            "per_object:size=30px:place=bottom:aspect=2.0:count=2",
            "The attacker puts 2 rectangular patches at the bottom of every object. Each patch is "
            "2 times as high as wide, with the area of a square whose side is 30 pixels of the "
            "network input.",
        ),
    ],
)
def test_threat_description_is_plain_english(text, expected):
    assert str(parse_threat(text)) == expected


@pytest.mark.parametrize(
    ("attack", "defense", "expected"),
    [
        (" Clean", "none", AttackCategory.CLEAN),
        ("oracle", "none", AttackCategory.CONTROL),
        ("print:a@b.png", "none", AttackCategory.INDIRECT),
        ("search:100", "none", AttackCategory.INDIRECT),
        ("universal", "none", AttackCategory.INDIRECT),
        ("pgd:30@none", "lgs", AttackCategory.INDIRECT),
        ("pgd:30@yolov3", "none", AttackCategory.INDIRECT),
        ("pgd:30@none", "none", AttackCategory.ADAPTIVE),
        ("PGD", "lgs", AttackCategory.ADAPTIVE),
        ("worst:200", "lgs", AttackCategory.AUDIT),
        ("attacks.py:fade", "lgs", AttackCategory.CUSTOM),
    ],
)
def test_describe_attack_assigns_category(attack, defense, expected):
    assert describe_attack(attack, defense).category == expected


def test_describe_attack_knows_every_built_in_type():
    assert AttackCategory.CUSTOM not in {describe_attack(name).category for name in ATTACK_TYPES}


def test_describe_attack_states_epsilon():
    assert "each pixel by at most 16 of 255 levels" in describe_attack("pgd:epsilon=16").text


def test_describe_attack_states_goal_classes_steps_and_source():
    assert describe_attack("pgd:50:goal=relabel:classes=car+bus@none", "lgs").text == (
        "patches optimized for each image to change the class of objects (car, bus), "
        "by 50 steps of gradient descent against the undefended detector"
    )
