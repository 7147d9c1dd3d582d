"""A parsed sensor attack or sensor fault."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusion_tf.records import FusionRecord

FAST_STEP_SIZE = 1.25  # epsilons (Wong et al., 2020)
# Meters: a point's default first step is at most this / sqrt(steps). Its gradient is valid only
# until it passes a neighboring point, whatever the epsilon, so larger steps weaken the attack.
LIDAR_STEP_SCALE = 0.55


class SensorFault(NamedTuple):
    name: str
    amount: float  # beams out of 64, or degrees


class SensorConstraint(NamedTuple):
    """What an attack may do to one sensor."""

    sensor: str
    epsilon: float  # the L-infinity bound, in 8-bit levels or meters
    on_cars: bool  # only inside cars' boxes

    @property
    def name(self) -> str:
        return f"{self.sensor}_car" if self.on_cars else self.sensor


@dataclass(frozen=True)
class SensorAttackConfig:
    """docs/fusion.md describes the options.

    Attributes:
        name: As typed.
        constraints: Empty for `clean` and for a fault.
        steps: 0 leaves the random start, which is noise.
        step_size: The first step, in epsilons, or None for each sensor's default.
        edges: The weight of the renderer's estimate of edge gradients.
        source: The model to optimize against, if not the scored one.
        restarts: If set, the attack is `worst`.
        sensor_count: If set, each attempt of `worst` perturbs exactly this many sensors.
        certifies: The attack is `certify`, which leaves the frames clean.
    """

    name: str
    constraints: tuple[SensorConstraint, ...] = ()
    steps: int = 10
    step_size: float | None = None
    objective: str = "box"
    edges: float = 1.0
    source: str | None = None
    restarts: int | None = None
    sensor_count: int | None = None
    fault: SensorFault | None = None
    certifies: bool = False

    @property
    def is_clean(self) -> bool:
        return not (self.constraints or self.fault or self.certifies)

    def compute_step_size(self, constraint: SensorConstraint) -> float:
        """Return the first step on the sensor of `constraint`, in epsilons."""
        if self.step_size is not None:
            return self.step_size
        if constraint.sensor == "lidar" and self.steps and constraint.epsilon:
            return min(LIDAR_STEP_SCALE / math.sqrt(self.steps) / constraint.epsilon, 1.0)
        return 1.0

    def restrict_to_sensors(self, sensors: Collection[str]) -> SensorAttackConfig:
        """Drop the constraints on sensors that a model does not read."""
        return replace(self, constraints=tuple(c for c in self.constraints if c.sensor in sensors))

    def _derive_attack(self, *options: str) -> SensorAttackConfig:
        """Return the default attack with these constraints, named as if it had `options`."""
        bounds = (f"{c.name}:{c.epsilon:f}".rstrip("0").rstrip(".") for c in self.constraints)
        constraints = tuple(
            c._replace(epsilon=float(f"{c.epsilon:f}")) for c in sorted(self.constraints)
        )
        return SensorAttackConfig(":".join(["+".join(bounds), *options]), constraints)

    def to_noise(self) -> SensorAttackConfig:
        return replace(self._derive_attack("noise"), steps=0)

    def to_white_box(self) -> SensorAttackConfig:
        return replace(self._derive_attack(f"objective={self.objective}"), objective=self.objective)

    def to_one_step(self) -> SensorAttackConfig:
        attack = self.to_white_box()
        name = f"{attack.name}:steps=1:step={FAST_STEP_SIZE}"
        return replace(attack, name=name, steps=1, step_size=FAST_STEP_SIZE)

    def to_record_fields(self) -> FusionRecord:
        """Return the attack's parameters, so that no report has to parse its name."""
        if self.fault:
            return {"budgets": {}, "fault": self.fault.name}
        if not self.constraints:
            return {"budgets": {}}
        first_step, *other_steps = map(self.compute_step_size, self.constraints)
        fields: FusionRecord = {
            "budgets": {constraint.name: constraint.epsilon for constraint in self.constraints},
            "steps": self.steps,
            "step": first_step,
            "objective": self.objective,
            "edges": self.edges,
        }
        if other_steps:
            fields["lidar_step"] = other_steps[0]
        if self.restarts is not None:
            fields.update({"objective": "worst", "restarts": self.restarts})
        if self.sensor_count:
            fields["sensors"] = self.sensor_count
        return fields
