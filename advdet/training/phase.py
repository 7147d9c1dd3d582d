"""The description of one phase of a training run."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import keras
import tensorflow as tf

from advdet.data.training_loader import BatchLoader
from advdet.training.lr_schedules import ScheduleFactory, create_cosine_schedule
from advdet.training.optimizers import OptimizerFactory, create_adamw
from advdet.training.perturbation_replay import ReplayConfig

type LossTerms = dict[str, tf.Tensor]  # per-example losses [B], by TensorBoard tag


@dataclass(frozen=True)
class TrainingPhase:
    """Minimizes the sum of the terms of `loss_fn(prepare_inputs(batch))` over `variables`.

    Attributes:
        name: The label of the progress bar.
        steps: The number of updates.
        variables: The variables to update. Their order is part of the checkpoint format.
        loss_fn: Maps the prepared inputs to per-example losses.
        learning_rate: The peak of `lr_schedule`.
        prepare_inputs: An attack or other preprocessing, traced in each replica. No gradient
            flows through it. Without `replay`, it maps the loader's batch to the argument of
            `loss_fn`, a nested structure of tensors. With `replay`, it maps a `ReplayBatch` to a
            `ReplayResult`, which holds that argument and the updated offsets.
        batch_norm_variables: The variables that `loss_fn` assigns, averaged over the replicas.
        optimizer: Creates the optimizer.
        wrap_loader: Maps the run's loader to this phase's, for example to crop its images.
        replay: If set, each image is used several times, and its attack continues each time.
        lr_schedule: Creates the learning rate schedule.
        allow_xla: Must be False if XLA lacks an operation of `loss_fn`.
    """

    name: str
    _: KW_ONLY
    steps: int
    variables: Sequence[keras.Variable]
    loss_fn: Callable[[Any], LossTerms]
    learning_rate: float
    prepare_inputs: Callable[[Any], Any] = lambda batch: batch
    batch_norm_variables: Sequence[keras.Variable] = ()
    optimizer: OptimizerFactory = create_adamw
    wrap_loader: Callable[[Any], BatchLoader] = lambda loader: loader
    replay: ReplayConfig | None = None
    lr_schedule: ScheduleFactory = create_cosine_schedule
    allow_xla: bool = True
