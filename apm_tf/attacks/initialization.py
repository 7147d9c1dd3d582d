"""Patch contents that need no optimization on the attacked image."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle

import numpy as np
import tensorflow as tf
from PIL import Image
from PIL.Image import Resampling

from advdet.attacks.pgd import StepSizeSchedule, minimize_with_pgd
from advdet.data.batching import ImageBatch
from advdet.evaluation.visualization import convert_to_pillow_image
from advdet.nn.windows import WindowedTensor
from advdet.runtime.compilation import bind_trace_options
from apm_tf.attacks.base import PatchRequest
from apm_tf.attacks.image_ops import quantize_pixels, sample_noise_images
from apm_tf.attacks.losses import LossWeights, build_patch_loss
from apm_tf.attacks.victim import VictimModel

INITIALIZATIONS = ("noise", "picture", "grey", "photo", "universal")  # the values of `start=`
UNIVERSAL_SIDE = 24  # cells; finer detail does not survive a change of size
UNIVERSAL_SCHEDULE = StepSizeSchedule(40, 0.15, 0.02, momentum=0.75)
_CONSTANT_VALUES = {"black": 0.0, "grey": 128 / 255}


def initialize_patches(
    content: str | Image.Image, victim: VictimModel, request: PatchRequest
) -> tf.Tensor:
    """Return the images [B, H, W, 3] with their patches filled.

    Args:
        content: One of `INITIALIZATIONS`, `black`, or an image to stretch over each patch.
        victim: Gives the sample images, and is what the universal patch is optimized against.
        request: The images and the patches.
    """
    batch = request.batch

    def paste(patches: Sequence[Image.Image], mode: Resampling = Resampling.BILINEAR) -> np.ndarray:
        return paste_patches(np.rint(batch.images * 255), request.patch_boxes, patches, mode) / 255

    pixels: np.ndarray | tf.Tensor | float
    match content:
        case Image.Image():
            pixels = paste([content])
        case "universal":
            patch = victim.get_cached("universal", partial(optimize_universal_patch, victim))
            pixels = paste([patch], Resampling.NEAREST)
        case "photo":
            rows = np.asarray(batch.random_keys)[:, 0] % len(victim.samples.images)
            pixels = paste([crop_image_center(victim.samples, row) for row in rows])
        case "noise":
            sample_noise = partial(sample_noise_images, image_size=victim.model.image_size)
            signature = victim.batch_signature.random_keys
            pixels = victim.get_compiled("noise", sample_noise, signature)(batch.random_keys)
        case _:
            pixels = _CONSTANT_VALUES.get(content, batch.images)
    return tf.where(request.patch_mask, pixels, batch.images)


def paste_patches(
    images: np.ndarray, patch_boxes: np.ndarray, patches: Sequence[Image.Image], mode: Resampling
) -> np.ndarray:
    """Return a copy of `images`, with each one's patch stretched over its boxes [B, P, 4].

    `patches` repeats if it is shorter than the batch.
    """
    images = np.array(images)
    for image, boxes, patch in zip(images, np.asarray(patch_boxes), cycle(patches)):
        for left, top, right, bottom in boxes:
            if right > left and bottom > top:
                image[top:bottom, left:right] = patch.resize((right - left, bottom - top), mode)
    return images


def crop_image_center(batch: ImageBatch, row: int) -> Image.Image:
    """Return the central quarter of one image."""
    corners = np.asarray(batch.valid_region[row]).reshape(2, 2)
    top_left, bottom_right = (corners + corners.mean(0)) / 2
    box = (*np.floor(top_left), *np.ceil(bottom_right))
    return convert_to_pillow_image(np.asarray(batch.images[row])).crop(box)


def optimize_universal_patch(victim: VictimModel) -> Image.Image:
    """Return one patch that hides the objects in the victim's samples, and evades its mask."""
    samples, cell_count = victim.samples, UNIVERSAL_SIDE**2
    index_patch = Image.fromarray(np.arange(cell_count, dtype=np.int32).reshape(UNIVERSAL_SIDE, -1))
    cell_indices = paste_patches(
        np.full(samples.images.shape[:3], -1),
        victim.compute_patch_boxes(samples),
        [index_patch],
        Resampling.NEAREST,
    )

    def optimize_colors(batch: ImageBatch, cell_indices: tf.Tensor) -> tf.Tensor:
        patch_mask = cell_indices[..., None] >= 0
        compute_image_losses = build_patch_loss(
            victim.differentiable_model.bind_threat(batch),
            WindowedTensor(batch.images),
            batch.ground_truth,
            patch_mask,
            LossWeights(open=1.0),
        )

        def compute_loss(colors: tf.Tensor) -> tf.Tensor:
            pixels = tf.gather_nd(colors[0], tf.maximum(cell_indices, 0)[..., None])
            images = tf.where(patch_mask, pixels, batch.images)
            return tf.reduce_sum(compute_image_losses(images))[None]

        gray = tf.fill([1, cell_count, 3], 0.5)
        return minimize_with_pgd(
            compute_loss, gray, quantize_pixels, UNIVERSAL_SCHEDULE, keep_best=False
        ).parameters

    optimize = tf.function(
        bind_trace_options(optimize_colors, victim.trace_options), autograph=False
    )
    colors = optimize(samples, cell_indices).numpy()
    return convert_to_pillow_image(colors.reshape(UNIVERSAL_SIDE, UNIVERSAL_SIDE, 3))
