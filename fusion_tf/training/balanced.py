"""The examples of `balanced`: every image is attacked, and the points of half of the frames."""

from typing import Any

import tensorflow as tf

from advdet.attacks.pgd import StepSizeSchedule
from advdet.utils.stateless_random import PerImageRandom, fold_in
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.perturbation import PerturbationBound, PerturbationSpace
from fusion_tf.attacks.sensor_attack import MOMENTUM
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.base import FusionDetector

# With one step on the points, the perturbation leaks the labels.
SCHEDULE = StepSizeSchedule(2, 1.25, 0.75, MOMENTUM)
ATTACK_PROBABILITIES = {"image": 1.0, "lidar": 0.5}
EPSILON_FRACTION_RANGES = {"image": (1.0, 1.0), "lidar": (0.2, 1.4)}  # uniform, clipped to 1


def build_balanced_inputs(
    model: FusionDetector, source: FusionDetector, adversary: SensorAttackConfig, frames: FrameBatch
) -> Any:
    """Return the inputs of `model`, attacked through `source`.

    Each random number belongs to its frame, so the batch's split over devices changes none.
    """
    random = PerImageRandom(fold_in(frames.camera.random_keys, "balanced"))
    fractions = {
        sensor: random.sample_bernoulli(ATTACK_PROBABILITIES[sensor])
        * tf.minimum(random.sample_uniform(*fraction_range), 1)
        for sensor, fraction_range in EPSILON_FRACTION_RANGES.items()
    }
    bounds = {
        sensor: PerturbationBound(epsilon * fractions[sensor], on_cars=False)
        for sensor, epsilon, _ in adversary.constraints
    }
    space = PerturbationSpace(source, frames, bounds)
    result = space.optimize(adversary.objective, adversary.edges, SCHEDULE, keep_best=False)
    return space.build_inputs(model, result.parameters)
