"""Patch-local evaluation of a layer graph.

Between PGD steps only the patch changes. So the clean feature maps are computed once, and each step
recomputes only the window that the patch affects. The result is exact: convolution is linear, so
the contribution of the cells outside a window is a constant, which replaces the bias.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Protocol

import tensorflow as tf

from advdet.nn import ops
from advdet.nn.graph import Conv, LayerGraph, MaxPool, Node, Reorg, get_node_stride
from advdet.nn.graph_model import compute_feature_maps, gather_outputs, get_compute_dtype
from advdet.nn.windows import Window, WindowedTensor, WindowScatter, crop_window

MAX_WINDOW_FRACTION = 0.6  # of a feature map; above it, a window's copies cost more than they save

# Maps the window values of all earlier nodes to those of one node.
type _NodeFn = Callable[[Sequence[tf.Tensor]], tf.Tensor]


class FoldedNetwork(Protocol):
    """A layer graph with weights, such as a `GraphModel`."""

    @property
    def graph(self) -> LayerGraph: ...

    def get_folded_weights(self) -> dict[int, ops.FoldedConvWeights]: ...


class LocalInferenceModel:
    """A network as a function of the values in one window of its input.

    Build it outside the attack loop and call it inside.

    Args:
        network: Runs in inference mode.
        windowed_input: The clean input [B, H, W, C]. Without a window, all of it is recomputed.
        outputs: The node indices to return. Defaults to the graph's outputs.
    """

    def __init__(
        self,
        network: FoldedNetwork,
        windowed_input: WindowedTensor,
        outputs: Sequence[int] | None = None,
    ) -> None:
        self._graph = graph = network.graph
        self._outputs = graph.outputs if outputs is None else outputs
        self.folded_weights = network.get_folded_weights()
        self._clean_convolutions: dict[int, tf.Tensor] = {}
        clean_maps = compute_feature_maps(
            graph, windowed_input.base, self._compute_clean_preactivation
        )
        input_windows, output_windows = _plan_windows(graph, windowed_input.window)
        windowed_maps = [
            WindowedTensor(*pair) for pair in zip(clean_maps, output_windows, strict=True)
        ]
        self._node_fns = [
            self._build_node_fn(index, windowed_maps, input_windows[index])
            for index in range(1, len(graph.nodes))
        ]
        clean_outputs = gather_outputs(clean_maps, self._outputs)
        self.windowed_outputs = [
            WindowedTensor(output, output_windows[index])
            for output, index in zip(clean_outputs, self._outputs, strict=True)
        ]

    def __call__(self, window_values: tf.Tensor) -> list[tf.Tensor]:
        """Map the input window's values to each output's, in its `windowed_outputs` window."""
        maps = [tf.cast(window_values, get_compute_dtype())]
        for node_fn in self._node_fns:
            maps.append(node_fn(maps))
        return gather_outputs(maps, self._outputs)

    def _compute_clean_preactivation(self, index: int, x: tf.Tensor) -> tf.Tensor:
        # Saved before the bias: oneDNN's graph optimizer fails on a bias with two consumers.
        weights = self.folded_weights[index]
        self._clean_convolutions[index] = ops.convolve(self._graph.convs[index], x, weights)
        return tf.nn.bias_add(self._clean_convolutions[index], weights.bias)

    def _build_node_fn(
        self, index: int, windowed_maps: list[WindowedTensor], input_window: Window | None
    ) -> _NodeFn:
        node, output_window = self._graph.nodes[index], windowed_maps[index].window
        clean_input = windowed_maps[node.sources[0]].base
        scatters = [(i, WindowScatter(windowed_maps[i], input_window)) for i in node.sources]

        def gather_inputs(maps: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return [scatter(maps[source]) for source, scatter in scatters]

        if isinstance(node, MaxPool) and node.centred and input_window is not None:
            # As for a convolution, but the cells outside contribute a maximum instead of a sum.
            masked_input = WindowScatter(WindowedTensor(clean_input, input_window), None)(
                tf.zeros_like(crop_window(clean_input, input_window))
            )
            outside_max = crop_window(
                ops.apply_weightless_node(node, [masked_input]), output_window
            )
            return lambda maps: tf.maximum(
                ops.apply_weightless_node(node, gather_inputs(maps)), outside_max
            )
        if not isinstance(node, Conv):
            return lambda maps: ops.apply_weightless_node(node, gather_inputs(maps))
        weights = self.folded_weights[index]
        if input_window is None or node.size == 1:
            return lambda maps: ops.apply_activation(
                node, ops.compute_preactivation(node, gather_inputs(maps)[0], weights)
            )
        inside_sum = ops.convolve(node, crop_window(clean_input, input_window), weights)
        outside_sum = (
            crop_window(self._clean_convolutions[index], output_window) - inside_sum + weights.bias
        )
        return lambda maps: ops.apply_activation(
            node, _add_constant(ops.convolve(node, gather_inputs(maps)[0], weights), outside_sum)
        )


def _add_constant(x: tf.Tensor, constant: tf.Tensor) -> tf.Tensor:
    return tf.add_n([x, constant])  # unlike `+`, its gradient needs no shapes at run time


def _plan_windows(
    graph: LayerGraph, root_window: Window | None
) -> tuple[list[Window | None], list[Window | None]]:
    """Return each node's input window and each node's output window."""
    input_windows, output_windows = [root_window], [root_window]
    for node in graph.nodes[1:]:
        source_windows = [output_windows[source] for source in node.sources]
        input_window, output_window = _compute_node_windows(node, source_windows)
        input_windows.append(input_window)
        output_windows.append(output_window)
    # Enlarge a window before a 1 x 1 convolution that expands the channels: there is less to copy.
    consumer_counts = Counter([*graph.outputs, *(i for node in graph.nodes for i in node.sources)])
    for index, conv in graph.convs.items():
        source = conv.sources[0]
        producer = graph.convs.get(source)
        if producer is None or consumer_counts[source] > 1 or conv.size == 1:
            continue
        expands_channels = producer.filters > graph.channels[producer.sources[0]]
        if producer.size == producer.stride == 1 and expands_channels:
            input_windows[source] = output_windows[source] = input_windows[index]
    return input_windows, output_windows


def _compute_node_windows(
    node: Node, source_windows: list[Window | None]
) -> tuple[Window | None, Window | None]:
    windows = [window for window in source_windows if window is not None]
    is_centered_pool = isinstance(node, MaxPool) and node.centred
    # Darknet's overlapping pools and its reorg have large receptive fields, so locality ends there.
    is_overlapping_pool = (
        isinstance(node, MaxPool) and node.size != node.stride and not is_centered_pool
    )
    if len(windows) < len(source_windows) or is_overlapping_pool or isinstance(node, Reorg):
        return None, None
    input_window = reduce(Window.merge, windows)
    stride = get_node_stride(node)
    radius = getattr(node, "size", 0) // 2 if isinstance(node, Conv) or is_centered_pool else 0
    if radius == 0 and stride <= 1:
        return input_window, input_window.scale(stride.denominator)
    output_window = input_window.compute_affected_window(radius, stride.numerator)
    if output_window.expected_area_fraction > MAX_WINDOW_FRACTION:
        return None, None
    return output_window.scale(stride.numerator), output_window
