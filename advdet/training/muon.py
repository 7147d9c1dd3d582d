"""Muon (Jordan et al., 2024) for convolutions. `keras.optimizers.Muon` gives those to AdamW."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from advdet.training.grouped_optimizer import StackedVariable

MOMENTUM = 0.9
LEARNING_RATE_FACTOR = 15.0  # a kernel's step size in spectral norm, over AdamW's learning rate
KERNEL_WEIGHT_DECAY = 0.03  # per unit of that step size
_KERNEL_RANK = 4  # [height, width, input channels, filters]
_MAX_OUTPUT_LAYER_FILTERS = 3
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Move every non-negligible singular value of `matrix` [..., rows, columns] close to 1."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix /= tf.sqrt(tf.reduce_sum(matrix * matrix, [-2, -1], keepdims=True)) + 1e-12
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix = a * matrix + matrix @ (b * gram + c * gram @ gram)
    return matrix


class Muon(keras.optimizers.AdamW):
    """Updates convolution kernels along their orthogonalized momentum.

    Output layers and all other variables use AdamW. It must be wrapped in a `GroupedOptimizer`.
    """

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Create the slots.

        Raises:
            ValueError: A convolution kernel is not a `StackedVariable`.
        """
        for variable in variables:
            if len(variable.shape) >= _KERNEL_RANK and not isinstance(variable, StackedVariable):
                raise ValueError(
                    f"Muon expects stacked kernels, received the unstacked variable "
                    f"'{variable.path}' of shape {variable.shape}; wrap it in a GroupedOptimizer."
                )
        super().build(variables)
        self._directions = [
            self.add_variable_from_reference(variable, "direction") for variable in variables
        ]

    def update_step(
        self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor
    ) -> None:
        """Update one stacked variable."""
        is_kernel = len(variable.shape) > _KERNEL_RANK
        if not is_kernel or variable.shape[-1] <= _MAX_OUTPUT_LAYER_FILTERS:
            super().update_step(gradient, variable, learning_rate)
            return
        direction = self._directions[self._get_variable_index(variable)]
        momentum = MOMENTUM * direction + gradient
        self.assign(direction, momentum)
        matrix_shape = [variable.shape[0], -1, variable.shape[-1]]
        orthogonal = orthogonalize_matrix(tf.reshape(gradient + MOMENTUM * momentum, matrix_shape))
        update = tf.reshape(orthogonal, variable.shape) + KERNEL_WEIGHT_DECAY * variable
        self.assign_sub(variable, LEARNING_RATE_FACTOR * learning_rate * update)
