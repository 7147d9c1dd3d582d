"""Standard, non-adversarial training of a detector."""

from advdet.data.batching import ImageBatch
from advdet.detectors.base import TrainableDetector
from advdet.training.optimizers import OptimizerFactory, create_adamw
from advdet.training.phase import LossTerms, TrainingPhase


def build_finetuning_phase(
    detector: TrainableDetector,
    steps: int,
    learning_rate: float,
    batch_statistics: bool,
    optimizer: OptimizerFactory = create_adamw,
) -> TrainingPhase:
    """Build the phase that minimizes the detector's training loss on clean images.

    Args:
        detector: Its network becomes trainable.
        steps: The number of updates.
        learning_rate: The peak learning rate.
        batch_statistics: If False, batch norm keeps its stored means and variances.
        optimizer: Creates the optimizer.
    """
    network = detector.network
    network.trainable = True

    def compute_loss_terms(batch: ImageBatch) -> LossTerms:
        loss = detector.compute_training_loss(batch.images, batch.ground_truth, batch_statistics)
        return {"detection": loss}

    return TrainingPhase(
        "finetune",
        steps=steps,
        variables=network.trainable_weights,
        loss_fn=compute_loss_terms,
        learning_rate=learning_rate,
        batch_norm_variables=network.non_trainable_weights if batch_statistics else (),
        optimizer=optimizer,
    )
