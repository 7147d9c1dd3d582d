"""Augmentation for distillation, which needs no labels and so may cut through objects."""

import numpy as np

SPLICE_PROBABILITY = 0.5
STRIP_WIDTHS = (0.25, 0.6)  # the range, as fractions of the image's width
CHANNEL_SHUFFLE_PROBABILITY = 0.25


def splice_images(image: np.ndarray, donor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `image` [H, W, 3], which may have a vertical strip from `donor`."""
    result, width = image.copy(), image.shape[1]
    if rng.random() < SPLICE_PROBABILITY:
        strip_width = round(rng.uniform(*STRIP_WIDTHS) * width)
        source, target = rng.integers(0, width - strip_width + 1, 2)
        result[:, target : target + strip_width] = donor[:, source : source + strip_width]
    return result[..., rng.permutation(3)] if rng.random() < CHANNEL_SHUFFLE_PROBABILITY else result
