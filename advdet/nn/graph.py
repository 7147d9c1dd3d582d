"""The layer graph: what a Darknet cfg parses to and what the project's builders return.

A node refers to its inputs by their indices in `LayerGraph.nodes`. Node 0 is the network's input.
The names of node classes and of their fields are stored in weights files.
"""

import math
from dataclasses import asdict, dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

ACTIVATIONS = ("linear", "leaky", "relu", "mish", "logistic", "abs", "swish")


@dataclass(frozen=True)
class Node:
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Input(Node):
    channels: int


@dataclass(frozen=True)
class Conv(Node):
    """Convolution with `size // 2` zeros on every side, then batch norm, then the activation."""

    filters: int
    size: int
    stride: int = 1
    groups: int = 1
    batch_norm: bool = True
    activation: str = "leaky"
    whitened: bool = False  # the kernel is in `whitening.BASIS`, and centered on mid-gray
    transposed: bool = False  # upsamples by `stride`


@dataclass(frozen=True)
class MaxPool(Node):
    size: int
    stride: int
    centred: bool = False  # symmetric zero padding, as in PyTorch; for nonnegative inputs


@dataclass(frozen=True)
class LogMean(Node):
    """The logarithm of each 2 x 2 block's mean, for nonnegative inputs."""


@dataclass(frozen=True)
class Upsample(Node):
    """Nearest-neighbor upsampling."""

    factor: int = 2


@dataclass(frozen=True)
class Reorg(Node):
    """YOLOv2's reordering of [H, W, C] to [H / stride, W / stride, C stride²].

    It is not space-to-depth: an output cell receives values from distant rows and columns.
    """

    stride: int


@dataclass(frozen=True)
class Add(Node):
    """The elementwise sum of the inputs."""


@dataclass(frozen=True)
class Relu(Node):
    """The elementwise max(x, 0)."""


@dataclass(frozen=True)
class Concat(Node):
    """Concatenation along the channel axis."""


@dataclass(frozen=True)
class Split(Node):
    """Block `index` of `groups` equal blocks of channels."""

    groups: int
    index: int


@dataclass(frozen=True)
class Channels(Node):
    """The channel slice `first:end`."""

    first: int
    end: int


_NODE_TYPES_BY_NAME = {cls.__name__: cls for cls in Node.__subclasses__()}


def get_node_stride(node: Node) -> Fraction:
    """Return the number of input cells per output cell, along each axis."""
    if isinstance(node, Conv) and node.transposed:
        return Fraction(1, node.stride)
    if isinstance(node, Conv | MaxPool | Reorg):
        return Fraction(node.stride)
    if isinstance(node, LogMean):
        return Fraction(2)
    if isinstance(node, Upsample):
        return Fraction(1, node.factor)
    return Fraction(1)


class GraphBuilder:
    """Builds a `LayerGraph` node by node, tracking channel counts and strides."""

    def __init__(self, channels: int = 3) -> None:
        self.nodes: list[Node] = [Input((), channels)]
        self.channels = [channels]
        self.strides = [Fraction(1)]  # input pixels per cell

    def add(self, node: Node) -> int:
        """Append `node` and return its index.

        Raises:
            ValueError: The node is invalid or incompatible with its inputs.
        """
        if not node.sources or not all(0 <= source < len(self.nodes) for source in node.sources):
            raise ValueError("it reads a layer that does not come before it")
        strides = {self.strides[source] for source in node.sources}
        if len(strides) > 1:
            raise ValueError("it combines feature maps of different sizes")
        self.channels.append(_infer_output_channels(node, [self.channels[i] for i in node.sources]))
        self.strides.append(strides.pop() * get_node_stride(node))
        self.nodes.append(node)
        return len(self.nodes) - 1

    def add_conv(
        self, source: int, filters: int, size: int, stride: int = 1, **options: Any
    ) -> int:
        """Append a `Conv` and return its index. `options` are its other fields."""
        return self.add(Conv((source,), filters, size, stride, **options))

    def build_graph(self, *outputs: int) -> LayerGraph:
        """Return the graph with these output node indices."""
        return LayerGraph(tuple(self.nodes), outputs)


def _infer_output_channels(node: Node, input_channels: list[int]) -> int:
    match node:
        case Conv():
            if node.activation not in ACTIVATIONS:
                raise ValueError(
                    f"activation {node.activation:.80} is not supported; "
                    f"use one of {', '.join(ACTIVATIONS)}"
                )
            if min(node.filters, node.size, node.stride, node.groups) < 1 or node.size % 2 == 0:
                raise ValueError(
                    f"filters={node.filters}, stride={node.stride} and groups={node.groups} "
                    f"must be positive, and size={node.size} must be odd"
                )
            if input_channels[0] % node.groups or node.filters % node.groups:
                raise ValueError(
                    f"groups={node.groups} must divide both its {input_channels[0]} input channels "
                    f"and filters={node.filters}"
                )
            if node.whitened and (
                node.batch_norm or (node.size, input_channels[0] // node.groups) != (3, 3)
            ):
                raise ValueError("whitened needs a 3 x 3 kernel on 3 channels, without batch norm")
            return node.filters
        case MaxPool() if min(node.size, node.stride) < 1:
            raise ValueError(f"size={node.size} and stride={node.stride} must be positive")
        case Upsample() if node.factor < 1:
            raise ValueError(f"factor={node.factor} must be positive")
        case Reorg():
            if node.stride < 1 or input_channels[0] % node.stride**2:
                raise ValueError(
                    f"stride={node.stride} must be positive, and its square must divide the "
                    f"{input_channels[0]} input channels"
                )
            return input_channels[0] * node.stride**2
        case Add() if len(set(input_channels)) > 1:
            raise ValueError(f"it adds feature maps with unequal channel counts, {input_channels}")
        case Concat():
            return sum(input_channels)
        case Split():
            if not 0 <= node.index < node.groups or input_channels[0] % node.groups:
                raise ValueError(
                    f"{input_channels[0]} channels have no group {node.index} of {node.groups}"
                )
            return input_channels[0] // node.groups
        case Channels():
            if not 0 <= node.first < node.end <= input_channels[0]:
                raise ValueError(
                    f"{input_channels[0]} channels have no range {node.first}:{node.end}"
                )
            return node.end - node.first
    return input_channels[0]


@dataclass(frozen=True)
class LayerGraph:
    """Nodes in topological order, and the indices of the output nodes."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @cached_property
    def _shape_builder(self) -> GraphBuilder:
        input_node = self.nodes[0]
        assert isinstance(input_node, Input)
        builder = GraphBuilder(input_node.channels)
        for node in self.nodes[1:]:
            builder.add(node)
        return builder

    @property
    def channels(self) -> list[int]:
        """Each node's output channel count."""
        return self._shape_builder.channels

    @property
    def strides(self) -> list[Fraction]:
        """Each node's input pixels per output cell."""
        return self._shape_builder.strides

    @property
    def size_multiple(self) -> int:
        """Input heights and widths must be multiples of this."""
        return math.lcm(*(stride.numerator for stride in self.strides))

    @cached_property
    def convs(self) -> dict[int, Conv]:
        return {index: node for index, node in enumerate(self.nodes) if isinstance(node, Conv)}

    @cached_property
    def backbone_indices(self) -> tuple[int, int]:
        """The node indices of the input to the coarsest stage, and of its last residual sum."""
        max_stride = max(self.strides)
        coarsest = [i for i, stride in enumerate(self.strides) if stride == max_stride]
        residual_outputs = [i for i in coarsest if isinstance(self.nodes[i], Add | Relu)]
        final = (
            residual_outputs[-1]
            if residual_outputs
            else next((i for i in coarsest if i in self.convs), coarsest[0])
        )
        source = (self.nodes[coarsest[0]].sources or (0,))[0]
        # An inverted residual block expands its input channels first.
        while (conv := self.convs.get(source)) and conv.size == conv.stride == 1:
            if conv.filters <= self.channels[conv.sources[0]]:
                break
            source = conv.sources[0]
        return source, final

    def get_kernel_shape(self, index: int) -> tuple[int, int, int, int]:
        """Return (size, size, input channels / groups, filters) for convolution `index`."""
        conv = self.convs[index]
        return conv.size, conv.size, self.channels[conv.sources[0]] // conv.groups, conv.filters

    def to_json(self) -> dict[str, Any]:
        """Convert the graph to JSON values."""
        nodes = [{"kind": type(node).__name__, **asdict(node)} for node in self.nodes]
        return {"nodes": nodes, "outputs": self.outputs}

    @staticmethod
    def from_json(serialized: dict[str, Any]) -> LayerGraph:
        """Invert `to_json`."""

        def build_node(kind: str, sources: list[int], **fields: Any) -> Node:
            return _NODE_TYPES_BY_NAME[kind](tuple(sources), **fields)

        return LayerGraph(
            tuple(build_node(**fields) for fields in serialized["nodes"]),
            tuple(serialized["outputs"]),
        )
