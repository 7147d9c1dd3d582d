"""Unlabeled images: one file, or all the files below a directory."""

from collections.abc import Sequence
from pathlib import Path

from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, build_file_entry
from advdet.data.image_io import find_images
from advdet.data.splits import infer_split_from_path


def read_image_directory(path: Path, class_names: Sequence[str]) -> DetectionDataset:
    """Read the image at `path`, or every image below it.

    Args:
        path: An image file or a directory. A directory named as a split is that split.
        class_names: The detector's.

    Raises:
        UserError: There is no image.
    """
    root = path.parent if path.is_file() else path
    no_annotations = Annotations.from_rows(path, [])
    entries = (
        build_file_entry(
            image_path, image_path.relative_to(root).as_posix(), image_id, no_annotations
        )
        for image_id, image_path in enumerate(find_images(path), 1)
    )
    return DetectionDataset.from_entries(entries, class_names, "none", infer_split_from_path(path))
