"""The bird's-eye-view (BEV) map, anchors and layers of AVOD (Ku et al., 2018)."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2

from advdet.nn.graph import Concat, GraphBuilder, LayerGraph, MaxPool

BEV_CHANNEL_COUNT = 6
SIZE_MULTIPLE = 8  # of a feature pyramid's input
MAX_CELLS_PER_SIDE = 4096
MIN_EXTENT, MAX_EXTENT = 4, 400  # meters
ANCHOR_STRIDE = 0.5  # meters

# The subnetworks' names prefix their stored arrays, and the stages' names also seed dropout.
CAMERA_PYRAMID, BEV_PYRAMID = "camera", "overhead"
PROPOSAL_STAGE, DETECTION_STAGE = "proposer", "refiner"
CROP_SIZES = {PROPOSAL_STAGE: 3, DETECTION_STAGE: 7}
_JSON_KEYS = ("area", "cell", "scale", "sizes")  # of the fields of `AvodConfig`, in order

type Triple = tuple[float, float, float]


@dataclass(frozen=True)
class AvodConfig:
    """The paper uses an `extent` of (80, 70), a `cell_size` of 0.1 and a `scale` of 1.

    Attributes:
        extent: The BEV map's size along x (lateral) and z (forward), in meters.
        cell_size: The side of a BEV cell, in meters.
        scale: Multiplies the channel counts and, if below 1, the proposal count and dropout rate.
        anchor_sizes: Each anchor's length, width and height, in meters.

    Raises:
        ValueError: A side of `extent` is out of range or has too many cells.
    """

    extent: tuple[float, float]
    cell_size: float
    scale: float
    anchor_sizes: tuple[Triple, ...]

    def __post_init__(self) -> None:
        max_extent = min(MAX_EXTENT, MAX_CELLS_PER_SIDE * self.cell_size)
        if not all(MIN_EXTENT <= side <= max_extent for side in self.extent):
            raise ValueError(
                f"each side must be {MIN_EXTENT} to {MAX_EXTENT} m, "
                f"and {MAX_CELLS_PER_SIDE} cells at most"
            )

    def to_json(self) -> dict[str, Any]:
        """Return the fields under the keys of the model file."""
        return dict(zip(_JSON_KEYS, astuple(self), strict=True))

    @staticmethod
    def from_json(fields: dict[str, Any]) -> AvodConfig:
        """Invert `to_json`."""
        return AvodConfig(*(fields[key] for key in _JSON_KEYS))

    @property
    def bev_shape(self) -> tuple[int, int]:
        """The BEV map's row count and its even column count."""
        x_extent, z_extent = self.extent
        return round(z_extent / self.cell_size), 2 * round(x_extent / self.cell_size / 2)

    @property
    def dropout_rate(self) -> float:
        """The rate in the hidden dense layers."""
        return 0.5 * min(self.scale, 1)

    def get_proposal_count(self, training: bool) -> int:
        """Return the number of proposals that the first stage keeps after NMS."""
        return max(round((1024 if training else 300) * min(self.scale, 1)), 32)

    @cached_property
    def anchors(self) -> np.ndarray:
        """[A, 5] in meters: x, z, and the sizes along x, y and z. Each size has two rotations."""
        x, z = (np.arange(ANCHOR_STRIDE / 2, side, ANCHOR_STRIDE) for side in self.extent)
        sizes = [
            size
            for length, width, height in self.anchor_sizes
            for size in ((length, height, width), (width, height, length))
        ]
        x_index, z_index, size_index = np.indices((len(x), len(z), len(sizes))).reshape(3, -1)
        columns = x[x_index] - self.extent[0] / 2, z[z_index], np.array(sizes)[size_index]
        return np.column_stack(columns).astype(np.float32)

    def build_graphs(self) -> dict[str, LayerGraph]:
        """Return the four subnetworks' graphs by name. Their order sets their seeds."""

        def scale_channels(channel_count: int) -> int:
            return max(round(channel_count * self.scale), 2)

        feature_count = scale_channels(32)
        # Outputs: the logits and the anchor offsets.
        proposal = GraphBuilder(CROP_SIZES[PROPOSAL_STAGE] ** 2)
        branches = [_add_dense_layers(proposal, [scale_channels(256)] * 2) for _ in range(2)]
        proposal_outputs = [
            _add_output(proposal, branch, unit_count)
            for branch, unit_count in zip(branches, (2, 6), strict=True)
        ]
        # Outputs: the logits, the corner offsets, and the heading's cosine and sine.
        detection = GraphBuilder(CROP_SIZES[DETECTION_STAGE] ** 2 * feature_count)
        hidden = _add_dense_layers(detection, [scale_channels(2048)] * 3)
        detection_outputs = [_add_output(detection, hidden, count) for count in (2, 10, 2)]
        return {
            # With ReLU, training permanently zeroes the camera features wherever cars can be.
            CAMERA_PYRAMID: _build_pyramid(3, feature_count, "leaky"),
            BEV_PYRAMID: _build_pyramid(BEV_CHANNEL_COUNT, feature_count, "relu"),
            PROPOSAL_STAGE: proposal.build_graph(*proposal_outputs),
            DETECTION_STAGE: detection.build_graph(*detection_outputs),
        }


def fit_anchor_sizes(cars: np.ndarray) -> tuple[Triple, ...]:
    """Return two k-means centroids of the length, width and height of `cars` [M, 7]."""
    sizes = cars[:, 3:6].astype(float)
    if len(unique_sizes := np.unique(sizes, axis=0)) > 2:
        sizes = kmeans2(sizes, unique_sizes[[0, -1]], minit="matrix")[0]
    return tuple(tuple(size) for size in sizes[[0, -1]].round(3).tolist())


def _build_pyramid(input_count: int, feature_count: int, output_activation: str) -> LayerGraph:
    """Build a feature pyramid with full-resolution outputs of `feature_count` and 1 channels."""
    builder, x, levels = GraphBuilder(input_count), 0, list[int]()
    for level, conv_count in enumerate((2, 2, 3, 3)):
        x = builder.add(MaxPool((x,), 2, 2)) if level else x
        for _ in range(conv_count):
            x = builder.add_conv(x, feature_count << level, 3, activation="relu")
        levels.append(x)
    for level in 2, 1, 0:
        upsampled = builder.add_conv(
            x, feature_count << level, 3, stride=2, transposed=True, activation="relu"
        )
        merged = builder.add(Concat((levels[level], upsampled)))
        activation = "relu" if level else output_activation
        x = builder.add_conv(merged, feature_count << max(level - 1, 0), 3, activation=activation)
    return builder.build_graph(x, builder.add_conv(x, 1, 1, activation=output_activation))


def _add_dense_layers(builder: GraphBuilder, unit_counts: list[int]) -> int:
    """Add dense layers to the input, as 1 x 1 convolutions, and return the last one's index."""
    x = 0
    for unit_count in unit_counts:
        x = builder.add_conv(x, unit_count, 1, batch_norm=False, activation="relu")
    return x


def _add_output(builder: GraphBuilder, source: int, unit_count: int) -> int:
    return builder.add_conv(source, unit_count, 1, batch_norm=False, activation="linear")
