"""Postprocessing of raw predictions into detections."""

import tensorflow as tf

from advdet.detectors.base import (
    Detector,
    NmsFn,
    SupportsMerge,
    SupportsPostprocess,
    list_class_indices,
    tile_class_indices,
)
from advdet.structures.boxes import Detections, RawPredictions

SCORE_FLOOR = 0.001  # AP needs the entire precision-recall curve
NMS_IOU = 0.45
MAX_DETECTIONS = 100  # per image, as in COCO's AP


def convert_to_unit_range(images: tf.Tensor) -> tf.Tensor:
    """Convert uint8 images, or floating-point ones in [0, 1], to float32 in [0, 1].

    Raises:
        TypeError: `images` has another integer dtype.
        tf.errors.InvalidArgumentError: A floating-point value is outside [0, 1]. Values up to 255
            would otherwise silently give no detections.
    """
    images = tf.convert_to_tensor(images)
    if images.dtype == tf.uint8:
        return tf.cast(images, tf.float32) / 255
    if not images.dtype.is_floating:
        raise TypeError(f"images must be uint8, or floats in 0..1, received {images.dtype.name}.")
    is_in_range = tf.reduce_all((images >= 0) & (images <= 1))
    with tf.control_dependencies([tf.Assert(is_in_range, ["Float images must be in 0..1."])]):
        return tf.identity(tf.cast(images, tf.float32))


def detect_objects(
    detector: Detector, images: tf.Tensor, classes: tuple[int, ...] | None = None
) -> Detections:
    """Detect objects, with per-class NMS or the detector's own postprocessing.

    Args:
        detector: Any detector.
        images: RGB [B, H, W, 3] at `detector.image_size`, uint8 or floating point in [0, 1].
        classes: The class indices to detect. Defaults to all.

    Returns:
        Rows by descending score, padded with a score of 0: `MAX_DETECTIONS` per image, unless
        the detector is a `SupportsMerge`.
    """
    return predict_and_postprocess(
        detector, convert_to_unit_range(images), classes or list_class_indices(detector), apply_nms
    )


def predict_and_postprocess(
    detector: Detector, images: tf.Tensor, classes: tuple[int, ...], nms_fn: NmsFn
) -> Detections:
    """Run `detect_objects` on float32 images in [0, 1], with `nms_fn` instead of `apply_nms`."""
    if isinstance(detector, SupportsMerge):
        return detector.detect_merged(images, classes, nms_fn)
    if isinstance(detector, SupportsPostprocess):
        all_classes = tile_class_indices(list_class_indices(detector), images)
        predictions = detector.predict_raw(images, all_classes)
        return _filter_classes(detector.postprocess(predictions, nms_fn), classes)
    predictions = detector.predict_raw(images, tile_class_indices(classes, images))
    return nms_fn(predictions, classes, NMS_IOU)


def _filter_classes(detections: Detections, classes: tuple[int, ...]) -> Detections:
    is_requested = tf.reduce_any(detections.labels[..., None] == classes, -1)
    keep_mask = is_requested & (detections.scores >= SCORE_FLOOR)
    detections = detections._replace(scores=tf.where(keep_mask, detections.scores, 0.0))
    return Detections(*(field[:, :MAX_DETECTIONS] for field in sort_detections(detections)))


def sort_detections(detections: Detections, keys: tf.Tensor | None = None) -> Detections:
    """Sort each image's rows by descending `keys`, by default the scores. The sort is stable."""
    order = tf.argsort(
        detections.scores if keys is None else keys, direction="DESCENDING", stable=True
    )
    return Detections(*(tf.gather(field, order, batch_dims=1) for field in detections))


def apply_nms(
    predictions: RawPredictions,
    classes: tuple[int, ...],
    iou_threshold: float = NMS_IOU,
    min_score: float = SCORE_FLOOR,
) -> Detections:
    """Apply NMS within each class. `classes` has the class index of each score column."""
    xyxy, scores, columns, _ = tf.image.combined_non_max_suppression(
        predictions.xyxy[:, :, None],
        tf.exp(predictions.log_scores),
        MAX_DETECTIONS,
        MAX_DETECTIONS,
        iou_threshold,
        min_score,
        clip_boxes=False,
    )
    return Detections(xyxy, tf.gather(classes, tf.cast(columns, tf.int32)), scores)


def compute_nms_indices(
    xyxy: tf.Tensor,
    scores: tf.Tensor,
    iou_threshold: float,
    score_threshold: float,
    max_count: int = MAX_DETECTIONS,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply class-agnostic NMS to one image's boxes [N, 4] and scores [N].

    LiteRT always pads the indices, so `tf.image.non_max_suppression` would differ there.

    Returns:
        The kept indices [max_count], padded with 0, and their count without the padding.
    """
    return tf.raw_ops.NonMaxSuppressionV4(
        boxes=xyxy,
        scores=scores,
        max_output_size=max_count,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        pad_to_max_output_size=True,
    )
