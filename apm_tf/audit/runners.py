"""Executes the audits of several images: in turn on a CPU, and in batches on an accelerator."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.attacks.pgd import StepSizeSchedule
from advdet.data.batching import ImageBatch
from advdet.runtime.compilation import get_current_device
from advdet.structures.boxes import Detections, GroundTruth
from apm_tf.attacks.base import PatchRequest
from apm_tf.attacks.iterative_attack import IterativeAttack
from apm_tf.attacks.patch_optimizer import OptimizedPatches
from apm_tf.attacks.victim import VictimModel
from apm_tf.audit.call_batcher import CallBatcher
from apm_tf.audit.scoring import ScoredImage, score_detections
from apm_tf.evaluation.predictor import DefensePredictor

# XLA compiles an attack again for each batch size and box count.
BATCH_SIZES = (1, 2, 4, 8)
BOX_COUNT_MULTIPLE = 128  # above COCO's 93 objects in one image


class SequentialRunner:
    """Runs one image at a time. All arguments and results are batches of one.

    Args:
        predictor: The audited model.
    """

    shape_count = 1  # the compilations of each attack type

    def __init__(self, predictor: DefensePredictor) -> None:
        self._predictor = predictor

    def map_images[T](self, function: Callable[[ImageBatch], T], batch: ImageBatch) -> list[T]:
        """Apply `function`, which may call the other methods, to each image of `batch`."""
        return list(map(function, _split_images(batch)))

    def optimize(
        self,
        attack: IterativeAttack,
        victim: VictimModel,
        request: PatchRequest,
        initial_images: tf.Tensor,
        state: tf.Tensor | None = None,
    ) -> OptimizedPatches:
        """See `IterativeAttack.optimize`."""
        return attack.optimize(victim, request, initial_images, state)

    def score_image(self, name: str, images: tf.Tensor, batch: ImageBatch) -> ScoredImage:
        """Detect the objects in `images`, a variant of `batch`, and score the detections."""
        return score_detections(name, images, self._detect(batch._replace(images=images)), batch)

    def _detect(self, batch: ImageBatch) -> Detections:
        return self._predictor.predict_batch(batch).detections


class BatchedRunner(SequentialRunner):
    """Merges the calls of different images. Each image keeps its own attacks and step sizes."""

    shape_count = len(BATCH_SIZES)

    def __init__(self, predictor: DefensePredictor) -> None:
        super().__init__(predictor)
        self._batcher = CallBatcher(BATCH_SIZES)

    def map_images[T](self, function: Callable[[ImageBatch], T], batch: ImageBatch) -> list[T]:
        device = get_current_device()

        def run_on_device(image: ImageBatch) -> T:
            with tf.device(device):  # a new thread has the default device
                return function(image)

        return self._batcher.run_tasks([partial(run_on_device, i) for i in _split_images(batch)])

    def optimize(
        self,
        attack: IterativeAttack,
        victim: VictimModel,
        request: PatchRequest,
        initial_images: tf.Tensor,
        state: tf.Tensor | None = None,
    ) -> OptimizedPatches:
        # Whole images: a window's size would depend on the batch, and be one more shape.
        optimizer = replace(attack.build_optimizer(victim), expected_span=None)
        state = optimizer.create_state(initial_images) if state is None else state
        schedule, classes = attack.schedule, attack.list_target_classes(victim)
        batch = _pad_boxes(request.batch)
        row_values = tf.nest.map_structure(
            lambda value: np.array([value], np.float32), (schedule[1:3], attack.weights)
        )
        row = batch, request.patch_mask, initial_images, state, *row_values
        shared = (
            schedule.steps,
            float(schedule.momentum),
            int(attack.weights.backward),
            tf.nest.map_structure(float, attack.smoothness),
            float(attack.epsilon),
        )

        def optimize_batch(rows: Any, shared_values: Any) -> OptimizedPatches:
            batch, patch_mask, initial_images, state, step_sizes, weights = rows
            steps, momentum, backward, smoothness, epsilon = shared_values
            return optimizer(
                batch,
                patch_mask,
                initial_images,
                StepSizeSchedule(steps, step_sizes[0], step_sizes[1], momentum),
                weights._replace(backward=backward),
                smoothness,
                epsilon,
                state,
                tf.constant(classes) if classes else None,
            )

        trace_key = replace(optimizer, model=victim.model), optimizer.model.bypass_defense, classes
        compiled = victim.get_compiled(
            trace_key,
            optimize_batch,
            (victim.batch_signature, *tf.nest.map_structure(_build_row_spec, row[1:])),
            tf.nest.map_structure(
                lambda value: tf.TensorSpec([], tf.constant(value).dtype), shared
            ),
        )
        key: Hashable = compiled, shared, batch.ground_truth.valid.shape[1]
        if attack.view_count:  # a step samples its views by the pixels of the whole batch
            key = object()
        return self._call_batched(key, lambda rows: compiled(rows, shared), row)

    def _detect(self, batch: ImageBatch) -> Detections:
        batch = _pad_boxes(batch)
        return self._call_batched(batch.ground_truth.valid.shape[1], super()._detect, batch)

    def _call_batched(self, key: Hashable, function: Callable[[Any], Any], row: Any) -> Any:
        def run_batch(rows: Sequence[Any]) -> list[Any]:
            outputs = function(tf.nest.map_structure(lambda *x: tf.concat(x, 0), *rows))
            return [
                tf.nest.map_structure(lambda x, i=i: x[i : i + 1], outputs)
                for i in range(len(rows))
            ]

        return self._batcher.call(key, run_batch, row)


def create_runner(victim: VictimModel, predictor: DefensePredictor) -> SequentialRunner:
    """Return a runner for one call of `map_images` at a time."""
    return (BatchedRunner if victim.trace_options.on_accelerator else SequentialRunner)(predictor)


def _split_images(batch: ImageBatch) -> list[ImageBatch]:
    """Remove the padding, so that no random number depends on the batch that an image came in."""
    images = (batch.slice_rows(slice(row, row + 1)) for row in range(len(batch.images)))
    return [image._replace(ground_truth=image.ground_truth.remove_padding()) for image in images]


def _build_row_spec(array: tf.Tensor | np.ndarray) -> tf.TensorSpec:
    return tf.TensorSpec([None, *array.shape[1:]], array.dtype)


def _pad_boxes(batch: ImageBatch) -> ImageBatch:
    count = -batch.ground_truth.valid.shape[1] % BOX_COUNT_MULTIPLE
    fields = (np.pad(f, [(0, 0), (0, count), (0, 0)][: f.ndim]) for f in batch.ground_truth)
    return batch._replace(ground_truth=GroundTruth(*fields))
