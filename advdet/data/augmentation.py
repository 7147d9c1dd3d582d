"""Random flips, zooms, translations and color changes for training."""

import numpy as np
from PIL import Image

from advdet.data.entry import Annotations, Sample
from advdet.data.preprocessing import (
    InputSample,
    ResizeMode,
    compute_resized_size,
    pad_sample,
    resize_sample,
)

MAX_ZOOM = 1.25
MIN_VISIBLE_FRACTION = 0.3  # of a box's area, which must stay inside the input
ERASE_PROBABILITY = 0.3


def augment_sample(
    sample: Sample,
    image_size: tuple[int, int],
    rng: np.random.Generator,
    resize_mode: ResizeMode = "letterbox",
) -> InputSample:
    """Resize a sample to the input size with a random flip, zoom, color change and translation.

    Args:
        sample: An image of any size, with boxes in its pixels.
        image_size: The network input's (height, width).
        rng: The source of every random value.
        resize_mode: Sets the size at a zoom of 1. The zoom is log-uniform within `MAX_ZOOM`.

    Returns:
        The image [H, W, 3], with the boxes that remain visible, clipped to it.
    """
    if rng.random() < 0.5:
        sample = flip_horizontal(sample)
    zoom = MAX_ZOOM ** rng.uniform(-1, 1)
    base_size = compute_resized_size(sample.image.size, image_size, resize_mode)
    width, height = (max(round(side * zoom), 1) for side in base_size)
    image, annotations = resize_sample(sample, (width, height))
    image = jitter_colors(image, rng)
    left, top = (
        int(rng.random() * margin) for margin in (image_size[1] - width, image_size[0] - height)
    )
    padded = pad_sample(Sample(image, annotations), image_size, left, top)
    return padded._replace(annotations=clip_annotations(padded.annotations, padded.valid_region))


def flip_horizontal(sample: Sample) -> Sample:
    """Flip the image and its boxes left to right."""
    xyxy = sample.annotations.xyxy[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (sample.image.width, 0) * 2
    image = sample.image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return Sample(image, sample.annotations._replace(xyxy=xyxy))


def jitter_colors(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply a random brightness, white balance and gamma."""
    gains = rng.uniform(0.8, 1.2) * rng.uniform(0.93, 1.07, (3, 1))
    lookup_table = 255 * (np.arange(256) / 255) ** rng.uniform(0.8, 1.25) * gains
    return image.point(np.minimum(lookup_table + 0.5, 255).astype(int).ravel().tolist())


def clip_annotations(annotations: Annotations, valid_region: np.ndarray) -> Annotations:
    """Clip boxes to `valid_region` [4] xyxy, keeping those above `MIN_VISIBLE_FRACTION`."""
    clipped = np.clip(annotations.xyxy, np.tile(valid_region[:2], 2), np.tile(valid_region[2:], 2))
    is_visible = _compute_areas(clipped) > MIN_VISIBLE_FRACTION * _compute_areas(annotations.xyxy)
    return annotations._replace(xyxy=clipped).select_rows(is_visible)


def erase_random_boxes(sample: InputSample, rng: np.random.Generator) -> InputSample:
    """Apply random erasing (Zhong et al., 2020): uniform rectangles, on objects and anywhere."""
    image = sample.image.copy()
    full_image_boxes = np.array([[0, 0, *image.shape[1::-1]]] * 2)
    for box in np.concatenate([sample.annotations.xyxy, full_image_boxes]):
        if rng.random() < ERASE_PROBABILITY:
            box_size = box[2:] - box[:2]
            size = np.minimum(box_size.min(), len(image) / 4) * rng.uniform(0.3, 0.9, 2)
            corner = box[:2] + rng.random(2) * (box_size - size)
            left, top, right, bottom = np.concatenate([corner, corner + size]).astype(int)
            image[top:bottom, left:right] = rng.random(3) * rng.random() * 255
    return sample._replace(image=image)


def _compute_areas(xyxy: np.ndarray) -> np.ndarray:
    return np.prod(xyxy[:, 2:] - xyxy[:, :2], -1)
