"""Random patch shapes and textures for training, which need no pass through a network."""

import math
from dataclasses import replace

import tensorflow as tf

from advdet.attacks.pgd import expand_per_example
from advdet.data.batching import ImageBatch
from advdet.structures.boxes import rasterize_boxes
from advdet.utils.stateless_random import PerImageRandom, fold_in, sample_uniform
from apm_tf.attacks.image_ops import (
    GaussianBlur,
    convert_from_luma_chroma,
    convert_to_luma_chroma,
    quantize_pixels,
)
from apm_tf.threat_model import ThreatModel


def sample_shape_mask(batch: ImageBatch) -> tf.Tensor:
    """Sample one rectangle or ellipse per image, of random size, aspect ratio and rotation.

    Returns:
        Bool [B, H, W, 1], False in the images' padding.
    """
    random = PerImageRandom(fold_in(batch.random_keys, "outline"))
    height, width = image_size = batch.images.shape[1:3]

    def expand_dims(values: tf.Tensor) -> tf.Tensor:
        return expand_per_example(values, batch.images)

    center_y = expand_dims(height * random.sample_uniform(0.1, 0.9))
    center_x = expand_dims(width * random.sample_uniform(0.1, 0.9))
    y = tf.range(height, dtype=tf.float32)[:, None, None] - center_y
    x = tf.range(width, dtype=tf.float32)[:, None] - center_x
    angle = expand_dims(random.sample_bernoulli(0.35) * random.sample_uniform(0, math.pi))
    radius = expand_dims(random.sample_log_uniform(10, 52))
    elongation = expand_dims(random.sample_log_uniform(0.65, 1.55))
    u = tf.abs(x * tf.cos(angle) + y * tf.sin(angle)) / (radius * elongation)
    v = tf.abs(y * tf.cos(angle) - x * tf.sin(angle)) / (radius / elongation)
    distance = random.sample_choice((0.85, tf.maximum(u, v)), (0.15, u * u + v * v))
    return (distance < 1) & rasterize_boxes(batch.valid_region[:, None], image_size)


def sample_patch_mask(threat: ThreatModel, batch: ImageBatch) -> tf.Tensor:
    """Sample the patches of `threat`, rescaled and displaced ones, or a random shape.

    Returns:
        Bool [B, H, W, 1]. An image on which `threat` places no patch gets the random shape.
    """
    random = PerImageRandom(fold_in(batch.random_keys, "area"))
    displaced_threat = replace(threat.scale_size(random.sample_uniform(0.55, 1.2)), place="random")
    threat_mask, displaced_mask = (
        rasterize_boxes(variant.compute_patch_boxes(batch), batch.images.shape[1:3])
        for variant in (threat, displaced_threat)
    )
    shape_mask = sample_shape_mask(batch)
    mask = random.sample_choice((0.45, threat_mask), (0.25, displaced_mask), (0.3, shape_mask))
    return tf.where(tf.reduce_any(mask, [1, 2, 3], keepdims=True), mask, shape_mask)


def sample_patch_texture(batch: ImageBatch) -> tf.Tensor:
    """Sample a uniform color or a recolored copy of each image, often with a noise pattern added.

    Returns:
        Images [B, H, W, 3] in 0..1, quantized to 8 bits.
    """
    random = PerImageRandom(fold_in(batch.random_keys, "pixels"))
    height, width = batch.images.shape[1:3]

    noise = sample_uniform(fold_in(batch.random_keys, "grain"), [3, height, width]) - 0.5
    blurred = GaussianBlur(random.sample_log_uniform(0.3, 5), (height, width))(noise)
    sharpness = random.sample_log_uniform(0.4, 3)[:, None, None, None]
    std = tf.sqrt(tf.reduce_mean(blurred**2, [2, 3], keepdims=True))
    luma_contrast = random.sample_bernoulli(0.6) * random.sample_uniform(0.05, 0.4)
    chroma_contrast = luma_contrast * random.sample_uniform(0, 1.3)
    contrast = _stack_planes(luma_contrast, chroma_contrast, chroma_contrast)
    pattern = contrast * tf.tanh(blurred * (sharpness / std))

    is_photo, saturation = random.sample_bernoulli(0.5), random.sample_log_uniform(0.8, 3)
    red_gain, blue_gain = (
        is_photo * saturation * (2 * random.sample_bernoulli(0.7) - 1) for _ in range(2)
    )
    photo = tf.roll(
        tf.reverse(convert_to_luma_chroma(batch.images), [2]), [height // 3, width // 2], [2, 3]
    )
    luma = random.sample_uniform(0.1, 0.9)
    chroma = [random.sample_uniform() * random.sample_uniform(-0.4, 0.4) for _ in range(2)]
    color = _stack_planes(*((1 - is_photo) * component for component in (luma, *chroma)))
    planes = _stack_planes(is_photo, red_gain, blue_gain) * photo + color + pattern
    return quantize_pixels(convert_from_luma_chroma(planes))


def _stack_planes(luma: tf.Tensor, red_chroma: tf.Tensor, blue_chroma: tf.Tensor) -> tf.Tensor:
    """Stack three values [B] to [B, 3, 1, 1], which broadcasts over luma-chroma planes."""
    return tf.stack([luma, red_chroma, blue_chroma], 1)[..., None, None]
