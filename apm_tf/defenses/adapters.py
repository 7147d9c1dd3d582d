"""Adapters that turn a user's function from images to images into a `Defense`."""

import threading
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from advdet.adapters.loading import (
    call_adapter_function,
    compute_function_fingerprint,
    get_probe_images,
)
from advdet.errors import UserError
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.nn.ops import keep_gradient_only
from advdet.nn.windows import WindowedTensor, WindowScatter
from apm_tf.defenses.base import DefenseOutput, GradientMode, LocalDefenseFn

CHANGE_THRESHOLD = 0.1  # a pixel that changes by more, on a scale of 0..1, counts as masked
LOGIT_SCALE = 50.0
RANGE_TOLERANCE = 1e-3  # rounding may take a filter's output this far outside 0..1


class DefenseAdapter:
    """A `Defense` whose mask marks the pixels that `function` changes.

    The attack option `open=` therefore searches for a patch that `function` leaves unchanged.

    Args:
        function: The defense; each subclass states its signature.
        name: The defense's name in tables and records.
    """

    # If False, the identity's gradient replaces the true one.
    is_differentiable: ClassVar[bool]

    def __init__(self, function: Callable[[Any], Any], *, name: str | None = None) -> None:
        self.function = function
        self.name = name

    def compute_fingerprint(self, image_size: tuple[int, int]) -> str:
        """Validate `function` on probe images, and return a hash that identifies it.

        Args:
            image_size: The height and width of the probe images.

        Raises:
            UserError: The output of `function` has the wrong shape, dtype or range.
        """
        raise NotImplementedError

    def _defend_batch(self, images: tf.Tensor) -> tf.Tensor:
        """Apply `function` to images [B, H, W, 3] in 0..1."""
        raise NotImplementedError

    def __call__(self, images: tf.Tensor) -> DefenseOutput:
        defended = tf.clip_by_value(tf.ensure_shape(self._defend_batch(images), images.shape), 0, 1)
        change = tf.reduce_max(tf.abs(defended - images), -1, keepdims=True)
        logits = LOGIT_SCALE * (CHANGE_THRESHOLD - change)
        return DefenseOutput(defended, tf.cast(logits >= 0, tf.float32), logits)

    def build_local_forward(
        self, windowed_input: WindowedTensor
    ) -> tuple[WindowedTensor, LocalDefenseFn]:
        """Return the defense on full images, since the receptive field of `function` is unknown."""
        scatter_window = WindowScatter(windowed_input, None)

        def defend_window(
            window_pixels: tf.Tensor, gradient_mode: int | tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            true, straight, constant, bypass = tf.unstack(
                tf.one_hot(gradient_mode, len(GradientMode))
            )
            images = tf.ensure_shape(scatter_window(window_pixels), windowed_input.base.shape)
            defended, mask, logits = self(images)
            identity_weight = (
                bypass + float(not self.is_differentiable) * true + (straight + constant) * mask
            )
            function_term = (true + straight) * keep_gradient_only(defended)
            identity_term = identity_weight * keep_gradient_only(images)
            return tf.stop_gradient(defended) + function_term + identity_term, logits

        return WindowedTensor(windowed_input.base), defend_window

    def _call_function(self, images: Any, convert_fn: Callable[[Any], Any]) -> Any:
        """Call `function`, and check that its output has the shape and dtype of `images`."""
        (defended,) = call_adapter_function(
            "The defense", self.function, images, ["images"], convert_fn
        )
        shape, expected_shape = (tf.TensorShape(x.shape) for x in (defended, images))
        if not shape.is_compatible_with(expected_shape):
            raise UserError(
                f"The defense's images have shape {shape}; "
                f"expected its input shape, {expected_shape}."
            )
        if defended.dtype != images.dtype:
            dtype, expected_dtype = (getattr(x.dtype, "name", x.dtype) for x in (defended, images))
            raise UserError(
                f"The defense's images are {dtype}, not {expected_dtype}; "
                "return the dtype of its input."
            )
        return defended


def _check_output_range(defended: tf.Tensor) -> None:
    minimum, maximum = np.min(defended), np.max(defended)
    if not -RANGE_TOLERANCE <= minimum <= maximum <= 1 + RANGE_TOLERANCE:
        raise UserError(
            f"The defense's images must stay in 0..1, received {minimum:.3g}..{maximum:.3g}."
        )


class TensorFlowDefense(DefenseAdapter):
    """A differentiable defense.

    Args:
        function: Maps float32 RGB images [B, H, W, 3] in 0..1 to the same shape, dtype and range.
        name: The defense's name in tables and records.
    """

    is_differentiable = True

    def compute_fingerprint(self, image_size: tuple[int, int]) -> str:
        """Validate `function` and its gradient, and hash its graph and variables."""
        images = tf.constant(get_probe_images(image_size))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            defended = self._defend_batch(images)
        _check_output_range(defended)
        if tape.gradient(defended, images) is None:
            raise UserError("The defense's images have no gradient; use NumPyDefense.")
        return compute_function_fingerprint(self._defend_batch, image_size)

    def _defend_batch(self, images: tf.Tensor) -> tf.Tensor:
        return self._call_function(images, tf.convert_to_tensor)


class TorchDefense(DefenseAdapter):
    """A differentiable PyTorch defense. Its weights and statistics are never changed.

    Args:
        function: Maps float32 RGB images [B, 3, H, W] in 0..1 to the same shape, dtype and range.
            Its modules must be in evaluation mode. It is never called concurrently.
        name: The defense's name in tables and records.
        device: Where `function` receives its images, such as "cuda:0". Defaults to the device of
            its parameters if it is a module, and otherwise to the CPU.

    Raises:
        UserError: `device` is invalid.
    """

    is_differentiable = True

    def __init__(
        self, function: Callable[[Any], Any], *, name: str | None = None, device: Any = None
    ) -> None:
        from advdet.nn import torch_bridge  # PyTorch is optional

        def defend_images(images: Any) -> list[Any]:
            defended = self._call_function(images, torch_bridge.convert_to_torch)
            return [defended.permute(0, 2, 3, 1)]

        super().__init__(function, name=name)
        self._bridge = torch_bridge.TorchBridge(
            "The defense", defend_images, torch_bridge.select_device(function, device)
        )

    def compute_fingerprint(self, image_size: tuple[int, int]) -> str:
        """Validate `function` and its gradient, and hash its operators and weights."""
        images = get_probe_images(image_size)
        _check_output_range(self._defend_batch(tf.constant(images)))
        if not self._bridge.has_gradient(images[:1], output_index=0):
            raise UserError(
                "The defense's images have no gradient; look for torch.no_grad, detach or NumPy "
                "in it, or use NumPyDefense."
            )
        return self._bridge.compute_fingerprint(images[:1])

    def _defend_batch(self, images: tf.Tensor) -> tf.Tensor:
        return self._bridge(images, [images.shape])[0]


class NumPyDefense(DefenseAdapter):
    """A defense without a gradient. Attacks use the identity's gradient instead (BPDA).

    Args:
        function: Maps one uint8 RGB image [H, W, 3] to another. It need not be thread-safe.
        name: The defense's name in tables and records.
    """

    is_differentiable = False

    def __init__(self, function: Callable[[np.ndarray], Any], *, name: str | None = None) -> None:
        super().__init__(function, name=name)
        self._lock = threading.Lock()

    def compute_fingerprint(self, image_size: tuple[int, int]) -> str:
        """Hash the outputs for the probe images and for noise.

        A randomized defense has a different fingerprint at each call.
        """
        noise = np.random.default_rng(0).random((1, *image_size, 3), np.float32)
        images = np.concatenate([get_probe_images(image_size), noise])
        return compute_array_fingerprint([self._defend_arrays(images)])

    def _defend_batch(self, images: tf.Tensor) -> tf.Tensor:
        return tf.numpy_function(self._defend_arrays, [tf.stop_gradient(images)], tf.float32)

    def _defend_arrays(self, images: np.ndarray) -> np.ndarray:
        with self._lock:
            uint8_images = np.rint(images * 255).astype(np.uint8)
            defended = [self._call_function(image, np.asarray) for image in uint8_images]
            return np.stack(defended) / np.float32(255)
