"""Adapters for a custom detector: a TensorFlow or PyTorch function, or any NumPy function."""

import threading
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import tensorflow as tf

from advdet.adapters.detector_outputs import (
    OUTPUT_NAMES,
    SCORE_EPSILON,
    check_output_values,
    convert_outputs,
    parse_class_names,
    parse_image_size,
    select_class_scores,
)
from advdet.adapters.loading import (
    call_adapter_function,
    compute_function_fingerprint,
    get_probe_images,
)
from advdet.attacks.losses import MASKED_LOG_SCORE
from advdet.data.preprocessing import PAD_VALUE, ResizeMode, parse_resize_mode
from advdet.detectors.base import NmsFn, check_image_size
from advdet.detectors.postprocessing import MAX_DETECTIONS
from advdet.errors import UserError
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.structures.boxes import Detections, RawPredictions

SUBJECT = "The detector"  # of error messages


class DetectorAdapter:
    """The base class of the detectors that call a user's function. A `LoadedDetector`."""

    size_multiple = 1
    is_resizable = True

    def __init__(
        self,
        function: Callable[[Any], Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int],
        *,
        name: str | None = None,
        resize: ResizeMode = "letterbox",
    ) -> None:
        self.function, self.class_names = function, parse_class_names(class_names)
        self.image_size = parse_image_size(image_size)
        self.name = name
        self.resize_mode = parse_resize_mode(resize)

    def validate_outputs(self) -> None:
        """Call the function on probe images, and raise `UserError` if its outputs are invalid."""
        raise NotImplementedError

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        raise NotImplementedError

    def compute_fingerprint(self) -> str:
        raise NotImplementedError

    def resize_input(self, image_size: tuple[int, int]) -> Self:
        check_image_size(image_size, self.size_multiple)
        adapter = copy(self)
        adapter.image_size = parse_image_size(image_size)
        return adapter

    def copy_with_resize_mode(self, resize_mode: ResizeMode) -> Self:
        adapter = copy(self)
        adapter.resize_mode = resize_mode
        return adapter


class TensorFlowDetector(DetectorAdapter):
    """A differentiable Keras model or TensorFlow function.

    Args:
        function: Maps RGB images [B, H, W, 3] in [0, 1] to the predictions before NMS: boxes
            [B, N, 4] as left, top, right and bottom in pixels, and scores [B, N, K] in [0, 1].
        class_names: The K class names, in the order of the scores.
        image_size: The input's side length, or (H, W).
        size_multiple: Set it if `function` accepts any H and W that are multiples of it.
        name: Identifies the detector in results.
        resize: The preprocessing that it was trained with: "letterbox" or "stretch".

    Raises:
        UserError: `class_names`, `image_size` or `resize` is invalid.
    """

    def __init__(
        self,
        function: Callable[[tf.Tensor], Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int],
        size_multiple: int | None = None,
        *,
        name: str | None = None,
        resize: ResizeMode = "letterbox",
    ) -> None:
        super().__init__(function, class_names, image_size, name=name, resize=resize)
        self.size_multiple, self.is_resizable = size_multiple or 1, bool(size_multiple)
        self._fixed_size = None if size_multiple else self.image_size

    def validate_outputs(self) -> None:
        images = tf.constant(get_probe_images(self.image_size))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            xyxy, scores = self._compute_outputs(images)
            max_scores = tf.reduce_max(scores, 1)
        check_output_values(SUBJECT, xyxy.numpy(), scores.numpy())
        if tape.gradient(max_scores, images) is None:
            raise UserError(
                "The detector's scores have no gradient with respect to the images; look for a "
                "cast to integers, NumPy or NMS in it, or use NumPyDetector."
            )

    def _call_function(self, images: tf.Tensor) -> list[tf.Tensor]:
        return call_adapter_function(SUBJECT, self.function, images, OUTPUT_NAMES)

    def _compute_outputs(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self._call_function(images)
        return convert_outputs(SUBJECT, outputs, images.shape[0], len(self.class_names))

    def _pad_to_fixed_size(self, images: tf.Tensor) -> tf.Tensor:
        """Pad a training crop to the only size that the function accepts."""
        images = tf.ensure_shape(images, [None, *self.image_size, 3])
        if self._fixed_size in (None, self.image_size):
            return images
        bottom, right = np.subtract(self._fixed_size, self.image_size)
        return tf.pad(
            images, [[0, 0], [0, bottom], [0, right], [0, 0]], "CONSTANT", PAD_VALUE / 255
        )

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        return select_class_scores(*self._compute_outputs(self._pad_to_fixed_size(images)), classes)

    def compute_fingerprint(self) -> str:
        return compute_function_fingerprint(self._compute_outputs, self.image_size)


class TorchDetector(TensorFlowDetector):
    """A differentiable PyTorch model or function. Its weights and statistics are never changed.

    Args:
        function: Maps float32 RGB images [B, 3, H, W] in [0, 1] to the predictions before NMS:
            boxes [B, N, 4] as left, top, right and bottom in pixels, and scores [B, N, K] in
            [0, 1]. Its modules must be in evaluation mode. It is never called concurrently.
        class_names: The K class names, in the order of the scores.
        image_size: The input's side length, or (H, W).
        size_multiple: Set it if `function` accepts any H and W that are multiples of it.
        name: Identifies the detector in results.
        resize: The preprocessing that it was trained with: "letterbox" or "stretch".
        device: Where `function` receives its images, such as "cuda:0". Defaults to the device of
            its parameters if it is a module, and otherwise to the CPU.

    Raises:
        UserError: `class_names`, `image_size`, `resize` or `device` is invalid.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int],
        size_multiple: int | None = None,
        *,
        name: str | None = None,
        resize: ResizeMode = "letterbox",
        device: Any = None,
    ) -> None:
        from advdet.nn import torch_bridge  # PyTorch is optional

        def predict_boxes(images: Any) -> list[Any]:
            return call_adapter_function(
                SUBJECT, function, images, OUTPUT_NAMES, torch_bridge.convert_to_torch
            )

        super().__init__(function, class_names, image_size, size_multiple, name=name, resize=resize)
        self._bridge = torch_bridge.TorchBridge(
            SUBJECT, predict_boxes, torch_bridge.select_device(function, device)
        )

    def validate_outputs(self) -> None:
        images = get_probe_images(self.image_size)
        xyxy, scores = self._compute_outputs(tf.constant(images))
        check_output_values(SUBJECT, xyxy.numpy(), scores.numpy())
        if not self._bridge.has_gradient(images[:1], output_index=1):
            raise UserError(
                "The detector's scores have no gradient with respect to the images; look for "
                "torch.no_grad, detach, NumPy or NMS in it, or use NumPyDetector."
            )

    def _call_function(self, images: tf.Tensor) -> list[tf.Tensor]:
        shapes = [[images.shape[0], None, size] for size in (4, len(self.class_names))]
        return self._bridge(images, shapes)

    def compute_fingerprint(self) -> str:
        return self._bridge.compute_fingerprint(get_probe_images(self.image_size)[:1])


class NumPyDetector(DetectorAdapter):
    """Any detector, such as a compiled engine or a remote service, as a black box.

    Args:
        function: Maps one uint8 RGB image [H, W, 3] to its detections: boxes [N, 4] as left, top,
            right and bottom in pixels, scores [N] in [0, 1], and labels [N]. It is never called
            concurrently.
        class_names: The names that the labels index.
        image_size: The input's side length, or (H, W).
        surrogate: The detector that provides gradients: any value of `--detector`.
        name: Identifies the detector in results.
        resize: The preprocessing that it was trained with: "letterbox" or "stretch".

    Raises:
        UserError: `class_names`, `image_size` or `resize` is invalid.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int],
        surrogate: str = "yolo-fastest-xl",
        *,
        name: str | None = None,
        resize: ResizeMode = "letterbox",
    ) -> None:
        super().__init__(function, class_names, image_size, name=name, resize=resize)
        self.surrogate = surrogate
        self._call_lock = threading.Lock()

    def validate_outputs(self) -> None:
        self._detect_batch(get_probe_images(self.image_size))

    def _detect_image(self, image: np.ndarray) -> Detections:
        """Return the highest-scoring detections as float32, padded to `MAX_DETECTIONS`."""
        with self._call_lock:
            xyxy, scores, labels = call_adapter_function(
                SUBJECT, self.function, image, ("boxes", "scores", "labels"), np.asarray
            )
        for name, array, row_shape in zip(
            ("scores", "boxes", "labels"), (scores, xyxy, labels), ((), (4,), ()), strict=True
        ):
            if array.dtype.kind not in "fiu":
                raise UserError(f"The detector's {name} are not numbers: dtype {array.dtype}.")
            if array.shape != (expected := (scores.size, *row_shape)) and scores.size + array.size:
                raise UserError(f"The detector's {name} have shape {array.shape}, not {expected}.")
        check_output_values(SUBJECT, xyxy, scores)
        if not np.isin(labels, range(class_count := len(self.class_names))).all():
            raise UserError(f"The detector's labels must be integers from 0 to {class_count - 1}.")
        order = np.argsort(-scores.ravel(), kind="stable")[:MAX_DETECTIONS]
        detections = Detections(
            *(np.zeros((MAX_DETECTIONS, *shape), np.float32) for shape in ((4,), (), ()))
        )
        for padded, array in zip(detections, (xyxy, labels, scores), strict=True):
            padded[: len(order)] = array.reshape(-1, *padded.shape[1:])[order]
        return detections

    def _detect_batch(self, images: np.ndarray) -> list[np.ndarray]:
        detections = map(self._detect_image, np.rint(images * 255).astype(np.uint8))
        return [np.stack(field) for field in zip(*detections, strict=True)]

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        outputs = tf.numpy_function(self._detect_batch, [images], [tf.float32] * 3)
        xyxy, labels, scores = (
            tf.ensure_shape(output, [None, MAX_DETECTIONS, *shape])
            for output, shape in zip(outputs, ([4], [], []), strict=True)
        )
        is_requested = tf.cast(labels, tf.int32)[..., None] == classes[:, None]
        log_scores = tf.math.log(scores + SCORE_EPSILON)[..., None]
        return RawPredictions(xyxy, tf.where(is_requested, log_scores, MASKED_LOG_SCORE))

    def postprocess(self, predictions: RawPredictions, nms_fn: NmsFn) -> Detections:
        return predictions.select_best_classes()

    def compute_fingerprint(self, images: np.ndarray | None = None) -> str:
        """Fingerprint the detections, since the weights are inaccessible.

        Boxes are rounded to pixels and scores to 0.01, which hides floating-point noise.

        Args:
            images: [B, H, W, 3] in [0, 1]. Defaults to the probe images.

        Returns:
            `TOP.ALL`. TOP is 16 hex digits over each image's three best detections, and is the
            entire fingerprint in run directories of format 1. ALL is 8 hex digits over every
            detection, so it also changes with a score threshold or an NMS setting.
        """
        images = get_probe_images(self.image_size) if images is None else images
        xyxy, labels, scores = self._detect_batch(images)
        fields = [np.rint(xyxy) + 0, labels, scores.round(2)]  # + 0 turns -0.0 into 0.0
        top_fingerprint = compute_array_fingerprint(field[:, :3] for field in fields)
        # Sorted, because noise can swap two detections of almost equal score.
        sorted_rows = (rows[np.lexsort(rows.T)] for rows in np.dstack(fields))
        return f"{top_fingerprint}.{compute_array_fingerprint(sorted_rows)[:8]}"
