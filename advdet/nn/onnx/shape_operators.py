"""ONNX's operators that create, rearrange or select elements."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from advdet.nn.onnx.graph import OnnxNode
from advdet.nn.onnx.values import (
    OnnxValue,
    Operator,
    UnsupportedNodeError,
    broadcast_batch,
    check_element_count,
    normalize_axis,
    reshape_examples,
    unify_dtypes,
)


def _get_parameter(node: OnnxNode, key: str, value: OnnxValue | None) -> list[int]:
    """Return a list that is an input in later opsets, and the attribute `key` in earlier ones."""
    return value.to_list() if value else list(node.attributes.get(key, ()))


def _reshape_value(x: OnnxValue, shape: Sequence[int]) -> OnnxValue:
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError("The element counts differ.")
    return OnnxValue.from_tensor(reshape_examples(x.to_tensor(), shape))


def _apply_constant(node: OnnxNode) -> OnnxValue:
    ((key, value),) = node.attributes.items()
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise UnsupportedNodeError(f"the attribute {key}")
    return OnnxValue.from_array(np.asarray(value, np.float32 if "float" in key else None))


def _apply_constant_of_shape(node: OnnxNode, shape: OnnxValue) -> OnnxValue:
    check_element_count(shape.to_list())
    value = node.attributes.get("value", np.zeros(1, np.float32))
    return OnnxValue.from_array(np.broadcast_to(value.reshape(()), shape.to_list()))


def _apply_range(_: OnnxNode, start: OnnxValue, limit: OnnxValue, delta: OnnxValue) -> OnnxValue:
    (first,), (end,), (step,) = start.to_list(), limit.to_list(), delta.to_list()
    check_element_count([math.ceil((end - first) / step)])
    return OnnxValue.from_array(np.arange(first, end, step, dtype=start.data.dtype))


def _apply_shape(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    shape = x.shape[node.attributes.get("start") : node.attributes.get("end")]
    return OnnxValue.from_array(np.array(shape, np.int64))


def _apply_reshape(node: OnnxNode, x: OnnxValue, shape: OnnxValue) -> OnnxValue:
    sides = shape.to_list()
    if not node.attributes.get("allowzero"):
        sides = [side or x.shape[axis] for axis, side in enumerate(sides)]
    if -1 in sides:
        sides[sides.index(-1)] = math.prod(x.shape) // -math.prod(sides)
    return _reshape_value(x, sides)


def _apply_flatten(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    axis = node.attributes.get("axis", 1)
    return _reshape_value(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


def _apply_squeeze(node: OnnxNode, x: OnnxValue, axes: OnnxValue | None = None) -> OnnxValue:
    removed_axes = [normalize_axis(axis, x.rank) for axis in _get_parameter(node, "axes", axes)]
    removed_axes = removed_axes or [axis for axis, side in enumerate(x.shape) if side == 1]
    return _reshape_value(x, [side for i, side in enumerate(x.shape) if i not in removed_axes])


def _apply_unsqueeze(node: OnnxNode, x: OnnxValue, axes: OnnxValue | None = None) -> OnnxValue:
    new_axes, shape = _get_parameter(node, "axes", axes), list(x.shape)
    for axis in sorted(normalize_axis(axis, x.rank + len(new_axes)) for axis in new_axes):
        shape.insert(axis, 1)
    return _reshape_value(x, shape)


def _apply_transpose(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    order = list(node.attributes.get("perm", reversed(range(x.rank))))
    if order == [0, 3, 1, 2]:  # to NCHW, whose channels-last data is the input's own
        maps = tf.reshape(x.to_tensor(), [-1, *x.shape[1:]])
        return OnnxValue.from_channels_last(maps, x.shape[0])
    return OnnxValue.from_tensor(tf.transpose(x.to_tensor(), [0, *(axis + 1 for axis in order)]))


def _apply_concat(node: OnnxNode, *values: OnnxValue) -> OnnxValue:
    axis = normalize_axis(node.attributes["axis"], values[0].rank)
    feature_map = next((value for value in values if value.is_channels_last), None)
    if feature_map and axis and feature_map.shape[0] == 1:
        tensors = broadcast_batch(unify_dtypes([value.to_channels_last() for value in values]))
        return feature_map.replace_data(tf.concat(tensors, feature_map.get_data_axis(axis)))
    tensors = broadcast_batch([value.to_tensor() for value in values])
    return OnnxValue.from_tensor(tf.concat(tensors, axis + 1))


def _apply_split(node: OnnxNode, x: OnnxValue, split: OnnxValue | None = None) -> list[OnnxValue]:
    axis, part_count = node.attributes.get("axis", 0), len(node.outputs)
    if not (sizes := _get_parameter(node, "split", split)):
        size = -(-x.shape[axis] // part_count)
        sizes = [size] * (part_count - 1) + [x.shape[axis] - size * (part_count - 1)]
    x = x.prepare_for_axes([axis])
    return [x.replace_data(part) for part in tf.split(x.data, sizes, x.get_data_axis(axis))]


def _apply_slice(
    node: OnnxNode,
    x: OnnxValue,
    starts: OnnxValue | None = None,
    ends: OnnxValue | None = None,
    axes: OnnxValue | None = None,
    steps: OnnxValue | None = None,
) -> OnnxValue:
    start_list, end_list = (
        _get_parameter(node, "starts", starts),
        _get_parameter(node, "ends", ends),
    )
    axis_list = _get_parameter(node, "axes", axes) or list(range(len(start_list)))
    step_list = steps.to_list() if steps else [1] * len(start_list)
    x = x.prepare_for_axes(axis_list)
    tensor = x.data
    for axis, *bounds in zip(axis_list, start_list, end_list, step_list, strict=True):
        tensor = _slice_axis(tensor, x.get_data_axis(axis), range(x.shape[axis])[slice(*bounds)])
    return x.replace_data(tensor)


def _slice_axis(tensor: tf.Tensor, axis: int, indices: range) -> tf.Tensor:
    """Select `indices`. On a CPU, a split is many times as fast as a strided slice."""
    shape, side = list(tensor.shape), tensor.shape[axis]
    if indices and indices.step == 1:
        return tf.split(tensor, [indices.start, len(indices), side - indices.stop], axis)[1]
    if indices.step == 2 and 2 * len(indices) == side:  # as in a Focus layer
        pairs = tf.reshape(tensor, [-1, 2 * math.prod(shape[axis + 1 :])])
        shape[axis] = len(indices)
        return tf.reshape(tf.split(pairs, 2, 1)[indices.start], [shape[0] or -1, *shape[1:]])
    return tf.gather(tensor, np.array(indices, np.int32), axis=axis)


def _apply_pad(
    node: OnnxNode,
    x: OnnxValue,
    pads: OnnxValue | None = None,
    constant: OnnxValue | None = None,
    axes: OnnxValue | None = None,
) -> OnnxValue:
    if (mode := node.attributes.get("mode", "constant")) not in ("constant", "reflect"):
        raise UnsupportedNodeError(f"mode={mode!r}")
    widths = np.reshape(_get_parameter(node, "pads", pads), (2, -1)).T.tolist()
    pairs = zip(axes.to_list() if axes else range(x.rank), widths, strict=True)
    widths_by_axis = {axis: pair for axis, pair in pairs if any(pair)}
    x = x.prepare_for_axes(list(widths_by_axis))
    paddings = [[0, 0]] * x.data.shape.rank
    for axis, pair in widths_by_axis.items():
        paddings[x.get_data_axis(axis)] = pair
    (value,) = constant.to_list() if constant else [node.attributes.get("value", 0)]
    return x.replace_data(tf.pad(x.data, paddings, mode, tf.cast(value, x.data.dtype)))


def _apply_tile(_: OnnxNode, x: OnnxValue, repeats: OnnxValue) -> OnnxValue:
    return OnnxValue.from_tensor(tf.tile(x.to_tensor(), [1, *repeats.to_list()]))


def _apply_expand(_: OnnxNode, x: OnnxValue, shape: OnnxValue) -> OnnxValue:
    check_element_count(shape.to_list())
    output_shape = np.broadcast_shapes(x.shape, tuple(shape.to_list()))
    tensor = x.to_tensor(len(output_shape))
    repeats = [
        new if old == 1 else 1 for old, new in zip(tensor.shape[1:], output_shape, strict=True)
    ]
    return OnnxValue.from_tensor(tf.tile(tensor, [1, *repeats]))


def _apply_gather(node: OnnxNode, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    axis = normalize_axis(node.attributes.get("axis", 0), x.rank)
    tensor, index_tensor = broadcast_batch([x.to_tensor(), indices.to_tensor()])
    gathered = tf.gather(tensor, index_tensor % x.shape[axis], axis=axis + 1, batch_dims=1)
    return OnnxValue.from_tensor(gathered)


def _move_axis(tensor: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    order = [axis for axis in range(tensor.shape.rank) if axis != source]
    order.insert(destination, source)
    return tf.transpose(tensor, order)


def _apply_gather_elements(node: OnnxNode, x: OnnxValue, indices: OnnxValue) -> OnnxValue:
    axis = normalize_axis(node.attributes.get("axis", 0), x.rank)
    # Along the other axes, `indices` may be shorter than `x`.
    slices = [slice(None if i == axis else side) for i, side in enumerate(indices.shape)]
    tensors = broadcast_batch([x.to_tensor()[:, *slices], indices.to_tensor() % x.shape[axis]])
    rows, index_rows = (_move_axis(tensor, axis + 1, x.rank) for tensor in tensors)
    gathered = tf.gather(rows, index_rows, axis=x.rank, batch_dims=x.rank)
    return OnnxValue.from_tensor(_move_axis(gathered, x.rank, axis + 1))


def _apply_top_k(node: OnnxNode, x: OnnxValue, k: OnnxValue | None = None) -> list[OnnxValue]:
    axis = normalize_axis(node.attributes.get("axis", -1), x.rank)
    (count,) = k.to_list() if k else [node.attributes["k"]]
    sign = 1 if node.attributes.get("largest", 1) else -1
    values, indices = tf.math.top_k(sign * _move_axis(x.to_tensor(), axis + 1, x.rank), count)
    outputs = sign * values, tf.cast(indices, tf.int64)
    return [OnnxValue.from_tensor(_move_axis(output, x.rank, axis + 1)) for output in outputs]


SHAPE_OPERATORS: dict[str, Operator] = {
    "Concat": _apply_concat,
    "Constant": _apply_constant,
    "ConstantOfShape": _apply_constant_of_shape,
    "Expand": _apply_expand,
    "Flatten": _apply_flatten,
    "Gather": _apply_gather,
    "GatherElements": _apply_gather_elements,
    "Identity": lambda _, x: x,
    "Pad": _apply_pad,
    "Range": _apply_range,
    "Reshape": _apply_reshape,
    "Shape": _apply_shape,
    "Slice": _apply_slice,
    "Split": _apply_split,
    "Squeeze": _apply_squeeze,
    "Tile": _apply_tile,
    "TopK": _apply_top_k,
    "Transpose": _apply_transpose,
    "Unsqueeze": _apply_unsqueeze,
}
