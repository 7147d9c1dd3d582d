"""Applies a mask, with the gradient that an attack selects."""

import tensorflow as tf

from advdet.nn.ops import GradientFn, tile_to_rgb
from advdet.runtime.gradients import custom_gradient
from apm_tf.defenses.base import GradientMode

MAX_SIGMOID_SLOPE = 0.25


def apply_mask(
    pixels: tf.Tensor,
    replacement: tf.Tensor | float,
    mask: tf.Tensor,
    logits: tf.Tensor,
    gradient_mode: int | tf.Tensor,
) -> tf.Tensor:
    """Return `mask * pixels + (1 - mask) * replacement`.

    Args:
        pixels: [B, H, W, 3].
        replacement: [B, H, W, 3], or a constant.
        mask: [B, H, W, 1]: `sigmoid(logits)`, or binary. It receives no gradient.
        logits: [B, H, W, 1]. They receive the mask's gradient.
        gradient_mode: A `GradientMode`.
    """
    true, straight, _, bypass = tf.unstack(tf.one_hot(gradient_mode, len(GradientMode)))
    mask = tf.stop_gradient(mask)
    mask_derivative = true * mask * (1 - mask) + straight * MAX_SIGMOID_SLOPE
    rgb_mask = tile_to_rgb(mask)
    pixel_derivative = tf.maximum(rgb_mask, bypass)
    is_constant = isinstance(replacement, float)

    @custom_gradient
    def blend_pixels(
        foreground: tf.Tensor, background: tf.Tensor, _logits: tf.Tensor
    ) -> tuple[tf.Tensor, GradientFn]:
        return foreground * rgb_mask + background * (1 - rgb_mask), lambda upstream: (
            upstream * pixel_derivative,
            None if is_constant else upstream * (1 - pixel_derivative),
            mask_derivative
            * tf.reduce_sum(upstream * (foreground - background), -1, keepdims=True),
        )

    return blend_pixels(pixels, tf.convert_to_tensor(replacement), logits)
