"""Any network with YOLO heads, as a `Detector`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.data.class_names import match_classes
from advdet.data.preprocessing import ResizeMode, parse_resize_mode
from advdet.detectors.base import (
    FeatureOutputs,
    LocalForwardFn,
    check_class_count,
    check_image_size,
    list_class_indices,
    tile_class_indices,
)
from advdet.detectors.yolo.box_decoding import build_anchor_grid, decode_predictions
from advdet.detectors.yolo.config import (
    BOX_CHANNELS,
    YoloArchitecture,
    deserialize_heads,
    serialize_heads,
)
from advdet.detectors.yolo.yolov3_loss import compute_yolov3_loss
from advdet.detectors.yolo.yolov4_loss import compute_yolov4_losses
from advdet.errors import wrap_parse_errors
from advdet.nn.graph import Add
from advdet.nn.graph_model import (
    GraphModel,
    NetworkInput,
    compute_folded_feature_maps,
    gather_outputs,
)
from advdet.nn.local_inference import LocalInferenceModel
from advdet.nn.ops import FoldedConvWeights
from advdet.nn.serialization import load_network, save_network
from advdet.nn.windows import WindowedTensor, WindowScatter
from advdet.structures.boxes import GroundTruth, RawPredictions

OBJECTNESS_PRIOR = -5.0  # logit; few predictions contain an object
RESIDUAL_SCALE = 0.3
HEAD_KERNEL_SCALE = 0.1  # so that the priors, not the random kernel, set the first predictions


class YoloDetector:
    """A `TrainableDetector` that supports local inference.

    Raises:
        UserError: The input size is invalid or too large, or `class_names` has the wrong length.
    """

    def __init__(
        self, architecture: YoloArchitecture, network: GraphModel, class_names: Sequence[str]
    ) -> None:
        self.size_multiple = architecture.graph.size_multiple
        check_image_size(architecture.image_size, self.size_multiple)
        architecture.check_memory_limits("The detector", "use a smaller --image_size")
        check_class_count(class_names, architecture.class_count)
        self.architecture = architecture
        self.network = network
        self.class_names = tuple(class_names)
        self.image_size = architecture.image_size
        self.resize_mode = architecture.resize_mode
        self._grid = build_anchor_grid(architecture)
        graph = architecture.graph
        self._head_inputs = [graph.nodes[output].sources[0] for output in graph.outputs]

    @staticmethod
    def create_untrained(
        architecture: YoloArchitecture, class_names: Sequence[str], seed: int
    ) -> YoloDetector:
        """Create a detector with random weights from `seed`, initialized for training."""
        network = GraphModel(architecture.graph, seed)
        graph = architecture.graph
        # Preserves the activation scale through residual blocks, before batch statistics exist.
        for node in graph.nodes:
            if isinstance(node, Add) and node.sources[0] in graph.convs:
                branch = network.get_block(node.sources[0])
                scale = branch.gamma if branch.node.batch_norm else branch.kernel
                scale.assign(scale * RESIDUAL_SCALE)
        for output, head in zip(graph.outputs, architecture.heads, strict=True):
            block = network.get_block(output)
            bias = np.zeros((len(head.anchors), BOX_CHANNELS + architecture.class_count))
            bias[:, 4] = OBJECTNESS_PRIOR
            block.bias.assign(bias.ravel())
            block.kernel.assign(block.kernel * HEAD_KERNEL_SCALE)
        return YoloDetector(architecture, network, class_names)

    def predict_raw(self, images: NetworkInput, classes: tf.Tensor) -> RawPredictions:
        return self._run_forward(images, classes, second_order=False).predictions

    def predict_with_features(self, images: tf.Tensor, classes: tf.Tensor) -> FeatureOutputs:
        return self._run_forward(images, classes, second_order=True)

    def _run_forward(
        self, images: NetworkInput, classes: tf.Tensor, second_order: bool
    ) -> FeatureOutputs:
        graph, folded_weights = self.network.graph, self.network.get_folded_weights()
        maps = compute_folded_feature_maps(graph, images, folded_weights, second_order)
        predictions = self._apply_heads(
            gather_outputs(maps, self._head_inputs),
            self._gather_head_weights(folded_weights, classes),
            classes,
        )
        return FeatureOutputs(predictions, *(maps[index] for index in graph.backbone_indices))

    def compute_fingerprint(self) -> str:
        return self.network.compute_fingerprint()

    def build_local_forward(
        self, windowed_images: WindowedTensor, classes: tf.Tensor
    ) -> LocalForwardFn:
        local_model = LocalInferenceModel(self.network, windowed_images, self._head_inputs)
        scatters = [WindowScatter(output, None) for output in local_model.windowed_outputs]
        heads = self._gather_head_weights(local_model.folded_weights, classes)
        return lambda window_pixels: self._apply_heads(
            [
                scatter(values)
                for scatter, values in zip(scatters, local_model(window_pixels), strict=True)
            ],
            heads,
            classes,
        )

    def _gather_head_weights(
        self, folded_weights: dict[int, FoldedConvWeights], classes: tf.Tensor
    ) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Return each head's kernel [B, A (5 + K), C] and bias, for each image's K classes."""
        if self._grid.softmax:  # its denominator needs every class
            classes = tile_class_indices(list_class_indices(self), classes)
        batch_size = tf.shape(classes)[0]
        channels = tf.concat(
            [tf.tile([tf.range(BOX_CHANNELS)], [batch_size, 1]), classes + BOX_CHANNELS], 1
        )
        heads = []
        for output, head in zip(self.network.graph.outputs, self.architecture.heads, strict=True):
            starts = tf.range(len(head.anchors)) * (BOX_CHANNELS + len(self.class_names))
            channel_indices = tf.reshape(starts[:, None] + channels[:, None], [batch_size, -1])
            kernel, bias = folded_weights[output].adjoint[0, 0], folded_weights[output].bias
            heads.append(
                (
                    tf.gather(tf.cast(kernel, tf.float32), channel_indices),
                    tf.gather(tf.cast(bias, tf.float32), channel_indices),
                )
            )
        return heads

    def _apply_heads(
        self,
        features: Sequence[tf.Tensor],
        heads: Sequence[tuple[tf.Tensor, tf.Tensor]],
        classes: tf.Tensor,
    ) -> RawPredictions:
        raw_outputs = []
        for feature, (kernel, bias) in zip(features, heads, strict=True):
            cells = tf.reshape(feature, [tf.shape(feature)[0], -1, feature.shape[-1]])
            raw_outputs.append(tf.matmul(cells, kernel, transpose_b=True) + bias[:, None])
        xyxy, log_scores = decode_predictions(self._concatenate_outputs(raw_outputs), self._grid)
        if self._grid.softmax:
            log_scores = tf.gather(log_scores, classes, axis=2, batch_dims=1)
        return RawPredictions(xyxy, log_scores)

    def _concatenate_outputs(self, outputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Concatenate the heads' outputs to [B, N, channels per anchor]."""
        batch_size = tf.shape(outputs[0])[0]
        flat = tf.concat([tf.reshape(output, [batch_size, -1]) for output in outputs], 1)
        return tf.reshape(flat, [batch_size, len(self._grid.cell), -1])

    def compute_training_loss(
        self, images: tf.Tensor, ground_truth: GroundTruth, batch_statistics: bool
    ) -> tf.Tensor:
        raw_outputs = self._concatenate_outputs(self.network(images, training=batch_statistics))
        return compute_yolov3_loss(raw_outputs, ground_truth, self.architecture, self._grid)

    def compute_yolov4_outputs(
        self, images: NetworkInput, ground_truth: GroundTruth, batch_statistics: bool
    ) -> tuple[RawPredictions, dict[str, tf.Tensor]]:
        """Return predictions scored for each true box's class, and YOLOv4's three losses [B]."""
        raw_outputs = self._concatenate_outputs(self.network(images, training=batch_statistics))
        xyxy, log_scores = decode_predictions(raw_outputs, self._grid)
        one_hot_labels = tf.one_hot(ground_truth.labels, len(self.class_names), axis=1)
        predictions = RawPredictions(xyxy, log_scores @ one_hot_labels)
        return predictions, compute_yolov4_losses(raw_outputs, ground_truth, self._grid)

    def resize_input(self, image_size: tuple[int, int]) -> YoloDetector:
        architecture = replace(self.architecture, image_size=image_size)
        return YoloDetector(architecture, self.network, self.class_names)

    def copy_with_resize_mode(self, resize_mode: ResizeMode) -> YoloDetector:
        architecture = replace(self.architecture, resize_mode=resize_mode)
        return YoloDetector(architecture, self.network, self.class_names)

    def copy_with_classes(self, class_names: Sequence[str], seed: int) -> YoloDetector:
        """Return a trainable copy. Boxes, objectness and shared classes keep their weights."""
        detector = YoloDetector.create_untrained(
            self.architecture.copy_with_classes(len(class_names)), class_names, seed
        )
        class_mapping = match_classes(class_names, self.class_names)
        target_channels = [*range(BOX_CHANNELS), *(BOX_CHANNELS + index for index in class_mapping)]
        source_channels = [
            *range(BOX_CHANNELS),
            *(BOX_CHANNELS + index for index in class_mapping.values()),
        ]
        for index in self.network.graph.convs:
            source_block = self.network.get_block(index)
            for variable in detector.network.get_block(index).weights:
                value = getattr(source_block, variable.name).numpy()
                if index in self.network.graph.outputs:
                    source_value = value.reshape(-1, BOX_CHANNELS + len(self.class_names))
                    value = variable.numpy().reshape(-1, BOX_CHANNELS + len(class_names))
                    value[:, target_channels] = source_value[:, source_channels]
                variable.assign(value.reshape(variable.shape))
        return detector

    def save(self, path: Path, **metadata: Any) -> None:
        """Write the detector to a .npz file, with additional JSON fields in `metadata`."""
        heads = serialize_heads(self.architecture.heads)
        save_network(
            path,
            self.network,
            heads=heads,
            image_size=self.image_size,
            class_names=self.class_names,
            resize=self.resize_mode,
            **metadata,
        )

    @staticmethod
    def load(path: Path) -> YoloDetector:
        """Read a file that `save` wrote."""
        return YoloDetector.from_archive(path, *load_network(path))

    @staticmethod
    def from_archive(path: Path, network: GraphModel, description: dict[str, Any]) -> YoloDetector:
        """Build the detector from the results of `load_network`. Errors name `path`."""
        with wrap_parse_errors(path, "an advdet detector"):
            heads, size = deserialize_heads(description["heads"]), tuple(description["image_size"])
            resize_mode = parse_resize_mode(
                description.get("resize", "letterbox"), f"{path}: resize"
            )
            architecture = YoloArchitecture(network.graph, heads, size, resize_mode)
            return YoloDetector(architecture, network, description["class_names"])
