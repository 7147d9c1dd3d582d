"""A YOLO of 14 convolutions for small images, which a CPU trains in minutes."""

from advdet.detectors.yolo.architectures import YOLOV4_ANCHORS
from advdet.detectors.yolo.config import BOX_CHANNELS, YoloArchitecture, YoloHeadConfig
from advdet.nn.graph import Add, Concat, GraphBuilder, Upsample

COMPACT_SIZE_MULTIPLE = 16


def build_compact_yolo(class_count: int, width: float = 1.0) -> YoloArchitecture:
    """Build a YOLO with heads at the strides 8 and 16. `width` scales the filter counts.

    It has no layer at the input's resolution, where a thin convolution is slowest on a CPU.
    """
    builder = GraphBuilder()

    def add_conv(source: int, filters: int, size: int, stride: int = 1) -> int:
        return builder.add_conv(source, max(round(filters * width), 1), size, stride)

    def add_stage(source: int, filters: int) -> int:
        x = add_conv(source, filters, 3, 2)
        return builder.add(Add((add_conv(add_conv(x, filters // 2, 1), filters, 3), x)))

    def add_head(source: int, filters: int) -> int:
        channel_count = 3 * (BOX_CHANNELS + class_count)
        hidden = add_conv(source, filters, 3)
        return builder.add_conv(hidden, channel_count, 1, batch_norm=False, activation="linear")

    fine = add_stage(add_conv(add_conv(0, 12, 3, 2), 24, 3, 2), 48)
    coarse = add_conv(add_stage(fine, 64), 32, 1)
    fine = add_conv(builder.add(Concat((builder.add(Upsample((coarse,))), fine))), 32, 1)
    graph = builder.build_graph(add_head(fine, 48), add_head(coarse, 64))
    heads = YoloHeadConfig(YOLOV4_ANCHORS[:3]), YoloHeadConfig(YOLOV4_ANCHORS[3:6])
    return YoloArchitecture(graph, heads, (416, 416))
