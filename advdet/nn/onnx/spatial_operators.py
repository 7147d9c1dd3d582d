"""ONNX's convolution, pooling and resizing of 2-D feature maps, computed channels-last."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.nn import ops
from advdet.nn.graph import Conv, MaxPool
from advdet.nn.onnx.graph import OnnxNode
from advdet.nn.onnx.values import (
    OnnxValue,
    Operator,
    UnsupportedNodeError,
    check_element_count,
)
from advdet.runtime.gradients import custom_gradient

_NEAREST_ROUNDING_FNS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class SlidingWindow(NamedTuple):
    """The geometry of a convolution or a pooling, for rows and columns."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # before and after

    @staticmethod
    def from_node(node: OnnxNode, shape: Sequence[int], size: Sequence[int]) -> SlidingWindow:
        """Read the attributes of `node`, whose input has the ONNX `shape`."""
        _check_feature_map(shape)
        strides, dilations = (node.attributes.get(key, (1, 1)) for key in ("strides", "dilations"))
        pads = node.attributes.get("pads", (0, 0, 0, 0))
        padding = [(pads[0], pads[2]), (pads[1], pads[3])]
        if (mode := node.attributes.get("auto_pad", "NOTSET")).startswith("SAME"):
            for axis, side in enumerate(shape[2:]):
                span = (size[axis] - 1) * dilations[axis] + 1
                total = max((side - 1) // strides[axis] * strides[axis] + span - side, 0)
                before = total // 2 if mode == "SAME_UPPER" else total - total // 2
                padding[axis] = before, total - before
        return SlidingWindow(tuple(size), tuple(strides), tuple(dilations), tuple(padding))

    @property
    def is_centered(self) -> bool:
        """Whether it is an odd, undilated square with `size // 2` cells of padding on each side."""
        radius = self.size[0] // 2
        return (
            self.size == (2 * radius + 1,) * 2
            and self.padding == ((radius, radius),) * 2
            and self.dilations == (1, 1)
            and self.strides[0] == self.strides[1]
        )

    def pad(self, x: tf.Tensor, value: float = 0) -> tf.Tensor:
        if not np.any(self.padding):
            return x
        check_element_count(np.add(x.shape[1:3], np.sum(self.padding, 1)).tolist())
        return tf.pad(x, [(0, 0), *self.padding, (0, 0)], constant_values=value)


def _check_feature_map(shape: Sequence[int]) -> None:
    if len(shape) != 4:
        raise UnsupportedNodeError(f"an input of rank {len(shape)} instead of 4")


def build_conv_weights(
    kernel: OnnxValue, bias: OnnxValue | None, dtype: tf.DType
) -> ops.FoldedConvWeights:
    """Convert ONNX's kernel [filters, inputs / groups, h, w] and optional bias [filters]."""
    _check_feature_map(kernel.shape)
    kernel_tensor = tf.transpose(tf.reshape(kernel.to_tensor(), kernel.shape), [2, 3, 1, 0])
    bias_tensor = tf.reshape(bias.to_tensor(), bias.shape) if bias else tf.zeros(kernel.shape[0])
    return ops.FoldedConvWeights.from_kernel(
        tf.cast(kernel_tensor, dtype), tf.cast(bias_tensor, dtype)
    )


def apply_conv_weights(node: OnnxNode, x: OnnxValue, weights: ops.FoldedConvWeights) -> OnnxValue:
    """Compute a `Conv` node in the dtype of `weights`, which are from `build_conv_weights`."""
    *size, group_channels, filters = weights.kernel.shape
    window, groups = SlidingWindow.from_node(node, x.shape, size), node.attributes.get("group", 1)
    if x.shape[1] != groups * group_channels:
        raise ValueError("The channel counts of the input and the kernel differ.")
    inputs = tf.cast(x.to_channels_last(), weights.kernel.dtype)
    if window.is_centered and window.strides == (1, 1) and groups == x.shape[1] == filters > 1:
        kernel = tf.reshape(weights.kernel, [*size, filters, 1])
        outputs = _convolve_depthwise(inputs, kernel, weights.adjoint)
    elif window.is_centered:
        layer = Conv((), filters, size[0], window.strides[0], groups)
        outputs = ops.convolve(layer, inputs, weights)
    else:
        pairs = zip(
            tf.split(window.pad(inputs), groups, -1),
            tf.split(weights.kernel, groups, -1),
            strict=True,
        )
        settings = {"strides": window.strides, "padding": "VALID", "dilations": window.dilations}
        outputs = tf.concat([tf.nn.conv2d(*pair, **settings) for pair in pairs], -1)
    return OnnxValue.from_channels_last(tf.nn.bias_add(outputs, weights.bias), x.shape[0])


@custom_gradient
def _convolve_depthwise(
    x: tf.Tensor, kernel: tf.Tensor, adjoint: tf.Tensor
) -> tuple[tf.Tensor, ops.GradientFn]:
    # As for a dense convolution, a forward pass is faster than the kernel for the input gradient.
    strides = [1, 1, 1, 1]

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, None]:
        kernel_gradient = tf.nn.depthwise_conv2d_backprop_filter(
            x, kernel.shape, upstream, strides, "SAME"
        )
        return tf.nn.depthwise_conv2d(upstream, adjoint, strides, "SAME"), kernel_gradient, None

    return tf.nn.depthwise_conv2d(x, kernel, strides, "SAME"), compute_gradients


def _apply_conv(
    node: OnnxNode, x: OnnxValue, kernel: OnnxValue, bias: OnnxValue | None = None
) -> OnnxValue:
    return apply_conv_weights(node, x, build_conv_weights(kernel, bias, tf.float32))


def _apply_conv_transpose(
    node: OnnxNode, x: OnnxValue, kernel: OnnxValue, bias: OnnxValue | None = None
) -> OnnxValue:
    defaults = {"group": 1, "dilations": [1, 1], "output_padding": [0, 0], "auto_pad": "NOTSET"}
    for key, default in (defaults | {"output_shape": None}).items():
        if node.attributes.get(key, default) != default:
            raise UnsupportedNodeError(f"{key}={node.attributes[key]}")
    window = SlidingWindow.from_node(node, x.shape, kernel.shape[2:])
    inputs = tf.cast(x.to_channels_last(), tf.float32)
    height, width = (np.subtract(x.shape[2:], 1) * window.strides + window.size).tolist()
    shape = [height, width, kernel.shape[1]]
    filters = build_conv_weights(kernel, None, tf.float32).kernel
    outputs = tf.nn.conv2d_transpose(
        inputs, filters, [tf.shape(inputs)[0], *shape], window.strides, "VALID"
    )
    (top, bottom), (left, right) = window.padding
    outputs = tf.ensure_shape(outputs, [None, *shape])[
        :, top : height - bottom, left : width - right
    ]
    if bias is not None:
        outputs += bias.to_tensor()
    return OnnxValue.from_channels_last(outputs, x.shape[0])


def _build_pooling_windows(node: OnnxNode, x: OnnxValue) -> tuple[SlidingWindow, SlidingWindow]:
    """Return the node's window, and one with only the further padding that `ceil_mode` implies."""
    window = SlidingWindow.from_node(node, x.shape, node.attributes["kernel_shape"])
    if window.dilations != (1, 1) or any(node.outputs[1:]):
        raise UnsupportedNodeError("dilations or an output of indices")
    overhangs = []
    for side, size, stride, (before, after) in zip(
        x.shape[2:], window.size, window.strides, window.padding, strict=True
    ):
        overhang = -(side + before + after - size) % stride
        starts_in_padding = after + overhang >= size
        overhangs.append(0 if starts_in_padding else overhang * node.attributes.get("ceil_mode", 0))
    return window, window._replace(padding=tuple((0, overhang) for overhang in overhangs))


def apply_max_pool(node: OnnxNode, x: OnnxValue, *, second_order: bool = False) -> OnnxValue:
    """Compute a `MaxPool` node. With `second_order`, it is twice differentiable."""
    (window, overhang), inputs = _build_pooling_windows(node, x), x.to_channels_last()
    if window.is_centered and window.strides == (1, 1):
        # A chain of 3 x 3 windows has the same maximum, in a third of the comparisons for SPP's 13.
        outputs = inputs
        for _ in range(min(window.size[0] // 2, max(x.shape[2:]))):
            outputs = ops.apply_weightless_node(MaxPool((), 3, 1), [outputs], second_order)
    else:
        padded = overhang.pad(window.pad(inputs, inputs.dtype.min), inputs.dtype.min)
        outputs = tf.nn.max_pool2d(padded, window.size, window.strides, "VALID")
    return OnnxValue.from_channels_last(outputs, x.shape[0])


def _apply_average_pool(node: OnnxNode, x: OnnxValue) -> OnnxValue:
    (window, overhang), inputs = _build_pooling_windows(node, x), x.to_channels_last()
    ones = tf.ones([1, *x.shape[2:], 1], inputs.dtype)
    is_counted = window.pad(ones, node.attributes.get("count_include_pad", 0))
    means, counted_fractions = (
        tf.nn.avg_pool2d(overhang.pad(tensor), window.size, window.strides, "VALID")
        for tensor in (window.pad(inputs), is_counted)
    )
    return OnnxValue.from_channels_last(means / counted_fractions, x.shape[0])


def _apply_global_average_pool(_: OnnxNode, x: OnnxValue) -> OnnxValue:
    _check_feature_map(x.shape)
    means = tf.reduce_mean(x.to_channels_last(), [1, 2], keepdims=True)
    return OnnxValue.from_channels_last(means, x.shape[0])


def _compute_source_coordinates(mode: str, side: int, new_side: int, scale: float) -> np.ndarray:
    """Return the input coordinate of each of `new_side` output cells."""
    indices = np.arange(new_side, dtype=np.float32)
    match mode:
        case "asymmetric":
            return indices / scale
        case "align_corners":
            return indices * (side - 1) / max(new_side - 1, 1)
        case "pytorch_half_pixel" if new_side == 1:
            return indices
        case "half_pixel" | "pytorch_half_pixel":
            return (indices + 0.5) / scale - 0.5
    raise UnsupportedNodeError(f"coordinate_transformation_mode={mode!r}")


def _apply_resize(node: OnnxNode, x: OnnxValue, *parameters: OnnxValue | None) -> OnnxValue:
    _check_feature_map(x.shape)
    attributes = dict(node.attributes)
    if node.opset < 11:  # the only parameter is `scales`
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        parameters = (None, *parameters)
    for key, supported in (
        ("mode", ("nearest", "linear")),
        ("antialias", (0,)),
        ("keep_aspect_ratio_policy", ("stretch",)),
        ("axes", ([0, 1, 2, 3],)),
    ):
        if attributes.setdefault(key, supported[0]) not in supported:
            raise UnsupportedNodeError(f"{key}={attributes[key]!r}")
    scales, sizes = (value.to_list() if value else [] for value in (*parameters, None)[1:3])
    sizes = sizes or [int(side * scale) for side, scale in zip(x.shape, scales, strict=True)]
    scales = scales or np.divide(sizes, x.shape).tolist()
    if tuple(sizes[:2]) != x.shape[:2]:
        raise UnsupportedNodeError("a scale along the batch or channel axis")
    check_element_count(sizes)
    mode = attributes.get("coordinate_transformation_mode", "half_pixel")
    coordinates = [
        np.clip(_compute_source_coordinates(mode, side, new_side, scale), 0, side - 1)
        for side, new_side, scale in zip(x.shape[2:], sizes[2:], scales[2:], strict=True)
    ]
    if attributes["mode"] == "linear":
        outputs = _interpolate_linear(x.to_channels_last(), coordinates)
    else:
        round_fn = _NEAREST_ROUNDING_FNS[attributes.get("nearest_mode", "round_prefer_floor")]
        rows, columns = (round_fn(values).astype(np.int32) for values in coordinates)
        outputs = _gather_cells(x.to_channels_last(), rows, columns)
    outputs = tf.ensure_shape(outputs, [None, *sizes[2:], sizes[1]])
    return OnnxValue.from_channels_last(outputs, x.shape[0])


def _gather_cells(x: tf.Tensor, rows: np.ndarray, columns: np.ndarray) -> tf.Tensor:
    factor = len(rows) // x.shape[1]
    if 0 < factor <= 8 and all(
        np.array_equal(indices, np.arange(side).repeat(factor))
        for indices, side in zip((rows, columns), x.shape[1:3], strict=True)
    ):
        return ops.upsample_nearest(x, factor)
    return tf.gather(tf.gather(x, rows, axis=1), columns, axis=2)


def _interpolate_linear(x: tf.Tensor, coordinates: Sequence[np.ndarray]) -> tf.Tensor:
    for axis, values in enumerate(coordinates, 1):
        low, high = (
            tf.gather(x, f(values).astype(np.int32), axis=axis) for f in (np.floor, np.ceil)
        )
        fractions = (values % 1).reshape([-1] + [1] * (3 - axis))
        x = low + tf.cast(fractions, x.dtype) * (high - low)
    return x


SPATIAL_OPERATORS: dict[str, Operator] = {
    "AveragePool": _apply_average_pool,
    "Conv": _apply_conv,
    "ConvTranspose": _apply_conv_transpose,
    "GlobalAveragePool": _apply_global_average_pool,
    "MaxPool": apply_max_pool,
    "Resize": _apply_resize,
    "Upsample": _apply_resize,
}
