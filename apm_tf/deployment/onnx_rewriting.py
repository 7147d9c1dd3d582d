"""Rewrites of a converted ONNX model."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import onnx


def simplify_static_model(model: onnx.ModelProto) -> None:
    """Replace the operators that OpenCV 4 cannot import, in place.

    `model` must have static shapes and a batch size of 1.
    """
    _fold_shape_nodes(model)
    _unbatch_gather_nodes(model.graph)
    _remove_empty_split_outputs(model.graph)
    used_names = _list_used_names(model.graph)
    for tensor in list(model.graph.initializer):
        if tensor.name not in used_names:  # or onnxruntime warns at every load
            model.graph.initializer.remove(tensor)


def _fold_shape_nodes(model: onnx.ModelProto) -> None:
    """Replace each `Shape`, which tf2onnx emits for an einsum, by an initializer."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        value.name: [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    } | {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for node in list(model.graph.node):
        if node.op_type == "Shape" and (shape := shapes.get(node.input[0])) and all(shape):
            constant = onnx.numpy_helper.from_array(np.array(shape, np.int64), node.output[0])
            model.graph.initializer.append(constant)
            model.graph.node.remove(node)


def _unbatch_gather_nodes(graph: onnx.GraphProto) -> None:
    """Replace each `GatherND` of constant indices [1, K, 1], which selects classes, by `Gather`."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "GatherND" or node.input[1] not in constants:
            continue
        indices = onnx.numpy_helper.to_array(constants[node.input[1]])
        is_batched = any((a.name, a.i) == ("batch_dims", 1) for a in node.attribute)
        if is_batched and indices.shape == (1, indices.size, 1):
            node.op_type, node.input[1] = "Gather", f"{node.output[0]}/indices"
            graph.initializer.append(onnx.numpy_helper.from_array(indices.ravel(), node.input[1]))
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("axis", 1))


def _remove_empty_split_outputs(graph: onnx.GraphProto) -> None:
    """Remove the unused outputs of size 0 from each `Split`. OpenCV rejects empty tensors."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    used_names = _list_used_names(graph)
    for node in graph.node:
        if node.op_type != "Split" or node.input[-1] not in constants:
            continue
        sizes = onnx.numpy_helper.to_array(constants[node.input[-1]])
        is_kept = (sizes > 0) | [name in used_names for name in node.output]
        if not is_kept.all():
            node.output[:] = list(compress(node.output, is_kept))
            node.input[-1] = f"{node.output[0]}/sizes"
            graph.initializer.append(onnx.numpy_helper.from_array(sizes[is_kept], node.input[-1]))


def _list_used_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the tensors that a node reads or that `graph` outputs."""
    input_names = {name for node in _iterate_nodes(graph) for name in node.input}
    return input_names | {output.name for output in graph.output}


def _iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `graph` and of its control flow."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iterate_nodes(attribute.g)


def find_unconverted_operators(graph: onnx.GraphProto, opset: int) -> set[str]:
    """Return the operator types, at any depth, that `opset` lacks. tf2onnx only logs them."""
    operators = {node.op_type for node in _iterate_nodes(graph)}
    return {operator for operator in operators if not onnx.defs.has(operator, opset)}


def name_dynamic_axes(model: onnx.ModelProto, axis_names: dict[str, tuple[str, ...]]) -> None:
    """Name the leading axes of inputs and outputs, in place. `axis_names` is by tensor name."""
    for value in (*model.graph.input, *model.graph.output):
        dimensions = value.type.tensor_type.shape.dim
        for dimension, name in zip(dimensions, axis_names.get(value.name, ()), strict=False):
            dimension.dim_param = name
