"""The Keras model of a layer graph."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import keras
import numpy as np
import tensorflow as tf

from advdet.nn import ops, whitening
from advdet.nn.graph import Channels, Conv, LayerGraph
from advdet.runtime.compilation import get_trace_options
from advdet.runtime.device_weights import DeviceCache

BATCH_NORM_EPSILON = 1e-5  # Darknet's; Keras's default of 1e-3 changes the outputs
BATCH_NORM_MOMENTUM = 0.95

# [B, H, W, C], or its consecutive groups of channels. A branch that reads one group alone gets it
# without a copy, and has no backward pass unless that group needs a gradient.
type NetworkInput = tf.Tensor | tuple[tf.Tensor, ...]


def get_compute_dtype() -> tf.DType:
    """Return the dtype that networks compute in. Their outputs are always float32."""
    return get_trace_options().compute_dtype


class ConvBlock(keras.layers.Layer):
    """The variables of one convolution. With batch norm, `bias` is its beta."""

    def __init__(self, node: Conv, kernel: np.ndarray, name: str) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self.node = node
        self.kernel = self.add_weight(kernel.shape, lambda *_, **__: kernel, name="kernel")
        shape = (node.filters,)
        self.bias = self.add_weight(shape, "zeros", name="bias")
        if node.batch_norm:
            self.gamma = self.add_weight(shape, "ones", name="gamma")
            self.mean = self.add_weight(shape, "zeros", name="mean", trainable=False)
            self.variance = self.add_weight(shape, "ones", name="variance", trainable=False)
        self.built = True

    def fold(self) -> ops.FoldedConvWeights:
        """Fold inference-mode batch norm and whitening into the kernel and the bias."""
        kernel, bias = tf.convert_to_tensor(self.kernel), tf.convert_to_tensor(self.bias)
        if self.node.whitened:
            flat_kernel = tf.matmul(whitening.BASIS, tf.reshape(kernel, [27, -1]))
            kernel = tf.reshape(flat_kernel, kernel.shape)
            bias = bias - 0.5 * tf.reduce_sum(flat_kernel, 0)
        if self.node.batch_norm:
            scale = self.gamma * tf.math.rsqrt(self.variance + BATCH_NORM_EPSILON)
            kernel, bias = kernel * scale, bias - self.mean * scale
        return ops.FoldedConvWeights.from_kernel(
            tf.cast(kernel, get_compute_dtype()), tf.cast(bias, get_compute_dtype())
        )

    def apply_with_batch_statistics(self, x: tf.Tensor) -> tf.Tensor:
        """Compute the preactivation with training-mode batch norm, updating its moving averages."""
        if not self.node.batch_norm:
            return ops.compute_preactivation(self.node, x, self.fold())
        weights = ops.FoldedConvWeights.from_kernel(tf.cast(self.kernel, x.dtype), self.bias)
        normalized, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            ops.convolve(self.node, x, weights), self.gamma, self.bias, epsilon=BATCH_NORM_EPSILON
        )
        for moving_average, batch_value in (self.mean, mean), (self.variance, variance):
            moving_average.assign(
                moving_average + (1 - BATCH_NORM_MOMENTUM) * (batch_value - moving_average)
            )
        return normalized


class GraphModel(keras.Model):
    """Maps images [B, H, W, C] to the list of the graph's outputs. `seed` seeds the kernels."""

    def __init__(self, graph: LayerGraph, seed: int = 0) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.graph = graph
        rng = np.random.default_rng(seed)
        self.blocks = [
            ConvBlock(node, _sample_he_normal(graph.get_kernel_shape(index), rng), f"conv_{index}")
            for index, node in graph.convs.items()
        ]
        self._cache = DeviceCache[dict[int, ops.FoldedConvWeights]]()
        self.built = True

    def get_block(self, index: int) -> ConvBlock:
        """Return the variables of the convolution at node `index`."""
        return self.blocks[list(self.graph.convs).index(index)]

    def freeze(self) -> GraphModel:
        """Mark the weights as final, so that they are folded once instead of at every call."""
        self.trainable = False
        self._cache.clear()
        return self

    def get_folded_weights(self) -> dict[int, ops.FoldedConvWeights]:
        """Return every convolution's folded weights, by node index."""

        def fold_weights() -> dict[int, ops.FoldedConvWeights]:
            return {i: block.fold() for i, block in zip(self.graph.convs, self.blocks, strict=True)}

        def fold_frozen_weights() -> dict[int, ops.FoldedConvWeights]:
            if get_trace_options().on_accelerator:
                return fold_weights()
            return {
                i: ops.prepare_frozen_weights(self.graph.convs[i], f)
                for i, f in fold_weights().items()
            }

        if not get_trace_options().embed_weights:
            return (
                fold_weights()
                if self.trainable
                else self._cache.get_or_compute(fold_frozen_weights)
            )
        with tf.init_scope():
            arrays_by_node = {
                i: (f.kernel.numpy(), f.bias.numpy()) for i, f in fold_weights().items()
            }
        return {
            i: ops.FoldedConvWeights.from_kernel(*map(tf.constant, arrays))
            for i, arrays in arrays_by_node.items()
        }

    def call(self, images: NetworkInput, training: bool = False) -> list[tf.Tensor]:
        if training:
            maps = compute_feature_maps(
                self.graph, images, lambda i, x: self.get_block(i).apply_with_batch_statistics(x)
            )
        else:
            maps = compute_folded_feature_maps(self.graph, images, self.get_folded_weights())
        return gather_outputs(maps, self.graph.outputs)

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights."""
        return compute_array_fingerprint(
            v for block in self.blocks for v in sorted(block.weights, key=lambda v: v.name)
        )


def compute_array_fingerprint(weights: Iterable[keras.Variable | np.ndarray]) -> str:
    """Return the first 16 hex digits of the SHA-256 of the arrays' bytes, in order."""
    digest = hashlib.sha256()
    for array in weights:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]


def compute_feature_maps(
    graph: LayerGraph,
    images: NetworkInput,
    preactivation_fn: Callable[[int, tf.Tensor], tf.Tensor],
    second_order: bool = False,
) -> list[tf.Tensor]:
    """Compute every node's output, in the compute dtype.

    Args:
        graph: The network's structure.
        images: [B, H, W, C], or its groups of channels.
        preactivation_fn: Maps a convolution's node index and input to its preactivation.
        second_order: Use only operations with correct second derivatives.
    """
    groups = [tf.cast(group, get_compute_dtype()) for group in tf.nest.flatten(images)]
    maps, channel_groups = groups, {}
    if len(groups) > 1:
        bounds = pairwise(accumulate((group.shape[-1] for group in groups), initial=0))
        channel_groups = {Channels((0,), *b): g for b, g in zip(bounds, groups, strict=True)}
        maps = [tf.concat(groups, -1)]
    for index, node in enumerate(graph.nodes[1:], 1):
        inputs = [maps[source] for source in node.sources]
        if isinstance(node, Conv):
            maps.append(ops.apply_activation(node, preactivation_fn(index, inputs[0])))
        elif node in channel_groups:
            maps.append(channel_groups[node])
        else:
            maps.append(ops.apply_weightless_node(node, inputs, second_order))
    return maps


def compute_folded_feature_maps(
    graph: LayerGraph,
    images: NetworkInput,
    folded_weights: dict[int, ops.FoldedConvWeights],
    second_order: bool = False,
) -> list[tf.Tensor]:
    """Run `compute_feature_maps` in inference mode, with `folded_weights` by node index."""
    return compute_feature_maps(
        graph,
        images,
        lambda i, x: ops.compute_preactivation(graph.convs[i], x, folded_weights[i]),
        second_order,
    )


def gather_outputs(maps: Sequence[tf.Tensor], outputs: Sequence[int]) -> list[tf.Tensor]:
    """Return the feature maps at the node indices `outputs`, as float32."""
    return [tf.cast(maps[index], tf.float32) for index in outputs]


def _sample_he_normal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / np.prod(shape[:-1])))
