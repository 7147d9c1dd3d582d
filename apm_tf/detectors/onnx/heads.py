"""The input and output conventions of Ultralytics' and YOLOX's exports."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import tensorflow as tf

from advdet.errors import UserError
from advdet.nn.onnx.graph import OnnxGraph, OnnxNode, get_declared_shape
from advdet.structures.boxes import convert_centers_to_xyxy

YOLOX_STRIDES = (8, 16, 32)
MAX_LOG_SIZE = 10.0  # keeps the exponential of an attacked YOLOX size finite
_SELECTION_OP_TYPES = ("TopK", "NonMaxSuppression")

type BoxFormat = Literal["xyxy", "center", "grid"]


@dataclass(frozen=True)
class TopKSelection:
    """An NMS-free head's postprocessing: the `count` best pairs of a box and a class."""

    count: int


@dataclass(frozen=True)
class NmsSelection:
    """The NMS inside an export with `nms=True`, on each box's best class."""

    iou_threshold: float
    score_threshold: float
    count: int


@dataclass(frozen=True, kw_only=True)
class YoloHead:
    """The layout of a prediction tensor: 4 box fields, any objectness, then the class scores.

    Attributes:
        box_format: In pixels, "xyxy" or "center" (x, y, width, height). "grid" is YOLOX's offsets
            from a cell and log-sizes, in units of the cell's stride.
        has_objectness: The tensor is [B, N, 5 + K]. Otherwise it is [B, 4 + K, N].
        class_count: K.
    """

    box_format: BoxFormat
    has_objectness: bool
    class_count: int

    def decode(
        self, output: tf.Tensor, image_size: tuple[int, int], classes: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return xyxy boxes [B, N, 4], and scores [B, N, K] for all classes or `classes` [B, K]."""
        fields = tf.transpose(output, [0, 2, 1]) if self.has_objectness else output
        boxes, scores = tf.split(fields, [4, -1], 1)
        return self.decode_fields(boxes, scores, image_size, classes)

    def decode_fields(
        self,
        boxes: tf.Tensor,
        scores: tf.Tensor,
        image_size: tuple[int, int],
        classes: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Run `decode` on the box fields [B, 4, N], and on the other fields [B, F, N]."""
        if self.has_objectness:
            objectness, scores = tf.split(scores, [1, -1], 1)
        if classes is not None:  # first, since an attack scores few of the classes
            scores = tf.gather(scores, classes, axis=1, batch_dims=1)
        if self.has_objectness:
            scores *= objectness
        boxes, scores = (tf.transpose(tensor, [0, 2, 1]) for tensor in (boxes, scores))
        first_pair, second_pair = tf.split(boxes, 2, -1)
        if self.box_format == "xyxy":  # without DFL, the distances to the sides may be negative
            return tf.concat([first_pair, tf.maximum(first_pair, second_pair)], -1), scores
        if self.box_format == "grid":
            cells, strides = build_yolox_grid(image_size)
            first_pair = (first_pair + cells) * strides
            second_pair = tf.exp(tf.minimum(second_pair, MAX_LOG_SIZE)) * strides
        return convert_centers_to_xyxy(first_pair, tf.maximum(second_pair, 0.0)), scores


def preprocess_yolox_images(images: tf.Tensor) -> tf.Tensor:
    """Map RGB [B, H, W, 3] in 0..1 to BGR in 0..255."""
    return tf.reverse(images, [-1]) * 255


def build_yolox_grid(image_size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each prediction's column and row [N, 2], and its stride [N, 1] in pixels."""
    cells, strides = [], []
    for stride in YOLOX_STRIDES:
        rows, columns = np.indices([side // stride for side in image_size], np.float32)
        cells.append(np.stack([columns.ravel(), rows.ravel()], -1))
        strides.append(np.full((rows.size, 1), stride, np.float32))
    return np.concatenate(cells), np.concatenate(strides)


def find_prediction_tensor(graph: OnnxGraph) -> str:
    """Return the name of the first output or, if that is after top-k or NMS, of their input.

    Raises:
        UserError: The graph has top-k or NMS, and no Ultralytics head before it.
    """
    nodes = graph.extract_subgraph(graph.output_names[:1]).nodes
    selection = next((node for node in nodes if node.op_type in _SELECTION_OP_TYPES), None)
    if selection is None:
        return graph.output_names[0]
    for node in reversed(graph.extract_subgraph(selection.outputs[:1]).nodes):
        if node.op_type == "Concat" and _list_input_op_types(graph, node)[1:] == ["Sigmoid"]:
            return node.outputs[0]
    raise UserError(
        f"{graph.source} has a {selection.op_type} node that follows no known head; pass the "
        "tensors before it to an OnnxDetector as `outputs` (see docs/onnx.md)."
    )


def _list_input_op_types(graph: OnnxGraph, node: OnnxNode) -> list[str | None]:
    producers = map(graph.producers.get, node.inputs)
    return [producer.op_type if producer else None for producer in producers]


def read_selection(graph: OnnxGraph) -> TopKSelection | NmsSelection | None:
    """Return the parameters of the top-k or NMS that the first output depends on, if any.

    Raises:
        UserError: One of them is not a constant.
    """
    subgraph = graph.extract_subgraph(graph.output_names[:1])
    last_nodes = {node.op_type: node for node in subgraph.nodes}
    declared_count = (*get_declared_shape(graph.model.graph.output[0]), None, None)[1]
    if nms_node := last_nodes.get("NonMaxSuppression"):
        # The scores are filtered by a comparison before it, or by its own optional threshold.
        score_names = [
            *nms_node.inputs[4:],
            *(node.inputs[-1] for node in subgraph.nodes if node.op_type == "Greater"),
        ]
        return NmsSelection(
            _read_scalar(graph, nms_node.inputs[3] if nms_node.inputs[3:] else ""),
            _read_scalar(graph, score_names[0]) if score_names else 0.0,
            declared_count or 300,
        )
    if top_k_node := last_nodes.get("TopK"):
        return TopKSelection(declared_count or int(_read_scalar(graph, top_k_node.inputs[-1], 300)))
    return None


def _read_scalar(graph: OnnxGraph, name: str, default: float | None = None) -> float:
    while (node := graph.producers.get(name)) and node.op_type in ("Unsqueeze", "Reshape", "Cast"):
        name = node.inputs[0]
    array = node.attributes.get("value") if node else graph.initializers.get(name)
    if isinstance(array, np.ndarray) and array.size == 1:
        return float(array.item())
    if default is None:
        raise UserError(
            f"{graph.source} has an NMS threshold that is not a constant; export it without NMS."
        )
    return default


def infer_ultralytics_head(
    graph: OnnxGraph, shape: tuple[int, ...], stored_class_count: int | None, has_selection: bool
) -> YoloHead:
    """Identify the head of `graph`, whose output has `shape` for one image.

    Args:
        graph: It ends at `find_prediction_tensor`.
        shape: [N, 5 + K] for YOLOv5, and [4 + K, N] for later versions.
        stored_class_count: K, if the metadata has class names.
        has_selection: The file has top-k or NMS after `graph`.

    Raises:
        UserError: `shape` fits neither layout.
    """
    first, second = shape if len(shape) == 2 else (0, 0)
    class_count = stored_class_count or (first - 4 if first < second else second - 5)
    if class_count > 0 and first == 4 + class_count:
        is_xyxy = has_selection and not _computes_box_centers(graph)
        box_format: BoxFormat = "xyxy" if is_xyxy else "center"
        return YoloHead(box_format=box_format, has_objectness=False, class_count=class_count)
    if class_count > 0 and second == 5 + class_count:
        return YoloHead(box_format="center", has_objectness=True, class_count=class_count)
    classes = stored_class_count or "classes"
    raise _build_shape_error(graph, shape, f"[1, 4 + {classes}, N] or [1, N, 5 + {classes}]")


def _computes_box_centers(graph: OnnxGraph) -> bool:
    """Return whether the boxes are Concat((xy1 + xy2) / 2, xy2 - xy1) times the strides."""
    node: OnnxNode | None = graph.producers[graph.output_names[0]]
    for op_type in "Mul", "Concat", "Div":
        node = graph.producers.get(node.inputs[0]) if node else None
        if node is None or node.op_type != op_type:
            return False
    return True


def infer_yolox_head(
    graph: OnnxGraph, shape: tuple[int, ...], image_size: tuple[int, int]
) -> YoloHead:
    """Identify YOLOX's head, or raise `UserError` unless `shape` is [N, 5 + K] at `image_size`."""
    prediction_count = len(build_yolox_grid(image_size)[0])
    if len(shape) != 2 or shape[0] != prediction_count or shape[1] <= 5:
        raise _build_shape_error(graph, shape, f"YOLOX's [1, {prediction_count}, 5 + classes]")
    is_decoded = any(node.op_type == "Exp" for node in graph.nodes)  # by --decode_in_inference
    box_format: BoxFormat = "center" if is_decoded else "grid"
    return YoloHead(box_format=box_format, has_objectness=True, class_count=shape[1] - 5)


def _build_shape_error(graph: OnnxGraph, shape: tuple[int, ...], expected: str) -> UserError:
    return UserError(
        f"{graph.source} has an output of shape {[1, *shape]}, expected {expected}; check "
        "--onnx_head, or decode it with an OnnxDetector (see docs/onnx.md)."
    )
