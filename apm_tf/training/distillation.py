"""`train --method=certified`: a copy of the detector learns to see objects in every view."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.certification.distillation_loss import (
    DistillationTargets,
    build_targets,
    compute_distillation_losses,
)
from advdet.certification.views import ViewSet, erase_rectangles
from advdet.data.splicing import splice_images
from advdet.data.training_loader import ImageLoader
from advdet.detectors.base import (
    Detector,
    TrainableDetector,
    list_class_indices,
    tile_class_indices,
)
from advdet.training.optimizers import create_relative_adam
from advdet.training.phase import LossTerms, TrainingPhase

EDGE_JITTER = 0.04  # of the input; the student then tolerates views of another input size


class ErasedBatch(NamedTuple):
    images: tf.Tensor  # [B, H, W, 3] in 0..1, not yet erased
    rectangles: tf.Tensor  # [B, 4] float32 xyxy in pixels


class ViewLoader:
    """A `BatchLoader` that splices the images of `loader`, and draws a view for each."""

    def __init__(self, loader: ImageLoader, views: ViewSet) -> None:
        self._loader, self._views = loader, views
        self.signature = ErasedBatch(loader.signature.images, tf.TensorSpec([None, 4]))

    def load_batch(self, example_indices: Sequence[int]) -> ErasedBatch:
        images, rectangles = zip(*map(self._load_example, example_indices), strict=True)
        return ErasedBatch(np.stack(images) / np.float32(255), np.float32(rectangles))

    def _load_example(self, example_index: int) -> tuple[np.ndarray, np.ndarray]:
        (sample, random_key), (donor, _) = (self._loader(2 * example_index + i) for i in (0, 1))
        rng = np.random.default_rng([*random_key.view(np.uint32), 2])
        rectangle = rng.choice(self._views.rectangles)
        is_inner_edge = (rectangle > 0) & (rectangle < 1)
        rectangle += is_inner_edge * rng.uniform(-EDGE_JITTER, EDGE_JITTER, 4)
        pixels = np.rint(rectangle * (self._loader.image_size[::-1] * 2))
        return splice_images(sample.image, donor.image, rng), pixels


def build_distillation_phase(
    teacher: Detector,
    student: TrainableDetector,
    get_views: Callable[[], ViewSet],
    steps: int,
    learning_rate: float,
) -> TrainingPhase:
    """Build `steps` updates of `student`, which starts as a copy of `teacher`.

    `get_views` is called when training starts, so a finished run never pays for it.
    """
    classes = list_class_indices(teacher)

    def run_teacher(batch: ErasedBatch) -> tuple[tf.Tensor, DistillationTargets]:
        predictions = teacher.predict_raw(batch.images, tile_class_indices(classes, batch.images))
        return erase_rectangles(*batch), build_targets(predictions, batch.rectangles)

    def compute_loss_terms(inputs: tuple[tf.Tensor, DistillationTargets]) -> LossTerms:
        images, targets = inputs
        predictions = student.predict_raw(images, tile_class_indices(classes, images))
        return compute_distillation_losses(predictions, targets)

    return TrainingPhase(
        "distillation",
        steps=steps,
        variables=student.network.trainable_weights,
        loss_fn=compute_loss_terms,
        learning_rate=learning_rate,
        prepare_inputs=run_teacher,
        optimizer=create_relative_adam,
        wrap_loader=lambda loader: ViewLoader(loader, get_views()),
    )
