"""AdamW whose step is proportional to the magnitude of each filter."""

import keras
import tensorflow as tf

MIN_VECTOR_SCALE = 0.05  # so that a bias of zeros can change
_MIN_STACKED_KERNEL_RANK = 3


class RelativeAdam(keras.optimizers.AdamW):
    """Suits a pretrained network with fixed batch statistics, whose filters differ in scale.

    It must be wrapped in a `GroupedOptimizer`, which stacks variables along a new first axis.
    """

    def update_step(
        self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor
    ) -> None:
        """Update one stacked variable."""
        squares, axes = tf.square(variable), list(range(1, len(variable.shape)))
        mean_square = tf.reduce_mean(squares, axes, keepdims=True)
        if len(variable.shape) < _MIN_STACKED_KERNEL_RANK:
            mean_square = tf.maximum(mean_square, MIN_VECTOR_SCALE**2)
        else:
            # Filters are the last axis in TensorFlow and the first in ONNX. This serves both.
            first, last = (tf.reduce_mean(squares, a, keepdims=True) for a in (axes[1:], axes[:-1]))
            mean_square = tf.math.divide_no_nan(first * last, mean_square)
        super().update_step(gradient, variable, learning_rate * tf.sqrt(mean_square))
