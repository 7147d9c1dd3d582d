"""A defended detector's compiled forward pass."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from advdet.certification.candidate_cache import CandidateCache
from advdet.certification.certificate import CertifiableDetector
from advdet.data.batching import ImageBatch, build_batch_signature
from advdet.detectors.base import list_class_indices
from advdet.detectors.postprocessing import apply_nms
from advdet.evaluation.case import BatchOutcome
from advdet.runtime.compilation import TraceOptions, compile_function
from advdet.structures.boxes import Detections
from apm_tf.attacks.base import PatchedBatch
from apm_tf.defenses.defended_detector import DefendedDetector, DefensePrediction

type PredictFn = Callable[[ImageBatch], DefensePrediction]


class DefensePredictor:
    """Detects the classes that a dataset labels.

    Attributes:
        predict_batch: From an `ImageBatch` to a `DefensePrediction` for `class_indices`.
        predict_all_classes: The same, for every class of the detector.
        predict_uncached: Like `predict_batch`, but it runs any views on each call.
        detect_candidates: For a defense with views, its cached `detect_candidates`.
    """

    def __init__(
        self,
        model: DefendedDetector,
        class_indices: tuple[int, ...],
        trace_options: TraceOptions | None = None,
    ) -> None:
        self.model, self.class_indices, self.trace_options = model, class_indices, trace_options
        signature = build_batch_signature(model.image_size)
        class_lists = class_indices, list_class_indices(model)
        self.predict_batch, self.predict_all_classes = (
            compile_function(partial(self._predict, classes), signature, options=trace_options)
            for classes in class_lists
        )
        self.predict_uncached = self.predict_batch
        if isinstance(detector := model.detector, CertifiableDetector):
            self.detect_candidates = CandidateCache(
                compile_function(
                    detector.detect_candidates, signature.images, options=trace_options
                )
            )
            self.predict_batch, self.predict_all_classes = (
                self._compile_merge(detector, classes) for classes in class_lists
            )

    def _predict(self, classes: tuple[int, ...], batch: ImageBatch) -> DefensePrediction:
        return self.model.bind_threat(batch).predict(batch.images, classes)

    def _compile_merge(self, detector: CertifiableDetector, classes: tuple[int, ...]) -> PredictFn:
        def merge_batch(images: tf.Tensor, candidates: Detections) -> DefensePrediction:
            detections = detector.detect_merged(images, classes, apply_nms, candidates)
            return DefensePrediction(detections, images, None, images)

        shape = [None, len(detector.rectangles), None]
        candidate_spec = Detections(
            tf.TensorSpec([*shape, 4]), tf.TensorSpec(shape, tf.int32), tf.TensorSpec(shape)
        )
        image_spec = build_batch_signature(detector.image_size).images
        merge = compile_function(
            merge_batch, image_spec, candidate_spec, options=self.trace_options
        )
        return lambda batch: merge(batch.images, self.detect_candidates(batch.images))

    def predict(self, inputs: PatchedBatch) -> DefensePrediction:
        return self.predict_batch(inputs.batch)


type PatchOutcome = BatchOutcome[ImageBatch, PatchedBatch, DefensePrediction]
