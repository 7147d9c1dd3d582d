"""INRIA Person and Penn-Fudan, which share the PASCAL 1.00 text annotations."""

import re
from collections.abc import Sequence
from pathlib import Path

from advdet.data.box_validation import AnnotatedImageFile, build_validated_entries
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations
from advdet.data.file_discovery import find_child, list_children
from advdet.data.splits import select_split
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.file_io import check_file_size

_POINT = r"\(\s*(-?[\d.]+)\s*,\s*(-?[\d.]+)\s*\)"
_PENNFUDAN_PREFIXES = {"train": "PennPed", "test": "FudanPed"}


def read_inria(root: Path, splits: Sequence[str]) -> DetectionDataset:
    """Read INRIA Person's "train" or "test" images that show people, as the APM paper does."""
    split = select_split(root, ("train", "test"), splits)
    directory = _find_directory(root, split.capitalize())
    return _read_directory(
        _find_directory(directory, "annotations"), "", _find_directory(directory, "pos"), split
    )


def read_pennfudan(root: Path, splits: Sequence[str]) -> DetectionDataset:
    """Read Penn-Fudan, split by campus: Penn is "train" and Fudan is "test"."""
    split = select_split(root, _PENNFUDAN_PREFIXES, splits)
    return _read_directory(
        _find_directory(root, "Annotation"),
        _PENNFUDAN_PREFIXES[split],
        _find_directory(root, "PNGImages"),
        split,
    )


def _find_directory(parent: Path, name: str) -> Path:
    if (directory := find_child(parent, name)) is None:
        raise UserError(
            f"{parent / name} does not exist; --data must name the dataset's root directory."
        )
    return directory


def _read_directory(
    annotation_directory: Path, prefix: str, image_directory: Path, split: str
) -> DetectionDataset:
    paths = [
        path
        for path in list_children(annotation_directory, (".txt",))
        if path.name.startswith(prefix)
    ]
    if not paths:
        raise UserError(f"{annotation_directory} contains no {prefix}*.txt files.")
    images = [
        _read_annotation(path, image_directory, image_id) for image_id, path in enumerate(paths, 1)
    ]
    return DetectionDataset.from_entries(build_validated_entries(images), ["person"], split=split)


def _read_annotation(path: Path, image_directory: Path, image_id: int) -> AnnotatedImageFile:
    with wrap_parse_errors(path, "a PASCAL 1.00 annotation"):
        text = check_file_size(path).read_text(encoding="latin-1")  # INRIA's are not UTF-8

        def get_field(name: str, value_pattern: str) -> tuple[str, ...]:
            if match := re.search(rf"{name}[^:\n]*:\s*{value_pattern}", text, re.IGNORECASE):
                return match.groups()
            raise KeyError(name)

        name = re.split(r"[/\\]", get_field("Image filename", r'"(.+)"')[0])[-1]
        width, height = map(int, get_field("Image size", r"(\d+)\s*x\s*(\d+)"))
        x0, y0 = map(float, get_field("Top left pixel", _POINT))
        object_count = int(get_field("Objects with ground truth", r"(\d+)")[0])
        boxes = re.findall(rf"(?im)^\s*Bounding box for[^:\n]*:\s*{_POINT}\s*-\s*{_POINT}", text)
        if len(boxes) != object_count:
            raise ValueError(f"it declares {object_count} objects and has {len(boxes)} boxes")
        # The corners are pixels inside the box, indexed from (x0, y0).
        rows = [
            ((left - x0, top - y0, right - x0 + 1, bottom - y0 + 1), 0, False)
            for left, top, right, bottom in (map(float, box) for box in boxes)
        ]
    annotations = Annotations.from_rows(path, rows)
    return AnnotatedImageFile(
        image_directory / name, name, image_id, path, annotations, (width, height)
    )
