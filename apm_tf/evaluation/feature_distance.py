"""How far an attack moves the backbone's last feature map, and how far a defense moves it back.

See the APM paper's section 4.6 and Figure 8.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.detectors.base import SupportsFeatures, tile_class_indices
from advdet.errors import UserError
from advdet.evaluation.case import CaseResults, Metric
from advdet.runtime.compilation import compile_function
from apm_tf.evaluation.predictor import DefensePredictor, PatchOutcome
from apm_tf.records import DefenseRecord

_UPSAMPLING_FACTOR = 16  # so that a figure shows the cells as squares


class FeatureDistanceMetric(Metric):
    """Adds the record's `feature_distance`, and to each figure the filter that changed most.

    Raises:
        UserError: The detector is an adapter, whose features are hidden.
    """

    def __init__(self, predictor: DefensePredictor) -> None:
        model = predictor.model
        if not isinstance(detector := model.detector, SupportsFeatures):
            raise UserError("--analyses=features needs a built-in detector, not an adapter.")
        self._variants = ("attacked", "defended") if model.defense else ("attacked",)

        def extract_features(images: tf.Tensor) -> tf.Tensor:
            outputs = detector.predict_with_features(images, tile_class_indices((0,), images))
            return tf.cast(outputs.final_features, tf.float32)

        spec = tf.TensorSpec([None, *model.image_size, 3])
        self._extract = compile_function(extract_features, spec, options=predictor.trace_options)

    def _compute_feature_maps(self, outcome: PatchOutcome, rows: slice) -> np.ndarray:
        """Return [clean and variants, B, h, w, C]."""
        prediction = outcome.prediction
        images = [outcome.clean_batch.images, prediction.input_images, prediction.defended_images]
        return np.stack([self._extract(x[rows]) for x in images[: 1 + len(self._variants)]])

    def process(self, outcome: PatchOutcome) -> Mapping[str, Any]:
        maps = self._compute_feature_maps(outcome, slice(None))
        distances = np.sqrt(np.mean((maps[1:] - maps[0]) ** 2, (2, 3)).mean(-1))
        return {f"distance_{n}": d for n, d in zip(self._variants, distances, strict=True)}

    def summarize(self, results: CaseResults) -> DefenseRecord:
        distances = {
            name: float(np.mean([result["notes"][f"distance_{name}"] for result in results.log]))
            for name in self._variants
        }
        return {"feature_distance": distances}

    def draw_panels(self, outcome: PatchOutcome, row: int) -> Sequence[np.ndarray]:
        maps = self._compute_feature_maps(outcome, slice(row, row + 1))[:, 0]
        filter_index = np.mean((maps[1] - maps[0]) ** 2, (0, 1)).argmax()
        planes = maps[..., filter_index, None] - maps[..., filter_index].min()
        planes /= max(planes.max(), 1e-9)  # one scale for all variants
        return list(planes.repeat(_UPSAMPLING_FACTOR, 1).repeat(_UPSAMPLING_FACTOR, 2))
