"""The U-Nets (Ronneberger et al., 2015) of the mask defenses, and their initial weights.

In every graph, a layer's filter count is a fixed multiple of `width`.
"""

import numpy as np

from advdet.nn.graph import Concat, GraphBuilder, LayerGraph, LogMean, MaxPool, Upsample
from advdet.nn.graph_model import GraphModel

INITIAL_LOGIT = 3.0  # an untrained MaskNet keeps 95% of each pixel's value
HIGH_PASS_GAIN = 4.0


class _UNetBuilder(GraphBuilder):
    """Adds the layers that the U-Nets share. Arguments named `x` and `skip` are node indices."""

    def __init__(
        self, width: int, channels: int = 3, batch_norm: bool = False, activation: str = "leaky"
    ) -> None:
        super().__init__(channels)
        self._width = width
        self._conv_options = {"batch_norm": batch_norm, "activation": activation}

    def add_block(self, x: int, multiplier: int, size: int = 3, stride: int = 1) -> int:
        """Add a convolution with `multiplier * width` filters, and its activation."""
        return self.add_conv(x, multiplier * self._width, size, stride, **self._conv_options)

    def add_skip(self, x: int, skip: int) -> int:
        """Upsample `x`, and concatenate it with `skip`."""
        return self.add(Concat((self.add(Upsample((x,))), skip)))

    def add_linear(self, x: int, filters: int, size: int = 1) -> int:
        return self.add_conv(x, filters, size, batch_norm=False, activation="linear")

    def build_logit_graph(self, x: int, stride: int) -> LayerGraph:
        """End the graph with one logit per pixel, upsampled from `stride`."""
        logits = self.add_linear(x, 1)
        return self.build_graph(self.add(Upsample((logits,), stride)) if stride > 1 else logits)


def build_masknet_graph(width: int = 8) -> LayerGraph:
    """Build the paper's MaskNet: five strided levels, decoded to one logit per 4 x 4 pixels."""
    net = _UNetBuilder(width)
    stride4 = net.add_block(net.add_block(0, 2, stride=2), 3, stride=2)
    stride8 = net.add_block(net.add_block(stride4, 4, stride=2), 4)
    stride16 = net.add_block(net.add_block(stride8, 6, stride=2), 6)
    x = net.add_block(net.add_block(stride16, 8, stride=2), 6)
    x = net.add_block(net.add_skip(x, stride16), 4)
    x = net.add_block(net.add_skip(x, stride8), 2)
    x = net.add_block(net.add_block(net.add_skip(x, stride4), 2, size=1), 2)
    return net.build_logit_graph(x, stride=4)


def build_hardened_graph(width: int = 8) -> LayerGraph:
    """Build a shallower MaskNet on local high-frequency energy, which shows weak patches."""
    net = _UNetBuilder(width)
    detail = net.add_conv(0, 3 * width, 3, 2, batch_norm=False, activation="abs", whitened=True)
    features = Concat((net.add(LogMean((detail,))), net.add_block(detail, 2, stride=2)))
    stride4 = net.add_block(net.add(features), 4, size=1)
    stride8 = net.add_block(net.add_block(stride4, 5, stride=2), 5)
    x = net.add_block(net.add_block(net.add_block(stride8, 6, stride=2), 6), 4)
    x = net.add_block(net.add_skip(x, stride8), 2)
    x = net.add_block(net.add_block(net.add_skip(x, stride4), 2, size=1), 2)
    return net.build_logit_graph(x, stride=4)


def build_sac_graph(width: int = 8) -> LayerGraph:
    """Build SAC's full-resolution segmenter, with two batch-normalized convolutions per level."""
    net = _UNetBuilder(width, batch_norm=True, activation="relu")
    skips = [net.add_block(net.add_block(0, 2), 2)]
    for multiplier in 4, 8, 16, 16:
        pooled = net.add(MaxPool((skips[-1],), 2, 2))
        skips.append(net.add_block(net.add_block(pooled, multiplier), multiplier))
    x = skips.pop()
    for hidden_multiplier, output_multiplier in (16, 8), (8, 4), (4, 2), (2, 2):
        x = net.add_block(net.add_skip(x, skips.pop()), hidden_multiplier)
        x = net.add_block(x, output_multiplier)
    return net.build_logit_graph(x, stride=1)


def build_inpainter_graph(width: int = 8) -> LayerGraph:
    """Build the map from cell colors and a mask channel to a correction of each cell's color."""
    net = _UNetBuilder(width, channels=4)
    stride2 = net.add_block(0, 2, stride=2)
    stride4 = net.add_block(net.add_block(stride2, 4, stride=2), 4)
    x = net.add_block(net.add_block(net.add_block(stride4, 6, stride=2), 6), 4)
    x = net.add_block(net.add_skip(x, stride4), 3)
    x = net.add_block(net.add_skip(x, stride2), 2)
    return net.build_graph(net.add_linear(net.add_skip(x, 0), 3, size=3))


def initialize_mask_network(graph: LayerGraph, seed: int) -> GraphModel:
    """Create a mask network for `graph` whose logits start near `INITIAL_LOGIT`."""
    network = GraphModel(graph, seed)
    input_block, output_block = network.blocks[0], network.blocks[-1]
    # A patch differs in high frequencies, whose amplitude is small relative to the brightness. So
    # most input filters start as amplified high-pass filters, and the rest are centered on gray.
    if not input_block.node.whitened:
        kernel = input_block.kernel.numpy()
        high_pass = kernel[..., kernel.shape[-1] // 4 :]
        high_pass[:] = HIGH_PASS_GAIN * (high_pass - high_pass.mean((0, 1)))
        input_block.kernel.assign(kernel)
        input_block.bias.assign(-0.5 * kernel.sum((0, 1, 2)))
    output_block.kernel.assign(0.1 * output_block.kernel)
    output_block.bias.assign(np.full(output_block.bias.shape, INITIAL_LOGIT))
    return network


def initialize_inpainter_network(seed: int) -> GraphModel:
    """Create an inpainter network whose correction starts at zero."""
    network = GraphModel(build_inpainter_graph(), seed)
    output_block = network.blocks[-1]
    output_block.kernel.assign(0 * output_block.kernel)
    return network
