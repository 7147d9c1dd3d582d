"""`facebook/detr-resnet-50` as a `Detector`."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from advdet.attacks.losses import apply_logit_gradient
from advdet.data.class_names import COCO_IDS, COCO_NAMES
from advdet.data.preprocessing import ResizeMode, find_valid_regions
from advdet.detectors.base import FeatureOutputs, LocalForwardFn, NmsFn, check_image_size
from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.graph_model import (
    compute_array_fingerprint,
    compute_folded_feature_maps,
    gather_outputs,
)
from advdet.nn.local_inference import LocalInferenceModel
from advdet.nn.windows import Window, WindowedTensor, WindowScatter, crop_window
from advdet.runtime.device_weights import use_local_weights
from advdet.structures.boxes import (
    Detections,
    RawPredictions,
    compute_sizes,
    convert_centers_to_xyxy,
    rasterize_boxes,
)
from apm_tf.detectors.detr.network import STRIDE, DetrNetwork

REPOSITORY, WEIGHTS_FILE = "facebook/detr-resnet-50", "model.safetensors"
SHA256 = "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


@dataclass(frozen=True, eq=False)
class DetrDetector:
    """DETR as a `LoadedDetector` with features, local inference and a padding mask."""

    network: DetrNetwork
    class_names: tuple[str, ...] = COCO_NAMES
    image_size: tuple[int, int] = (800, 800)
    valid_region: tf.Tensor | None = None  # [B, 4] xyxy; by default, inferred from the images
    resize_mode: ResizeMode = "letterbox"
    size_multiple = STRIDE

    def bind_padding_mask(self, images: tf.Tensor) -> DetrDetector:
        """Fix the valid region. Without a padding mask, the boxes shift toward the padding."""
        return replace(self, valid_region=self._get_valid_region(images))

    def _get_valid_region(self, images: tf.Tensor) -> tf.Tensor:
        return find_valid_regions(images) if self.valid_region is None else self.valid_region

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        return self.predict_with_features(images, classes).predictions

    def predict_with_features(self, images: tf.Tensor, classes: tf.Tensor) -> FeatureOutputs:
        backbone, valid_region = self.network.backbone, self._get_valid_region(images)
        inputs = _preprocess_images(images, valid_region)
        maps = compute_folded_feature_maps(backbone.graph, inputs, backbone.get_folded_weights())
        predictions = self._predict_from_features(
            gather_outputs(maps, backbone.graph.outputs)[0], valid_region, classes
        )
        return FeatureOutputs(
            predictions, *(maps[index] for index in backbone.graph.backbone_indices)
        )

    def build_local_forward(
        self, windowed_images: WindowedTensor, classes: tf.Tensor
    ) -> LocalForwardFn:
        """Run only the backbone locally, since attention is global."""
        valid_region = self._get_valid_region(windowed_images.base)
        window = windowed_images.window and Window.create_clamped(
            windowed_images.window.origin - tf.cast(valid_region[:, 1::-1], tf.int32),
            windowed_images.window.size,
            windowed_images.window.expected_size,
            windowed_images.window.map_size,
        )
        local_model = LocalInferenceModel(
            self.network.backbone,
            WindowedTensor(_preprocess_images(windowed_images.base, valid_region), window),
        )
        scatter_images, scatter_features = (
            WindowScatter(windowed_images, None),
            WindowScatter(local_model.windowed_outputs[0], None),
        )

        def predict_window(window_pixels: tf.Tensor) -> RawPredictions:
            inputs = crop_window(
                _preprocess_images(scatter_images(window_pixels), valid_region), window
            )
            return self._predict_from_features(
                scatter_features(local_model(inputs)[0]), valid_region, classes
            )

        return predict_window

    def _predict_from_features(
        self, features: tf.Tensor, valid_region: tf.Tensor, classes: tf.Tensor
    ) -> RawPredictions:
        map_size = [side // STRIDE for side in self.image_size]
        with use_local_weights(self.network, self.network.transformer_weights):
            logits, boxes = self.network.apply_transformer(
                tf.ensure_shape(features, [None, *map_size, None]), compute_sizes(valid_region)
            )
        center, size = tf.split(
            boxes * tf.tile(compute_sizes(valid_region), [1, 2])[:, None], 2, -1
        )
        scores = tf.gather(
            tf.nn.log_softmax(logits), tf.gather(COCO_IDS, classes), axis=2, batch_dims=1
        )
        return RawPredictions(
            convert_centers_to_xyxy(valid_region[:, None, :2] + center, size),
            apply_logit_gradient(scores),
        )

    def postprocess(self, predictions: RawPredictions, nms_fn: NmsFn) -> Detections:
        """Select each query's best class. DETR needs no NMS."""
        return predictions.select_best_classes()

    def compute_fingerprint(self) -> str:
        return compute_array_fingerprint(self.network.weights)

    def resize_input(self, image_size: tuple[int, int]) -> DetrDetector:
        check_image_size(image_size, self.size_multiple)
        return replace(self, image_size=image_size)

    def copy_with_resize_mode(self, resize_mode: ResizeMode) -> DetrDetector:
        return replace(self, resize_mode=resize_mode)


def _preprocess_images(images: tf.Tensor, valid_region: tf.Tensor) -> tf.Tensor:
    """Normalize, move to the top left and zero-pad, as in training. Centering shifts the boxes."""
    size = images.shape[1:3]
    inputs = tf.where(
        rasterize_boxes(valid_region[:, None], size),
        (images - IMAGENET_MEAN) / IMAGENET_STD,
        0.0,
    )
    left, top = tf.split(tf.cast(valid_region[:, :2], tf.int32), 2, 1)
    rows, columns = (tf.range(size[0]) + top) % size[0], (tf.range(size[1]) + left) % size[1]
    order = tf.reshape(rows[:, :, None] * size[1] + columns[:, None], [-1, size[0] * size[1]])
    shifted = tf.gather(tf.reshape(inputs, [-1, size[0] * size[1], 3]), order, batch_dims=1)
    return tf.reshape(shifted, [-1, *size, 3])


def load_detr(weights: str | None, class_names: tuple[str, ...] | None, seed: int) -> DetrDetector:
    """Load a frozen DETR.

    Args:
        weights: A safetensors file, or "random". Defaults to downloading the published weights.
        class_names: Replacements for COCO's 80 names.
        seed: Seeds random weights.

    Raises:
        UserError: The download fails, or `weights` or `class_names` does not match the model.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if class_names and len(class_names) != len(COCO_NAMES):
        raise UserError(f"detr has COCO's 80 classes, and --class_names has {len(class_names)}.")
    network = DetrNetwork(seed)
    if weights != "random":
        path = Path(weights).expanduser() if weights else _download_weights()
        with wrap_parse_errors(path, f"the weights of {REPOSITORY}", SafetensorError):
            network.assign_weights(load_file(path))
    network.backbone.freeze()
    return DetrDetector(network, class_names or COCO_NAMES)


def _download_weights() -> Path:
    """Download to Hugging Face's cache, where another program may already have put the file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import
    from huggingface_hub.utils import logging

    logging.set_verbosity_error()
    url = f"https://huggingface.co/{REPOSITORY}/resolve/main/{WEIGHTS_FILE}"
    remedy = f"fetch {url} and pass --weights=FILE"
    try:
        path = Path(
            try_to_load_from_cache(REPOSITORY, WEIGHTS_FILE)
            or hf_hub_download(REPOSITORY, WEIGHTS_FILE)
        )
    except Exception as error:  # its HTTP client's errors have no common base
        raise UserError(f"Could not download detr from Hugging Face; {remedy}.") from error
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
            raise UserError(f"{path} has the wrong checksum; delete it, or {remedy}.")
    return path
