"""PGD on the camera, the LiDAR, or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.attacks.base import AttackResult
from advdet.attacks.pgd import StepSizeSchedule
from advdet.errors import UserError
from advdet.runtime.compilation import TraceOptions, compile_function
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.perturbation import (
    PerturbationBound,
    PerturbationSpace,
    PerturbedInputs,
    find_car_label,
)
from fusion_tf.data.frames import FrameBatch
from fusion_tf.model_types import ALL_MODEL_TYPES, ALL_OBJECTIVES
from fusion_tf.models.adapters import SENSOR_ARGUMENTS, FusionAdapter
from fusion_tf.models.base import FusionDetector

FINAL_STEP_FRACTION = 0.1
MOMENTUM = 0.5


class PerturbedFrames(NamedTuple):
    """The input of a predictor."""

    frames: FrameBatch  # with the attacked images, and the points where they were
    point_offsets: np.ndarray  # [B, N, 3] meters

    @staticmethod
    def from_clean(frames: FrameBatch) -> PerturbedFrames:
        return PerturbedFrames(frames, np.zeros_like(frames.point_clouds.points))


class PerFrameSettings(NamedTuple):
    """What an attack tries on each frame."""

    epsilon_fractions: np.ndarray  # [B, constraints] float32: of each constraint's epsilon
    objective_indices: np.ndarray  # [B] int32, into `ALL_OBJECTIVES`


def check_attack_source(
    attack: SensorAttackConfig, model_type: str, class_names: Sequence[str]
) -> None:
    """Raise `UserError` unless `attack` can be optimized against such a model."""
    if attack.objective not in (objectives := ALL_MODEL_TYPES[model_type].objectives):
        raise UserError(
            f"{attack.name} needs a redundant model; for {model_type}, use the objective "
            f"{', '.join(objectives)}."
        )
    for constraint in attack.constraints:
        if constraint.sensor not in ALL_MODEL_TYPES[model_type].sensors:
            raise UserError(
                f"{attack.name} needs a model that reads the {constraint.sensor}, not {model_type}."
            )
        if constraint.on_cars and find_car_label(class_names) < 0:
            raise UserError(f"{attack.name} needs a class named car, and the model has none.")


def check_attack_gradients(attack: SensorAttackConfig, model: FusionDetector) -> None:
    """Raise `UserError` if `attack` needs a gradient that a user's function does not have."""
    if not (attack.steps and isinstance(model, FusionAdapter)):
        return
    for sensor, *_ in attack.constraints:
        if sensor not in model.differentiable_sensors:
            raise UserError(
                f"{attack.name} needs a gradient with respect to the {SENSOR_ARGUMENTS[sensor]}, "
                f"and the model has none; look for {model.gradient_blockers} in it, or optimize "
                f"the attack against another model with {sensor}@MODEL."
            )


class SensorOptimizer:
    """Optimizes perturbations against one model, with one trace for each set of sensors."""

    def __init__(self, model: FusionDetector, trace_options: TraceOptions | None = None) -> None:
        self.model, self._trace_options = model, trace_options
        self._get_compiled = cache(self._compile)

    def _compile(
        self, sensors: tuple[str, ...]
    ) -> Callable[..., tuple[PerturbedInputs, tf.Tensor]]:
        def optimize(
            frames: FrameBatch,
            bounds: dict[str, PerturbationBound],
            objective_indices: tf.Tensor,
            steps: tf.Tensor,
            step_sizes: dict[str, tf.Tensor],
            edges: tf.Tensor,
        ) -> tuple[PerturbedInputs, tf.Tensor]:
            space = PerturbationSpace(self.model, frames, bounds)
            step_size = space.broadcast_by_sensor(step_sizes)
            schedule = StepSizeSchedule(steps, step_size, FINAL_STEP_FRACTION * step_size, MOMENTUM)
            result = space.optimize(objective_indices, edges, schedule, keep_best=True)
            return space(result.parameters), result.stalled & (steps > 0)

        spec = tf.TensorSpec
        return compile_function(
            optimize,
            FrameBatch.build_signature(self.model.image_size),
            dict.fromkeys(sensors, PerturbationBound(spec([None]), spec([], tf.bool))),
            *(spec([None], tf.int32), spec([], tf.int32)),
            dict.fromkeys(sensors, spec([])),
            spec([]),
            options=self._trace_options,
        )

    def __call__(
        self,
        attack: SensorAttackConfig,
        frames: FrameBatch,
        settings: PerFrameSettings | None = None,
    ) -> AttackResult[PerturbedFrames]:
        """Attack `frames`. `settings` replace the attack's objective, and scale its epsilons."""
        clean, batch_size = PerturbedFrames.from_clean(frames), len(frames.valid_region)
        if not attack.constraints:
            return AttackResult(clean, np.zeros(batch_size, bool))
        fractions, objective_indices = settings or PerFrameSettings(
            np.ones((batch_size, len(attack.constraints)), np.float32),
            np.full(batch_size, ALL_OBJECTIVES.index(attack.objective), np.int32),
        )
        bounds = {
            constraint.sensor: PerturbationBound(constraint.epsilon * fraction, constraint.on_cars)
            for constraint, fraction in zip(attack.constraints, fractions.T, strict=True)
        }
        step_sizes = {c.sensor: attack.compute_step_size(c) for c in attack.constraints}
        (images, offsets), stalled = self._get_compiled(tuple(bounds))(
            frames, bounds, objective_indices, attack.steps, step_sizes, attack.edges
        )
        frames = frames._replace(camera=frames.camera._replace(images=images.numpy()))
        offsets = clean.point_offsets if offsets is None else offsets.numpy()
        return AttackResult(PerturbedFrames(frames, offsets), stalled.numpy())


@dataclass(frozen=True)
class BoundSensorAttack:
    """A sensor attack and the model that it is optimized against, as the evaluator takes them."""

    config: SensorAttackConfig
    optimizer: SensorOptimizer

    @property
    def name(self) -> str:
        return self.config.name

    def perturb(self, batch: FrameBatch) -> AttackResult[PerturbedFrames]:
        return self.optimizer(self.config, batch)
