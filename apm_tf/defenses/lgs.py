"""Local Gradients Smoothing (Naseer et al., 2019): it attenuates high-gradient windows."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from advdet.nn.ops import keep_gradient_only, tile_to_rgb
from advdet.nn.windows import WindowedTensor, WindowScatter
from apm_tf.defenses.base import DefenseOutput, GradientMode, LocalDefenseFn

DEFAULT_WINDOW_SIZE = 40  # pixels, as in the APM paper; Naseer et al. use 15
WINDOW_OVERLAP = 5  # pixels
GRADIENT_THRESHOLD = 0.1  # on a window's mean normalized gradient magnitude
SMOOTHING_FACTOR = 2.3
LOGIT_SCALE = 50.0  # for an attack's loss; the forward pass reads only the logits' signs
_GRAYSCALE_KERNEL = np.array([0.299, 0.587, 0.114], np.float32).reshape(1, 1, 3, 1)


@dataclass(frozen=True)
class LocalGradientSmoothing:
    """A `Defense` that darkens edge pixels in the windows whose mean gradient exceeds a threshold.

    Attributes:
        window_size: The side of a window in pixels, at least `2 * WINDOW_OVERLAP`.
    """

    window_size: int = DEFAULT_WINDOW_SIZE

    def __call__(self, images: tf.Tensor) -> DefenseOutput:
        mask, logits = self._compute_mask(images, 0.0)
        return DefenseOutput(images * tile_to_rgb(mask), mask, logits)

    def build_local_forward(
        self, windowed_input: WindowedTensor
    ) -> tuple[WindowedTensor, LocalDefenseFn]:
        """Return the defense on full images, since a patch changes the gradients' normalization."""
        scatter_window = WindowScatter(windowed_input, None)

        def defend_window(
            window_pixels: tf.Tensor, gradient_mode: int | tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            true, straight, _, bypass = tf.unstack(tf.one_hot(gradient_mode, len(GradientMode)))
            images = scatter_window(window_pixels)
            mask, logits = self._compute_mask(images, straight)
            rgb_mask = tile_to_rgb(
                tf.stop_gradient(mask) + (true + straight) * keep_gradient_only(mask)
            )
            bypass_term = bypass * keep_gradient_only(images) * tf.stop_gradient(1 - rgb_mask)
            return images * rgb_mask + bypass_term, logits

        return WindowedTensor(windowed_input.base), defend_window

    def _compute_mask(
        self, images: tf.Tensor, straight_through: float | tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mask and its logits, both [B, H, W, 1].

        If `straight_through` is 1, the threshold has the gradient of a sigmoid.
        """
        magnitude = _compute_gradient_magnitude(images)
        logits = LOGIT_SCALE * (GRADIENT_THRESHOLD - self._compute_max_window_mean(magnitude))
        is_smoothed = tf.cast(logits < 0, tf.float32)
        is_smoothed += straight_through * keep_gradient_only(tf.sigmoid(-logits))
        attenuation = tf.minimum(SMOOTHING_FACTOR * magnitude * is_smoothed, 1)
        return 1 - attenuation[..., None], logits[..., None]

    def _compute_max_window_mean(self, magnitude: tf.Tensor) -> tf.Tensor:
        """Return [B, H, W]: the highest mean among the windows that contain each pixel."""
        memberships = [self._compute_membership(length) for length in magnitude.shape[1:]]
        y_weights, x_weights = (
            np.float32(membership / membership.sum(1, keepdims=True)) for membership in memberships
        )
        means = tf.matmul(y_weights @ magnitude, x_weights, transpose_b=True)
        for axis, membership in enumerate(memberships, 1):  # a pixel is in at most two per axis
            first_windows = membership.argmax(0)
            last_windows = len(membership) - 1 - membership[::-1].argmax(0)
            means = tf.maximum(
                tf.gather(means, first_windows, axis=axis),
                tf.gather(means, last_windows, axis=axis),
            )
        return means

    def _compute_membership(self, length: int) -> np.ndarray:
        """Return bool [windows, length]: each window's pixels. The last may be truncated."""
        stride = self.window_size - WINDOW_OVERLAP
        starts = np.arange(0, max(length - WINDOW_OVERLAP, 1), stride)[:, None]
        return (np.arange(length) >= starts) & (np.arange(length) < starts + self.window_size)


def _compute_gradient_magnitude(images: tf.Tensor) -> tf.Tensor:
    """Return [B, H, W], normalized to 0..1 in each image."""
    gray = tf.nn.conv2d(images, _GRAYSCALE_KERNEL, 1, "VALID")[..., 0]
    dy = tf.pad(gray[:, 1:] - gray[:, :-1], [[0, 0], [0, 1], [0, 0]])
    dx = tf.pad(gray[:, :, 1:] - gray[:, :, :-1], [[0, 0], [0, 0], [0, 1]])
    magnitude = tf.sqrt(tf.square(dy) + tf.square(dx) + 1e-12)
    magnitude -= tf.reduce_min(magnitude, [1, 2], keepdims=True)
    return magnitude / tf.maximum(tf.reduce_max(magnitude, [1, 2], keepdims=True), 1e-6)
