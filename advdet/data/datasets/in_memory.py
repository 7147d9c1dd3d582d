"""Images that a Python caller passes, with or without labels."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from advdet.data.box_validation import check_pixel_boxes
from advdet.data.dataset import DetectionDataset, compute_pixel_hash
from advdet.data.entry import Annotations, DatasetEntry, Sample
from advdet.data.image_io import convert_to_rgb_image
from advdet.errors import UserError, wrap_parse_errors

type ImageLike = np.ndarray | Image.Image


class Labelled(NamedTuple):
    """An image with its ground truth."""

    picture: ImageLike
    boxes: ArrayLike  # [N, 4]: left, top, right and bottom, in pixels
    names: Sequence[str]  # [N]: class names


def read_in_memory_dataset(
    items: Iterable[ImageLike | Labelled], class_names: Sequence[str]
) -> DetectionDataset:
    """Build a dataset from images that are either all `Labelled` or all unlabeled.

    Args:
        items: Each image is as `convert_to_rgb_image` accepts it.
        class_names: The detector's, used if the images name no classes.

    Raises:
        UserError: `items` is empty or mixed, or an image or a box is invalid.
    """
    if isinstance(items, Image.Image | Labelled) or getattr(items, "shape", ())[2:] == (3,):
        raise UserError("Expected a list of images, received one image; pass [image].")
    items = list(items)
    labeled_items = [item for item in items if isinstance(item, Labelled)]
    if not items or 0 < len(labeled_items) < len(items):
        raise UserError(
            "Expected one image or more, either all Labelled or all without labels; received "
            f"{len(items)} images, of which {len(labeled_items)} are Labelled."
        )
    class_names = (
        sorted({str(name) for item in labeled_items for name in item.names}) or class_names
    )
    entries = (_build_entry(index, item, class_names) for index, item in enumerate(items))
    return DetectionDataset.from_entries(
        entries, class_names, "labels" if labeled_items else "none"
    )


def _build_entry(
    index: int, item: ImageLike | Labelled, class_names: Sequence[str]
) -> DatasetEntry:
    image, boxes, names = item if isinstance(item, Labelled) else Labelled(item, [], [])
    source = f"Image {index}"
    with wrap_parse_errors(source, "labeled with a box of four numbers for each name"):
        xyxy = np.array(boxes, float)
        if len(xyxy) != len(names) or xyxy.size != 4 * len(names):
            raise ValueError(f"`boxes` has shape {xyxy.shape}; expected ({len(names)}, 4)")
        rows = (
            (box, class_names.index(str(name)), False)
            for box, name in zip(xyxy, names, strict=True)
        )
        annotations = Annotations.from_rows(source, rows)
    rgb_image = convert_to_rgb_image(image, source)
    check_pixel_boxes(source, annotations.xyxy, rgb_image.size)
    image_hash = compute_pixel_hash(rgb_image)
    return DatasetEntry(
        f"{index:06d}",
        index + 1,
        partial(_load_sample, image, annotations),
        checksum=hashlib.sha256(rgb_image.tobytes()).digest() + annotations.tobytes(),
        compute_image_hash=lambda: image_hash,
    )


def _load_sample(image: ImageLike, annotations: Annotations) -> Sample:
    return Sample(convert_to_rgb_image(image), annotations)
