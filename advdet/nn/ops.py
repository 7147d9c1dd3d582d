"""The operation of each node type. Feature maps are [batch, height, width, channels]."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from advdet.nn import winograd
from advdet.nn.graph import (
    Add,
    Channels,
    Concat,
    Conv,
    LogMean,
    MaxPool,
    Node,
    Relu,
    Reorg,
    Split,
    Upsample,
)
from advdet.runtime.distribute import count_intra_op_threads
from advdet.runtime.gradients import custom_gradient

LEAKY_SLOPE = 0.1
LOG_OFFSET = 0.1
STRIDED_BLOCK_SIZE = 256  # filters; four such convolutions take half the time of one with 1,024

type GradientFn = Callable[[tf.Tensor], Any]


class FoldedConvWeights(NamedTuple):
    """A convolution's weights, with any batch norm folded in."""

    kernel: tf.Tensor  # [size, size, inputs / groups, filters]
    bias: tf.Tensor  # [filters]
    adjoint: tf.Tensor  # the kernel whose convolution is this one's backward pass
    winograd_kernel: winograd.WinogradKernel | None = None  # set where it is faster
    kernel_blocks: tuple[tf.Tensor, ...] = ()  # `kernel`, split by filters where that is faster

    @staticmethod
    def from_kernel(kernel: tf.Tensor, bias: tf.Tensor) -> FoldedConvWeights:
        """Build the weights, deriving `adjoint` from `kernel`."""
        return FoldedConvWeights(
            kernel, bias, tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
        )


def prepare_frozen_weights(node: Conv, weights: FoldedConvWeights) -> FoldedConvWeights:
    """Replace a frozen kernel with the form that is fastest on a CPU."""
    if (node.size, node.groups) != (3, 1) or node.transposed or weights.kernel.dtype != tf.float32:
        return weights
    prepared = FoldedConvWeights(None, weights.bias, None)
    channel_count = weights.kernel.shape[2]
    if node.stride > 1:
        block_count, remainder = divmod(node.filters, STRIDED_BLOCK_SIZE)
        if block_count > 1 and not remainder:
            return prepared._replace(kernel_blocks=tuple(tf.split(weights.kernel, block_count, -1)))
    elif plan := winograd.select_plan(channel_count, node.filters, count_intra_op_threads()):
        return prepared._replace(winograd_kernel=winograd.WinogradKernel(weights.kernel, plan))
    return weights


def _pad_spatial(x: tf.Tensor, pad: int) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]])


def convolve(node: Conv, x: tf.Tensor, weights: FoldedConvWeights) -> tf.Tensor:
    """Compute the convolution without its bias and activation."""
    if weights.winograd_kernel is not None:
        return weights.winograd_kernel.convolve(x)
    if node.transposed:
        shape = tf.concat([tf.shape(x)[:3] * [1, node.stride, node.stride], [node.filters]], 0)
        upsampled = tf.nn.conv2d_transpose(x, weights.adjoint, shape, node.stride, "SAME")
        sides = (side and side * node.stride for side in x.shape[1:3])
        return tf.ensure_shape(upsampled, [None, *sides, node.filters])
    # At stride 2, TensorFlow's SAME would shift the result by a pixel.
    # oneDNN's kernels abort on explicit padding, or leave its gradients to slower ones.
    padding = "SAME"
    if node.stride > 1:
        x, padding = _pad_spatial(x, node.size // 2), "VALID"
    strides = [1, node.stride, node.stride, 1]
    if blocks := weights.kernel_blocks:
        return tf.concat([tf.nn.conv2d(x, block, strides, padding) for block in blocks], -1)
    if node.groups == 1 and node.stride == 1:
        return _convolve_dense(x, weights.kernel, weights.adjoint)
    if node.groups == x.shape[-1] > 1:
        kernel = tf.reshape(weights.kernel, [node.size, node.size, node.groups, -1])
        return tf.nn.depthwise_conv2d(x, kernel, strides, padding)
    groups = zip(
        tf.split(x, node.groups, -1), tf.split(weights.kernel, node.groups, -1), strict=True
    )
    return tf.concat(
        [tf.nn.conv2d(group_input, kernel, strides, padding) for group_input, kernel in groups], -1
    )


@custom_gradient
def _convolve_dense(
    x: tf.Tensor, kernel: tf.Tensor, adjoint: tf.Tensor
) -> tuple[tf.Tensor, GradientFn]:
    # TensorFlow's CPU kernel for the input gradient is up to four times as slow as a forward pass.
    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, None]:
        kernel_gradient = tf.compat.v1.nn.conv2d_backprop_filter(
            x, kernel.shape, upstream, [1, 1, 1, 1], "SAME"
        )
        return tf.nn.conv2d(upstream, adjoint, 1, "SAME"), kernel_gradient, None

    return tf.nn.conv2d(x, kernel, 1, "SAME"), compute_gradients


@custom_gradient
def _apply_leaky_relu(x: tf.Tensor) -> tuple[tf.Tensor, GradientFn]:
    # The gradient reads the output's sign, which frees the input for fusing and reuse.
    y = tf.nn.leaky_relu(x, LEAKY_SLOPE)
    return y, lambda upstream: tf.raw_ops.LeakyReluGrad(
        gradients=upstream, features=y, alpha=LEAKY_SLOPE
    )


@custom_gradient
def apply_mish(x: tf.Tensor) -> tuple[tf.Tensor, GradientFn]:
    """Compute x t, with t = tanh(softplus x) = 1 - 2 / ((e^x + 1)² + 1); 1 on overflow."""
    t = 1.0 - 2.0 / (tf.math.squared_difference(tf.exp(x), -1.0) + 1.0)
    # t' = sigmoid(x) (1 - t²), in a third of the passes that automatic differentiation makes.
    return x * t, lambda upstream: upstream * (t + tf.raw_ops.TanhGrad(y=t, dy=x * tf.sigmoid(x)))


@custom_gradient
def apply_swish(x: tf.Tensor) -> tuple[tf.Tensor, GradientFn]:
    """Compute x s, with s = sigmoid(x)."""
    s = tf.sigmoid(x)
    # (x s)' = s + x s (1 - s): one pass fewer than automatic differentiation.
    return x * s, lambda upstream: upstream * (s + tf.raw_ops.SigmoidGrad(y=s, dy=x))


_ACTIVATION_FNS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "linear": lambda x: x,
    "leaky": _apply_leaky_relu,
    "relu": tf.nn.relu,
    "mish": apply_mish,
    "logistic": tf.sigmoid,
    "abs": tf.abs,
    "swish": apply_swish,
}


def apply_activation(node: Conv, x: tf.Tensor) -> tf.Tensor:
    """Apply `node.activation`."""
    return _ACTIVATION_FNS[node.activation](x)


def compute_preactivation(node: Conv, x: tf.Tensor, weights: FoldedConvWeights) -> tf.Tensor:
    """Compute the convolution and add its bias."""
    return tf.nn.bias_add(convolve(node, x, weights), weights.bias)


def keep_gradient_only(x: tf.Tensor) -> tf.Tensor:
    """Return zeros that have the gradient of `x`."""
    return x - tf.stop_gradient(x)


def tile_to_rgb(mask: tf.Tensor) -> tf.Tensor:
    """Tile a mask [B, H, W, 1] to [B, H, W, 3]."""
    return tf.tile(mask, [1, 1, 1, 3])  # once: broadcasts are slow on a CPU


def upsample_nearest(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Upsample by block copies, which is faster than `tf.image.resize`, forward and backward."""
    batch_size, height, width, _ = tf.unstack(tf.shape(x), 4)
    rows = tf.reshape(tf.concat([x] * factor, -1), [batch_size, height, -1])
    shape = [batch_size, height * factor, width * factor, x.shape[-1]]
    return tf.reshape(tf.concat([rows] * factor, -1), shape)


def _apply_reorg(x: tf.Tensor, stride: int) -> tf.Tensor:
    """Permute as Darknet does, which reads the CHW buffer as [C / stride², H stride, W stride]."""
    height, width = (x.shape[axis] or tf.shape(x)[axis] for axis in (1, 2))
    channels = x.shape[-1]
    blocks = tf.reshape(
        tf.transpose(x, [0, 3, 1, 2]), [-1, channels // stride**2 * height, stride, width, stride]
    )
    planes = tf.reshape(
        tf.transpose(blocks, [0, 2, 4, 1, 3]),
        [-1, channels * stride**2, height // stride, width // stride],
    )
    return tf.transpose(planes, [0, 2, 3, 1])


def _compute_sliding_maximum(x: tf.Tensor, size: int) -> tf.Tensor:
    """Max-pool at stride 1. In a graph, `tf.nn.max_pool2d` has wrong second derivatives."""
    pad = [(size - 1) // 2, size // 2]
    padded = tf.pad(x, [[0, 0], pad, pad, [0, 0]], constant_values=x.dtype.min)
    height, width = x.shape[1:3]
    rows = tf.reduce_max([padded[:, i : i + height] for i in range(size)], 0)
    return tf.reduce_max([rows[:, :, i : i + width] for i in range(size)], 0)


def apply_weightless_node(
    node: Node, inputs: Sequence[tf.Tensor], second_order: bool = False
) -> tf.Tensor:
    """Compute a node that has no weights. With `second_order`, it is twice differentiable."""
    x = inputs[0]
    match node:
        case Add():
            return tf.add_n(inputs)
        case Relu():
            return tf.nn.relu(x)
        case Concat():
            return tf.concat(inputs, -1)
        case Split():
            return tf.split(x, node.groups, -1)[node.index]
        case Channels():
            return tf.split(x, [node.first, node.end - node.first, -1], -1)[1]
        case MaxPool(centred=True):
            return tf.nn.max_pool2d(
                _pad_spatial(x, node.size // 2), node.size, node.stride, "VALID"
            )
        case MaxPool(stride=1) if second_order:
            return _compute_sliding_maximum(x, node.size)
        case MaxPool():
            return tf.nn.max_pool2d(x, node.size, node.stride, "SAME")
        case LogMean():
            return tf.math.log(LOG_OFFSET + tf.nn.avg_pool2d(x, 2, 2, "VALID"))
        case Reorg():
            return _apply_reorg(x, node.stride)
        case Upsample():
            return upsample_nearest(x, node.factor)
    raise TypeError(f"{node} has no weightless operation")
