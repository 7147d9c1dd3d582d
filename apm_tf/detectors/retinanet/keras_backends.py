"""All code that depends on keras-cv and keras-hub. Both are slow to import, so imports are lazy."""

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from advdet.errors import UserError
from apm_tf.detectors.detr.detector import IMAGENET_MEAN, IMAGENET_STD
from apm_tf.detectors.keras_state import isolate_keras_state

COCO_PRESET = "retinanet_resnet50_fpn_coco"
DEFAULT_IMAGE_SIZE = (640, 640)  # for a model that specifies none

type ImageSize = tuple[int, int]
type ModelConfig = dict[str, Any]


class RetinaNetComponents(NamedTuple):
    """The parts of a RetinaNet that the two libraries expose differently."""

    backbone: keras.Layer  # returns feature maps by level, as the pyramid does
    pyramid: keras.Layer
    generate_anchors: Callable[[ImageSize], np.ndarray]  # [N, 4] xyxy
    decoding_matrix: np.ndarray  # [4, 4]: from the box head's outputs to (dx, dy, log dw, log dh)
    fixed_size: ImageSize | None
    default_size: ImageSize
    scale: np.ndarray  # from pixels in [0, 1] to the backbone's input
    offset: np.ndarray


def get_components(model: keras.Model) -> RetinaNetComponents:
    """Extract a model's components, or raise `UserError` if it is neither library's RetinaNet."""
    model_type = type(model).__module__.partition(".")[0], type(model).__name__
    if model_type not in (("keras_cv", "RetinaNet"), ("keras_hub", "RetinaNetObjectDetector")):
        raise UserError(
            f"--detector contains a {model_type[1]}, not a RetinaNet of keras-cv or keras-hub."
        )
    shape = tuple(model.inputs[0].shape[1:3])
    fixed_size = shape if all(shape) else None
    return (_get_keras_cv_components if model_type[0] == "keras_cv" else _get_keras_hub_components)(
        model, fixed_size
    )


def _concatenate_anchors(levels: dict[str, Any], box_format: str, size: ImageSize) -> np.ndarray:
    anchors = tf.concat(list(levels.values()), 0)
    return np.asarray(keras.utils.bounding_boxes.convert_format(anchors, box_format, "xyxy", *size))


def _get_keras_cv_components(
    model: keras.Model, fixed_size: ImageSize | None
) -> RetinaNetComponents:
    anchor_generator = model.anchor_generator
    return RetinaNetComponents(
        model.feature_extractor,
        model.feature_pyramid,
        lambda size: _concatenate_anchors(
            anchor_generator(image_shape=(*size, 3)), anchor_generator.bounding_box_format, size
        ),
        np.diag(np.array([0.1, 0.1, 0.2, 0.2], "f"))[[1, 0, 3, 2]],  # its variances, and y before x
        fixed_size,
        fixed_size or DEFAULT_IMAGE_SIZE,
        np.array(255, np.float32),
        np.array(0, np.float32),
    )


def _get_keras_hub_components(
    model: keras.Model, fixed_size: ImageSize | None
) -> RetinaNetComponents:
    anchor_generator, converter = (
        model.anchor_generator,
        getattr(model.preprocessor, "image_converter", None),
    )
    size, scale, offset = (getattr(converter, n, None) for n in ("image_size", "scale", "offset"))
    return RetinaNetComponents(
        model.backbone.get_layer("backbone"),
        model.backbone.feature_pyramid,
        lambda size: _concatenate_anchors(
            anchor_generator(tf.zeros([1, *size, 3])), anchor_generator.bounding_box_format, size
        ),
        np.eye(4, dtype=np.float32),
        fixed_size,
        fixed_size or size or DEFAULT_IMAGE_SIZE,
        255 * np.array(1 if scale is None else scale, np.float32),
        np.array(0 if offset is None else offset, np.float32),
    )


def get_model_config(model: keras.Model, class_count: int | None = None) -> ModelConfig:
    """Serialize the model without its weights to JSON values, optionally for `class_count`."""
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
    config.pop("compile_config", None)
    if class_count:
        arguments = config["config"]
        arguments["num_classes"] = class_count
        if "classification_head" in arguments:  # an argument in keras-cv; keras-hub builds it
            head = arguments["classification_head"]["config"]
            output_layer = head["layers"][-1]["config"] if "layers" in head else head
            key = "filters" if "filters" in output_layer else "output_filters"
            output_layer[key] = output_layer[key] // model.num_classes * class_count
    return config


def build_model(config: ModelConfig, seed: int = 0) -> keras.Model:
    """Deserialize a model in Keras's safe mode, which refuses stored functions."""
    if config["module"].startswith("keras_hub"):
        import_keras_hub()
    with isolate_keras_state(seed):
        return keras.saving.deserialize_keras_object(config, safe_mode=True)


def import_keras_hub() -> ModuleType:
    """Import keras-hub, or raise `UserError` if it is not installed."""
    try:
        with isolate_keras_state():  # default arguments construct initializers
            import keras_hub
    except ImportError as error:
        raise UserError(
            "This --detector needs keras-hub; install advdet's extra, [hub]."
        ) from error
    return keras_hub


def build_coco_model(seed: int) -> keras.Model:
    """Build the architecture of `COCO_PRESET`, with random weights from `seed`."""
    models = import_keras_hub().models
    with isolate_keras_state(seed):
        resnet = models.ResNetBackbone(
            [64], [7], [64, 128, 256, 512], [3, 4, 6, 3], [1, 2, 2, 2], "bottleneck_block"
        )
        converter = import_keras_hub().layers.RetinaNetImageConverter(
            (800, 800),
            (1 / 255 / IMAGENET_STD).tolist(),
            (-IMAGENET_MEAN / IMAGENET_STD).tolist(),
        )
        return models.RetinaNetObjectDetector(
            models.RetinaNetBackbone(resnet, min_level=3, max_level=7, use_p5=False),
            num_classes=91,
            preprocessor=models.RetinaNetObjectDetectorPreprocessor(converter),
            compile=False,
        )


def build_small_model(class_count: int, seed: int) -> keras.Model:
    """Build a RetinaNet with few channels and small anchors, for simulated scenes."""
    with isolate_keras_state():  # default arguments construct initializers
        import keras_cv

    def build_head(outputs_per_anchor: int) -> keras.Layer:
        layers = (
            keras.layers.Conv2D(32, 1, activation="relu"),
            keras.layers.Conv2D(9 * outputs_per_anchor, 3, padding="same"),
        )
        return keras.Sequential(list(layers))

    with isolate_keras_state(seed):
        anchors = keras_cv.layers.AnchorGenerator(
            "xyxy",
            sizes=[14.0, 28.0, 56.0, 112.0, 224.0],
            scales=[2 ** (step / 3) for step in range(3)],
            aspect_ratios=[0.38, 0.8, 1.6],
            strides=[8, 16, 32, 64, 128],
        )
        return keras_cv.models.RetinaNet(
            keras_cv.models.YOLOV8Backbone([16, 32, 48, 64], [1, 1, 1, 1], include_rescaling=True),
            class_count,
            "xyxy",
            anchors,
            classification_head=build_head(class_count),
            box_head=build_head(4),
        )
