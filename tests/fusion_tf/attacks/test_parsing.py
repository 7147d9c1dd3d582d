import pytest

from advdet.errors import UserError
from fusion_tf.attacks.config import SensorConstraint
from fusion_tf.attacks.parsing import parse_adversary, parse_attack_list, parse_sensor_attack

IRREGULAR_TEXT = " Lidar-Car:.15 + IMAGE:steps=3:objective=hide@Runs/A+b:c"


def test_parse_sensor_attack_gives_worst_both_sensors_by_default():
    worst = parse_sensor_attack("Worst:steps=3")
    assert (worst.constraints, worst.steps) == (parse_sensor_attack("image+lidar").constraints, 3)


def test_parse_sensor_attack_normalizes_fault_name():
    assert parse_sensor_attack("No-Camera").fault.name == "no_camera"


def test_parse_sensor_attack_reads_constraints_options_and_source():
    attack = parse_sensor_attack(IRREGULAR_TEXT)
    assert attack.constraints == (
        SensorConstraint("image", 2, False),
        SensorConstraint("lidar", 0.15, True),
    )
    assert (attack.steps, attack.objective, attack.source) == (3, "hide", "Runs/A+b:c")


def test_to_noise_has_canonical_name():
    assert parse_sensor_attack(IRREGULAR_TEXT).to_noise().name == "image:2+lidar_car:0.15:noise"


def test_to_noise_keeps_epsilon_with_trailing_zero():
    noise = parse_sensor_attack("image:10").to_noise()
    assert noise.constraints == (SensorConstraint("image", 10, False),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("radar:1", "use clean"),
        ("image:0.03", "must be an integer"),
        ("lidar:30", r"in \[0, 10\], received '30'"),
        ("lidar:nan", r"in \[0, 10\]"),
        ("image:2+image_car:4", "twice"),
        ("image:2:goal=hide", "objective="),
        ("image:2@", "directory"),
        ("image:2:restarts=1", "is not noise"),
        ("worst:objective=hide", "every objective"),
        ("worst:sensors=3", "must be 1 or 2, received '3'"),
        ("certify:2", "takes no options"),
        ("beams:65", r"in \[0, 64\]"),
        ("no_lidar+image:2", "no options, source or second attack"),
    ],
)
def test_parse_sensor_attack_rejects_invalid_text(text, message):
    with pytest.raises(UserError, match=message):
        parse_sensor_attack(text)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["faults"], ["clean", "no_camera", "no_lidar", "beams", "miscalibrated"]),
        (["image:2", "image:2:steps=5"], ["image:2", "image:2:noise", "image:2:steps=5"]),
        (["image:2:noise", "image:2", "image:2"], ["image:2:noise", "image:2"]),
    ],
)
def test_parse_attack_list_adds_each_baseline_once(texts, expected):
    assert [attack.name for attack in parse_attack_list(texts, add_noise=True)] == expected


def test_parse_adversary_applies_epsilons_to_both_sensors():
    adversary = parse_adversary("Joint-Car", {"image": 4, "lidar": 0.1}, "box")
    assert adversary.constraints == (
        SensorConstraint("image", 4, True),
        SensorConstraint("lidar", 0.1, True),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image:8:steps=100", {"step": 1}),
        ("lidar:0.1", {"step": 1}),
        ("lidar:0", {"step": 1}),
        ("lidar:1.1:steps=25", {"step": 0.1}),
        ("image:8+lidar:1.1:steps=25", {"step": 1, "lidar_step": 0.1}),
        ("image:8+lidar:1.1:steps=25:step=0.5", {"step": 0.5, "lidar_step": 0.5}),
    ],
)
def test_default_lidar_step_is_limited_in_meters(text, expected):
    fields = parse_sensor_attack(text).to_record_fields()
    step_sizes = {name: fields[name] for name in ("step", "lidar_step") if name in fields}
    assert step_sizes == pytest.approx(expected)
