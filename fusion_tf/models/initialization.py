"""Initial weights for training: random, or copied from a trained RGB YOLO."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from advdet.detectors.yolo.architectures import build_yolov4
from advdet.detectors.yolo.config import YoloArchitecture, YoloHeadConfig
from advdet.detectors.yolo.detector import YoloDetector
from fusion_tf.models.compact_yolo import build_compact_yolo
from fusion_tf.models.fusion_architectures import SENSOR_CHANNEL_COUNTS, build_fusion_architecture

SCALE_XY = 2.0  # a center can lie half a cell outside its cell, so four cells learn each box
_TERCILE_MEDIANS = (1 / 6, 1 / 2, 5 / 6)
_ARCHITECTURE_BUILDERS: dict[str, Callable[..., YoloArchitecture]] = {
    "yolov4": build_yolov4,
    "compact": build_compact_yolo,
}


def fit_head_anchors(box_sizes: np.ndarray, head_count: int = 3) -> tuple[YoloHeadConfig, ...]:
    """Return a head per area quantile of `box_sizes` [M, 2], with an anchor per aspect tercile."""
    medians = (np.arange(head_count) + 0.5) / head_count
    log_width, log_height = np.log(np.maximum(box_sizes, 1)).T
    sqrt_aspects = np.exp(np.quantile(log_width - log_height, _TERCILE_MEDIANS) / 2).tolist()
    sqrt_areas = np.exp(np.quantile(log_width + log_height, medians) / 2).tolist()
    return tuple(
        YoloHeadConfig(tuple((size * ratio, size / ratio) for ratio in sqrt_aspects), SCALE_XY)
        for size in sqrt_areas
    )


def initialize_random_yolo(
    model_type: str,
    class_names: Sequence[str],
    scale: tuple[float, ...],
    box_sizes: np.ndarray,
    seed: int,
    network: str = "yolov4",
) -> YoloDetector:
    """Create a YOLO with random weights for the inputs of `model_type`.

    Args:
        model_type: A key of `MODEL_TYPES` other than "avod".
        class_names: The name of each class index.
        scale: Multipliers of the width and, for YOLOv4, of the depth.
        box_sizes: [M, 2] widths and heights in pixels, to which the anchors are fitted.
        seed: Seeds the weights.
        network: "yolov4" or "compact".
    """
    rgb_architecture = _ARCHITECTURE_BUILDERS[network](len(class_names), *scale)
    heads = fit_head_anchors(box_sizes, len(rgb_architecture.heads))
    architecture, _ = build_fusion_architecture(replace(rgb_architecture, heads=heads), model_type)
    return YoloDetector.create_untrained(architecture, class_names, seed)


def initialize_from_camera_model(
    model_type: str, camera_model: YoloDetector, seed: int
) -> YoloDetector:
    """Create a YOLO for the inputs of `model_type` with the weights of the RGB `camera_model`.

    The weights of added channels are zero, so each fused head initially equals `camera_model`.
    A layer that reads only the maps keeps its random weights, because zeros would block the signal.
    """
    architecture, rgb_indices = build_fusion_architecture(camera_model.architecture, model_type)
    yolo = YoloDetector.create_untrained(architecture, camera_model.class_names, seed)
    graph = architecture.graph
    for index, conv in graph.convs.items():
        reads_input = camera_model.network.graph.nodes[rgb_indices[index]].sources == (0,)
        if reads_input and graph.channels[conv.sources[0]] == SENSOR_CHANNEL_COUNTS["lidar"]:
            continue
        source_block = camera_model.network.get_block(rgb_indices[index])
        for variable in yolo.network.get_block(index).weights:
            value = getattr(source_block, variable.name).numpy()
            padding = [(0, count) for count in np.subtract(variable.shape, value.shape)]
            variable.assign(np.pad(value, padding))
    return yolo
