"""The exported functions: a defense, alone or with a detector."""

from collections.abc import Callable
from functools import partial, reduce

import tensorflow as tf

from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import bind_padding_mask, list_class_indices, tile_class_indices
from advdet.detectors.postprocessing import (
    MAX_DETECTIONS,
    compute_nms_indices,
    predict_and_postprocess,
)
from advdet.structures.boxes import Detections, RawPredictions
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.deployment.resizing import InputMapping, build_padded_input, halve_image

INPUT_SPEC = tf.TensorSpec([None, None, 3], tf.uint8, "picture")
BATCH_INPUT_SPEC = tf.TensorSpec([None, None, None, 3], tf.uint8, "images")
BATCH_AXIS_NAMES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("images", "mask"), ("batch", "height", "width")),
    **dict.fromkeys(("boxes", "labels", "scores"), ("batch",)),
}

# Mask networks are trained on downscaled images and mistake sensor noise for a patch: at a factor
# of 1, `pretrained` removes over a third of a clean KITTI frame.
PYRAMID_FACTORS = (2, 4, 8)
PYRAMID_LOGIT_MARGIN = 2.0  # added to the logits, since the levels' false positives accumulate

type ServingFn = Callable[[tf.Tensor], dict[str, tf.Tensor]]
type ExportableDefense = SoftMaskDefense | HardMaskDefense


def build_defense_function(
    defense: ExportableDefense, image_size: tuple[int, int], resize_mode: ResizeMode = "letterbox"
) -> ServingFn:
    """Build the function that defends an image at the image's own resolution.

    The mask is the minimum of the mask at `image_size` and, for a larger image, the masks of an
    image pyramid. Kept pixels are not resampled. Inpainting is computed at `image_size`.

    Args:
        defense: Its mask network is applied at every scale.
        image_size: The height and width at which the result equals that of `defense`.
        resize_mode: How the image is fitted to `image_size`.

    Returns:
        A function from uint8 [H, W, 3] to `defended` [H, W, 3] and `mask` [H, W], both uint8.
    """

    def defend_image(picture: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.cast(picture, tf.float32)
        mapping = InputMapping.from_image(pixels, image_size, resize_mode)
        inputs = mapping.resize_image(pixels)
        input_mask = defense.compute_mask(defense.network(inputs)[0])
        pyramid_mask = _compute_pyramid_mask(defense, pixels, image_size)
        mask = tf.minimum(mapping.restore_size(input_mask), pyramid_mask)
        defended = pixels * mask
        if isinstance(defense, HardMaskDefense) and defense.inpainter:
            inpainted = defense.inpainter(inputs, input_mask * mapping.resize_mask(pyramid_mask))
            defended += (1 - mask) * mapping.restore_size(255 * inpainted)
        return {"defended": _round_to_uint8(defended), "mask": _round_to_uint8(255 * mask[..., 0])}

    return defend_image


def build_pipeline_function(
    defended_detector: DefendedDetector, min_score: float, resize_mode: ResizeMode = "letterbox"
) -> ServingFn:
    """Build the function that resizes an image, defends it and detects objects.

    Args:
        defended_detector: The detector and its defense, if any.
        min_score: Detections with a lower score are dropped.
        resize_mode: How the image is fitted to the detector's input.

    Returns:
        A function from uint8 [H, W, 3] to `boxes` [N, 4] (xyxy in image pixels), `labels` [N],
        `scores` [N] and, with a defense, `mask` [H, W] (uint8).
    """

    def detect_objects(picture: tf.Tensor) -> dict[str, tf.Tensor]:
        mapping = InputMapping.from_image(picture, defended_detector.image_size, resize_mode)
        inputs = mapping.resize_image(tf.cast(picture, tf.float32))
        defended, mask_output = inputs, {}
        if defended_detector.defense:
            defended, mask, _ = defended_detector.defense(inputs)
            mask_output["mask"] = _round_to_uint8(mapping.restore_size(255 * mask)[..., 0])
        detections = predict_and_postprocess(
            bind_padding_mask(defended_detector.detector, inputs),
            defended,
            list_class_indices(defended_detector),
            partial(_apply_portable_nms, min_score=min_score),
        )
        kept_indices = tf.where(detections.scores[0] >= min_score)[:, 0]
        xyxy, labels, scores = (tf.gather(field[0], kept_indices) for field in detections)
        boxes = mapping.restore_boxes(xyxy)
        return {"boxes": boxes, "labels": labels, "scores": scores} | mask_output

    return detect_objects


def build_batch_pipeline_function(
    defended_detector: DefendedDetector, min_score: float, resize_mode: ResizeMode = "letterbox"
) -> ServingFn:
    """Build the function of `build_pipeline_function` for a batch of images of one size.

    Returns:
        A function from uint8 [B, H, W, 3] to `boxes` [B, 100, 4], `labels` [B, 100], `scores`
        [B, 100] and, with a defense, `mask` [B, H, W] (uint8). Rows are in descending order of
        score, and unused rows are 0. A certified defense has more than 100 rows.
    """

    def detect_objects(images: tf.Tensor) -> dict[str, tf.Tensor]:
        mapping = InputMapping.from_image(images[0], defended_detector.image_size, resize_mode)
        inputs = mapping.resize_batch(tf.cast(images, tf.float32))
        defended, mask_output = inputs, {}
        if defended_detector.defense:
            defended, mask, _ = defended_detector.defense(inputs)
            mask_output["mask"] = _round_to_uint8(mapping.restore_masks(255 * mask[..., 0]))
        xyxy, labels, scores = predict_and_postprocess(
            bind_padding_mask(defended_detector.detector, inputs),
            defended,
            list_class_indices(defended_detector),
            partial(_apply_batch_nms, min_score=min_score),
        )
        is_kept = tf.cast(scores >= min_score, tf.float32)
        return {
            "boxes": mapping.restore_boxes(xyxy) * is_kept[..., None],
            "labels": labels * tf.cast(is_kept, tf.int32),
            "scores": scores * is_kept,
        } | mask_output

    return detect_objects


def build_static_input_spec(image_size: tuple[int, int]) -> tf.TensorSpec:
    """Return the input of `build_static_pipeline_function`, in the layout of an OpenCV blob."""
    return tf.TensorSpec([1, 3, *image_size], tf.float32, "images")


def build_static_pipeline_function(defended_detector: DefendedDetector) -> ServingFn:
    """Build the defense and the detector without resizing and NMS, which have dynamic shapes.

    Returns:
        A function from float32 RGB [1, 3, h, w] in 0..1 to `boxes` [1, N, 4] (xyxy in input
        pixels), `scores` [1, N, classes] and, with a defense, `mask` [1, h, w] in 0..1.
    """

    def predict_boxes(images: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = tf.transpose(images, [0, 2, 3, 1])
        defended, mask_output = inputs, {}
        if defended_detector.defense:
            defended, mask, _ = defended_detector.defense(inputs)
            mask_output["mask"] = tf.reshape(mask, mask.shape[:3])
        classes = tile_class_indices(list_class_indices(defended_detector), inputs)
        detector = bind_padding_mask(defended_detector.detector, inputs)
        xyxy, log_scores = detector.predict_raw(defended, classes)
        return {"boxes": xyxy, "scores": tf.exp(log_scores)} | mask_output

    return predict_boxes


def _compute_pyramid_mask(
    defense: ExportableDefense, pixels: tf.Tensor, image_size: tuple[int, int]
) -> tf.Tensor:
    """Return the minimum [H, W, 1] of the pyramid levels' masks for pixels [H, W, 3] in 0..255.

    A level counts only if it exceeds half of `image_size`, so none does for an image that fits.
    """
    height, width = tf.shape(pixels)[0], tf.shape(pixels)[1]
    masks = []
    for factor in PYRAMID_FACTORS:
        pixels = halve_image(pixels)
        inputs = build_padded_input(pixels, defense.network.graph.size_multiple)
        (logits,) = defense.network(inputs)
        is_unused = (2 * height <= factor * image_size[0]) & (2 * width <= factor * image_size[1])
        mask = tf.squeeze(defense.compute_mask(logits + PYRAMID_LOGIT_MARGIN), 0)
        mask = tf.maximum(mask, tf.cast(is_unused, tf.float32))
        columns = tf.gather(mask, tf.range(width) // factor, axis=1)
        masks.append(tf.gather(columns, tf.range(height) // factor))
    return reduce(tf.minimum, masks)


def _round_to_uint8(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(values + 0.5, 0, 255), tf.uint8)


def _apply_batch_nms(
    predictions: RawPredictions, classes: tuple[int, ...], iou: float, min_score: float
) -> Detections:
    """Apply `_apply_portable_nms` to each image, and pad its result to `MAX_DETECTIONS` rows."""

    def suppress_image(image_predictions: RawPredictions) -> Detections:
        batch = RawPredictions(*(field[None] for field in image_predictions))
        xyxy, labels, scores = (x[0] for x in _apply_portable_nms(batch, classes, iou, min_score))
        padding = [0, MAX_DETECTIONS - tf.shape(scores)[0]]
        return Detections(
            tf.pad(xyxy, [padding, [0, 0]]), tf.pad(labels, [padding]), tf.pad(scores, [padding])
        )

    spec, rows = tf.TensorSpec, MAX_DETECTIONS
    signature = Detections(spec([rows, 4]), spec([rows], tf.int32), spec([rows]))
    return tf.map_fn(suppress_image, predictions, fn_output_signature=signature)


def _apply_portable_nms(
    predictions: RawPredictions, classes: tuple[int, ...], iou: float, min_score: float
) -> Detections:
    """Apply per-class NMS to a batch of one image.

    LiteRT has only class-agnostic NMS, so each class's boxes are offset to a region of their own.
    """
    all_scores = tf.exp(tf.reshape(predictions.log_scores, [-1]))
    # A sentinel with zero area keeps the tensors below from being empty.
    all_scores = tf.concat([all_scores, [min_score]], 0)
    flat_indices = tf.cast(tf.where(all_scores >= min_score)[:, 0], tf.int32)
    xyxy = tf.gather(tf.pad(predictions.xyxy[0], [[0, 1], [0, 0]]), flat_indices // len(classes))
    is_prediction = flat_indices < tf.size(all_scores) - 1
    scores = tf.gather(all_scores, flat_indices) * tf.cast(is_prediction, tf.float32)
    class_columns = flat_indices % len(classes)
    region_size = tf.reduce_max(xyxy) - tf.reduce_min(xyxy) + 1
    offsets = tf.cast(class_columns, tf.float32)[:, None] * region_size
    padded_indices, kept_count = compute_nms_indices(xyxy + offsets, scores, iou, 0.0)
    kept_indices = padded_indices[:kept_count]
    labels = tf.gather(classes, class_columns)
    return Detections(*(tf.gather(field, kept_indices)[None] for field in (xyxy, labels, scores)))
