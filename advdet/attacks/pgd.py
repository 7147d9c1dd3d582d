"""Projected gradient descent (Madry et al., 2018), independent of detectors and sensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from advdet.nn.ops import keep_gradient_only
from advdet.runtime.compilation import jit_compile_on_accelerator


def expand_per_example(values: float | tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    """Reshape a scalar or [B] so that it broadcasts against `reference` [B, ...]."""
    return tf.reshape(values, [-1] + [1] * (reference.shape.rank - 1))


class StepSizeSchedule(NamedTuple):
    """A cosine decay from the initial to the final step size.

    Each is a scalar, [B], or a tensor of the parameters' rank.
    """

    steps: int | tf.Tensor
    initial_step_size: float | tf.Tensor
    final_step_size: float | tf.Tensor
    momentum: float | tf.Tensor = 0.0  # of the L1-normalized gradient (Dong et al., 2018)


class OptimizationResult(NamedTuple):
    """The outcome of a minimization, for each example."""

    parameters: tf.Tensor  # [B, ...]
    loss: tf.Tensor  # [B]: the lowest of the evaluated iterates
    stalled: tf.Tensor  # [B] bool: no step lowered the loss

    def keep_lower_loss(self, parameters: tf.Tensor, loss: tf.Tensor) -> OptimizationResult:
        """Return the result updated with `parameters` [B, ...] wherever `loss` [B] is lower."""
        is_lower = loss < self.loss
        return OptimizationResult(
            tf.where(expand_per_example(is_lower, parameters), parameters, self.parameters),
            tf.where(is_lower, loss, self.loss),
            self.stalled & ~(is_lower & tf.math.is_finite(self.loss)),
        )


def compile_with_input_gradient(loss_fn: Callable[[Any], tf.Tensor]) -> Callable[[Any], tf.Tensor]:
    """Compile `loss_fn` with XLA on an accelerator, for a PGD loop that XLA cannot compile whole.

    Differentiating an XLA function from outside returns every activation to the caller, and
    computes every weight's gradient. So the gradient is taken inside.

    Args:
        loss_fn: Maps a nested structure of tensors [B, ...] to losses [B], each of which depends
            on its own example alone.

    Returns:
        A function with the same values, and the same first derivative in its argument.
    """

    def list_float_tensors(inputs: Any) -> list[tf.Tensor]:
        return [tensor for tensor in tf.nest.flatten(inputs) if tensor.dtype.is_floating]

    def compute_loss_and_gradients(inputs: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources := list_float_tensors(inputs))
            loss = loss_fn(inputs)
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return loss, list(map(tf.convert_to_tensor, gradients))

    compiled = jit_compile_on_accelerator(compute_loss_and_gradients)

    def compute_linearized_loss(inputs: Any) -> tf.Tensor:
        loss, gradients = compiled(tf.nest.map_structure(tf.stop_gradient, inputs))
        for tensor, gradient in zip(list_float_tensors(inputs), gradients, strict=True):
            # Exactly 0, even where the gradient is not finite.
            term = tf.math.multiply_no_nan(gradient, keep_gradient_only(tensor))
            loss += tf.cast(tf.reduce_sum(term, list(range(1, tensor.shape.rank))), loss.dtype)
        return loss

    return loss_fn if compiled is compute_loss_and_gradients else compute_linearized_loss


def minimize_with_pgd(
    loss_fn: Callable[[tf.Tensor], tf.Tensor],
    initial_value: tf.Tensor,
    project_fn: Callable[[tf.Tensor], tf.Tensor],
    schedule: StepSizeSchedule,
    keep_best: bool,
    trainable_mask: tf.Tensor | bool = True,
    allow_xla: bool = True,
) -> OptimizationResult:
    """Minimize a per-example loss by projected sign-gradient descent.

    Args:
        loss_fn: Maps parameters [B, ...] to losses [B]. Non-finite gradients count as zero.
        initial_value: Parameters [B, ...], projected before the first step.
        project_fn: Projects parameters onto the feasible set.
        schedule: The step count, step sizes and momentum.
        keep_best: Return the lowest-loss iterate instead of the last. Costs one forward pass.
        trainable_mask: A mask of the parameters that `project_fn` allows to change. The gradient
            is zeroed where it is False.
        allow_xla: Whether XLA may be used. Must be False if `loss_fn` calls NumPy.

    Returns:
        The parameters, the lowest loss [B], and whether no step lowered the loss [B].
    """
    example_axes = list(range(1, initial_value.shape.rank))
    step_count = tf.convert_to_tensor(schedule.steps)
    parameter_shape, batch_shape = initial_value.shape, initial_value.shape[:1]
    result_shapes = OptimizationResult(parameter_shape, batch_shape, batch_shape)
    state_shapes = (tf.TensorShape([]), parameter_shape, parameter_shape, result_shapes)

    def compute_step_size(step: tf.Tensor) -> tf.Tensor:
        last_step = tf.cast(tf.maximum(step_count - 1, 1), tf.float32)
        angle = math.pi * tf.cast(step, tf.float32) / last_step
        step_size = (
            schedule.final_step_size
            + (schedule.initial_step_size - schedule.final_step_size) * (1 + tf.cos(angle)) / 2
        )
        is_expanded = step_size.shape.rank == initial_value.shape.rank
        return step_size if is_expanded else expand_per_example(step_size, initial_value)

    def run_step(
        step: tf.Tensor, parameters: tf.Tensor, velocity: tf.Tensor, best: OptimizationResult
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, OptimizationResult]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(parameters)
            loss = loss_fn(parameters)
        gradient = tape.gradient(loss, parameters, unconnected_gradients="zero")
        gradient = tf.where(trainable_mask & tf.math.is_finite(gradient), gradient, 0.0)
        l1_norm = tf.reduce_sum(tf.abs(gradient), example_axes, keepdims=True)
        velocity = schedule.momentum * velocity + gradient / tf.maximum(l1_norm, 1e-30)
        next_parameters = project_fn(parameters - compute_step_size(step) * tf.sign(velocity))
        state = (step + 1, next_parameters, velocity, best.keep_lower_loss(parameters, loss))
        return tf.nest.map_structure(tf.ensure_shape, state, state_shapes)

    def run_loop(parameters: tf.Tensor) -> OptimizationResult:
        batch_size = tf.shape(parameters)[:1]
        initial_result = OptimizationResult(
            parameters, tf.fill(batch_size, math.inf), tf.fill(batch_size, True)
        )
        _, final_parameters, _, best = tf.while_loop(
            lambda step, *_: step < step_count,
            run_step,
            (0, parameters, tf.zeros_like(parameters), initial_result),
            state_shapes,
            parallel_iterations=1,
        )
        if keep_best:
            return best.keep_lower_loss(final_parameters, loss_fn(final_parameters))
        return best._replace(parameters=final_parameters)

    loop_fn = jit_compile_on_accelerator(run_loop) if allow_xla else run_loop
    return loop_fn(project_fn(initial_value))
