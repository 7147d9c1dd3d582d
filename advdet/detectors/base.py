"""The detector interfaces that attacks, training and evaluation depend on.

Method parameters are positional-only, so an implementation may name them freely.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self, runtime_checkable

import keras
import tensorflow as tf

from advdet.data.preprocessing import ResizeMode
from advdet.errors import UserError
from advdet.nn.windows import WindowedTensor, WindowScatter
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions

MAX_IMAGE_SIDE = 4096

# Maps the pixels in a window [B, h, w, 3] to the predictions for the full images.
type LocalForwardFn = Callable[[tf.Tensor], RawPredictions]
# Takes predictions, the class index of each score column and an IoU threshold, as `apply_nms` does.
type NmsFn = Callable[[RawPredictions, tuple[int, ...], float], Detections]


class Detector(Protocol):
    """Differentiable boxes and scores before NMS."""

    @property
    def class_names(self) -> tuple[str, ...]: ...

    @property
    def image_size(self) -> tuple[int, int]:
        """The input's (height, width)."""

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor, /) -> RawPredictions:
        """Predict boxes and scores before NMS.

        Args:
            images: RGB [B, H, W, 3] in [0, 1], at `image_size`.
            classes: [B, K] int32: the class indices to score in each image.

        Returns:
            Boxes [B, N, 4] as xyxy in pixels, and log scores [B, N, K].
        """


@runtime_checkable
class SupportsLocalInference(Protocol):
    """A detector that can skip the activations that a patch does not affect."""

    def build_local_forward(
        self, windowed_images: WindowedTensor, classes: tf.Tensor, /
    ) -> LocalForwardFn:
        """Return `predict_raw` as a function of the pixels in `windowed_images.window`."""


@runtime_checkable
class SupportsPostprocess(Protocol):
    """A detector that replaces per-class NMS with its own postprocessing."""

    def postprocess(self, predictions: RawPredictions, nms_fn: NmsFn, /) -> Detections:
        """Select detections from `predictions`, which are scored for every class."""


@runtime_checkable
class SupportsMerge(Protocol):
    """A detector whose detections are not a function of its `predict_raw`, such as an ensemble."""

    def detect_merged(
        self, images: tf.Tensor, classes: tuple[int, ...], nms_fn: NmsFn, /
    ) -> Detections:
        """Detect the objects of `classes` in `images` [B, H, W, 3] in [0, 1]."""


@runtime_checkable
class SupportsPaddingMask(Protocol):
    """A detector that infers the padded region from its input images."""

    def bind_padding_mask(self, images: tf.Tensor, /) -> Detector:
        """Return a detector that uses the padding of `images`, even if a defense changes it."""


class FeatureOutputs(NamedTuple):
    """A twice-differentiable forward pass, with two backbone feature maps [B, h, w, C]."""

    predictions: RawPredictions
    middle_features: tf.Tensor  # usually at stride 16
    final_features: tf.Tensor


class LoadedDetector(Detector, Protocol):
    """A detector that `--detector` can name."""

    @property
    def size_multiple(self) -> int:
        """The input's height and width must be multiples of this."""

    @property
    def resize_mode(self) -> ResizeMode:
        """How images must be resized to `image_size`."""

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights, which is independent of `resize_mode`."""

    def resize_input(self, image_size: tuple[int, int], /) -> Self:
        """Return a copy that shares the weights and has another (height, width)."""

    def copy_with_resize_mode(self, resize_mode: ResizeMode, /) -> Self:
        """Return a copy that shares the weights and has another `resize_mode`."""


@runtime_checkable
class SupportsFeatures(LoadedDetector, Protocol):
    """A detector that exposes its network and feature maps."""

    @property
    def network(self) -> keras.Model: ...

    def predict_with_features(self, images: tf.Tensor, classes: tf.Tensor, /) -> FeatureOutputs:
        """Run `predict_raw`, and also return the backbone's feature maps."""


@runtime_checkable
class TrainableDetector(SupportsFeatures, Protocol):
    """A detector that can be fine-tuned and saved."""

    def compute_training_loss(
        self, images: tf.Tensor, ground_truth: GroundTruth, /, batch_statistics: bool
    ) -> tf.Tensor:
        """Compute each image's detection loss [B].

        Args:
            images: RGB [B, H, W, 3] in [0, 1].
            ground_truth: The target boxes, in pixels.
            batch_statistics: Run batch norm in training mode, updating its moving averages.
        """

    def copy_with_classes(self, class_names: Sequence[str], /, seed: int) -> Self:
        """Return a trainable copy for `class_names`. Classes in both keep their weights."""

    def save(self, path: Path, /) -> None:
        """Write the architecture, weights, class names, input size and resize mode."""


def bind_padding_mask(detector: Detector, images: tf.Tensor) -> Detector:
    """Bind the padding of `images` to `detector`, if it uses a padding mask."""
    if isinstance(detector, SupportsPaddingMask):
        return detector.bind_padding_mask(images)
    return detector


def check_image_size(image_size: tuple[int, int], multiple: int) -> None:
    """Raise `UserError` unless both sides are multiples of `multiple` up to `MAX_IMAGE_SIDE`."""
    if any(side % multiple or not 0 < side <= MAX_IMAGE_SIDE for side in image_size):
        raise UserError(
            f"--image_size must be a multiple of {multiple}, up to {MAX_IMAGE_SIDE}; "
            f"received {image_size[1]} x {image_size[0]}."
        )


def check_class_count(class_names: Sequence[str], class_count: int) -> None:
    """Raise `UserError` unless there is one name for each of the network's classes."""
    if len(class_names) != class_count:
        raise UserError(
            f"The detector has {class_count} classes but {len(class_names)} names; "
            "pass --class_names=FILE with one name per line."
        )


def list_class_indices(detector: Detector) -> tuple[int, ...]:
    """Return the index of every class of `detector`."""
    return tuple(range(len(detector.class_names)))


def build_local_forward(
    detector: Detector, windowed_images: WindowedTensor, classes: tf.Tensor
) -> LocalForwardFn:
    """Return `detector.predict_raw` as a function of the pixels in `windowed_images.window`.

    A detector without local inference runs on the full images, with the same result.
    """
    if isinstance(detector, SupportsLocalInference):
        return detector.build_local_forward(windowed_images, classes)
    scatter = WindowScatter(windowed_images, None)
    return lambda window_pixels: detector.predict_raw(scatter(window_pixels), classes)


def tile_class_indices(classes: tuple[int, ...], images: tf.Tensor) -> tf.Tensor:
    """Repeat K class indices for each of the B images, as [B, K] int32."""
    return tf.tile(tf.constant([classes], tf.int32), [tf.shape(images)[0], 1])
