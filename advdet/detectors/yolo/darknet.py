"""Readers of Darknet's `.cfg` and `.weights` files."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from advdet.detectors.base import MAX_IMAGE_SIDE
from advdet.detectors.yolo.config import BOX_CHANNELS, YoloArchitecture, YoloHeadConfig
from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.graph import (
    Add,
    Concat,
    Conv,
    GraphBuilder,
    LayerGraph,
    MaxPool,
    Reorg,
    Split,
    Upsample,
)
from advdet.nn.graph_model import GraphModel
from advdet.utils.file_io import read_text

MAX_PARAMETERS = 1_000_000_000  # YOLOv4 has 64 million
MAX_SECTIONS = 2000  # YOLOv4 has 163
MAX_CHANNELS = 100_000  # a head for 9,000 classes has 27,015
MAX_KERNEL_SIZE = 255  # YOLOv4's largest max-pool has 13

# Options that would change what a layer computes, with the only supported value.
_FIXED_OPTIONS = {
    "dilation": "1",
    "antialiasing": "0",
    "maxpool_depth": "0",
    "binary": "0",
    "xnor": "0",
    "scale": "1",
    "stride_x": None,
    "stride_y": None,
    "share_index": None,
    "weights_type": None,
    "reverse": "0",
    "flatten": "0",
    "extra": "0",
    "coords": "4",
    "background": "0",
    "classfix": "0",
    "tree": None,
}


@dataclass
class _CfgSection:
    """One `[section]`. The getters raise a `ValueError` that names the option and its value."""

    layer_type: str
    line_number: int
    options: dict[str, str] = field(default_factory=dict)

    def get_numbers[T: (int, float)](
        self, key: str, number_type: type[T], minimum: int, maximum: int
    ) -> list[T]:
        if key not in self.options:
            raise ValueError(f"{key}= is missing")
        noun = "an integer" if number_type is int else "a number"
        error = ValueError(
            f"{key}={self.options[key]:.80} is invalid; "
            f"expected {noun} from {minimum:,} to the limit of {maximum:,}"
        )
        try:
            numbers = [number_type(text) for text in self.options[key].strip(",").split(",")]
        except ValueError:
            raise error from None
        if not all(minimum <= number <= maximum for number in numbers):  # also rejects NaN
            raise error
        return numbers

    def get_number[T: (int, float)](
        self, key: str, number_type: type[T], minimum: int, maximum: int, default: T | None = None
    ) -> T:
        if key not in self.options and default is not None:
            return default
        number, *extra_numbers = self.get_numbers(key, number_type, minimum, maximum)
        if extra_numbers:
            raise ValueError(f"{key}={self.options[key]:.80} is invalid; expected one value")
        return number

    def get_flag(self, key: str) -> bool:
        return bool(self.get_number(key, int, 0, 255, default=0))


def _read_sections(path: Path) -> list[_CfgSection]:
    sections: list[_CfgSection] = []
    for line_number, raw_line in enumerate(read_text(path).splitlines(), 1):
        line = "".join(raw_line.partition("#")[0].split()).lower()
        if not line or line.startswith(";"):
            continue
        if line.startswith("["):
            sections.append(_CfgSection(line.strip("[]"), line_number))
        elif "=" in line and sections:
            key, _, value = line.partition("=")
            sections[-1].options.setdefault(key, value)  # Darknet uses the first occurrence
        else:
            raise UserError(f"{path}, line {line_number}: expected [section] or key=value.")
    if not sections or sections[0].layer_type not in ("net", "network"):
        raise UserError(f"{path} is not a Darknet cfg: it must start with [net].")
    if len(sections) > MAX_SECTIONS:
        raise UserError(f"{path} has {len(sections):,} sections; the limit is {MAX_SECTIONS:,}.")
    return sections


@contextmanager
def _locate_errors(path: Path, section: _CfgSection) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        location = f"{path}, line {section.line_number}, [{section.layer_type:.40}]"
        raise UserError(f"{location}: {error}.") from error


class _CfgParser:
    """Builds a layer graph from a cfg's layer sections, in order."""

    def __init__(self, image_size: tuple[int, int]) -> None:
        self.builder = GraphBuilder()
        self.heads: dict[int, YoloHeadConfig] = {}  # by the index of the output node
        self._layer_nodes: list[int] = []  # each Darknet layer's node index
        self._image_size = image_size

    def add_section(self, section: _CfgSection) -> None:
        for key, supported_value in _FIXED_OPTIONS.items():
            if section.options.get(key, supported_value) != supported_value:
                raise ValueError(f"{key}={section.options[key]:.80} is not supported")
        index = self._add_layer(section, self._layer_nodes[-1] if self._layer_nodes else 0)
        self._check_output_shape(index)
        self._layer_nodes.append(index)

    def _add_layer(self, section: _CfgSection, previous: int) -> int:
        match section.layer_type:
            case "convolutional" | "conv":
                return self.builder.add(_parse_conv(section, previous))
            case "maxpool":
                return self.builder.add(_parse_max_pool(section, previous))
            case "upsample":
                factor = section.get_number("stride", int, 1, MAX_KERNEL_SIZE, default=2)
                return self.builder.add(Upsample((previous,), factor))
            case "shortcut":
                if (activation := section.options.get("activation", "linear")) != "linear":
                    raise ValueError(f"activation={activation:.80} is not supported; use linear")
                return self.builder.add(Add((previous, *self._resolve_layers(section, "from"))))
            case "route":
                return self._add_route(section)
            case "reorg":
                stride = section.get_number("stride", int, 1, MAX_KERNEL_SIZE, default=1)
                return self.builder.add(Reorg((previous,), stride))
            case "yolo" | "region":
                self._add_head(section, previous)
                return previous
            case "dropout":
                return previous
        raise ValueError("this layer type is not supported")

    def _add_head(self, section: _CfgSection, index: int) -> None:
        """Make node `index` an output. A logistic activation moves from it into the decoding."""
        if (stride := self.builder.strides[index]).denominator != 1:
            raise ValueError(f"its stride is {stride} pixels; expected an integer")
        is_region = section.layer_type == "region"
        head = _parse_region(section, int(stride)) if is_region else _parse_yolo(section)
        class_count = section.get_number("classes", int, 1, MAX_CHANNELS)
        filters = len(head.anchors) * (BOX_CHANNELS + class_count)
        node, activation = self.builder.nodes[index], "logistic" if head.new_coords else "linear"
        expected_node = Conv(node.sources, filters, 1, batch_norm=False, activation=activation)
        if node != expected_node:
            raise ValueError(
                f"the layer before it must be a {activation} 1x1 convolution with filters={filters}"
            )
        self.builder.nodes[index] = replace(expected_node, activation="linear")
        self.heads[index] = head
        if len({(other.new_coords, other.softmax) for other in self.heads.values()}) > 1:
            raise ValueError("all heads must have the same section type and the same new_coords=")

    def _resolve_layers(self, section: _CfgSection, key: str) -> list[int]:
        """Return the nodes of the layers in option `key`. Negative indices are relative."""
        if not (layer_count := len(self._layer_nodes)):
            raise ValueError("it cannot be the first layer")
        indices = section.get_numbers(key, int, -layer_count, layer_count - 1)
        return [self._layer_nodes[index] for index in indices]

    def _add_route(self, section: _CfgSection) -> int:
        sources = self._resolve_layers(section, "layers")
        if (groups := section.get_number("groups", int, 1, MAX_CHANNELS, default=1)) != 1:
            group_index = section.get_number("group_id", int, 0, groups - 1, default=0)
            sources = [self.builder.add(Split((x,), groups, group_index)) for x in sources]
        return sources[0] if len(sources) == 1 else self.builder.add(Concat(tuple(sources)))

    def _check_output_shape(self, index: int) -> None:
        stride, channel_count = self.builder.strides[index], self.builder.channels[index]
        height, width = self._image_size
        if channel_count > MAX_CHANNELS:
            raise ValueError(f"it has {channel_count:,} channels; the limit is {MAX_CHANNELS:,}")
        if (side := max(height, width) / stride) > MAX_IMAGE_SIDE:
            raise ValueError(
                f"its output has a side of {int(side):,}; the limit is {MAX_IMAGE_SIDE:,}"
            )
        if height % stride.numerator or width % stride.numerator:
            raise ValueError(
                f"width={width} and height={height} in [net] must be multiples of this layer's "
                f"total stride, {stride.numerator}"
            )


def _parse_conv(section: _CfgSection, source: int) -> Conv:
    size = section.get_number("size", int, 1, MAX_KERNEL_SIZE, default=1)
    if not section.get_flag("pad"):
        padding = section.get_number("padding", int, 0, MAX_KERNEL_SIZE, default=0)
        if padding != size // 2:
            raise ValueError(f"padding={padding} is not supported with size={size}; use pad=1")
    activation = section.options.get("activation", "logistic")
    return Conv(
        (source,),
        section.get_number("filters", int, 1, MAX_CHANNELS, default=1),
        size,
        section.get_number("stride", int, 1, MAX_KERNEL_SIZE, default=1),
        section.get_number("groups", int, 1, MAX_CHANNELS, default=1),
        section.get_flag("batch_normalize"),
        "swish" if activation == "silu" else activation,
    )


def _parse_max_pool(section: _CfgSection, source: int) -> MaxPool:
    stride = section.get_number("stride", int, 1, MAX_KERNEL_SIZE, default=1)
    size = section.get_number("size", int, 1, MAX_KERNEL_SIZE, default=stride)
    padding = section.get_number("padding", int, 0, MAX_KERNEL_SIZE, default=size - 1)
    if padding != size - 1 or stride not in (1, size):
        raise ValueError(
            f"size={size} needs padding={size - 1} and a stride of 1 or {size}; "
            f"received padding={padding} and stride={stride}"
        )
    return MaxPool((source,), size, stride)


def _parse_anchors(section: _CfgSection) -> list[tuple[float, float]]:
    sides = section.get_numbers("anchors", float, 0, 1_000_000)
    if len(sides) % 2:
        raise ValueError(f"anchors= has {len(sides)} values; expected pairs of width and height")
    return list(zip(sides[::2], sides[1::2], strict=True))


def _parse_yolo(section: _CfgSection) -> YoloHeadConfig:
    anchors = _parse_anchors(section)
    if "mask" in section.options:
        mask = section.get_numbers("mask", int, 0, len(anchors) - 1)
        anchors = [anchors[index] for index in mask]
    return YoloHeadConfig(
        tuple(anchors),
        section.get_number("scale_x_y", float, 0, 100, default=1.0),
        section.get_number("ignore_thresh", float, 0, 100, default=0.5),
        new_coords=section.get_flag("new_coords"),
    )


def _parse_region(section: _CfgSection, stride: int) -> YoloHeadConfig:
    """Parse YOLOv2's head, whose anchors are in cells of `stride` pixels."""
    if not section.get_flag("softmax"):  # Darknet's forks disagree on the class scores without it
        raise ValueError("softmax=0 is not supported; expected softmax=1")
    anchors = _parse_anchors(section)
    anchor_count = section.get_number("num", int, 1, len(anchors), default=1)
    return YoloHeadConfig(
        tuple((width * stride, height * stride) for width, height in anchors[:anchor_count]),
        ignore_iou=section.get_number("thresh", float, 0, 100, default=0.5),
        softmax=True,
    )


def read_cfg(path: Path) -> YoloArchitecture:
    """Parse a Darknet cfg with [yolo] or [region] heads, without allocating any weights.

    As in AlexeyAB's Darknet, the resize mode is "stretch" unless [net] has `letter_box=1`.

    Raises:
        UserError: The file is malformed, uses an unsupported layer or option, or exceeds a limit.
    """
    net_section, *layer_sections = _read_sections(path)
    with _locate_errors(path, net_section):
        height = net_section.get_number("height", int, 1, MAX_IMAGE_SIDE)
        width = net_section.get_number("width", int, 1, MAX_IMAGE_SIDE)
        if (channel_count := net_section.get_number("channels", int, 1, MAX_CHANNELS, 3)) != 3:
            raise ValueError(f"channels={channel_count} is not supported; expected channels=3")
        is_letterboxed = net_section.get_flag("letter_box")
    parser = _CfgParser((height, width))
    for section in layer_sections:
        with _locate_errors(path, section):
            parser.add_section(section)
    if not parser.heads:
        raise UserError(f"{path} has no detection head; expected a [yolo] or [region] section.")
    graph = parser.builder.build_graph(*parser.heads)
    logistic_nodes = {index for index, head in parser.heads.items() if head.new_coords}
    if any(logistic_nodes.intersection(node.sources) for node in graph.nodes):
        raise UserError(
            f"{path}: a layer reads the output of a head with new_coords=1, which is not "
            "supported; [route] from an earlier layer."
        )
    if (parameter_count := count_weights(graph)) > MAX_PARAMETERS:
        raise UserError(
            f"{path} has {parameter_count:,} parameters; the limit is {MAX_PARAMETERS:,}."
        )
    if len({graph.channels[i] // len(head.anchors) for i, head in parser.heads.items()}) > 1:
        raise UserError(f"{path}: its heads must all have the same classes=.")
    architecture = YoloArchitecture(
        graph,
        tuple(parser.heads.values()),
        (height, width),
        "letterbox" if is_letterboxed else "stretch",
    )
    architecture.check_memory_limits(str(path), "reduce width= and height= in [net]")
    return architecture


def count_weights(graph: LayerGraph) -> int:
    """Return the number of float32 values in a weights file for `graph`."""
    return sum(
        math.prod(graph.get_kernel_shape(index)) + conv.filters * (4 if conv.batch_norm else 1)
        for index, conv in graph.convs.items()
    )


def read_weights(path: Path, graph: LayerGraph) -> GraphModel:
    """Build the model of `graph` with the weights in a Darknet file.

    Raises:
        UserError: The file is unreadable, or its size does not match `graph`.
    """
    with wrap_parse_errors(path, "a Darknet weights file"), path.open("rb") as file:
        major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
        header_size = 20 if 10 * major + minor >= 2 else 16  # the image counter grew to 64 bits
        expected_size, file_size = header_size + 4 * count_weights(graph), path.stat().st_size
        if file_size != expected_size:
            raise UserError(
                f"{path} has {file_size:,} bytes where its network needs {expected_size:,}; "
                "it is truncated or belongs to another cfg."
            )
        file.seek(header_size)
        network = GraphModel(graph)
        for block in network.blocks:
            statistics = (block.gamma, block.mean, block.variance) if block.node.batch_norm else ()
            for variable in (block.bias, *statistics):
                variable.assign(np.fromfile(file, "<f4", block.node.filters))
            size, _, input_channels, filters = block.kernel.shape
            shape = (filters, input_channels, size, size)
            kernel = np.fromfile(file, "<f4", math.prod(shape))
            block.kernel.assign(kernel.reshape(shape).transpose(2, 3, 1, 0))
    return network
