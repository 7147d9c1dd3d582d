"""Checks that annotated boxes agree with the size and orientation of their images."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advdet.data.entry import Annotations, DatasetEntry, build_file_entry
from advdet.data.image_io import read_image_sizes
from advdet.errors import UserError
from advdet.utils import console

# Annotation tools round boxes past the border. Both values are fractions of the image's sides.
_BORDER_TOLERANCE = 0.05
_MAX_ROUNDED_FRACTION = 1.01


class AnnotatedImageFile(NamedTuple):
    """An image file with boxes in pixels."""

    path: Path
    name: str
    image_id: int | str
    source: object  # identifies the annotations in error messages
    annotations: Annotations
    stated_size: tuple[int, int]  # width, height; 0 if the annotations omit it


def build_validated_entries(images: Sequence[AnnotatedImageFile]) -> list[DatasetEntry]:
    """Build the entries of one dataset, after checking its boxes against its image sizes.

    Some tools, such as Label Studio, state an image's stored size but draw on the upright image.
    If the boxes of one image prove that, all images are read upright. Headers are read only for
    that proof and for omitted sizes.

    Raises:
        UserError: An image is missing, or a box is outside its image or in fractions.
    """
    uses_upright_boxes = any(map(_has_upright_boxes_and_stored_size, images))
    sizes = [_resolve_size(image, uses_upright_boxes) for image in images]
    entries = []
    for image, size in zip(images, sizes, strict=True):
        check_pixel_boxes(image.source, image.annotations.xyxy, size)
        entries.append(
            build_file_entry(image.path, image.name, image.image_id, image.annotations, size)
        )
    warn_about_boxes_past_border(
        (image.source, image.annotations.xyxy, size)
        for image, size in zip(images, sizes, strict=True)
    )
    return entries


def check_pixel_boxes(source: object, xyxy: np.ndarray, size: tuple[int, int]) -> None:
    """Check that boxes [M, 4] are in pixels, and touch an image of `size` (width, height).

    Raises:
        UserError: The boxes are fractions, or one is entirely outside the image.
    """
    if len(xyxy) and xyxy.max() <= _MAX_ROUNDED_FRACTION < min(size) and (xyxy % 1).any():
        raise UserError(
            f"{source} has boxes in fractions of the image, such as {xyxy[0].round(4).tolist()}; "
            "expected pixels. Multiply them by the image's width and height."
        )
    is_outside = ((xyxy[:, :2] > size) | (xyxy[:, 2:] < 0)).any(1)
    if is_outside.any():
        raise UserError(
            f"{source} has a box with corners {xyxy[is_outside][0].round(2).tolist()}, which is "
            f"outside its image of {size[0]} x {size[1]} pixels; correct the box or the size."
        )


def warn_about_boxes_past_border(
    images: Iterable[tuple[object, np.ndarray, tuple[int, int]]],
) -> None:
    """Report boxes that extend well past the border, given (source, xyxy, size) per image.

    Amodal annotations do so by design, but so do corners that were written as width and height.
    """
    sources = [source for source, xyxy, size in images if not are_boxes_inside(xyxy, size)]
    if sources:
        console.log_info(
            f"Boxes extend past the border in {len(sources):,} of the images; check the box format "
            f"if that is unintended. The first is in {str(sources[0]).rstrip(',')}."
        )


def are_boxes_inside(xyxy: np.ndarray, size: tuple[int, int]) -> bool:
    """Return whether all boxes [M, 4] are inside an image of `size`, within a tolerance."""
    width, height = size
    x_margin, y_margin = _BORDER_TOLERANCE * width, _BORDER_TOLERANCE * height
    return all(
        -x_margin <= left
        and -y_margin <= top
        and right <= width + x_margin
        and bottom <= height + y_margin
        for left, top, right, bottom in xyxy.tolist()
    )


def _has_upright_boxes_and_stored_size(image: AnnotatedImageFile) -> bool:
    xyxy, size = image.annotations.xyxy, image.stated_size
    if are_boxes_inside(xyxy, size) or not are_boxes_inside(xyxy, size[::-1]):
        return False
    return read_image_sizes(image.path) == (size, size[::-1])


def _resolve_size(image: AnnotatedImageFile, uses_upright_boxes: bool) -> tuple[int, int]:
    """Return the (width, height) that the image's boxes refer to."""
    is_stated = min(image.stated_size) > 0
    if is_stated and not uses_upright_boxes:
        return image.stated_size
    sizes = read_image_sizes(image.path)
    return sizes.upright if not is_stated or image.stated_size in sizes else image.stated_size
