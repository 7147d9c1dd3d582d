"""An ONNX graph as plain Python data."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx

from advdet.errors import UserError, wrap_parse_errors

MIN_OPSET = 9
SWISH = "Swish"  # x * sigmoid(x), which exporters write as two nodes before opset 24
_STANDARD_DOMAINS = ("", "ai.onnx")
_FLOAT_TYPES = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
    onnx.TensorProto.DOUBLE,
)
# The indices of the inputs that hold learned parameters.
_WEIGHT_INPUT_INDICES = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (1, 2),
    "LayerNormalization": (1, 2),
    "MatMul": (1,),
    "PRelu": (1,),
}


class OnnxNode(NamedTuple):
    """One operator. An omitted optional input has the name ""."""

    op_type: str  # prefixed with its domain, unless that is the standard one
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    """The nodes of a model, in topological order.

    Attributes:
        source: Identifies the model in error messages.
        model: The model that it was parsed from.
        nodes: The operators.
        initializers: The stored tensors by name. Floating-point ones are float32.
        input_shapes: The shape of each input by name, with `None` for a dynamic dimension.
        output_names: The names of the tensors to compute.
    """

    source: str
    model: onnx.ModelProto
    nodes: tuple[OnnxNode, ...]
    initializers: Mapping[str, np.ndarray]
    input_shapes: Mapping[str, tuple[int | None, ...]]
    output_names: tuple[str, ...]

    @staticmethod
    def from_model(model: onnx.ModelProto, source: object) -> OnnxGraph:
        """Parse a model from `model_io`, or raise a `UserError` that names `source`."""
        versions = [item.version for item in model.opset_import if item.domain in _STANDARD_DOMAINS]
        if (opset := max(versions, default=0)) < MIN_OPSET:
            raise UserError(f"{source} has opset {opset}; export it with {MIN_OPSET} or later.")
        with wrap_parse_errors(source, "a valid ONNX model"):
            initializers = {item.name: _convert_tensor(item) for item in model.graph.initializer}
            nodes = tuple(_convert_node(node, opset) for node in model.graph.node)
            input_shapes = {
                item.name: get_declared_shape(item)
                for item in model.graph.input
                if item.name not in initializers
            }
            _check_topological_order(nodes, [*initializers, *input_shapes])
        output_names = tuple(item.name for item in model.graph.output)
        return OnnxGraph(str(source), model, nodes, initializers, input_shapes, output_names)

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model.metadata_props}

    @cached_property
    def producers(self) -> dict[str, OnnxNode]:
        """The node that computes each tensor, by the tensor's name."""
        return {name: node for node in self.nodes for name in node.outputs}

    def extract_subgraph(self, output_names: Sequence[str]) -> OnnxGraph:
        """Return the nodes, initializers and inputs that the tensors `output_names` depend on.

        Raises:
            UserError: No node computes one of `output_names`.
        """
        for name in output_names:
            if name not in self.producers:
                raise UserError(
                    f"{self.source} computes no tensor named {name!r}; its outputs are "
                    f"{', '.join(self.output_names)}."
                )
        required_names, nodes = set(output_names), []
        for node in reversed(self.nodes):
            if required_names.intersection(filter(None, node.outputs)):
                required_names.update(node.inputs)
                nodes.append(node)
        return replace(
            self,
            nodes=tuple(reversed(nodes)),
            initializers={k: v for k, v in self.initializers.items() if k in required_names},
            input_shapes={k: v for k, v in self.input_shapes.items() if k in required_names},
            output_names=tuple(output_names),
        )

    def simplify(self) -> OnnxGraph:
        """Bypass `Identity` nodes, and fuse each x * Sigmoid(x) into one `SWISH` node."""
        aliases: dict[str, str] = {}
        sigmoid_inputs: dict[str, str] = {}
        use_counts = Counter(name for node in self.nodes for name in node.inputs)
        nodes = []
        for node in self.nodes:
            node = node._replace(inputs=tuple(aliases.get(name, name) for name in node.inputs))
            match node.op_type, node.inputs:
                case "Identity", (x,):
                    aliases[node.outputs[0]] = x
                case "Sigmoid", (x,) if use_counts[node.outputs[0]] == 1:
                    sigmoid_inputs[node.outputs[0]] = x
                case "Mul", (x, gate) if sigmoid_inputs.get(gate) == x:
                    node = node._replace(op_type=SWISH, inputs=(x,))
            nodes.append(node)
        return replace(self, nodes=tuple(nodes)).extract_subgraph(self.output_names)

    def list_weight_names(self) -> list[str]:
        """List the initializers that are learned parameters, in the order of their first use."""
        names = (
            name
            for node in self.nodes
            for index, name in enumerate(node.inputs)
            if index in _WEIGHT_INPUT_INDICES.get(node.op_type, ())
            and name in self.initializers
            and self.initializers[name].dtype == np.float32
        )
        return list(dict.fromkeys(names))

    def compute_structure_digest(self) -> str:
        """Return the hex SHA-256 of the operators, attributes and edges, without tensor names."""
        names = [*self.input_shapes, *self.initializers, *self.producers]
        indices = {name: index for index, name in enumerate(names)}
        digest = hashlib.sha256(repr([indices[name] for name in self.output_names]).encode())
        digest.update(repr([array.shape for array in self.initializers.values()]).encode())
        for node in self.nodes:
            attributes = [
                (key, (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value)
                for key, value in sorted(node.attributes.items())
            ]
            edges = [indices.get(name) for name in node.inputs]
            digest.update(repr((node.op_type, node.opset, edges, attributes)).encode())
        return digest.hexdigest()


def get_declared_shape(value_info: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    """Return the shape of a graph's input or output, with `None` for a dynamic dimension."""
    dimensions = value_info.type.tensor_type.shape.dim
    return tuple(item.dim_value if item.dim_value > 0 else None for item in dimensions)


def get_numpy_dtype(data_type: int) -> np.dtype:
    """Return the dtype that represents an ONNX data type. Every floating-point type is float32."""
    if data_type in _FLOAT_TYPES:
        return np.dtype(np.float32)
    return onnx.helper.tensor_dtype_to_np_dtype(data_type)


def _convert_tensor(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"the data of {tensor.name!r} does not fit its type and shape") from error
    return array.astype(get_numpy_dtype(tensor.data_type), copy=False)


def _convert_node(node: onnx.NodeProto, opset: int) -> OnnxNode:
    attributes = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            value = _convert_tensor(value)
        attributes[attribute.name] = (
            value.decode(errors="replace") if isinstance(value, bytes) else value
        )
    prefix = "" if node.domain in _STANDARD_DOMAINS else f"{node.domain}."
    op_type = f"{prefix}{node.op_type}"
    return OnnxNode(op_type, tuple(node.input), tuple(node.output), attributes, opset)


def _check_topological_order(nodes: Sequence[OnnxNode], source_names: Iterable[str]) -> None:
    defined_names = {"", *source_names}
    for node in nodes:
        if missing_names := [name for name in node.inputs if name not in defined_names]:
            raise ValueError(f"a node reads {missing_names[0]!r}, which no earlier node computes")
        if not node.outputs or defined_names.intersection(filter(None, node.outputs)):
            raise ValueError(f"a node's outputs {list(node.outputs)} are missing or not unique")
        defined_names.update(node.outputs)
