"""Learning rate schedules for a training phase."""

import math
from collections.abc import Callable

import tensorflow as tf
from keras.optimizers.schedules import CosineDecay, LearningRateSchedule

WARMUP_FRACTION = 0.05  # of the steps
FINAL_RATE_FRACTION = 0.02  # of the peak rate
CYCLE_PEAK_FRACTION = 0.4  # of the steps

# Takes the peak learning rate and the step count.
type ScheduleFactory = Callable[[float, int], LearningRateSchedule]


def create_cosine_schedule(
    peak_rate: float, step_count: int, final_fraction: float = FINAL_RATE_FRACTION
) -> LearningRateSchedule:
    """Create a linear warmup followed by a cosine decay.

    Args:
        peak_rate: The learning rate at the end of the warmup.
        step_count: The number of steps, including the warmup.
        final_fraction: The final learning rate, as a fraction of `peak_rate`.
    """
    warmup_steps = math.ceil(WARMUP_FRACTION * step_count)
    return CosineDecay(
        peak_rate / (warmup_steps + 1),
        max(step_count - warmup_steps, 1),
        final_fraction,
        warmup_target=peak_rate,
        warmup_steps=warmup_steps,
    )


class OneCycleSchedule(LearningRateSchedule):
    """Linear from 0 to `peak_rate` and back (Wong et al., 2020), at the midpoint of each step."""

    def __init__(self, peak_rate: float, step_count: int) -> None:
        self._peak_rate, self._step_count = peak_rate, step_count

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        progress = (tf.cast(step, tf.float32) + 0.5) / self._step_count
        return self._peak_rate * tf.minimum(
            progress / CYCLE_PEAK_FRACTION, (1 - progress) / (1 - CYCLE_PEAK_FRACTION)
        )
