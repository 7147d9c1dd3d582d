"""AVOD (Ku et al., 2018), in its configuration for cars with feature pyramids."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from advdet.attacks.losses import MASKED_LOG_SCORE
from advdet.detectors.base import check_image_size
from advdet.detectors.postprocessing import SCORE_FLOOR
from advdet.nn.graph_model import GraphModel, compute_array_fingerprint
from advdet.nn.serialization import get_weight_arrays, restore_network, save_arrays
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.avod.bev import SLICE_COUNT, render_bev
from fusion_tf.models.avod.box3d_ops import compute_bev_bounds
from fusion_tf.models.avod.config import (
    DETECTION_STAGE,
    PROPOSAL_STAGE,
    SIZE_MULTIPLE,
    AvodConfig,
)
from fusion_tf.models.avod.network import AvodNetwork, DropoutState, RoiFeatureExtractor
from fusion_tf.models.avod.two_stage_head import (
    AvodInputs,
    AvodOutputs,
    TwoStageHead,
    apply_batched_nms,
)
from fusion_tf.models.base import FusionDetector, LossOutputs

CLASS_NAMES = ("car",)
NMS_IOU = 0.01  # in the bird's-eye view
MAX_DETECTION_COUNT = 100
OUTPUT_KERNEL_SCALE = 0.1  # at initialization, so that boxes start near their anchors

type ImagesAndInputs = tuple[tf.Tensor, AvodInputs]


@dataclass(frozen=True, eq=False)
class AvodDetector(FusionDetector):
    """The model type "avod". Its 2D boxes are the bounds of its projected 3D boxes."""

    config: AvodConfig
    avod_network: AvodNetwork
    input_size: tuple[int, int]  # (height, width) of the images
    allow_xla: ClassVar[bool] = False  # XLA supports neither `crop_and_resize` nor this NMS

    @staticmethod
    def create_untrained(
        config: AvodConfig, image_size: tuple[int, int], seed: int
    ) -> AvodDetector:
        """Create a model with random weights for images of `image_size` (height, width)."""
        subnetworks = {
            name: GraphModel(graph, 4 * seed + index)
            for index, (name, graph) in enumerate(config.build_graphs().items())
        }
        for stage in subnetworks[PROPOSAL_STAGE], subnetworks[DETECTION_STAGE]:
            for block in map(stage.get_block, stage.graph.outputs):
                block.kernel.assign(block.kernel * OUTPUT_KERNEL_SCALE)
        check_image_size(image_size, SIZE_MULTIPLE)
        return AvodDetector("avod", config, AvodNetwork(subnetworks), image_size)

    @staticmethod
    def from_archive(
        path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, Any]
    ) -> AvodDetector:
        """Create a frozen model from the `arrays` and `metadata` of the archive at `path`."""
        config = AvodConfig.from_json(metadata["design"])
        network = _restore_subnetworks(config, arrays, path)
        for subnetwork in network.subnetworks.values():
            subnetwork.freeze()
        height, width = metadata["size"]
        check_image_size((height, width), SIZE_MULTIPLE)
        return AvodDetector("avod", config, network, (height, width))

    @property
    def class_names(self) -> tuple[str, ...]:
        return CLASS_NAMES

    @property
    def image_size(self) -> tuple[int, int]:
        return self.input_size

    @property
    def size_multiple(self) -> int:
        return SIZE_MULTIPLE

    @property
    def network(self) -> AvodNetwork:
        return self.avod_network

    def compute_fingerprint(self) -> str:
        return compute_array_fingerprint(array for _, array in sorted(self._get_arrays().items()))

    def resize_input(self, image_size: tuple[int, int]) -> AvodDetector:
        check_image_size(image_size, SIZE_MULTIPLE)
        return replace(self, input_size=image_size)

    def copy(self, class_names: tuple[str, ...], seed: int) -> AvodDetector:
        network = _restore_subnetworks(self.config, self._get_arrays(), Path())
        return replace(self, avod_network=network)

    def render_lidar(
        self,
        frames: FrameBatch,
        point_offsets: tf.Tensor | None = None,
        edge_weight: float | tf.Tensor | None = None,
    ) -> AvodInputs:
        geometry = frames.geometry
        return AvodInputs(
            bev=render_bev(self.config, frames, point_offsets, edge_weight),
            random_keys=tf.convert_to_tensor(frames.camera.random_keys),
            to_point_cloud=tf.cast(tf.linalg.inv(geometry.to_camera), tf.float32),
            plane=tf.cast(geometry.plane[:, None], tf.float32),
            calibrations=tf.cast(frames.point_clouds.calibrations, tf.float32),
            valid_region=tf.cast(frames.valid_region, tf.float32),
            cars=tf.cast(geometry.cars, tf.float32),
        )

    def build_inputs(self, images: tf.Tensor, maps: AvodInputs) -> ImagesAndInputs:
        return images, maps

    def visualize_maps(self, maps: AvodInputs) -> list[tf.Tensor]:
        """Return each cell's maximum height, rotated so that forward points to the right."""
        slices = maps.bev.features[..., :SLICE_COUNT]
        heights = tf.where(slices > 0, slices + np.arange(SLICE_COUNT), 0)
        max_heights = tf.reduce_max(heights, -1) / SLICE_COUNT
        return [tf.image.rot90(max_heights[..., None], 3)[..., 0]]

    def predict_raw(self, inputs: ImagesAndInputs, classes: tf.Tensor) -> RawPredictions:
        return _convert_to_predictions(self._run_forward(inputs), classes)

    def compute_losses(
        self,
        inputs: ImagesAndInputs,
        ground_truth: GroundTruth,
        training: bool = False,
        batch_statistics: bool = False,
    ) -> LossOutputs:
        outputs = self._run_forward(inputs, training, batch_statistics)
        predictions = _convert_to_predictions(outputs, ground_truth.labels)
        return LossOutputs(predictions, outputs.loss_terms)

    def detect(
        self, inputs: ImagesAndInputs, classes: tuple[int, ...]
    ) -> tuple[Detections, dict[str, Any]]:
        boxes_3d, xyxy, log_scores, _ = self._run_forward(inputs)
        indices, valid = apply_batched_nms(
            compute_bev_bounds(boxes_3d),
            tf.where(tf.exp(log_scores) >= SCORE_FLOOR, log_scores, MASKED_LOG_SCORE),
            min(MAX_DETECTION_COUNT, self.config.get_proposal_count(training=False)),
            NMS_IOU,
        )
        boxes_3d, xyxy, log_scores = (
            tf.gather(values, indices, batch_dims=1) for values in (boxes_3d, xyxy, log_scores)
        )
        scores = tf.where(valid, tf.exp(log_scores), 0.0)
        detections = Detections(xyxy, tf.zeros_like(indices), scores)
        return detections, {"cuboids": tf.where(valid[..., None], boxes_3d, 0.0)}

    def _run_forward(
        self, inputs: ImagesAndInputs, training: bool = False, batch_statistics: bool = False
    ) -> AvodOutputs:
        images, maps = inputs
        dropout = DropoutState(maps.random_keys, self.config.dropout_rate) if training else None
        extractor = RoiFeatureExtractor(
            self.network, images, maps.bev.features, dropout, batch_statistics
        )
        return TwoStageHead(self.config, extractor, maps).run(training)

    def _get_arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{name}.{key}": array
            for name, subnetwork in self.network.subnetworks.items()
            for key, array in get_weight_arrays(subnetwork).items()
        }

    def _write_archive(self, path: Path, **metadata: Any) -> None:
        save_arrays(
            path, self._get_arrays(), design=self.config.to_json(), size=self.input_size, **metadata
        )


def _restore_subnetworks(
    config: AvodConfig, arrays: dict[str, np.ndarray], path: Path
) -> AvodNetwork:
    subnetworks = {}
    for name, graph in config.build_graphs().items():
        unprefixed = {key.removeprefix(f"{name}."): array for key, array in arrays.items()}
        subnetworks[name] = restore_network(path, unprefixed, {"graph": graph.to_json()})
    return AvodNetwork(subnetworks)


def _convert_to_predictions(outputs: AvodOutputs, classes: tf.Tensor) -> RawPredictions:
    is_car = tf.equal(classes, 0)[:, None]
    log_scores = tf.where(is_car, outputs.log_scores[..., None], MASKED_LOG_SCORE)
    return RawPredictions(outputs.xyxy, log_scores)
