"""A RetinaNet (Lin et al., 2017) of keras-cv or keras-hub, as a `TrainableDetector`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from advdet.data.class_names import match_classes
from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import (
    FeatureOutputs,
    NmsFn,
    check_class_count,
    check_image_size,
    list_class_indices,
)
from advdet.detectors.postprocessing import MAX_DETECTIONS, SCORE_FLOOR, compute_nms_indices
from advdet.detectors.yolo.box_decoding import MAX_LOG_SIZE
from advdet.errors import UserError
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.nn.serialization import save_arrays
from advdet.runtime.device_weights import use_local_weights
from advdet.structures.boxes import (
    Detections,
    GroundTruth,
    RawPredictions,
    compute_centers,
    compute_pairwise_iou,
    compute_sizes,
    convert_centers_to_xyxy,
)
from apm_tf.detectors.retinanet.keras_backends import (
    RetinaNetComponents,
    build_model,
    get_components,
    get_model_config,
)

POSITIVE_IOU, NEGATIVE_IOU = 0.5, 0.4
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0
CLASS_PRIOR = -4.6  # the logit of 0.01


@dataclass(frozen=True, eq=False)
class RetinaNetDetector:
    """Raises `UserError` if `class_names` or `image_size` does not match `network`."""

    network: keras.Model  # the library's model
    class_names: tuple[str, ...]
    image_size: tuple[int, int]
    resize_mode: ResizeMode = "letterbox"
    size_multiple = 32

    def __post_init__(self) -> None:
        check_image_size(self.image_size, self.size_multiple)
        check_class_count(self.class_names, self.network.num_classes)
        if (fixed_size := self._components.fixed_size) and fixed_size != self.image_size:
            raise UserError(
                f"This RetinaNet takes only {fixed_size[1]} x {fixed_size[0]} pixels; for "
                "--image_size, --method=hardened or --method=sac, build its backbone with a "
                "dynamic input size."
            )

    @cached_property
    def _components(self) -> RetinaNetComponents:
        return get_components(self.network)

    @cached_property
    def _anchors(self) -> np.ndarray:
        with tf.init_scope():
            return self._components.generate_anchors(self.image_size)

    def _run_network(
        self, images: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        """Return offsets [B, N, 4], logits [B, N, K] and the backbone's last two feature maps."""
        components, network = self._components, self.network
        inputs = images * components.scale + components.offset

        def apply_head(head: keras.Layer, channels: int) -> tf.Tensor:
            outputs = [tf.cast(head(level, training=training), tf.float32) for level in levels]
            flat = tf.concat([tf.reshape(y, [tf.shape(y)[0], -1]) for y in outputs], 1)
            return tf.reshape(flat, [-1, len(self._anchors), channels])

        with use_local_weights(network):
            maps = components.backbone(inputs, training=training)
            levels = tf.nest.flatten(components.pyramid(maps, training=training))
            logits = apply_head(network.classification_head, len(self.class_names))
            return apply_head(network.box_head, 4), logits, tf.nest.flatten(maps)[-2:]

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        return self.predict_with_features(images, classes).predictions

    def predict_with_features(self, images: tf.Tensor, classes: tf.Tensor) -> FeatureOutputs:
        offsets, logits, maps = self._run_network(images)
        center_offsets, log_scales = tf.split(offsets @ self._components.decoding_matrix, 2, -1)
        size = compute_sizes(self._anchors)
        xyxy = convert_centers_to_xyxy(
            compute_centers(self._anchors) + center_offsets * size,
            size * tf.exp(tf.minimum(log_scales, MAX_LOG_SIZE)),
        )
        log_scores = tf.math.log_sigmoid(tf.gather(logits, classes, axis=2, batch_dims=1))
        return FeatureOutputs(RawPredictions(xyxy, log_scores), *maps)

    def postprocess(self, predictions: RawPredictions, nms_fn: NmsFn) -> Detections:
        """Apply the NMS of the model's decoder, but down to the score threshold that AP needs."""
        decoder = self.network.prediction_decoder
        if "MultiClass" in type(decoder).__name__:
            return nms_fn(predictions, list_class_indices(self), decoder.iou_threshold)

        def apply_class_agnostic_nms(image_predictions: RawPredictions) -> Detections:
            scores = tf.exp(tf.reduce_max(image_predictions.log_scores, -1))
            kept_indices, kept_count = compute_nms_indices(
                image_predictions.xyxy, scores, decoder.iou_threshold, SCORE_FLOOR
            )
            xyxy, log_scores, scores = (
                tf.gather(field, kept_indices) for field in (*image_predictions, scores)
            )
            is_valid = tf.range(MAX_DETECTIONS) < kept_count
            labels = tf.argmax(log_scores, -1, tf.int32)
            return Detections(xyxy, labels, tf.where(is_valid, scores, 0.0))

        spec, rows = tf.TensorSpec, MAX_DETECTIONS
        output_signature = Detections(spec([rows, 4]), spec([rows], tf.int32), spec([rows]))
        return tf.map_fn(
            apply_class_agnostic_nms, predictions, fn_output_signature=output_signature
        )

    def compute_training_loss(
        self, images: tf.Tensor, ground_truth: GroundTruth, batch_statistics: bool
    ) -> tf.Tensor:
        """Sum focal and smooth L1 losses, divided by each image's count of positive anchors."""
        offsets, logits, _ = self._run_network(images, batch_statistics)
        anchors = self._anchors
        iou = tf.where(
            ground_truth.valid[:, None], compute_pairwise_iou(anchors[None], ground_truth.xyxy), 0.0
        )
        best_iou, box_indices = tf.reduce_max(iou, -1), tf.argmax(iou, -1)
        xyxy, labels = (tf.gather(field, box_indices, batch_dims=1) for field in ground_truth[:2])
        positive = tf.cast(best_iou >= POSITIVE_IOU, tf.float32)
        loss_mask = positive + tf.cast(best_iou < NEGATIVE_IOU, tf.float32)

        center_offsets = (compute_centers(xyxy) - compute_centers(anchors)) / compute_sizes(anchors)
        log_scales = tf.math.log(tf.maximum(compute_sizes(xyxy), 1e-3) / compute_sizes(anchors))
        encoding_matrix = np.linalg.inv(self._components.decoding_matrix)
        target_offsets = tf.concat([center_offsets, log_scales], -1) @ encoding_matrix
        box_loss = positive * keras.losses.huber(target_offsets, offsets)

        one_hot = tf.one_hot(labels, len(self.class_names)) * positive[..., None]
        error_probability = one_hot + (1 - 2 * one_hot) * tf.sigmoid(logits)
        alpha = 1 - FOCAL_ALPHA + (2 * FOCAL_ALPHA - 1) * one_hot
        weight = alpha * error_probability**FOCAL_GAMMA
        focal_loss = weight * tf.nn.sigmoid_cross_entropy_with_logits(one_hot, logits)
        total = tf.reduce_sum(box_loss + loss_mask * tf.reduce_sum(focal_loss, -1), -1)
        return total / tf.maximum(tf.reduce_sum(positive, -1), 1)

    def compute_fingerprint(self) -> str:
        return compute_array_fingerprint(self.network.weights)

    def resize_input(self, image_size: tuple[int, int]) -> RetinaNetDetector:
        return replace(self, image_size=image_size)

    def copy_with_resize_mode(self, resize_mode: ResizeMode) -> RetinaNetDetector:
        return replace(self, resize_mode=resize_mode)

    def copy_with_classes(self, class_names: Sequence[str], seed: int) -> RetinaNetDetector:
        network = build_model(get_model_config(self.network, len(class_names)), seed)
        class_mapping = match_classes(class_names, self.class_names)
        kernel, bias = network.classification_head.weights[-2:]
        for source_weight, target_weight in zip(self.network.weights, network.weights, strict=True):
            value = source_weight.numpy()
            if target_weight is kernel or target_weight is bias:
                source_value = value.reshape(-1, len(self.class_names))
                initial_value = np.full(
                    target_weight.shape, CLASS_PRIOR if target_weight is bias else 0, np.float32
                )
                value = initial_value.reshape(-1, len(class_names))
                value[:, list(class_mapping)] = source_value[:, list(class_mapping.values())]
            target_weight.assign(value.reshape(target_weight.shape))
        return replace(self, network=network, class_names=tuple(class_names))

    def save(self, path: Path) -> None:
        arrays = {f"weight_{i}": weight.numpy() for i, weight in enumerate(self.network.weights)}
        save_arrays(
            path,
            arrays,
            retinanet=get_model_config(self.network),
            class_names=self.class_names,
            image_size=self.image_size,
            resize=self.resize_mode,
        )
