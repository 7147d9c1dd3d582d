"""Image operations of patch attacks: quantization, noise, color conversion and smoothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.attacks.pgd import OptimizationResult, StepSizeSchedule, minimize_with_pgd
from advdet.nn.ops import keep_gradient_only, tile_to_rgb
from advdet.utils.stateless_random import sample_uniform

MAX_EPSILON = 255  # in 8-bit levels; it allows any pixel value
# The chroma's sigma relative to the luma's. Photographs have little high-frequency chroma.
CHROMA_SIGMA_FACTOR = 2.5
_RGB_TO_LUMA_CHROMA = np.array(
    [[0.299, 0.587, 0.114], [0.701, -0.587, -0.114], [-0.299, -0.587, 0.886]], np.float32
)


def quantize_pixels(pixels: tf.Tensor) -> tf.Tensor:
    """Clip to [0, 1] and round to multiples of 1/255, so that saving as 8 bits is lossless."""
    return tf.round(tf.clip_by_value(pixels, 0, 1) * 255) / 255


def quantize_straight_through(pixels: tf.Tensor) -> tf.Tensor:
    """Apply `quantize_pixels`, with the gradient of the identity."""
    return tf.stop_gradient(quantize_pixels(pixels)) + keep_gradient_only(pixels)


class PixelBounds(NamedTuple):
    """The lowest and highest value of each pixel, at 8-bit levels in [0, 1]."""

    low: float | tf.Tensor = 0.0
    high: float | tf.Tensor = 1.0

    @staticmethod
    def from_epsilon(clean_images: tf.Tensor, epsilon: float | tf.Tensor) -> PixelBounds:
        """Return the L-infinity ball of `epsilon` 8-bit levels around `clean_images`."""
        levels, radius = clean_images * 255, epsilon + 1e-3  # the margin covers rounding errors
        return PixelBounds(
            tf.maximum(tf.math.ceil(levels - radius), 0) / 255,
            tf.minimum(tf.floor(levels + radius), 255) / 255,
        )

    def clip(self, pixels: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(pixels, self.low), self.high)


_FULL_RANGE = PixelBounds()


def sample_noise_images(random_keys: tf.Tensor, image_size: tuple[int, int]) -> tf.Tensor:
    """Sample quantized uniform noise [B, H, W, 3] in [0, 1] from `random_keys` [B, 2]."""
    return quantize_pixels(sample_uniform(random_keys, [*image_size, 3]))


def convert_to_luma_chroma(images: tf.Tensor) -> tf.Tensor:
    """Convert RGB images [B, H, W, 3] to the planes Y, R - Y and B - Y [B, 3, H, W]."""
    return tf.transpose(_apply_color_matrix(images, _RGB_TO_LUMA_CHROMA), [0, 3, 1, 2])


def convert_from_luma_chroma(planes: tf.Tensor) -> tf.Tensor:
    """Invert `convert_to_luma_chroma`."""
    channels_last = tf.transpose(planes, [0, 2, 3, 1])
    return _apply_color_matrix(channels_last, np.linalg.inv(_RGB_TO_LUMA_CHROMA))


def _apply_color_matrix(images: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
    return tf.nn.conv2d(images, matrix.T[None, None], 1, "VALID")  # much faster than an einsum


class GaussianBlur:
    """A zero-padded Gaussian blur of planes [B, C, H, W]: luma, two chroma, and any others.

    Args:
        sigma: The standard deviation for the luma plane in pixels, a scalar or [B].
        image_size: H and W.
        extra_sigma_factors: For each plane after the third, its multiple of `sigma`.
    """

    def __init__(
        self,
        sigma: float | tf.Tensor,
        image_size: Sequence[int] | tf.Tensor,
        extra_sigma_factors: Sequence[float] = (),
    ) -> None:
        factors = tf.constant([1, CHROMA_SIGMA_FACTOR, CHROMA_SIGMA_FACTOR, *extra_sigma_factors])
        sigmas = tf.maximum(tf.reshape(sigma, [-1, 1, 1]), 1e-2) * factors[:, None]
        self._vertical_matrix, self._horizontal_matrix = (
            _build_gaussian_toeplitz(sigmas, image_size[axis]) for axis in (0, 1)
        )

    def __call__(self, planes: tf.Tensor) -> tf.Tensor:
        return self._vertical_matrix @ planes @ self._horizontal_matrix


def _build_gaussian_toeplitz(sigmas: tf.Tensor, length: int | tf.Tensor) -> tf.Tensor:
    """Return the 1D convolution matrices [B, C, length, length] for `sigmas` [B, C, 1]."""
    exponent = -0.5 * (tf.cast(tf.range(1 - length, length + 1), tf.float32) / sigmas) ** 2
    kernel = tf.nn.softmax(tf.where(exponent > -10, exponent, -1e9))  # denormals are slow
    # Reshaping the tiled kernel into rows that are one element shorter shifts each row by one.
    tiled = tf.tile(kernel, [1, 1, length])[..., :-length]
    return tf.reshape(tiled, [-1, sigmas.shape[1], length, 2 * length - 1])[..., length - 1 :]


class SmoothPerturbation:
    """Parameterizes a patch as its initial pixels plus blurred offsets.

    The blur removes the high-frequency pattern by which a defense can detect sign-gradient steps.

    Args:
        initial_images: [B, H, W, 3] in [0, 1].
        patch_mask: [B, H, W, 1] bool, the pixels that may change.
        blur: The `sigma` of `GaussianBlur`.
    """

    def __init__(
        self, initial_images: tf.Tensor, patch_mask: tf.Tensor, blur: float | tf.Tensor
    ) -> None:
        self._initial_images = initial_images
        self._blur = GaussianBlur(blur, tf.shape(initial_images)[1:3])
        self._rgb_mask = tile_to_rgb(patch_mask)
        self._float_mask = tf.cast(self._rgb_mask, tf.float32)

    def __call__(self, offsets: tf.Tensor) -> tf.Tensor:
        """Return the quantized images [B, H, W, 3] for `offsets` of the same shape."""
        blurred = convert_from_luma_chroma(self._blur(convert_to_luma_chroma(offsets)))
        perturbation = self._float_mask * tf.ensure_shape(blurred, offsets.shape)
        return quantize_straight_through(self._initial_images + perturbation)

    def optimize(
        self,
        loss_fn: Callable[[tf.Tensor], tf.Tensor],
        initial_offsets: tf.Tensor,
        schedule: StepSizeSchedule,
        keep_best: bool,
        bounds: PixelBounds = _FULL_RANGE,
    ) -> OptimizationResult:
        """Run `minimize_with_pgd` on the offsets, for a `loss_fn` that takes the images.

        `bounds` limit the initial pixels plus the offsets, before the blur.

        Returns:
            A result whose `parameters` are offsets [B, H, W, 3].
        """
        low, high = ((bound - self._initial_images) * self._float_mask for bound in bounds)
        return minimize_with_pgd(
            lambda offsets: loss_fn(self(offsets)),
            initial_offsets,
            lambda offsets: tf.minimum(tf.maximum(offsets, low), high),
            schedule,
            keep_best,
            self._rgb_mask,
        )
