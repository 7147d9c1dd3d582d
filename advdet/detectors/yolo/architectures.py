"""YOLOv3 (Redmon and Farhadi, 2018) and YOLOv4 (Bochkovskiy et al., 2020), in weight-file order."""

from collections.abc import Sequence
from functools import partial

from advdet.detectors.yolo.config import BOX_CHANNELS, YoloArchitecture, YoloHeadConfig
from advdet.nn.graph import Add, Concat, GraphBuilder, LayerGraph, MaxPool, Split, Upsample

type Anchors = Sequence[tuple[float, float]]

YOLOV3_ANCHORS = (
    *((10, 13), (16, 30), (33, 23)),
    *((30, 61), (62, 45), (59, 119)),
    *((116, 90), (156, 198), (373, 326)),
)
YOLOV4_ANCHORS = (
    *((12, 16), (19, 36), (40, 28)),
    *((36, 75), (76, 55), (72, 146)),
    *((142, 110), (192, 243), (459, 401)),
)
TINY_ANCHORS = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))


def _add_head_conv(builder: GraphBuilder, x: int, class_count: int) -> int:
    return builder.add_conv(
        x, 3 * (BOX_CHANNELS + class_count), 1, batch_norm=False, activation="linear"
    )


def _build_head_configs(anchors: Anchors) -> tuple[YoloHeadConfig, ...]:
    """Assign three anchors to each head, the largest first."""
    return tuple(YoloHeadConfig(tuple(anchors[i : i + 3])) for i in range(len(anchors) - 3, -1, -3))


def _add_upsample_concat(builder: GraphBuilder, x: int, skip: int, filters: int) -> int:
    return builder.add(Concat((builder.add(Upsample((builder.add_conv(x, filters, 1),))), skip)))


def _add_darknet53(builder: GraphBuilder, stem_width: int, repeats: Sequence[int]) -> list[int]:
    x, stages = builder.add_conv(0, stem_width, 3), []
    for stage, block_count in enumerate(repeats, 1):
        filters = stem_width << stage
        x = builder.add_conv(x, filters, 3, stride=2)
        for _ in range(block_count):
            x = builder.add(
                Add((builder.add_conv(builder.add_conv(x, filters // 2, 1), filters, 3), x))
            )
        stages.append(x)
    return stages


def _add_neck_block(builder: GraphBuilder, x: int, filters: int, spp: bool) -> int:
    """Add five alternating 1 x 1 and 3 x 3 convolutions, with optional spatial pyramid pooling."""
    x = builder.add_conv(
        builder.add_conv(builder.add_conv(x, filters, 1), 2 * filters, 3), filters, 1
    )
    if spp:
        pools = [builder.add(MaxPool((x,), size, 1)) for size in (5, 9, 13)]
        x = builder.add_conv(builder.add(Concat((*reversed(pools), x))), filters, 1)
    return builder.add_conv(builder.add_conv(x, 2 * filters, 3), filters, 1)


def build_yolov3(
    class_count: int = 80,
    *,
    spp: bool = False,
    stem_width: int = 32,
    repeats: Sequence[int] = (1, 2, 8, 8, 4),
    anchors: Anchors = YOLOV3_ANCHORS,
    size: int = 416,
) -> YoloArchitecture:
    """Build YOLOv3.

    Args:
        class_count: The number of classes.
        spp: Add spatial pyramid pooling to the coarsest head.
        stem_width: The first layer's channel count, which scales every other layer's.
        repeats: The number of residual blocks in each of the five stages.
        anchors: Nine (width, height) pairs in pixels, the smallest first.
        size: The input's side length in pixels.
    """
    builder = GraphBuilder()
    stages = _add_darknet53(builder, stem_width, repeats)
    x, outputs = stages[-1], []
    for level in range(3):
        filters = 16 * stem_width >> level
        if level:
            x = _add_upsample_concat(builder, x, stages[-1 - level], filters)
        x = _add_neck_block(builder, x, filters, spp and level == 0)
        outputs.append(_add_head_conv(builder, builder.add_conv(x, 2 * filters, 3), class_count))
    return YoloArchitecture(
        builder.build_graph(*outputs), _build_head_configs(anchors), (size, size)
    )


def _build_tiny_neck(builder: GraphBuilder, x: int, skip: int, class_count: int) -> LayerGraph:
    x = builder.add_conv(x, 256, 1)
    coarse = _add_head_conv(builder, builder.add_conv(x, 512, 3), class_count)
    return builder.build_graph(
        coarse,
        _add_head_conv(
            builder,
            builder.add_conv(_add_upsample_concat(builder, x, skip, 128), 256, 3),
            class_count,
        ),
    )


def build_yolov3_tiny(class_count: int = 80) -> YoloArchitecture:
    """Build YOLOv3-tiny at 416 x 416."""
    builder = GraphBuilder()
    x = skip = 0
    for filters in (16, 32, 64, 128, 256):
        skip = builder.add_conv(x, filters, 3)
        x = builder.add(MaxPool((skip,), 2, 2))
    x = builder.add(MaxPool((builder.add_conv(x, 512, 3),), 2, 1))
    graph = _build_tiny_neck(builder, builder.add_conv(x, 1024, 3), skip, class_count)
    return YoloArchitecture(graph, _build_head_configs(TINY_ANCHORS), (416, 416))


def _add_csp_darknet53(builder: GraphBuilder, stem_width: int, depth: float) -> list[int]:
    add_mish_conv = partial(builder.add_conv, activation="mish")
    x, stages = add_mish_conv(0, stem_width, 3), []
    for stage, block_count in enumerate((1, 2, 8, 8, 4), 1):
        filters = stem_width << stage
        half = filters if stage == 1 else filters // 2
        x = add_mish_conv(x, filters, 3, stride=2)
        bypass, x = add_mish_conv(x, half, 1), add_mish_conv(x, half, 1)
        for _ in range(max(round(block_count * depth), 1)):
            x = builder.add(Add((add_mish_conv(add_mish_conv(x, filters // 2, 1), half, 3), x)))
        x = add_mish_conv(builder.add(Concat((add_mish_conv(x, half, 1), bypass))), filters, 1)
        stages.append(x)
    return stages


def build_yolov4(class_count: int = 80, width: float = 1.0, depth: float = 1.0) -> YoloArchitecture:
    """Build YOLOv4 at 416 x 416.

    Args:
        class_count: The number of classes.
        width: Scales every layer's channel count.
        depth: Scales the number of residual blocks in the backbone.
    """
    builder, stem_width = GraphBuilder(), max(round(32 * width), 1)
    stages = _add_csp_darknet53(builder, stem_width, depth)
    top_down = [_add_neck_block(builder, stages[-1], 16 * stem_width, spp=True)]
    for skip, filters in (stages[-2], 8 * stem_width), (stages[-3], 4 * stem_width):
        upsampled = builder.add(Upsample((builder.add_conv(top_down[-1], filters, 1),)))
        concatenated = builder.add(Concat((builder.add_conv(skip, filters, 1), upsampled)))
        top_down.append(_add_neck_block(builder, concatenated, filters, spp=False))
    x, outputs = top_down.pop(), list[int]()
    for filters in 4 * stem_width, 8 * stem_width, 16 * stem_width:
        if outputs:
            concatenated = builder.add(
                Concat((builder.add_conv(x, filters, 3, stride=2), top_down.pop()))
            )
            x = _add_neck_block(builder, concatenated, filters, spp=False)
        outputs.append(_add_head_conv(builder, builder.add_conv(x, 2 * filters, 3), class_count))
    heads = (
        YoloHeadConfig(YOLOV4_ANCHORS[i : i + 3], scale)
        for i, scale in ((0, 1.2), (3, 1.1), (6, 1.05))
    )
    return YoloArchitecture(builder.build_graph(*outputs), tuple(heads), (416, 416))


def build_yolov4_tiny(class_count: int = 80) -> YoloArchitecture:
    """Build YOLOv4-tiny at 416 x 416."""
    builder = GraphBuilder()
    x = skip = builder.add_conv(builder.add_conv(0, 32, 3, stride=2), 64, 3, stride=2)
    for filters in 64, 128, 256:
        x = builder.add_conv(x, filters, 3)
        half = builder.add_conv(builder.add(Split((x,), 2, 1)), filters // 2, 3)
        skip = builder.add_conv(
            builder.add(Concat((builder.add_conv(half, filters // 2, 3), half))), filters, 1
        )
        x = builder.add(MaxPool((builder.add(Concat((x, skip))),), 2, 2))
    heads = YoloHeadConfig(TINY_ANCHORS[3:], 1.05), YoloHeadConfig(TINY_ANCHORS[1:4], 1.05)
    return YoloArchitecture(
        _build_tiny_neck(builder, builder.add_conv(x, 512, 3), skip, class_count), heads, (416, 416)
    )


def build_yolov3_small(class_count: int = 80) -> YoloArchitecture:
    """Build YOLOv3 at 1/8 of the width and 1/3 of the depth, for 192 px simulated scenes."""
    anchors = (
        *((7, 20), (16, 16), (11, 30)),
        *((16, 42), (32, 24), (24, 60)),
        *((54, 32), (42, 66), (92, 52)),
    )
    return build_yolov3(
        class_count, stem_width=4, repeats=(1, 1, 2, 2, 1), anchors=anchors, size=192
    )
