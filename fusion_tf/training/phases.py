"""Standard and fast adversarial training (the fusion paper's equation 2), as training phases."""

from dataclasses import dataclass, replace
from typing import Any

from advdet.attacks.pgd import StepSizeSchedule
from advdet.structures.boxes import GroundTruth
from advdet.training.lr_schedules import OneCycleSchedule, create_cosine_schedule
from advdet.training.optimizers import OptimizerFactory
from advdet.training.phase import LossTerms, TrainingPhase
from fusion_tf.attacks.config import FAST_STEP_SIZE, SensorAttackConfig
from fusion_tf.attacks.perturbation import PerturbationBound, PerturbationSpace
from fusion_tf.config import BALANCED
from fusion_tf.data.frames import FrameBatch
from fusion_tf.data.training_loaders import DepthBatch
from fusion_tf.model_types import MODEL_TYPES
from fusion_tf.models.base import FusionDetector
from fusion_tf.training.balanced import build_balanced_inputs

type LabeledInputs = tuple[Any, GroundTruth]  # the network's inputs first


@dataclass(frozen=True)
class OptimizationConfig:
    steps: int
    learning_rate: float
    final_rate_fraction: float  # of the cosine schedule
    optimizer: OptimizerFactory
    batch_statistics: bool  # if False, batch norm keeps its stored means and variances


def build_standard_phase(model: FusionDetector, config: OptimizationConfig) -> TrainingPhase:
    """Return training without an adversary, on batches of either loader."""
    network = model.network
    network.trainable = True

    def prepare_inputs(batch: DepthBatch | FrameBatch) -> LabeledInputs:
        maps = batch.maps if isinstance(batch, DepthBatch) else model.render_lidar(batch)
        return model.build_inputs(batch.camera.images, maps), batch.camera.ground_truth

    def compute_loss(labeled_inputs: LabeledInputs) -> LossTerms:
        return model.compute_losses(*labeled_inputs, True, config.batch_statistics).loss_terms

    return TrainingPhase(
        "train",
        steps=config.steps,
        variables=network.trainable_weights,
        loss_fn=compute_loss,
        learning_rate=config.learning_rate,
        prepare_inputs=prepare_inputs,
        batch_norm_variables=network.non_trainable_weights if config.batch_statistics else (),
        optimizer=config.optimizer,
        lr_schedule=lambda peak, steps: create_cosine_schedule(
            peak, steps, config.final_rate_fraction
        ),
        allow_xla=model.allow_xla,
    )


def build_adversarial_phase(
    model: FusionDetector,
    config: OptimizationConfig,
    adversary: SensorAttackConfig,
    source: FusionDetector,
) -> TrainingPhase:
    """Return training on batches of a `PointCloudLoader`, attacked through `source`."""

    def attack_once(frames: FrameBatch) -> LabeledInputs:
        """One signed step from a random start."""
        bounds = {c.sensor: PerturbationBound(c.epsilon, c.on_cars) for c in adversary.constraints}
        space = PerturbationSpace(source, frames, bounds)
        schedule = StepSizeSchedule(1, FAST_STEP_SIZE, FAST_STEP_SIZE)
        result = space.optimize(adversary.objective, adversary.edges, schedule, keep_best=False)
        return space.build_inputs(model, result.parameters), frames.camera.ground_truth

    def attack_some_frames(frames: FrameBatch) -> LabeledInputs:
        return build_balanced_inputs(model, source, adversary, frames), frames.camera.ground_truth

    phase = replace(build_standard_phase(model, config), name=adversary.name)
    if adversary.name == BALANCED:
        return replace(phase, prepare_inputs=attack_some_frames)
    if MODEL_TYPES[model.model_type].uses_one_cycle_schedule:  # as in the paper's appendix B
        phase = replace(phase, lr_schedule=OneCycleSchedule)
    return replace(phase, prepare_inputs=attack_once)
