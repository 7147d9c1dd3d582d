"""A YOLO that reads the camera image, the LiDAR's dense maps, or both."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from advdet.detectors.base import tile_class_indices
from advdet.detectors.postprocessing import apply_nms
from advdet.detectors.yolo.detector import YoloDetector
from advdet.nn.graph_model import GraphModel
from advdet.nn.serialization import restore_network
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions
from fusion_tf.data.depth_maps import COLORMAP_MAX_DEPTH, DenseMaps, render_batch_maps
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.base import FusionDetector, LossOutputs
from fusion_tf.models.fusion_architectures import count_input_channels

type SensorChannels = tuple[tf.Tensor, ...]  # [B, H, W, C] for each sensor of the model


class NormalizationStats(NamedTuple):
    """Statistics of the training set. The defaults leave the image in [0, 1]."""

    mean: tuple[float, float]  # of the depth and distance maps
    std: tuple[float, float]
    image_mean: float = 0.0  # over all colors
    image_std: float = 1.0


@dataclass(frozen=True, eq=False)
class YoloFusionDetector(FusionDetector):
    """The model types "rgb", "depth", "early" and "late"."""

    yolo: YoloDetector  # reads the result of `build_inputs`
    normalization: NormalizationStats

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.yolo.class_names

    @property
    def image_size(self) -> tuple[int, int]:
        return self.yolo.image_size

    @property
    def size_multiple(self) -> int:
        return self.yolo.size_multiple

    @property
    def network(self) -> GraphModel:
        return self.yolo.network

    def compute_fingerprint(self) -> str:
        return self.yolo.compute_fingerprint()

    def resize_input(self, image_size: tuple[int, int]) -> Self:
        return replace(self, yolo=self.yolo.resize_input(image_size))

    def copy(self, class_names: tuple[str, ...], seed: int) -> Self:
        return replace(self, yolo=self.yolo.copy_with_classes(class_names, seed))

    def render_lidar(
        self,
        frames: FrameBatch,
        point_offsets: tf.Tensor | None = None,
        edge_weight: float | tf.Tensor | None = None,
    ) -> DenseMaps | tuple[()]:
        if "lidar" not in self.sensors:
            return ()
        return render_batch_maps(
            frames.point_clouds,
            frames.valid_region,
            frames.camera.images.shape[1:3],
            point_offsets,
            edge_weight,
        )

    def build_inputs(self, images: tf.Tensor, maps: DenseMaps) -> SensorChannels:
        """Normalize the inputs. Both maps are then 0 where the depth is 0, as in padding."""
        statistics, channels = self.normalization, []
        if "image" in self.sensors:
            channels.append((images - statistics.image_mean) * (1 / statistics.image_std))
        if "lidar" in self.sensors:
            has_depth = tf.cast(maps.depth != 0, tf.float32)
            normalized = [
                (values - mean) * (has_depth / std)
                for values, mean, std in zip(maps, statistics.mean, statistics.std, strict=True)
            ]
            channels.append(tf.stack(normalized, -1))
        return tuple(map(tf.convert_to_tensor, channels))

    def visualize_maps(self, maps: DenseMaps) -> list[tf.Tensor]:
        return [maps.depth / COLORMAP_MAX_DEPTH] if maps else []

    def predict_raw(self, inputs: SensorChannels, classes: tf.Tensor) -> RawPredictions:
        return self.yolo.predict_raw(inputs, classes)

    def compute_losses(
        self,
        inputs: SensorChannels,
        ground_truth: GroundTruth,
        training: bool = False,
        batch_statistics: bool = False,
    ) -> LossOutputs:
        return LossOutputs(
            *self.yolo.compute_yolov4_outputs(inputs, ground_truth, batch_statistics)
        )

    def detect(
        self, inputs: SensorChannels, classes: tuple[int, ...]
    ) -> tuple[Detections, dict[str, Any]]:
        predictions = self.predict_raw(inputs, tile_class_indices(classes, inputs[0]))
        return apply_nms(predictions, classes), {}

    def _write_archive(self, path: Path, **metadata: Any) -> None:
        mean, std, *image = self.normalization
        statistics = {"mean": mean, "spread": std, "image": image}  # the format's keys
        self.yolo.save(path, normalisation=statistics, **metadata)

    @classmethod
    def from_archive(
        cls, path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, Any]
    ) -> Self:
        """Create a frozen model from the `arrays` and `metadata` of the archive at `path`."""
        network, model_type = restore_network(path, arrays, metadata), metadata["model"]
        channel_count, expected_count = network.graph.channels[0], count_input_channels(model_type)
        if channel_count != expected_count:
            raise ValueError(
                f"it has {channel_count} input channels; expected {expected_count} for {model_type}"
            )
        yolo = YoloDetector.from_archive(path, network.freeze(), metadata)
        statistics = metadata["normalisation"]
        normalization = NormalizationStats(
            statistics["mean"], statistics["spread"], *statistics.get("image", ())
        )
        return cls(model_type, yolo, normalization)
