"""The description of a YOLO network, without its weights."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from advdet.data.preprocessing import ResizeMode
from advdet.errors import UserError
from advdet.nn.graph import LayerGraph

BOX_CHANNELS = 5  # tx, ty, tw, th and objectness, before each anchor's classes

# Per image. YOLOv4 at 1280 x 1280 has 0.7 billion activations and 100,800 predictions.
MAX_ACTIVATIONS = 2_000_000_000  # 8 GB in float32
MAX_PREDICTIONS = 2_000_000


@dataclass(frozen=True)
class YoloHeadConfig:
    """One detection head. The field names are stored in weights files."""

    anchors: tuple[tuple[float, float], ...]  # (width, height) in input pixels
    scale_xy: float = 1.0  # the range of a predicted center, in cells
    ignore_iou: float = 0.7  # above this IoU with a true box, a prediction is not a negative
    new_coords: bool = False  # the size is anchor * (2 sigmoid(t))², not anchor * exp(t)
    softmax: bool = False  # the classes share a softmax, as in YOLOv2, instead of a sigmoid each


@dataclass(frozen=True)
class YoloArchitecture:
    """Each of the graph's outputs is the linear 1 x 1 convolution of one head.

    All heads have the same `new_coords` and `softmax`.
    """

    graph: LayerGraph
    heads: tuple[YoloHeadConfig, ...]
    image_size: tuple[int, int]  # height, width
    resize_mode: ResizeMode = "letterbox"

    @property
    def class_count(self) -> int:
        return (
            self.graph.channels[self.graph.outputs[0]] // len(self.heads[0].anchors) - BOX_CHANNELS
        )

    def copy_with_classes(self, class_count: int) -> YoloArchitecture:
        """Return a copy whose heads predict `class_count` classes."""
        nodes = list(self.graph.nodes)
        for index, head in zip(self.graph.outputs, self.heads, strict=True):
            filters = len(head.anchors) * (BOX_CHANNELS + class_count)
            nodes[index] = replace(self.graph.convs[index], filters=filters)
        return replace(self, graph=LayerGraph(tuple(nodes), self.graph.outputs))

    def check_memory_limits(self, subject: str, remedy: str) -> None:
        """Raise `UserError` if one image exceeds `MAX_ACTIVATIONS` or `MAX_PREDICTIONS`.

        Args:
            subject: Starts the error message.
            remedy: Ends it.
        """
        graph, (height, width) = self.graph, self.image_size
        cell_counts = [int(height * width / stride**2) for stride in graph.strides]
        activation_count = sum(
            cells * channels for cells, channels in zip(cell_counts, graph.channels, strict=True)
        )
        prediction_count = sum(
            cell_counts[output] * len(head.anchors)
            for output, head in zip(graph.outputs, self.heads, strict=True)
        )
        for noun, count, limit in (
            ("activations", activation_count, MAX_ACTIVATIONS),
            ("predictions", prediction_count, MAX_PREDICTIONS),
        ):
            if count > limit:
                raise UserError(
                    f"{subject} computes {count:,} {noun} per image at {width} x {height}, "
                    f"and the limit is {limit:,}; {remedy}."
                )


def serialize_heads(heads: tuple[YoloHeadConfig, ...]) -> list[dict[str, Any]]:
    """Convert heads to JSON values. Flags that are off are omitted, as in format 1."""
    return [
        {name: value for name, value in asdict(head).items() if value is not False}
        for head in heads
    ]


def deserialize_heads(serialized: list[dict[str, Any]]) -> tuple[YoloHeadConfig, ...]:
    """Invert `serialize_heads`."""
    return tuple(
        YoloHeadConfig(**{**head, "anchors": tuple(map(tuple, head["anchors"]))})
        for head in serialized
    )
