"""Patch optimization as one graph: GenAdvExample of APM's Algorithm 1."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from advdet.attacks.pgd import StepSizeSchedule, minimize_with_pgd
from advdet.attacks.random_search import minimize_with_random_search
from advdet.data.batching import ImageBatch
from advdet.nn.ops import keep_gradient_only, tile_to_rgb
from advdet.nn.windows import Window, WindowedTensor, WindowScatter, crop_window
from advdet.runtime.compilation import get_trace_options
from apm_tf.attacks.image_ops import MAX_EPSILON, PixelBounds, SmoothPerturbation, quantize_pixels
from apm_tf.attacks.losses import CustomLossFn, LossWeights, build_patch_loss
from apm_tf.attacks.spatial_transform import WARP_PLANE_COUNT, optimize_warp
from apm_tf.defenses.defended_detector import DefendedDetector

DEFAULT_STEP_SIZE = 0.2  # of the pixel range
FINAL_STEP_FRACTION = 0.1
MIN_STEP_SIZE = 1 / 255  # a smaller step cannot change an 8-bit pixel
DEFAULT_MOMENTUM = 0.5
XLA_BUCKET_COUNT = 4  # window sizes along each side, since XLA compiles again for each
QUERIES_PER_STEP = 2  # a gradient costs about two forward passes


def build_schedule(
    steps: int, step_size: float = DEFAULT_STEP_SIZE, momentum: float = DEFAULT_MOMENTUM
) -> StepSizeSchedule:
    """Return a schedule that falls from `step_size` to a tenth of it, or to one 8-bit level."""
    step_size = max(step_size, MIN_STEP_SIZE)
    final_step_size = max(step_size * FINAL_STEP_FRACTION, MIN_STEP_SIZE)
    return StepSizeSchedule(steps, step_size, final_step_size, momentum)


class SmoothnessConstraint(NamedTuple):
    """How a patch may differ from its initial value. Both are in pixels; 0 is unconstrained."""

    blur: float | tf.Tensor = 0.0
    warp: float | tf.Tensor = 0.0

    @property
    def method(self) -> str:
        return "warp" if self.warp else "smooth" if self.blur else "pgd"


_UNCONSTRAINED = SmoothnessConstraint()


class OptimizedPatches(NamedTuple):
    """An `OptimizationResult`, with the state from which the optimization can continue."""

    parameters: tf.Tensor  # [B, H, W, 3]: the whole images, at 8-bit levels
    loss: tf.Tensor  # [B]
    stalled: tf.Tensor  # [B] bool: the image has an object, and no step lowered the loss
    state: tf.Tensor  # [B, H, W, C]: the pixels, or the offsets of `smooth` and `warp`


@dataclass(frozen=True)
class PatchOptimizer:
    """Optimizes the patches of a batch against a model.

    Attributes:
        expected_span: From `ThreatModel.estimate_patch_span`. `None` recomputes whole images.
        keep_best: Return the iterate with the lowest loss instead of the last.
        method: `pgd`, `search`, `smooth` or `warp`.
        custom_loss: See `build_patch_loss`.
        view_count: See `PatchLossFn`.
    """

    model: DefendedDetector
    expected_span: tuple[int, int] | None
    keep_best: bool = True
    method: str = "pgd"
    custom_loss: CustomLossFn | None = None
    view_count: int | None = None

    def create_state(self, initial_images: tf.Tensor) -> tf.Tensor:
        """Return the `OptimizedPatches.state` before the first step."""
        if self.method in ("pgd", "search"):
            return initial_images
        channel_count = WARP_PLANE_COUNT if self.method == "warp" else 3
        return tf.zeros([tf.shape(initial_images)[0], *self.model.image_size, channel_count])

    def __call__(
        self,
        batch: ImageBatch,
        patch_mask: tf.Tensor,
        initial_images: tf.Tensor,
        schedule: StepSizeSchedule,
        weights: LossWeights,
        smoothness: SmoothnessConstraint = _UNCONSTRAINED,
        epsilon: float | tf.Tensor = MAX_EPSILON,
        state: tf.Tensor | None = None,
        target_classes: tf.Tensor | None = None,
    ) -> OptimizedPatches:
        """Optimize the pixels in `patch_mask`.

        Args:
            batch: The clean images and the objects to attack.
            patch_mask: [B, H, W, 1] bool.
            initial_images: [B, H, W, 3], of which only the patches are read.
            schedule: The step count, step sizes and momentum.
            weights: Of the loss terms.
            smoothness: For the methods `smooth` and `warp`.
            epsilon: The L-infinity bound on the change from the clean images, in 8-bit levels.
            state: Continues an earlier call that had the same `initial_images`.
            target_classes: See `build_patch_loss`.
        """
        state = self.create_state(initial_images) if state is None else state
        inputs = batch, patch_mask, initial_images, state
        settings = schedule, smoothness, epsilon, target_classes
        if get_trace_options().on_accelerator:
            return self._optimize(*inputs, weights, *settings)

        # On a CPU, one image at a time has the tightest window and stays in the cache. It also
        # makes the result independent of the batch to the last bit, which signed steps need.
        def optimize_row(row: tf.Tensor) -> OptimizedPatches:
            example, mask, initial_image, row_state = tf.nest.map_structure(
                lambda tensor: tensor[row][None], inputs
            )
            example = example._replace(ground_truth=example.ground_truth.remove_padding())
            result = self._optimize(
                example, mask, initial_image, row_state, weights.select_example(row), *settings
            )
            return OptimizedPatches(*(tensor[0] for tensor in result))

        spec, rows = tf.TensorSpec, tf.range(tf.shape(patch_mask)[0])
        signature = OptimizedPatches(
            spec(batch.images.shape[1:]), spec([]), spec([], tf.bool), spec(state.shape[1:])
        )
        return tf.map_fn(optimize_row, rows, fn_output_signature=signature, parallel_iterations=1)

    def _optimize(
        self,
        batch: ImageBatch,
        patch_mask: tf.Tensor,
        initial_images: tf.Tensor,
        state: tf.Tensor,
        weights: LossWeights,
        schedule: StepSizeSchedule,
        smoothness: SmoothnessConstraint,
        epsilon: float | tf.Tensor,
        target_classes: tf.Tensor | None,
    ) -> OptimizedPatches:
        window = self.expected_span and _compute_bounding_window(patch_mask, self.expected_span)
        windowed_input = WindowedTensor(batch.images, window)
        exact_loss_fn = build_patch_loss(
            self.model.bind_threat(batch),
            windowed_input,
            batch.ground_truth,
            patch_mask,
            weights,
            target_classes,
            self.custom_loss,
            tf.where(patch_mask, state if self.method == "pgd" else initial_images, batch.images),
        )
        loss_fn = partial(exact_loss_fn, view_count=self.view_count)
        mask, clean_pixels, initial_pixels, parameters = (
            crop_window(tensor, window)
            for tensor in (patch_mask, batch.images, initial_images, state)
        )
        rgb_mask, bounds = tile_to_rgb(mask), PixelBounds.from_epsilon(clean_pixels, epsilon)

        def project_pixels(pixels: tf.Tensor) -> tf.Tensor:
            return tf.where(rgb_mask, quantize_pixels(bounds.clip(pixels)), clean_pixels)

        def compute_bounded_loss(pixels: tf.Tensor) -> tf.Tensor:
            """Clip with the gradient of the identity, for the methods that cannot project."""
            clipped = tf.where(rgb_mask, bounds.clip(pixels), pixels)
            return loss_fn(tf.stop_gradient(clipped) + keep_gradient_only(pixels))

        if self.method == "search":
            query_count = QUERIES_PER_STEP * schedule.steps
            result = minimize_with_random_search(
                compute_bounded_loss,
                project_pixels(parameters),
                mask,
                batch.random_keys,
                query_count,
            )
            pixels = parameters = project_pixels(result.parameters)
        elif self.method == "warp":
            result, parameters = optimize_warp(
                compute_bounded_loss,
                project_pixels(initial_pixels),
                mask,
                schedule,
                smoothness.blur,
                smoothness.warp,
                parameters,
            )
            pixels = tf.where(rgb_mask, bounds.clip(result.parameters), clean_pixels)
        elif self.method == "smooth":
            perturbation = SmoothPerturbation(project_pixels(initial_pixels), mask, smoothness.blur)
            result = perturbation.optimize(
                compute_bounded_loss, parameters, schedule, self.keep_best, bounds
            )
            pixels, parameters = project_pixels(perturbation(result.parameters)), result.parameters
        else:
            result = minimize_with_pgd(
                loss_fn, parameters, project_pixels, schedule, self.keep_best, rgb_mask
            )
            pixels = parameters = result.parameters
        if self.view_count:  # the audit compares losses, so they must be over all views
            result = result._replace(loss=exact_loss_fn(pixels))
        images = WindowScatter(windowed_input, None)(pixels)
        return OptimizedPatches(
            tf.ensure_shape(images, batch.images.shape),
            result.loss,
            result.stalled & tf.reduce_any(batch.ground_truth.valid, 1),
            WindowScatter(WindowedTensor(state, window), None)(parameters),
        )


def _compute_bounding_window(patch_mask: tf.Tensor, expected_span: tuple[int, int]) -> Window:
    """Return the window of the smallest size that holds all the patches of each image."""
    image_size = (patch_mask.shape[1], patch_mask.shape[2])
    starts, spans = [], []
    for axis, length in enumerate(image_size):
        is_used = tf.reduce_any(patch_mask, [2 - axis, 3])
        start = tf.reduce_min(tf.where(is_used, tf.range(length), length), 1)
        ends = tf.where(is_used, tf.range(length) + 1 - start[:, None], 0)
        span = tf.maximum(tf.reduce_max(ends), 1)
        bucket = length // XLA_BUCKET_COUNT if get_trace_options().on_accelerator else 1
        starts.append(start)
        spans.append(-(-span // bucket) * bucket)
    return Window.create_clamped(tf.stack(starts, -1), tf.stack(spans), expected_span, image_size)
