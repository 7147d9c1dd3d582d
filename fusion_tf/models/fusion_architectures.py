"""The architectures of Wang et al. (2022, section 3.1) and `redundant`, from any RGB YOLO."""

from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from advdet.detectors.yolo.config import YoloArchitecture
from advdet.nn.graph import Channels, Concat, GraphBuilder, LayerGraph
from fusion_tf.model_types import MODEL_TYPES

SENSOR_CHANNEL_COUNTS = {"image": 3, "lidar": 2}  # in the input's channel order


class FusionArchitecture(NamedTuple):
    """An architecture and its correspondence to the RGB architecture."""

    architecture: YoloArchitecture
    rgb_indices: dict[int, int]  # from a copied node's index to its index in the RGB graph


def count_input_channels(model_type: str) -> int:
    """Return the number of input channels of a YOLO of `model_type`."""
    return sum(SENSOR_CHANNEL_COUNTS[sensor] for sensor in MODEL_TYPES[model_type].sensors)


def build_fusion_architecture(
    rgb_architecture: YoloArchitecture, model_type: str
) -> FusionArchitecture:
    """Adapt `rgb_architecture` to the inputs of `model_type`.

    "rgb", "depth" and "early" differ only in their input channels. "late" has a backbone and a
    neck for each sensor, and its heads read both, with the camera's channels first.
    "redundant" has a whole YOLO for each sensor, and further output layers that read both YOLOs'
    last hidden layers. Its heads are the fused ones, then the camera's, then the LiDAR's.
    """
    graph, builder = rgb_architecture.graph, GraphBuilder(count_input_channels(model_type))
    inputs, shared = [0], set[int]()
    if model_type in ("late", "redundant"):
        inputs = [builder.add(Channels((0,), *bounds)) for bounds in ((0, 3), (3, 5))]
    if model_type == "late":
        shared = _find_head_nodes(graph)
    copies = {0: inputs}  # from an RGB node's index to its copy's index in each branch
    rgb_indices: dict[int, int] = {}

    def merge_branches(source: int) -> int:
        return copies[source][0] if source in shared else builder.add(Concat(tuple(copies[source])))

    for index, node in enumerate(graph.nodes[1:], 1):
        if index in shared:
            branch_sources = [tuple(map(merge_branches, node.sources))]
        else:
            branch_sources = list(zip(*(copies[source] for source in node.sources), strict=True))
        copies[index] = [builder.add(replace(node, sources=sources)) for sources in branch_sources]
        rgb_indices |= dict.fromkeys(copies[index], index)
    outputs = list(zip(*(copies[output] for output in graph.outputs), strict=True))
    if model_type == "redundant":
        fused = {
            builder.add(replace(node, sources=(merge_branches(node.sources[0]),))): index
            for index, node in ((index, graph.nodes[index]) for index in graph.outputs)
        }
        outputs.insert(0, tuple(fused))
        rgb_indices |= fused
    architecture = replace(
        rgb_architecture,
        graph=builder.build_graph(*chain(*outputs)),
        heads=rgb_architecture.heads * len(outputs),
    )
    return FusionArchitecture(architecture, rgb_indices)


def _find_head_nodes(graph: LayerGraph) -> set[int]:
    """Return each output, and its source if that is an ungrouped convolution with one consumer."""
    consumer_counts = Counter(source for node in graph.nodes for source in node.sources)
    sources = (graph.nodes[output].sources[0] for output in graph.outputs)
    hidden = {
        index
        for index in sources
        if index in graph.convs and graph.convs[index].groups == consumer_counts[index] == 1
    }
    return {*graph.outputs, *hidden}
