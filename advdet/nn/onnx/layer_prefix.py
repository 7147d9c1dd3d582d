"""The first convolutions of an ONNX graph as a layer graph, for patch-local inference."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from advdet.nn.graph import Add, Concat, Conv, GraphBuilder, LayerGraph, Node, Split
from advdet.nn.onnx.execution import ExecutionPlan
from advdet.nn.onnx.graph import SWISH, OnnxGraph, OnnxNode
from advdet.nn.onnx.spatial_operators import SlidingWindow
from advdet.nn.ops import FoldedConvWeights

MAX_STRIDE = 16  # in coarser maps, a patch affects most cells
_ACTIVATIONS = {SWISH: "swish", "Relu": "relu"}


@dataclass(frozen=True)
class LayerPrefix:
    """A part of an execution plan that reads only the image and its own results.

    Attributes:
        graph: Its outputs are the tensors that the rest of the plan reads.
        output_names: The ONNX name of each of those outputs.
        folded_weights: By node index.
        remaining_nodes: The rest of the plan.
    """

    graph: LayerGraph
    output_names: tuple[str, ...]
    folded_weights: dict[int, FoldedConvWeights]
    remaining_nodes: tuple[OnnxNode, ...]

    def get_folded_weights(self) -> dict[int, FoldedConvWeights]:
        return self.folded_weights


def extract_layer_prefix(
    graph: OnnxGraph, plan: ExecutionPlan, conv_weights: Mapping[str, FoldedConvWeights]
) -> LayerPrefix:
    """Convert each node that has an equivalent layer, if those before it have one too.

    Args:
        graph: Its input is channels-first.
        plan: Of `graph`.
        conv_weights: By the name of the convolution's output.
    """
    builder, indices = GraphBuilder(), dict.fromkeys(graph.input_shapes, 0)
    use_counts = Counter([*graph.output_names, *(n for node in plan.nodes for n in node.inputs)])
    weights, remaining_nodes = {}, []
    for node in plan.nodes:
        name, source = node.outputs[0], indices.get(node.inputs[0])
        if source is None:
            remaining_nodes.append(node)
        elif (
            isinstance(conv := builder.nodes[source], Conv)
            and conv.activation == "linear"
            and node.op_type in _ACTIVATIONS
            and node.attributes.get("alpha", 1) == 1
            and use_counts[node.inputs[0]] == 1
        ):
            builder.nodes[source] = replace(conv, activation=_ACTIVATIONS[node.op_type])
            indices[name] = source
        elif layers := _convert_node(node, plan, indices, builder, conv_weights.get(name)):
            indices.update(zip(node.outputs, map(builder.add, layers), strict=True))
            if name in conv_weights:
                weights[indices[name]] = conv_weights[name]
        else:
            remaining_nodes.append(node)
    read_names = {*graph.output_names, *(n for node in remaining_nodes for n in node.inputs)}
    outputs = {name: index for name, index in indices.items() if name in read_names}
    layer_graph = builder.build_graph(*outputs.values())
    return LayerPrefix(layer_graph, tuple(outputs), weights, tuple(remaining_nodes))


def _convert_node(
    node: OnnxNode,
    plan: ExecutionPlan,
    indices: Mapping[str, int],
    builder: GraphBuilder,
    weights: FoldedConvWeights | None,
) -> Sequence[Node]:
    """Return a layer for each output of `node`, or none. Its first input is in `indices`."""
    sources = tuple(indices[name] for name in node.inputs if name in indices)
    shape, output_shapes = plan.shapes[node.inputs[0]], {plan.shapes[n] for n in node.outputs}
    is_on_channels = node.attributes.get("axis") in (1, -3)
    reads_only_layers = len(sources) == len(node.inputs)
    match node.op_type:
        case "Conv" if weights and node.attributes.get("group", 1) == 1:
            *size, _, filters = weights.kernel.shape
            window = SlidingWindow.from_node(node, shape, size)
            stride = window.strides[0]
            if (
                window.is_centered
                and not any(side % stride for side in shape[2:])
                and builder.strides[sources[0]] * stride <= MAX_STRIDE
            ):
                return [
                    Conv(sources, filters, size[0], stride, batch_norm=False, activation="linear")
                ]
        case "Add" if reads_only_layers and shape == plan.shapes[node.inputs[1]]:
            return [Add(sources)]
        case "Concat" if reads_only_layers and is_on_channels:
            return [Concat(sources)]
        case "Split" if is_on_channels and len(output_shapes) == 1:
            return [Split(sources, len(node.outputs), i) for i in range(len(node.outputs))]
    return []
