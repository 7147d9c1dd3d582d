"""Resizing of images and their boxes to a network's input size.

`image_size` is (height, width), as in TensorFlow. Other sizes are (width, height), as in Pillow.
"""

from typing import Literal, NamedTuple, cast, get_args

import numpy as np
import tensorflow as tf
from PIL import Image

from advdet.data.entry import Annotations, Sample
from advdet.errors import UserError

# "letterbox" preserves the aspect ratio and pads; "stretch" scales each axis independently.
type ResizeMode = Literal["letterbox", "stretch"]

RESIZE_MODES: tuple[ResizeMode, ...] = get_args(ResizeMode.__value__)
PAD_VALUE = 128  # Darknet's 0.5, at 8 bits


class InputSample(NamedTuple):
    """An image at the network's input size."""

    image: np.ndarray  # [H, W, 3] uint8
    annotations: Annotations  # in the pixels of `image`
    valid_region: np.ndarray  # [4] int32 xyxy: the region that is not padding


def parse_resize_mode(value: object, source_name: str = "resize") -> ResizeMode:
    """Return `value` as a resize mode, or raise a `UserError` that names `source_name`."""
    if value not in RESIZE_MODES:
        raise UserError(f"{source_name} must be {' or '.join(RESIZE_MODES)}, received {value!r}.")
    return cast("ResizeMode", value)


def compute_letterbox_size(size: tuple[int, int], image_size: tuple[int, int]) -> tuple[int, int]:
    """Return the largest (width, height) with the aspect ratio of `size` inside `image_size`."""
    (width, height), (input_height, input_width) = size, image_size
    if width * input_height >= height * input_width:
        return input_width, max(height * input_width // width, 1)
    return max(width * input_height // height, 1), input_height


def compute_resized_size(
    size: tuple[int, int], image_size: tuple[int, int], resize_mode: ResizeMode
) -> tuple[int, int]:
    """Return the (width, height) that an image of `size` has inside an input of `image_size`."""
    if resize_mode == "stretch":
        return image_size[1], image_size[0]
    return compute_letterbox_size(size, image_size)


def resize_sample(sample: Sample, size: tuple[int, int]) -> Sample:
    """Resize the image bilinearly to `size` (width, height), and scale its boxes."""
    width, height = sample.image.size
    image = sample.image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3.0)
    return Sample(image, sample.annotations.scale_boxes(size[0] / width, size[1] / height))


def pad_sample(sample: Sample, image_size: tuple[int, int], left: int, top: int) -> InputSample:
    """Paste the image at (`left`, `top`) on a gray canvas, which crops any part outside it."""
    canvas = Image.new("RGB", image_size[::-1], (PAD_VALUE,) * 3)
    canvas.paste(sample.image, (left, top))
    offset = np.array([left, top, left, top])
    valid_region = np.clip(offset + (0, 0, *sample.image.size), 0, canvas.size * 2)
    annotations = sample.annotations._replace(xyxy=sample.annotations.xyxy + offset)
    return InputSample(np.asarray(canvas), annotations, valid_region.astype(np.int32))


def prepare_input_sample(
    sample: Sample, image_size: tuple[int, int], resize_mode: ResizeMode = "letterbox"
) -> InputSample:
    """Resize a sample to a network's input size.

    Args:
        sample: An image of any size, with boxes in its pixels.
        image_size: The input's (height, width).
        resize_mode: "letterbox" centers the image in gray padding; "stretch" fills the input.

    Returns:
        The image [H, W, 3], its boxes in input pixels, and the region that is not padding.
    """
    width, height = size = compute_resized_size(sample.image.size, image_size, resize_mode)
    left, top = (image_size[1] - width) // 2, (image_size[0] - height) // 2
    return pad_sample(resize_sample(sample, size), image_size, left, top)


def find_valid_regions(images: tf.Tensor) -> tf.Tensor:
    """Find each image's region inside the border rows and columns that are entirely padding.

    Args:
        images: [B, H, W, 3] in [0, 1].

    Returns:
        [B, 4] float32 xyxy.
    """
    is_valid = tf.abs(tf.stop_gradient(images) - PAD_VALUE / 255) > 1e-4
    projections = [tf.cast(tf.reduce_any(is_valid, [axis, 3]), tf.int32) for axis in (1, 2)]
    starts = [tf.argmax(projection, 1) for projection in projections]
    ends = [projection.shape[1] - tf.argmax(projection[:, ::-1], 1) for projection in projections]
    return tf.cast(tf.stack([*starts, *ends], 1), tf.float32)
