"""A loaded detector, with what the workflows must know about it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import tensorflow as tf

from advdet.attacks.losses import compute_detection_loss
from advdet.config.options import NamedObject
from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import LoadedDetector, list_class_indices, tile_class_indices
from advdet.detectors.yolo.presets import DEMO_WEIGHTS_PATH
from advdet.errors import UserError
from advdet.runs.training_images import TrainingImages
from advdet.structures.boxes import GroundTruth, RawPredictions
from apm_tf.config import DetectorConfig
from apm_tf.detectors.adapters import DetectorAdapter, NumPyDetector
from apm_tf.detectors.onnx.yolo import OnnxYoloDetector
from apm_tf.detectors.registry import DETECTOR_NAMES, load_detector, load_gradient_source

DEMO_TRAINING_IMAGES_PATH = DEMO_WEIGHTS_PATH.with_name("demo_training_images.txt")


@dataclass(frozen=True, eq=False)
class DetectorHandle:
    """A frozen detector. Calling it gives differentiable predictions before NMS.

    Attributes:
        model: The detector.
        name: Its name in records.
        config: The settings that load it again.
        fingerprint: Of its weights as loaded, before any tuning.
        training_images: Those that a run or the bundled `demo` was trained on.
    """

    model: LoadedDetector
    name: str
    config: DetectorConfig
    fingerprint: str
    training_images: TrainingImages

    @staticmethod
    def from_config(config: DetectorConfig, seed: int = 0) -> DetectorHandle:
        """Load `config.detector`. `seed` applies to `--weights=random`.

        Raises:
            UserError: The detector is unknown, or its files or its adapter are invalid.
        """
        name = str(config.detector)
        source = config.detector.value if isinstance(config.detector, NamedObject) else name
        if not isinstance(source, str | DetectorAdapter):
            raise UserError(
                f"detector is a {type(source).__name__}; wrap it in a TensorFlowDetector, a "
                "TorchDetector or a NumPyDetector (see docs/own_detector.md)."
            )
        resize_mode = cast("ResizeMode | None", config.resize)
        model = load_detector(
            source,
            config.weights,
            config.class_names,
            config.image_size,
            seed,
            resize_mode,
            config.onnx_head,
        )
        training_images = TrainingImages()
        if isinstance(model, DetectorAdapter) and not isinstance(model, OnnxYoloDetector):
            name = model.name or name
        elif name == "demo" and not config.weights:
            training_images = TrainingImages.from_file(DEMO_TRAINING_IMAGES_PATH)
        elif name not in DETECTOR_NAMES and not config.weights:
            training_images = TrainingImages.from_run(Path(name).expanduser())
        return DetectorHandle(model, name, config, model.compute_fingerprint(), training_images)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.model.class_names

    @property
    def image_size(self) -> tuple[int, int]:
        """The network input's height and width."""
        return self.model.image_size

    @property
    def runs_user_code(self) -> bool:
        return isinstance(self.model, DetectorAdapter) and not isinstance(
            self.model, OnnxYoloDetector
        )

    @property
    def black_box(self) -> NumPyDetector | None:
        """The model, if it has no gradients."""
        return self.model if isinstance(self.model, NumPyDetector) else None

    @cached_property
    def gradient_source(self) -> LoadedDetector:
        """The model, or a black box's surrogate. First read it outside a strategy's scope."""
        return load_gradient_source(self.model)

    def __call__(self, images: tf.Tensor) -> RawPredictions:
        """Map images [B, H, W, 3] in 0..1 to boxes [B, N, 4] and log-scores [B, N, classes]."""
        classes = tile_class_indices(list_class_indices(self.model), images)
        return self.model.predict_raw(images, classes)

    def compute_loss(self, images: tf.Tensor, ground_truth: GroundTruth) -> tf.Tensor:
        """Return each image's detection loss [B], which `--method=paper` minimizes."""
        predictions = self.model.predict_raw(images, ground_truth.labels)
        return compute_detection_loss(predictions, ground_truth)
