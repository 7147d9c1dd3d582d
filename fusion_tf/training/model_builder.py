"""The model that `train` starts with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from advdet.data.dataset import DetectionDataset
from advdet.detectors.base import check_image_size
from advdet.detectors.yolo.detector import YoloDetector
from advdet.detectors.yolo.presets import load_yolo
from advdet.errors import UserError
from advdet.runs.manifest import is_format_1_run
from fusion_tf.config import AVOD_SCALE, YOLO_SCALE, YOLO_SCALES, FusionTrainConfig
from fusion_tf.data.frame_cache import FrameCache
from fusion_tf.models.avod.config import SIZE_MULTIPLE, AvodConfig, Triple, fit_anchor_sizes
from fusion_tf.models.avod.detector import AvodDetector
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.compact_yolo import COMPACT_SIZE_MULTIPLE
from fusion_tf.models.initialization import initialize_from_camera_model, initialize_random_yolo
from fusion_tf.models.serialization import MODEL_FILE, get_yolo_class, load_model
from fusion_tf.models.yolo_fusion import NormalizationStats, YoloFusionDetector

MAX_DEFAULT_SIDE = 640  # pixels, as in the paper
YOLO_SIZE_MULTIPLE = 32
STATISTICS_IMAGE_COUNT = 500  # at most, evenly spaced
MIN_IMAGE_STD = 0.01


@dataclass(frozen=True)
class ModelBuilder:
    """Resolves `--model` and `--init`. At most one of the two initial models is set.

    Attributes:
        config: With the defaults of the network's scale.
        initial_model: A trained model of the same type.
        camera_detector: A trained detector for RGB images.
        image_statistics: The mean and standard deviation by which that detector's images are
            normalized.
    """

    config: FusionTrainConfig
    model_type: str
    initial_model: FusionDetector | None = None
    camera_detector: YoloDetector | None = None
    image_statistics: tuple[float, ...] = ()

    @staticmethod
    def from_config(config: FusionTrainConfig) -> ModelBuilder:
        """Load `--init`.

        Raises:
            UserError: `--init` is unreadable or does not fit `--model`, or a flag does not apply.
        """
        builder = _load_initial_model(config)
        defaults: dict[str, Any] = {}
        if not config.init:
            yolo_defaults = {"network": None, **YOLO_SCALES[config.network or "yolov4"]}
            defaults |= AVOD_SCALE if builder.is_avod else yolo_defaults
        for name in "network", *(YOLO_SCALE | AVOD_SCALE):
            if getattr(config, name) and name not in defaults:
                cause = "--init, which sets the network" if config.init else builder.model_type
                if name == "depth" and "network" in defaults:
                    cause = f"--network={config.network}"
                raise UserError(f"--{name} does not apply with {cause}.")
        values = {name: getattr(config, name) or default for name, default in defaults.items()}
        builder = replace(builder, config=replace(config, model=builder.model_type, **values))
        if builder.config.area:
            builder._build_avod_config(())
        return builder

    @property
    def is_avod(self) -> bool:
        return self.model_type == "avod"

    @property
    def trains_batch_norm(self) -> bool:
        if self.config.batch_norm != "auto":
            return self.config.batch_norm == "train"
        if self.initial_model:
            return not self.initial_model.frozen_statistics
        # The stored statistics say nothing of a first layer that reads only the LiDAR maps.
        return not self.camera_detector or self.model_type in ("depth", "late", "redundant")

    def compute_fingerprint(self) -> str:
        trained = self.initial_model or self.camera_detector
        return trained.compute_fingerprint() if trained else "none"

    def select_image_size(self, dataset: DetectionDataset) -> tuple[int, int]:
        """Return the network input's height and width."""
        size = self.config.parse_image_size() or (
            self.initial_model and self.initial_model.image_size
        )
        if not size:
            sides = dataset.entries[0].load().image.size
            scale = min(MAX_DEFAULT_SIDE / max(sides), 1)
            width, height = (
                max(round(side * scale / YOLO_SIZE_MULTIPLE), 1) * YOLO_SIZE_MULTIPLE
                for side in sides
            )
            size = height, width
        multiple = SIZE_MULTIPLE if self.is_avod else YOLO_SIZE_MULTIPLE
        if self.config.network == "compact":
            multiple = COMPACT_SIZE_MULTIPLE
        trained = self.initial_model or self.camera_detector
        check_image_size(size, trained.size_multiple if trained else multiple)
        return size

    def build_model(self, cache: FrameCache) -> FusionDetector:
        """Create new variables, so call this in the strategy's scope."""
        config, size, class_names = self.config, cache.image_size, cache.dataset.class_names
        if self.initial_model:
            model = self.initial_model.copy(class_names, config.seed)
        elif self.is_avod:
            avod_config = self._build_avod_config(fit_anchor_sizes(cache.collect_car_boxes()))
            model = AvodDetector.create_untrained(avod_config, size, config.seed)
        else:
            statistics, image_statistics = cache.compute_statistics(), self.image_statistics
            if self.camera_detector:
                camera_detector = self.camera_detector.copy_with_classes(class_names, config.seed)
                yolo = initialize_from_camera_model(self.model_type, camera_detector, config.seed)
            else:
                network = config.network or "yolov4"
                scale = tuple(getattr(config, name) for name in YOLO_SCALES[network])
                yolo = initialize_random_yolo(
                    self.model_type, class_names, scale, statistics.box_sizes, config.seed, network
                )
                if not is_format_1_run(config):
                    image_statistics = _compute_image_statistics(cache)
            normalization = NormalizationStats(statistics.mean, statistics.std, *image_statistics)
            model = get_yolo_class(self.model_type)(self.model_type, yolo, normalization)
        return replace(model.resize_input(size), frozen_statistics=not self.trains_batch_norm)

    def _build_avod_config(self, anchor_sizes: tuple[Triple, ...]) -> AvodConfig:
        config, area = self.config, self.config.parse_area()
        assert config.cell is not None
        assert config.width is not None
        try:
            return AvodConfig(area, config.cell, config.width, anchor_sizes)
        except ValueError as error:
            raise UserError(f"--area={config.area} at --cell={config.cell}: {error}.") from None


def _compute_image_statistics(cache: FrameCache) -> tuple[float, float]:
    """Return the mean and the standard deviation of the training images, in [0, 1]."""
    images = (
        np.asarray(cache.load_depth_sample(index).sample.image) / 255
        for index in range(0, len(cache.dataset), -(-len(cache.dataset) // STATISTICS_IMAGE_COUNT))
    )
    mean, mean_square = np.mean([(image.mean(), np.square(image).mean()) for image in images], 0)
    return float(mean), float(np.sqrt(max(mean_square - mean**2, MIN_IMAGE_STD**2)))


def _load_initial_model(config: FusionTrainConfig) -> ModelBuilder:
    is_run = config.init and (Path(config.init).expanduser() / MODEL_FILE).is_file()
    if config.weights and (is_run or not config.init):
        raise UserError("--weights needs --init with a Darknet detector's name or .cfg.")
    run = load_model(config.init) if config.init and is_run else None
    builder = ModelBuilder(config, config.model or (run.model_type if run else "early"))
    if not config.init:
        return builder
    if run and run.model_type == builder.model_type:
        return replace(builder, initial_model=run)
    if builder.is_avod:
        raise UserError(f"avod starts only from an avod run, and --init={config.init} is none.")
    if not run:
        detector = load_yolo(config.init, config.weights, flag_name="--init")
        return replace(builder, camera_detector=detector)
    if not isinstance(run, YoloFusionDetector) or run.model_type != "rgb":
        raise UserError(
            f"--init={config.init} is {run.model_type}; {builder.model_type} starts from a run of "
            "its own type, or from rgb."
        )
    return replace(builder, camera_detector=run.yolo, image_statistics=run.normalization[2:])
