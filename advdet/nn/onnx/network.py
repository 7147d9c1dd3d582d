"""An ONNX graph as a differentiable Keras model."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import onnx
import tensorflow as tf

from advdet.errors import UserError
from advdet.nn import ops
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.nn.local_inference import LocalInferenceModel
from advdet.nn.onnx.execution import (
    ExecutionPlan,
    apply_node,
    build_execution_plan,
    check_operators,
)
from advdet.nn.onnx.graph import OnnxGraph, OnnxNode
from advdet.nn.onnx.layer_prefix import extract_layer_prefix
from advdet.nn.onnx.model_io import replace_initializers
from advdet.nn.onnx.spatial_operators import (
    apply_conv_weights,
    apply_max_pool,
    build_conv_weights,
)
from advdet.nn.onnx.values import OnnxValue
from advdet.nn.windows import WindowedTensor, WindowScatter
from advdet.runtime.compilation import get_trace_options
from advdet.runtime.device_weights import DeviceCache


class _PreparedWeights(NamedTuple):
    values: Mapping[str, OnnxValue]  # by ONNX name
    convs: Mapping[str, ops.FoldedConvWeights]  # by the name of the convolution's output


class _NetworkCache:
    """Values that outlive a trace. Keras would track and wrap them in plain attributes."""

    def __init__(self) -> None:
        self.plans: dict[tuple[int, int], ExecutionPlan] = {}
        self.frozen_weights = DeviceCache[_PreparedWeights]()


class OnnxNetwork(keras.Model):
    """Maps images [B, H, W, C] to the list of the graph's outputs, at any batch size.

    An output whose ONNX shape is [1, ...] has the shape [B, ...], and any other [B, *shape].

    Args:
        graph: It has one input, [1, 3, H, W] or [1, H, W, 3], any of whose 1, H and W may be
            dynamic.
        constant_names: Initializers that are not trained, although they are used as weights.

    Attributes:
        weight_names: The ONNX name of each of `weights`, which keep their ONNX shapes.
        input_size: The file's (height, width), with `None` for a dynamic side.

    Raises:
        UserError: The graph has an unsupported operator or input.
    """

    def __init__(self, graph: OnnxGraph, constant_names: Collection[str] = ()) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.graph = graph = graph.extract_subgraph(graph.output_names).simplify()
        check_operators(graph)
        shape = _get_image_shape(graph)
        self._is_channels_first = shape[1] == 3
        self.input_size = shape[2:] if self._is_channels_first else shape[1:3]
        self.weight_names = tuple(n for n in graph.list_weight_names() if n not in constant_names)
        self._weight_variables = [
            self.add_weight(
                graph.initializers[name].shape,
                lambda *_, name=name, **__: graph.initializers[name],
                name=re.sub(r"[^\w.]", "_", name, flags=re.ASCII),  # Keras reserves "/" and ":"
            )
            for name in self.weight_names
        ]
        self._cache = _NetworkCache()
        self.built = True

    @property
    def weights_by_name(self) -> dict[str, keras.Variable]:
        """The variables by their ONNX names."""
        return dict(zip(self.weight_names, self._weight_variables, strict=True))

    def freeze(self) -> OnnxNetwork:
        """Mark the weights as final, so that they are converted once instead of at every call."""
        self.trainable = False
        self._cache.frozen_weights.clear()
        return self

    def get_plan(self, image_size: tuple[int, int]) -> ExecutionPlan:
        """Return the plan for a (height, width), or raise `UserError` if it is invalid there."""
        if image_size not in self._cache.plans:
            shape = (1, 3, *image_size) if self._is_channels_first else (1, *image_size, 3)
            plan = build_execution_plan(self.graph, set(self.weight_names), shape)
            self._cache.plans[image_size] = plan
        return self._cache.plans[image_size]

    def get_output_shapes(self, image_size: tuple[int, int]) -> list[tuple[int, ...]]:
        """Return each output's shape for one image of a (height, width), without the batch axis."""
        shapes = (self.get_plan(image_size).shapes[name] for name in self.graph.output_names)
        return [shape[1:] if shape[:1] == (1,) else shape for shape in shapes]

    def call(self, images: tf.Tensor) -> list[tf.Tensor]:
        return self.gather_outputs(self.compute_values(images))

    def compute_values(self, images: tf.Tensor, second_order: bool = False) -> dict[str, OnnxValue]:
        """Compute every tensor of the graph, by name.

        Args:
            images: [B, H, W, 3] float32, in the range and channel order that the graph expects.
            second_order: Use only operations with correct second derivatives.
        """
        images = tf.convert_to_tensor(images)
        plan, weights = self.get_plan(tuple(images.shape[1:3])), self._get_prepared_weights()
        (input_name,) = self.graph.input_shapes
        image_value = (
            OnnxValue.from_channels_last(images)
            if self._is_channels_first
            else OnnxValue.from_tensor(images[:, None])
        )
        values = {**plan.constants, **weights.values, input_name: image_value}
        return _run_nodes(plan.nodes, values, weights, second_order)

    def build_local_forward(
        self, windowed_images: WindowedTensor
    ) -> Callable[[tf.Tensor], dict[str, OnnxValue]]:
        """Return a function from the pixels in the window to what `gather_outputs` needs."""
        if windowed_images.window is None or not self._is_channels_first:
            scatter_pixels = WindowScatter(windowed_images, None)
            return lambda window_pixels: self.compute_values(scatter_pixels(window_pixels))
        plan, weights = self.get_plan(windowed_images.window.map_size), self._get_prepared_weights()
        prefix = extract_layer_prefix(self.graph, plan, weights.convs)
        local_model = LocalInferenceModel(prefix, windowed_images)
        scatters = [WindowScatter(output, None) for output in local_model.windowed_outputs]

        def compute_values(window_pixels: tf.Tensor) -> dict[str, OnnxValue]:
            values = {**plan.constants, **weights.values}
            outputs = local_model(window_pixels)
            for name, scatter, output in zip(prefix.output_names, scatters, outputs, strict=True):
                _, channels, height, width = plan.shapes[name]
                feature_map = tf.ensure_shape(scatter(output), [None, height, width, channels])
                values[name] = OnnxValue.from_channels_last(feature_map)
            return _run_nodes(prefix.remaining_nodes, values, weights)

        return compute_values

    def gather_outputs(self, values: Mapping[str, OnnxValue]) -> list[tf.Tensor]:
        """Return the graph's outputs, given the result of `compute_values`."""
        tensors = (values[name].to_tensor() for name in self.graph.output_names)
        return [tf.squeeze(t, 1) if t.shape[1:2] == [1] else t for t in tensors]

    def _get_prepared_weights(self) -> _PreparedWeights:
        options = get_trace_options()
        if options.embed_weights:
            with tf.init_scope():
                arrays = self._read_arrays()
                convs = self._prepare_weights(options.compute_dtype).convs
                conv_arrays = {name: [t.numpy() for t in conv[:3]] for name, conv in convs.items()}
            return _PreparedWeights(
                {name: OnnxValue.from_array(array) for name, array in arrays.items()},
                {k: ops.FoldedConvWeights(*map(tf.constant, v)) for k, v in conv_arrays.items()},
            )
        if self.trainable:
            self._cache.frozen_weights.clear()  # they are stale once the weights are updated
            return self._prepare_weights(options.compute_dtype)
        return self._cache.frozen_weights.get_or_compute(
            lambda: self._prepare_weights(options.compute_dtype)
        )

    def _prepare_weights(self, dtype: tf.DType) -> _PreparedWeights:
        """Read the variables, and convert those of convolutions to TensorFlow's layout."""
        values = {
            name: OnnxValue.from_tensor(tf.expand_dims(tf.convert_to_tensor(variable), 0))
            for name, variable in self.weights_by_name.items()
        }
        convs = {}
        for node in self.graph.nodes:
            names = [name for name in node.inputs[1:] if name]
            if node.op_type == "Conv" and all(name in values for name in names):
                kernel, bias = (*(values[name] for name in names), None)[:2]
                assert kernel is not None
                convs[node.outputs[0]] = build_conv_weights(kernel, bias, dtype)
        return _PreparedWeights(values, convs)

    def _read_arrays(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self.weights_by_name.items()}

    def to_model(self) -> onnx.ModelProto:
        """Return the entire original model, with the current values of the weights."""
        return replace_initializers(self.graph.model, self._read_arrays())

    def compute_fingerprint(self) -> str:
        """Return `VALUES.STRUCTURE`: hashes of all stored tensors, and of the nodes and edges."""
        arrays = {**self.graph.initializers, **self._read_arrays()}
        structure_digest = self.graph.compute_structure_digest()
        return f"{compute_array_fingerprint(arrays.values())}.{structure_digest[:8]}"


def _run_nodes(
    nodes: Sequence[OnnxNode],
    values: dict[str, OnnxValue],
    weights: _PreparedWeights,
    second_order: bool = False,
) -> dict[str, OnnxValue]:
    """Add the outputs of `nodes` to `values`, and return it."""
    for node in nodes:
        name, x = node.outputs[0], values[node.inputs[0]]
        if name in weights.convs:
            values[name] = apply_conv_weights(node, x, weights.convs[name])
        elif second_order and node.op_type == "MaxPool":
            values[name] = apply_max_pool(node, x, second_order=True)
        else:
            values |= apply_node(node, [values[key] if key else None for key in node.inputs])
    return values


def _get_image_shape(graph: OnnxGraph) -> tuple[int | None, ...]:
    shapes = list(graph.input_shapes.values())
    if len(shapes) != 1 or len(shapes[0]) != 4 or 3 not in shapes[0][1::2]:
        raise UserError(
            f"{graph.source} has the inputs {dict(graph.input_shapes)}; expected one image input "
            "of shape [1, 3, H, W] or [1, H, W, 3]."
        )
    if (batch_size := shapes[0][0]) not in (1, None):
        raise UserError(
            f"{graph.source} has a fixed batch size of {batch_size}; export it with a batch size "
            "of 1 or a dynamic one."
        )
    return shapes[0]
