"""`--detector=FILE.onnx`: an export of Ultralytics or YOLOX as a `TrainableDetector`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import tensorflow as tf

from advdet.adapters.detector_outputs import SCORE_EPSILON
from advdet.attacks.losses import MASKED_LOG_SCORE, apply_logit_gradient
from advdet.data.class_names import get_default_class_names
from advdet.data.preprocessing import parse_resize_mode
from advdet.detectors.base import (
    FeatureOutputs,
    LocalForwardFn,
    NmsFn,
    check_class_count,
    check_image_size,
    list_class_indices,
)
from advdet.detectors.postprocessing import MAX_DETECTIONS
from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.nn.onnx.graph import OnnxGraph
from advdet.nn.onnx.model_io import deserialize_model, read_model
from advdet.nn.onnx.network import OnnxNetwork
from advdet.nn.onnx.values import OnnxValue
from advdet.nn.serialization import save_arrays
from advdet.nn.windows import WindowedTensor
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions
from apm_tf.detectors.onnx import heads
from apm_tf.detectors.onnx.detector import OnnxDetector
from apm_tf.detectors.onnx.metadata import ExportMetadata
from apm_tf.detectors.onnx.training_loss import POSITIVES_PER_OBJECT, compute_task_aligned_loss

ONNX_HEADS = ("ultralytics", "yolox")
DEFAULT_IMAGE_SIZE = (640, 640)  # for dynamic axes, without metadata
_DFL_WEIGHT_SUFFIX = "dfl.conv.weight"  # the bin indices 0..15, which training must not change


class OnnxYoloDetector(OnnxDetector):
    """An export whose head is known. It runs no user code, so it can be saved and restored.

    Images keep this package's centered letterbox: the exporters' padding of 114, and YOLOX's
    top-left placement, change AP50 on Penn-Fudan by less than a point (docs/onnx.md).

    Args:
        graph: The entire graph, including any top-k or NMS.
        head_name: One of `ONNX_HEADS`.
        class_names: Defaults to the file's, or else to COCO's if the count fits.
        image_size: (height, width). Defaults to the file's.

    Raises:
        UserError: The graph is unsupported, or does not match an argument.
    """

    positives_per_object = POSITIVES_PER_OBJECT

    def __init__(
        self,
        graph: OnnxGraph,
        head_name: str,
        class_names: Sequence[str] | None = None,
        image_size: tuple[int, int] | None = None,
    ) -> None:
        metadata, is_yolox = ExportMetadata.from_graph(graph), head_name == "yolox"
        subgraph = graph.extract_subgraph([heads.find_prediction_tensor(graph)])
        dfl_names = [name for name in subgraph.initializers if name.endswith(_DFL_WEIGHT_SUFFIX)]
        network = OnnxNetwork(subgraph, dfl_names).freeze()
        (height, width), default_size = (
            network.input_size,
            metadata.image_size or DEFAULT_IMAGE_SIZE,
        )
        file_size = height or default_size[0], width or default_size[1]
        size_multiple = None if height or width else metadata.stride
        plan_size = image_size if image_size and size_multiple else file_size
        check_image_size(plan_size, size_multiple or 1)
        (shape,) = network.get_output_shapes(plan_size)
        if is_yolox:
            head = heads.infer_yolox_head(subgraph, shape, plan_size)
        else:
            stored_count = len(metadata.class_names) if metadata.class_names else None
            has_selection = subgraph.output_names[0] != graph.output_names[0]
            head = heads.infer_ultralytics_head(subgraph, shape, stored_count, has_selection)
        class_names = (
            class_names or metadata.class_names or get_default_class_names(head.class_count)
        )
        check_class_count(class_names, head.class_count)
        self.head, self.head_name = head, head_name
        self.selection = heads.read_selection(graph)
        super().__init__(
            network,
            lambda output: head.decode(output, plan_size),
            class_names,
            image_size or file_size,
            size_multiple,
            preprocess=heads.preprocess_yolox_images if is_yolox else None,
        )

    def _compute_values(
        self, images: tf.Tensor, second_order: bool = False
    ) -> dict[str, OnnxValue]:
        images = self._pad_to_fixed_size(images)
        return self.network.compute_values(self._preprocess_fn(images), second_order)

    @property
    def _input_size(self) -> tuple[int, int]:
        return self._fixed_size or self.image_size

    def _decode_values(
        self, values: Mapping[str, OnnxValue], classes: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        graph = self.network.graph
        node = graph.producers[graph.output_names[0]]
        if node.op_type == "Concat" and len(node.inputs) == 2 and not self.head.has_objectness:
            boxes, scores = (values[name] for name in node.inputs)
            if boxes.shape[1] == 4 and node.attributes["axis"] == 1:
                # Read apart, a loss on the scores has no backward pass through the box branch.
                box_fields, score_fields = (tf.squeeze(v.to_tensor(), 1) for v in (boxes, scores))
                return self.head.decode_fields(box_fields, score_fields, self._input_size, classes)
        (output,) = self.network.gather_outputs(values)
        return self.head.decode(output, self._input_size, classes)

    def _predict_from_values(
        self, values: Mapping[str, OnnxValue], classes: tf.Tensor
    ) -> RawPredictions:
        xyxy, scores = self._decode_values(values, classes)
        return RawPredictions(xyxy, apply_logit_gradient(tf.math.log(scores + SCORE_EPSILON)))

    def _compute_outputs(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._decode_values(self._compute_values(images))

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        return self._predict_from_values(self._compute_values(images), classes)

    def build_local_forward(
        self, windowed_images: WindowedTensor, classes: tf.Tensor
    ) -> LocalForwardFn:
        if windowed_images.window is None:
            return lambda pixels: self.predict_raw(pixels, classes)
        preprocess = self._preprocess_fn  # of each pixel alone
        images = preprocess(self._pad_to_fixed_size(windowed_images.base))
        window = replace(windowed_images.window, map_size=self._input_size)
        compute_values = self.network.build_local_forward(WindowedTensor(images, window))
        return lambda pixels: self._predict_from_values(compute_values(preprocess(pixels)), classes)

    def predict_with_features(self, images: tf.Tensor, classes: tf.Tensor) -> FeatureOutputs:
        """Run `predict_raw`, and also return the backbone's last maps at the two coarsest strides.

        Raises:
            UserError: The backbone has fewer than two strides.
        """
        values = self._compute_values(images, second_order=True)
        features_by_size = {}
        for node in self.network.get_plan(self._input_size).nodes:
            if node.op_type in ("Resize", "Upsample", "ConvTranspose"):  # where the neck starts
                break
            if node.op_type == "Conv" and (value := values[node.inputs[0]]).is_channels_last:
                features_by_size[value.shape[2]] = value.data
        if len(features_by_size) < 2:
            raise UserError(f"{self.network.graph.source} has no backbone with two strides.")
        final_size, middle_size = sorted(features_by_size)[:2]
        predictions = self._predict_from_values(values, classes)
        return FeatureOutputs(
            predictions, features_by_size[middle_size], features_by_size[final_size]
        )

    def compute_training_loss(
        self, images: tf.Tensor, ground_truth: GroundTruth, batch_statistics: bool
    ) -> tf.Tensor:
        """Compute each image's loss [B]. An export has no batch norm that could be trained."""
        xyxy, scores = self._compute_outputs(images)
        return compute_task_aligned_loss(xyxy, scores, ground_truth, self.positives_per_object)

    def compute_fingerprint(self) -> str:
        """Return the network's fingerprint, with the head and the parameters of top-k or NMS."""
        settings = np.frombuffer(repr((self.head_name, self.selection)).encode(), np.uint8)
        return f"{self.network.compute_fingerprint()}.{compute_array_fingerprint([settings])[:8]}"

    def copy_with_classes(self, class_names: Sequence[str], seed: int) -> Self:
        """Return a trainable copy, or raise `UserError` unless the classes are the same."""
        if tuple(class_names) != self.class_names:
            raise UserError(
                f"The data's {len(class_names)} classes differ from the {len(self.class_names)} of "
                f"{self.network.graph.source}, and an ONNX graph's are fixed; use data with the "
                "same classes, or `apm-tf train --method=adv`."
            )
        graph = OnnxGraph.from_model(self.network.to_model(), self.network.graph.source)
        detector = type(self)(graph, self.head_name, self.class_names, self._input_size)
        detector.network.trainable = True
        return detector.resize_input(self.image_size).copy_with_resize_mode(self.resize_mode)

    def save(self, path: Path) -> None:
        """Write the archive `path`, and the tuned graph beside it with the suffix `.onnx`."""
        self.save_onnx(path.with_suffix(".onnx"))
        save_arrays(
            path,
            {"onnx": np.frombuffer(self.network.to_model().SerializeToString(), np.uint8)},
            onnx_head=self.head_name,
            class_names=self.class_names,
            image_size=self._input_size,
            resize_mode=self.resize_mode,
        )


class OnnxTopKDetector(OnnxYoloDetector):
    """An NMS-free export. Attacks use the scores before its top-k."""

    positives_per_object = 1
    selection: heads.TopKSelection

    def postprocess(self, predictions: RawPredictions, nms_fn: NmsFn) -> Detections:
        """Select the best pairs of a box and a class, as the file's two `TopK` nodes do."""
        class_count = len(self.class_names)
        pair_count = predictions.xyxy.shape[1] * class_count
        log_scores, indices = tf.math.top_k(
            tf.reshape(predictions.log_scores, [-1, pair_count]),
            min(max(self.selection.count, MAX_DETECTIONS), pair_count),
        )
        xyxy = tf.gather(predictions.xyxy, indices // class_count, batch_dims=1)
        detections = Detections(xyxy, indices % class_count, tf.exp(log_scores))
        return _limit_detections(detections, self.selection.count)


class OnnxNmsDetector(OnnxYoloDetector):
    """An export with `nms=True`. Attacks use the scores before its NMS."""

    selection: heads.NmsSelection

    def postprocess(self, predictions: RawPredictions, nms_fn: NmsFn) -> Detections:
        """Apply NMS to each box's best class, with the file's thresholds."""
        best = predictions.select_best_classes()
        is_best = tf.one_hot(best.labels, len(self.class_names), True, False)
        is_kept = is_best & (best.scores > self.selection.score_threshold)[..., None]
        log_scores = tf.where(is_kept, predictions.log_scores, MASKED_LOG_SCORE)
        detections = nms_fn(
            predictions._replace(log_scores=log_scores),
            list_class_indices(self),
            self.selection.iou_threshold,
        )
        return _limit_detections(detections, self.selection.count)


def _limit_detections(detections: Detections, count: int) -> Detections:
    """Turn all rows after the first `count` into padding."""
    is_counted = tf.range(tf.shape(detections.scores)[1]) < count
    return detections._replace(scores=tf.where(is_counted, detections.scores, 0.0))


def is_onnx_path(path: Path) -> bool:
    """Return whether `path` has the suffix `.onnx`, in any case."""
    return path.suffix.lower() == ".onnx"


def load_onnx_yolo(
    path: Path,
    head_name: str | None = None,
    class_names: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> OnnxYoloDetector:
    """Load a frozen export. See `OnnxYoloDetector` for the arguments.

    Raises:
        UserError: The file is invalid, or it has no Ultralytics metadata and `head_name` is `None`.
    """
    return _build_detector(read_model(path), path, head_name, class_names, image_size)


def is_onnx_description(description: Mapping[str, Any]) -> bool:
    """Return whether an archive with this description is from `OnnxYoloDetector.save`."""
    return "onnx_head" in description


def restore_onnx_yolo(
    path: Path, arrays: Mapping[str, np.ndarray], description: Mapping[str, Any]
) -> OnnxYoloDetector:
    """Build a frozen detector from the results of `load_arrays(path)`."""
    with wrap_parse_errors(path, "a saved ONNX detector"):
        model = deserialize_model(arrays["onnx"].tobytes(), path)
        head_name, resize_mode = description["onnx_head"], description["resize_mode"]
        class_names = tuple(description["class_names"])
        height, width = map(int, description["image_size"])
    detector = _build_detector(model, path, head_name, class_names, (height, width))
    return detector.copy_with_resize_mode(parse_resize_mode(resize_mode))


def _build_detector(
    model: onnx.ModelProto,
    path: Path,
    head_name: str | None,
    class_names: Sequence[str] | None,
    image_size: tuple[int, int] | None,
) -> OnnxYoloDetector:
    graph = OnnxGraph.from_model(model, path)
    if head_name is None and not {"names", "stride"} <= set(graph.metadata):
        raise UserError(
            f"{path} has no Ultralytics metadata; pass --onnx_head=yolox or "
            "--onnx_head=ultralytics, or decode it with an OnnxDetector (see docs/onnx.md)."
        )
    if head_name not in (None, *ONNX_HEADS):
        raise UserError(f"--onnx_head must be {' or '.join(ONNX_HEADS)}, received {head_name!r}.")
    match heads.read_selection(graph):
        case heads.TopKSelection():
            detector_class: type[OnnxYoloDetector] = OnnxTopKDetector
        case heads.NmsSelection() if ExportMetadata.from_graph(graph).is_nms_class_agnostic:
            raise UserError(f"{path} has class-agnostic NMS; export it with agnostic_nms=False.")
        case heads.NmsSelection():
            detector_class = OnnxNmsDetector
        case _:
            detector_class = OnnxYoloDetector
    return detector_class(graph, head_name or "ultralytics", class_names, image_size)
