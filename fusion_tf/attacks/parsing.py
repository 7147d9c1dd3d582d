"""Attacks and adversaries as users write them, such as `image_car:2+lidar:0.3:steps=50@runs/a`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from advdet.errors import UserError
from fusion_tf.attacks.config import SensorAttackConfig, SensorConstraint, SensorFault
from fusion_tf.config import ADVERSARIES, BALANCED, CERTIFY, FAULTS, MAX_EPSILONS
from fusion_tf.model_types import ALL_OBJECTIVES, PAPER_EPSILONS

MAX_STEPS = 10_000
MAX_RESTARTS = 100
DEFAULT_RESTARTS = 2  # of `worst`


def parse_sensor_attack(text: str, default_objective: str = "box") -> SensorAttackConfig:
    """Parse one attack or sensor fault, or raise `UserError`."""
    body, source_marker, source = text.partition("@")
    attack = SensorAttackConfig(text, objective=default_objective, source=source.strip() or None)
    first, *others = (
        [word.strip() for word in part.split(":")] for part in body.lower().split("+")
    )
    name = first[0].replace("-", "_")
    try:
        if source_marker and not attack.source:
            raise ValueError("@ needs a model's directory after it")
        if name in ("clean", CERTIFY, *FAULTS):
            if others or source_marker or len(first) > 1 + bool(FAULTS.get(name)):
                raise ValueError(f"{name} takes no options, source or second attack")
            fault = _parse_fault(name, first[1:]) if name in FAULTS else None
            return replace(attack, fault=fault, certifies=name == CERTIFY)
        if name == "worst":
            attack, first = replace(attack, restarts=DEFAULT_RESTARTS), first[1:]
            if not first or "=" in first[0]:
                first, others = ["image", *first], [["lidar"], *others]
        for words in first, *others:
            attack = _add_constraint(attack, words)
    except ValueError as error:
        raise UserError(f"Invalid attack '{text}': {error}.") from None
    return attack


def parse_attack_list(texts: Iterable[str], *, add_noise: bool) -> list[SensorAttackConfig]:
    """Parse `--attacks`.

    `faults` becomes all four. `clean` is added if a fault needs it as its reference. With
    `add_noise`, noise follows the first attack at each epsilon, unless it is listed.
    """
    texts = [t for text in texts for t in (FAULTS if text.strip().lower() == "faults" else [text])]
    attacks = list(map(parse_sensor_attack, dict.fromkeys(texts)))
    if any(attack.fault for attack in attacks) and not any(attack.is_clean for attack in attacks):
        attacks.insert(0, SensorAttackConfig("clean"))
    return list(_insert_noise(attacks)) if add_noise else attacks


def _insert_noise(attacks: list[SensorAttackConfig]) -> Iterator[SensorAttackConfig]:
    has_noise = {(), *(attack.constraints for attack in attacks if not attack.steps)}
    for attack in attacks:
        yield attack
        if attack.constraints not in has_noise:
            has_noise.add(attack.constraints)
            yield attack.to_noise()


def _parse_fault(name: str, words: list[str]) -> SensorFault:
    default, maximum = FAULTS[name] or (0, 0)
    amount = _parse_number(words[0], name, maximum, name == "beams") if words else default
    return SensorFault(name, amount)


def _add_constraint(attack: SensorAttackConfig, words: list[str]) -> SensorAttackConfig:
    name, *options = words
    sensor, _, region = name.replace("-", "_").partition("_")
    if sensor not in PAPER_EPSILONS or region not in ("", "car"):
        others = ", ".join(["clean", "worst", CERTIFY, *FAULTS])
        raise ValueError(f"use {others}, or image, image_car, lidar or lidar_car with :EPSILON")
    if any(constraint.sensor == sensor for constraint in attack.constraints):
        raise ValueError(f"it names {sensor} twice")
    epsilon = PAPER_EPSILONS[sensor]
    if options and "=" not in options[0] and options[0] != "noise":
        maximum = MAX_EPSILONS[sensor]
        epsilon = _parse_number(options.pop(0), f"{sensor}'s epsilon", maximum, sensor == "image")
    constraints = sorted([*attack.constraints, SensorConstraint(sensor, epsilon, bool(region))])
    attack = replace(attack, constraints=tuple(constraints))
    for option in options:
        attack = _apply_option(attack, option)
    return attack


def _apply_option(attack: SensorAttackConfig, option: str) -> SensorAttackConfig:
    match option.partition("="):
        case "restarts", _, value if attack.restarts is not None:
            return replace(
                attack, restarts=int(_parse_number(value, "restarts", MAX_RESTARTS, True))
            )
        case "sensors", _, value if attack.restarts is not None:
            if value not in ("1", "2"):
                raise ValueError(f"sensors must be 1 or 2, received '{value}'")
            return replace(attack, sensor_count=int(value))
        case "noise" | "objective" as name, _, _ if attack.restarts is not None:
            raise ValueError(f"worst tries every objective, and takes no {name}")
        case "noise", "", "":
            return replace(attack, steps=0)
        case "steps", _, value:
            return replace(attack, steps=int(_parse_number(value, "steps", MAX_STEPS, True)))
        case "step", _, value:
            return replace(attack, step_size=_parse_number(value, "step", 2, False))
        case "edges", _, value:
            return replace(attack, edges=_parse_number(value, "edges", 10, False))
        case "objective", _, value if value in ALL_OBJECTIVES:
            return replace(attack, objective=value)
    expected = f"noise, steps=N, step=FRACTION, edges=0 or objective={'|'.join(ALL_OBJECTIVES)}"
    raise ValueError(f"'{option}' is not {expected}")


def _parse_number(text: str, name: str, maximum: float, is_integer: bool) -> float:
    value = float(text) if text.replace(".", "", 1).isdecimal() else -1.0
    if not 0 <= value <= maximum or (is_integer and not value.is_integer()):
        expected = "an integer" if is_integer else "a number"
        raise ValueError(f"{name} must be {expected} in [0, {maximum}], received '{text}'")
    return value


def parse_adversary(
    text: str, epsilons: Mapping[str, float], objective: str | None
) -> SensorAttackConfig:
    """Parse `--adversary`, as the full attack that its few training steps approximate.

    Args:
        text: A key of `ADVERSARIES`, or `balanced`, optionally with `@SOURCE`.
        epsilons: The bound of each sensor.
        objective: By default `box` or, for `balanced`, `loss`.

    Raises:
        UserError: The adversary is unknown.
    """
    name, source_marker, source = text.partition("@")
    name = name.strip().lower().replace("-", "_").replace("image_car", "car")
    variants = ADVERSARIES | {BALANCED: ADVERSARIES["joint"]}
    if name not in variants or (source_marker and not source):
        raise UserError(
            f"--adversary={text} is unknown; use {', '.join(variants)}, optionally with @MODEL."
        )
    sensors, on_cars = variants[name]
    constraints = tuple(SensorConstraint(sensor, epsilons[sensor], on_cars) for sensor in sensors)
    objective = objective or ("loss" if name == BALANCED else "box")
    return SensorAttackConfig(name, constraints, objective=objective, source=source or None)
