"""The operator table, and the plan that evaluates a graph at one input size."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.errors import UserError
from advdet.nn.onnx.graph import OnnxGraph, OnnxNode
from advdet.nn.onnx.math_operators import MATH_OPERATORS
from advdet.nn.onnx.shape_operators import SHAPE_OPERATORS
from advdet.nn.onnx.spatial_operators import SPATIAL_OPERATORS
from advdet.nn.onnx.values import OnnxValue, Operator, UnsupportedNodeError, check_element_count

OPERATORS: Mapping[str, Operator] = MATH_OPERATORS | SHAPE_OPERATORS | SPATIAL_OPERATORS
MAX_FOLDED_ELEMENTS = 2**27  # in all constants that are computed while loading
MAX_ACTIVATION_ELEMENTS = 2**32  # in all tensors of one image; YOLO26n at 640 px has under 2**26

_INVALID_NODE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class ExecutionPlan(NamedTuple):
    """A graph at one input size, with everything that is independent of the image precomputed."""

    nodes: tuple[OnnxNode, ...]  # those that depend on the image or on a weight
    constants: Mapping[str, OnnxValue]
    shapes: Mapping[str, tuple[int, ...]]  # the ONNX shape of every tensor


def check_operators(graph: OnnxGraph) -> None:
    """Raise a `UserError` that names each operator of `graph` that is not in `OPERATORS`."""
    if not (unknown := sorted({node.op_type for node in graph.nodes} - set(OPERATORS))):
        return
    remedy = "export it without them, or wrap onnxruntime in a NumPyDetector"
    if nms_node := next((n for n in graph.nodes if n.op_type == "NonMaxSuppression"), None):
        remedy = (
            "pass OnnxDetector the names of tensors before NMS as `outputs`, such as "
            f"{list(nms_node.inputs[:2])}"
        )
    elif any("Quant" in op_type or "QLinear" in op_type for op_type in unknown):
        remedy = "use the floating-point model that it was quantized from"
    names = ", ".join(map(repr, unknown))
    raise UserError(f"{graph.source} has the unsupported operators {names}; {remedy}.")


def apply_node(node: OnnxNode, inputs: Sequence[OnnxValue | None]) -> dict[str, OnnxValue]:
    """Compute a node's outputs by name. An omitted input is `None`."""
    outputs = OPERATORS[node.op_type](node, *inputs)
    values = outputs if isinstance(outputs, list) else [outputs]
    if any(node.outputs[len(values) :]):
        raise UnsupportedNodeError(f"{len(node.outputs)} outputs")
    return dict(zip(node.outputs, values, strict=False))


def build_execution_plan(
    graph: OnnxGraph, weight_names: Collection[str], input_shape: tuple[int, ...]
) -> ExecutionPlan:
    """Infer every shape, and fold the constants, which include all shape arithmetic.

    Each node is traced symbolically first, so an oversized tensor is never allocated.

    Args:
        graph: It has one input, and only operators in `OPERATORS`.
        weight_names: The initializers that are variables instead of constants.
        input_shape: The input's ONNX shape.

    Raises:
        UserError: A node is invalid or unsupported, or the tensors are too large.
    """
    constants = {
        name: OnnxValue.from_array(array)
        for name, array in graph.initializers.items()
        if name not in weight_names
    }
    nodes, values = [], dict(constants)
    element_counts = {"constants": 0, "activations": 0}
    limits = {"constants": MAX_FOLDED_ELEMENTS, "activations": MAX_ACTIVATION_ELEMENTS}

    def plan_node(node: OnnxNode) -> None:
        inputs = [values[name] if name else None for name in node.inputs]
        outputs = apply_node(node, inputs)
        is_evaluated = all(value.is_constant for value in outputs.values())
        is_constant = is_evaluated or all(value is None or value.is_constant for value in inputs)
        category = "constants" if is_constant else "activations"
        for value in outputs.values():
            check_element_count(value.shape)
            element_counts[category] += math.prod(value.shape)
        if element_counts[category] > limits[category]:
            raise UnsupportedNodeError(f"over {limits[category]:,} elements of {category} in total")
        if not is_constant:
            nodes.append(node)
        else:
            outputs = outputs if is_evaluated else _evaluate_constant_node(node, inputs)
            constants.update(outputs)
        values.update(outputs)

    def trace_nodes() -> None:
        (input_name,) = graph.input_shapes
        placeholder_shapes = {name: (1, *graph.initializers[name].shape) for name in weight_names}
        for name, shape in (placeholder_shapes | {input_name: (None, *input_shape)}).items():
            values[name] = OnnxValue.from_tensor(tf.compat.v1.placeholder(tf.float32, shape))
        for node in graph.nodes:
            subject = f"{graph.source}: the {node.op_type} node that computes {node.outputs[0]!r}"
            try:
                plan_node(node)
            except UnsupportedNodeError as error:
                raise UserError(
                    f"{subject} has {error}, which is unsupported; export the model without it."
                ) from error
            except (*_INVALID_NODE_ERRORS, tf.errors.OpError) as error:
                shapes = [list(values[name].shape) for name in node.inputs if name]
                raise UserError(
                    f"{subject} is invalid for inputs of shapes {shapes}; check --image_size, or "
                    "export the model again."
                ) from error

    with tf.init_scope():
        tf.function(trace_nodes, autograph=False).get_concrete_function()
    return ExecutionPlan(tuple(nodes), constants, {k: v.shape for k, v in values.items()})


def _evaluate_constant_node(
    node: OnnxNode, inputs: Sequence[OnnxValue | None]
) -> dict[str, OnnxValue]:
    with tf.init_scope(), tf.device("/CPU:0"):
        return {
            name: OnnxValue.from_array(np.asarray(value.to_tensor().numpy()[0]))
            for name, value in apply_node(node, inputs).items()
        }
