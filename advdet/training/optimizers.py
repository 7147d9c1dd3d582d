"""Factories of the optimizers that `GroupedOptimizer` wraps."""

from collections.abc import Callable

import keras
from keras.optimizers.schedules import LearningRateSchedule

from advdet.training.muon import Muon
from advdet.training.relative_adam import RelativeAdam

SGD_MOMENTUM = 0.937

# Takes the learning rate schedule and the weight decay.
type OptimizerFactory = Callable[[LearningRateSchedule, float], keras.Optimizer]


def create_adamw(lr_schedule: LearningRateSchedule, weight_decay: float) -> keras.Optimizer:
    """Create AdamW with beta_2 = 0.99."""
    return keras.optimizers.AdamW(lr_schedule, weight_decay, beta_2=0.99)


def create_muon(lr_schedule: LearningRateSchedule, weight_decay: float) -> keras.Optimizer:
    """Create `Muon`, whose AdamW part equals that of `create_adamw`."""
    return Muon(lr_schedule, weight_decay, beta_2=0.99)


def create_relative_adam(lr_schedule: LearningRateSchedule, weight_decay: float) -> keras.Optimizer:
    """Create `RelativeAdam`, with the settings of `create_adamw`."""
    return RelativeAdam(lr_schedule, weight_decay, beta_2=0.99)


def create_sgd(lr_schedule: LearningRateSchedule, weight_decay: float) -> keras.Optimizer:
    """Create Nesterov SGD, where `weight_decay` is the coefficient of an L2 penalty."""
    # Keras applies the decay outside the momentum, which would scale an L2 term by this factor.
    decay = weight_decay / (1 - SGD_MOMENTUM)
    return keras.optimizers.SGD(lr_schedule, SGD_MOMENTUM, nesterov=True, weight_decay=decay)


OPTIMIZERS: dict[str, OptimizerFactory] = {
    "adamw": create_adamw,
    "muon": create_muon,
    "sgd": create_sgd,
}
