"""ONNX's elementwise operators, reductions, matrix products and normalizations.

An operator takes its node and one `OnnxValue` per input, or `None` for an omitted input.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import tensorflow as tf

from advdet.nn.onnx.graph import SWISH, OnnxNode, get_numpy_dtype
from advdet.nn.onnx.values import (
    OnnxValue,
    Operator,
    UnsupportedNodeError,
    normalize_axis,
    promote_float,
    reshape_examples,
    unify_dtypes,
)
from advdet.nn.ops import apply_mish, apply_swish


def _apply_elementwise(function: Callable[..., tf.Tensor], *values: OnnxValue) -> OnnxValue:
    """Apply `function` with ONNX's broadcasting. Feature maps stay channels-last."""
    if len(values) == 1 and values[0].is_channels_last:
        return values[0].replace_data(function(values[0].data))
    shape = np.broadcast_shapes(*(value.shape for value in values))
    if len(shape) == 4 and shape[0] == 1 and any(value.is_channels_last for value in values):
        tensors = unify_dtypes([value.to_channels_last() for value in values])
        return OnnxValue.from_channels_last(function(*tensors))
    return OnnxValue.from_tensor(function(*(value.to_tensor(len(shape)) for value in values)))


def _wrap_elementwise(function: Callable[..., tf.Tensor]) -> Operator:
    return lambda _, *values: _apply_elementwise(function, *values)


def _apply_swish(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    if (alpha := node.attributes.get("alpha", 1.0)) != 1:
        return _apply_elementwise(lambda t: t * tf.sigmoid(alpha * t), x)
    return _apply_elementwise(apply_swish, x)


def _compute_hard_sigmoid(x: tf.Tensor, alpha: float = 0.2, beta: float = 0.5) -> tf.Tensor:
    return tf.clip_by_value(alpha * x + beta, 0, 1)


def _apply_hard_sigmoid(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    return _apply_elementwise(partial(_compute_hard_sigmoid, **node.attributes), x)


def _apply_leaky_relu(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    alpha = node.attributes.get("alpha", 0.01)
    return _apply_elementwise(partial(tf.nn.leaky_relu, alpha=alpha), x)


def _apply_gelu(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    is_approximate = node.attributes.get("approximate") == "tanh"
    return _apply_elementwise(partial(tf.nn.gelu, approximate=is_approximate), x)


def _apply_clip(
    node: OnnxNode, x: OnnxValue, low: OnnxValue | None = None, high: OnnxValue | None = None
) -> OnnxValue:
    for key, bound, function in ("min", low, tf.maximum), ("max", high, tf.minimum):
        if key in node.attributes:  # before opset 11
            bound = OnnxValue.from_array(np.array(node.attributes[key], np.float32))
        if bound is not None:
            x = _apply_elementwise(function, x, bound)
    return x


def _apply_cast(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    return _apply_elementwise(partial(tf.cast, dtype=get_numpy_dtype(node.attributes["to"])), x)


def _compute_quotient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.truncatediv(x, y) if x.dtype.is_integer else x / y


def _apply_mod(node: OnnxNode, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    function = tf.truncatemod if node.attributes.get("fmod") else tf.math.floormod
    return _apply_elementwise(function, x, y)


def _apply_reduction(
    function: Callable[..., tf.Tensor], node: OnnxNode, x: OnnxValue, axes: OnnxValue | None = None
) -> OnnxValue:
    axis_list = axes.to_list() if axes else node.attributes.get("axes")  # an input from opset 18
    if not axis_list and node.attributes.get("noop_with_empty_axes"):
        return x
    axis_list, keeps_axes = axis_list or range(x.rank), bool(node.attributes.get("keepdims", 1))
    x = x.prepare_for_axes(axis_list if keeps_axes else [0])
    return x.replace_data(function(x.data, [x.get_data_axis(a) for a in axis_list], keeps_axes))


def _apply_argmax(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    if node.attributes.get("select_last_index"):
        raise UnsupportedNodeError("select_last_index=1")
    axis = normalize_axis(node.attributes.get("axis", 0), x.rank) + 1
    indices = tf.argmax(x.to_tensor(), axis)
    keeps_axis = node.attributes.get("keepdims", 1)
    return OnnxValue.from_tensor(tf.expand_dims(indices, axis) if keeps_axis else indices)


def _apply_softmax(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    axis = normalize_axis(node.attributes.get("axis", -1 if node.opset >= 13 else 1), x.rank)
    if node.opset < 13:  # it normalizes over `axis` and all later axes together
        rows = reshape_examples(x.to_tensor(), [*x.shape[:axis], int(np.prod(x.shape[axis:]))])
        return OnnxValue.from_tensor(reshape_examples(tf.nn.softmax(rows), x.shape))
    if x.rank == 4 and axis == 1:  # over channels, as before the convolution of a DFL layer
        probabilities = tf.nn.softmax(promote_float(x.to_channels_last()))
        return OnnxValue.from_channels_last(probabilities, x.shape[0])
    return OnnxValue.from_tensor(tf.nn.softmax(x.to_tensor(), axis + 1))


def _apply_matmul(_: OnnxNode, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    if x.rank < 2 or not y.rank:
        raise UnsupportedNodeError("a first operand of rank below 2")
    if y.rank == 1:  # a weighted sum, as in the DFL layer of some exporters
        return OnnxValue.from_tensor(tf.reduce_sum(x.to_tensor() * y.to_tensor(x.rank), -1))
    rank = max(x.rank, y.rank)
    return OnnxValue.from_tensor(tf.matmul(x.to_tensor(rank), y.to_tensor(rank)))


def _apply_gemm(
    node: OnnxNode, x: OnnxValue, y: OnnxValue, bias: OnnxValue | None = None
) -> OnnxValue:
    transposes = [bool(node.attributes.get(key)) for key in ("transA", "transB")]
    result = node.attributes.get("alpha", 1.0) * tf.matmul(
        x.to_tensor(), y.to_tensor(), *transposes
    )
    if bias is not None:
        result += node.attributes.get("beta", 1.0) * bias.to_tensor(2)
    return OnnxValue.from_tensor(result)


def _apply_batch_normalization(node: OnnxNode, x: OnnxValue, *parameters: OnnxValue) -> OnnxValue:
    if node.attributes.get("training_mode"):
        raise UnsupportedNodeError("training_mode=1")
    gamma, beta, mean, variance = (
        reshape_examples(value.to_tensor(), value.shape + (1,) * (x.rank - 2))
        for value in parameters
    )
    scale = gamma * tf.math.rsqrt(variance + node.attributes.get("epsilon", 1e-5))
    coefficients = map(OnnxValue.from_tensor, (scale, beta - mean * scale))
    return _apply_elementwise(lambda t, factor, offset: t * factor + offset, x, *coefficients)


def _apply_layer_normalization(
    node: OnnxNode, x: OnnxValue, scale: OnnxValue, bias: OnnxValue | None = None
) -> OnnxValue:
    first_axis, tensor = normalize_axis(node.attributes.get("axis", -1), x.rank), x.to_tensor()
    mean, variance = tf.nn.moments(tensor, list(range(first_axis + 1, x.rank + 1)), keepdims=True)
    normalized = (tensor - mean) * tf.math.rsqrt(variance + node.attributes.get("epsilon", 1e-5))
    result = normalized * scale.to_tensor(x.rank)
    return OnnxValue.from_tensor(result + bias.to_tensor(x.rank) if bias else result)


_ELEMENTWISE_FNS: dict[str, Callable[..., tf.Tensor]] = {
    "Abs": tf.abs,
    "Add": tf.add,
    "And": tf.logical_and,
    "Ceil": tf.math.ceil,
    "Cos": tf.cos,
    "Div": _compute_quotient,
    "Equal": tf.equal,
    "Erf": tf.math.erf,
    "Exp": lambda x: tf.exp(promote_float(x)),
    "Floor": tf.floor,
    "Greater": tf.greater,
    "HardSwish": lambda x: x * _compute_hard_sigmoid(x, 1 / 6),
    "Less": tf.less,
    "Log": tf.math.log,
    "Max": lambda *tensors: reduce(tf.maximum, tensors),
    "Min": lambda *tensors: reduce(tf.minimum, tensors),
    "Mish": apply_mish,
    "Mul": tf.multiply,
    "Neg": tf.negative,
    "Not": tf.logical_not,
    "Or": tf.logical_or,
    "Pow": lambda x, y: tf.pow(x, tf.cast(y, x.dtype)),
    "PRelu": lambda x, slope: tf.where(x < 0, slope * x, x),
    "Reciprocal": tf.math.reciprocal,
    "Relu": tf.nn.relu,
    # In bfloat16, a score above 0.998 would round to 1 and lose its gradient.
    "Sigmoid": lambda x: tf.sigmoid(promote_float(x)),
    "Sin": tf.sin,
    "Softplus": tf.nn.softplus,
    "Sqrt": tf.sqrt,
    "Sub": tf.subtract,
    "Tanh": tf.tanh,
    "Where": tf.where,
}

MATH_OPERATORS: dict[str, Operator] = {
    **{name: _wrap_elementwise(function) for name, function in _ELEMENTWISE_FNS.items()},
    "ArgMax": _apply_argmax,
    "BatchNormalization": _apply_batch_normalization,
    "Cast": _apply_cast,
    "Clip": _apply_clip,
    "Gelu": _apply_gelu,
    "Gemm": _apply_gemm,
    "HardSigmoid": _apply_hard_sigmoid,
    "LayerNormalization": _apply_layer_normalization,
    "LeakyRelu": _apply_leaky_relu,
    "MatMul": _apply_matmul,
    "Mod": _apply_mod,
    "ReduceMax": partial(_apply_reduction, tf.reduce_max),
    "ReduceMean": partial(_apply_reduction, tf.reduce_mean),
    "ReduceMin": partial(_apply_reduction, tf.reduce_min),
    "ReduceSum": partial(_apply_reduction, tf.reduce_sum),
    "Softmax": _apply_softmax,
    SWISH: _apply_swish,
}
