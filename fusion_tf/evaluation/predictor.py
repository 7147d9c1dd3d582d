"""A fusion model's compiled forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from advdet.evaluation.case import BatchOutcome
from advdet.runtime.compilation import TraceOptions, compile_function
from advdet.structures.boxes import Detections
from fusion_tf.attacks.sensor_attack import PerturbedFrames
from fusion_tf.data.depth_maps import apply_colormap
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.base import FusionDetector


class FusionPrediction(NamedTuple):
    detections: Detections
    input_images: tf.Tensor  # [B, H, W, 3] in 0..1
    lidar_maps: Sequence[tf.Tensor]  # each [B, h, w], mostly in 0..1
    logged_values: dict[str, Any]  # such as the 3D boxes

    def get_input_image(self, row: int) -> np.ndarray:
        return np.asarray(self.input_images[row])

    def get_panels(self, row: int) -> tuple[Sequence[np.ndarray], int]:
        """Return the image, which shows the detections, and the LiDAR maps."""
        maps = (apply_colormap(np.asarray(planes[row])) for planes in self.lidar_maps)
        return [self.get_input_image(row), *maps], 0


type SensorOutcome = BatchOutcome[FrameBatch, PerturbedFrames, FusionPrediction]


class FusionPredictor:
    """Detects the objects of `class_indices`."""

    def __init__(
        self,
        model: FusionDetector,
        class_indices: tuple[int, ...],
        trace_options: TraceOptions | None = None,
    ) -> None:
        def run_model(inputs: PerturbedFrames) -> FusionPrediction:
            images, maps = inputs.frames.camera.images, model.render_lidar(*inputs)
            detections, values = model.detect(model.build_inputs(images, maps), class_indices)
            return FusionPrediction(detections, images, model.visualize_maps(maps), values)

        frames = FrameBatch.build_signature(model.image_size)
        signature = PerturbedFrames(frames, frames.point_clouds.points)
        self._run_model = compile_function(run_model, signature, options=trace_options)

    def predict(self, inputs: PerturbedFrames) -> FusionPrediction:
        return self._run_model(inputs)
