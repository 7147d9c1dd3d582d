"""A small detector of each type."""

from pathlib import Path
from tempfile import TemporaryDirectory

from factories import IMAGE_SIDE, SIMULATED_NAMES, build_hub_retinanet, build_tiny_detector
from onnx_factories import build_ultralytics_model, build_yolox_model, save_model

from apm_tf.detectors.registry import load_detector
from apm_tf.detectors.retinanet.detector import RetinaNetDetector
from apm_tf.detectors.surrogate import SurrogateDetector

IMAGE_SIZE = (IMAGE_SIDE, IMAGE_SIDE)


def load_onnx_model(model, **options):
    with TemporaryDirectory() as directory:
        return load_detector(str(save_model(model, Path(directory))), **options)


DETECTOR_FACTORIES = {
    "onnx": lambda: load_onnx_model(build_ultralytics_model()),
    "onnx-top-k": lambda: load_onnx_model(build_ultralytics_model("top-k")),
    "onnx-yolox": lambda: load_onnx_model(
        build_yolox_model(is_dynamic=True), onnx_head="yolox", image_size=IMAGE_SIDE
    ),
    "yolo": build_tiny_detector,
    "detr": lambda: load_detector("detr", "random", image_size=IMAGE_SIDE),
    "keras-cv": lambda: load_detector("retinanet-small", "random", image_size=IMAGE_SIDE),
    "keras-hub": lambda: RetinaNetDetector(build_hub_retinanet(), SIMULATED_NAMES, IMAGE_SIZE),
    "surrogate": lambda: SurrogateDetector(
        build_tiny_detector().resize_input((96, 32)), SIMULATED_NAMES[::-1], IMAGE_SIZE
    ),
}
