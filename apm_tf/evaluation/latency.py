"""Inference times, as in the APM paper's Table 5."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from advdet.data.batching import ImageBatch, build_batch_signature
from advdet.detectors.base import tile_class_indices
from advdet.evaluation.case import CaseResults, Metric
from advdet.runtime.compilation import compile_function
from apm_tf.evaluation.predictor import DefensePredictor
from apm_tf.records import DefenseRecord

ROUND_COUNT = 6  # over the samples; the first round compiles, and does not count


@dataclass(frozen=True)
class LatencyMetric(Metric):
    """Adds the record's `inference_ms`: medians for one clean image of `samples` at a time."""

    predictor: DefensePredictor
    samples: ImageBatch

    def summarize(self, results: CaseResults) -> DefenseRecord:
        predictor, model = self.predictor, self.predictor.model

        def predict_scores(batch: ImageBatch) -> tf.Tensor:
            classes = tile_class_indices(predictor.class_indices, batch.images)
            return model.bind_threat(batch).predict_raw(batch.images, classes).log_scores

        signature = build_batch_signature(model.image_size)
        functions = {  # they take turns, so that a drift in speed affects both
            "total": lambda batch: predictor.predict_uncached(batch).detections.scores,
            "before_nms": compile_function(
                predict_scores, signature, options=predictor.trace_options
            ),
        }
        samples = tf.nest.map_structure(tf.constant, self.samples)
        batches = [samples.slice_rows(slice(i, i + 1)) for i in range(len(samples.images))]
        seconds = [
            [[_time_call(function, batch) for function in functions.values()] for batch in batches]
            for _ in range(ROUND_COUNT)
        ]
        medians = (1000 * np.median(seconds[1:], (0, 1))).round(2).tolist()
        return {"inference_ms": dict(zip(functions, medians, strict=True))}


def _time_call(function: Callable[[ImageBatch], tf.Tensor], batch: ImageBatch) -> float:
    start_time = time.perf_counter()
    function(batch).numpy()
    return time.perf_counter() - start_time
