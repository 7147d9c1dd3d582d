"""Resizing of images of dynamic size, in operations that LiteRT and ONNX support."""

from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from advdet.data.preprocessing import PAD_VALUE, ResizeMode

_HALVING_TAPS = np.array([1, 3, 3, 1], np.float32) / 8  # Pillow's bilinear filter at scale 1/2


class AxisMapping(NamedTuple):
    """The mapping of an image's rows, or columns, to those of a network's input."""

    image_length: tf.Tensor
    resized_length: tf.Tensor
    input_length: int  # `resized_length` plus the padding

    @property
    def offset(self) -> tf.Tensor:
        """The padding before the resized image, in input pixels."""
        return (self.input_length - self.resized_length) // 2

    @property
    def scale(self) -> tf.Tensor:
        """Image pixels per input pixel."""
        return tf.cast(self.image_length, tf.float32) / tf.cast(self.resized_length, tf.float32)

    def resample_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Map [image_length, X] to [input_length, X] by Pillow's bilinear filter; pad with 0."""
        indices = tf.range(self.input_length) - self.offset
        centers = (tf.cast(indices, tf.float32)[:, None] + 0.5) * self.scale
        radius = tf.maximum(self.scale, 1.0)
        tap_count = tf.cast(2 * radius, tf.int32) + 2
        taps = tf.cast(tf.floor(centers - radius), tf.int32) + tf.range(tap_count)
        weights = tf.maximum(1 - tf.abs(tf.cast(taps, tf.float32) + 0.5 - centers) / radius, 0.0)
        weights *= _is_in_range(taps, self.image_length)
        weights *= _is_in_range(indices, self.resized_length)[:, None]
        weights /= tf.maximum(tf.reduce_sum(weights, 1, keepdims=True), 1e-9)
        tap_rows = tf.gather(rows, tf.minimum(tf.maximum(taps, 0), self.image_length - 1))
        return tf.matmul(weights[:, None], tap_rows)[:, 0]

    def compute_input_indices(self) -> tf.Tensor:
        """Return the index of the nearest input pixel for each image pixel: [image_length]."""
        centers = tf.cast(tf.range(self.image_length), tf.float32) + 0.5
        indices = tf.cast(centers / self.scale, tf.int32)
        return self.offset + tf.minimum(indices, self.resized_length - 1)


class InputMapping(NamedTuple):
    """The mapping between an image [H, W, C] and a network's input [1, h, w, C]."""

    y: AxisMapping
    x: AxisMapping

    @classmethod
    def from_image(
        cls, image: tf.Tensor, image_size: tuple[int, int], resize_mode: ResizeMode
    ) -> Self:
        """Fit `image` to `image_size` (h, w) as `prepare_input_sample` does."""
        height, width = tf.shape(image)[0], tf.shape(image)[1]
        input_height, input_width = image_size
        resized_height, resized_width = tf.constant(input_height), tf.constant(input_width)
        if resize_mode == "letterbox":
            resized_height = tf.maximum(tf.minimum(height * input_width // width, input_height), 1)
            resized_width = tf.maximum(tf.minimum(width * input_height // height, input_width), 1)
        return cls(
            AxisMapping(height, resized_height, input_height),
            AxisMapping(width, resized_width, input_width),
        )

    def resize_image(self, pixels: tf.Tensor) -> tf.Tensor:
        """Map float pixels [H, W, 3] in 0..255 to the padded input [1, h, w, 3] in 0..1."""
        return (self._resample(pixels - PAD_VALUE, should_round=True) + PAD_VALUE) / 255

    def resize_batch(self, pixels: tf.Tensor) -> tf.Tensor:
        """Map float pixels [B, H, W, 3] in 0..255 to the padded inputs [B, h, w, 3] in 0..1."""
        stacked_shape = [self.y.image_length, self.x.image_length, -1]
        stacked = self.resize_image(tf.reshape(tf.transpose(pixels, [1, 2, 0, 3]), stacked_shape))
        input_shape = [self.y.input_length, self.x.input_length, -1, 3]
        return tf.transpose(tf.reshape(stacked, input_shape), [2, 0, 1, 3])

    def resize_mask(self, mask: tf.Tensor) -> tf.Tensor:
        """Map a binary mask [H, W, 1] to [1, h, w, 1], which is 0 wherever a 0 contributes."""
        return tf.cast(self._resample(1 - mask, should_round=False) <= 0, tf.float32)

    def restore_size(self, maps: tf.Tensor) -> tf.Tensor:
        """Map [1, h, w, C] to [H, W, C] by nearest neighbor."""
        columns = tf.gather(maps[0], self.x.compute_input_indices(), axis=1)
        return tf.gather(columns, self.y.compute_input_indices())

    def restore_masks(self, maps: tf.Tensor) -> tf.Tensor:
        """Map [B, h, w] to [B, H, W] by nearest neighbor."""
        columns = tf.gather(maps, self.x.compute_input_indices(), axis=2)
        return tf.gather(columns, self.y.compute_input_indices(), axis=1)

    def restore_boxes(self, xyxy: tf.Tensor) -> tf.Tensor:
        """Map boxes [..., 4] from input pixels to image pixels, clipped to the image."""
        axes = (self.x, self.y) * 2
        offsets = tf.cast(tf.stack([axis.offset for axis in axes]), tf.float32)
        limits = tf.cast(tf.stack([axis.image_length for axis in axes]), tf.float32)
        scales = tf.stack([axis.scale for axis in axes])
        return tf.minimum(tf.maximum((xyxy - offsets) * scales, 0.0), limits)

    def _resample(self, maps: tf.Tensor, *, should_round: bool) -> tf.Tensor:
        """Map [H, W, C] to [1, h, w, C]. Pillow rounds after each of its two passes."""
        channel_count = maps.shape[-1] or tf.shape(maps)[-1]
        for axis in self:
            rows = axis.resample_rows(tf.reshape(maps, [axis.image_length, -1]))
            rows = tf.floor(rows + 0.5) if should_round else rows
            maps = tf.transpose(tf.reshape(rows, [axis.input_length, -1, channel_count]), [1, 0, 2])
        return tf.reshape(maps, [1, self.y.input_length, self.x.input_length, channel_count])


def halve_image(pixels: tf.Tensor) -> tf.Tensor:
    """Map float pixels [H, W, 3] in 0..255 to [ceil(H / 2), ceil(W / 2), 3], rounded."""
    kernel = np.tile(np.outer(_HALVING_TAPS, _HALVING_TAPS)[..., None, None], [1, 1, 3, 1])
    padded = tf.pad(pixels - PAD_VALUE, [[1, 2], [1, 2], [0, 0]])
    halved = tf.nn.depthwise_conv2d(tf.expand_dims(padded, 0), kernel, [1, 2, 2, 1], "VALID")
    return tf.floor(tf.squeeze(halved, 0) + (PAD_VALUE + 0.5))


def build_padded_input(pixels: tf.Tensor, multiple: int) -> tf.Tensor:
    """Map pixels [H, W, 3] in 0..255 to a network input [1, H', W', 3] in 0..1.

    Gray padding at the bottom and right makes H' and W' multiples of `multiple`.
    """
    sides = tf.shape(pixels)[0], tf.shape(pixels)[1]
    padded_sides = [(side + multiple - 1) // multiple * multiple for side in sides]
    paddings = [[0, padded_sides[0] - sides[0]], [0, padded_sides[1] - sides[1]], [0, 0]]
    padded = tf.pad(pixels - PAD_VALUE, paddings) + PAD_VALUE
    # The reshape restores the static channel count, which LiteRT's convolution requires.
    return tf.reshape(padded / 255, [1, *padded_sides, 3])


def _is_in_range(indices: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.cast((indices >= 0) & (indices < length), tf.float32)
