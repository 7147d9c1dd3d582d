"""Versions 1 and 2 of the Waymo Open Dataset (Sun et al., 2020), without Waymo's own package."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from advdet.data.class_names import DRIVING_CLASS_NAMES
from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.waymo import parquet, tfrecord
from advdet.data.datasets.waymo.range_image import TOP_LASER_ORIGIN
from advdet.data.file_discovery import find_child
from advdet.data.splits import normalize_split_name
from advdet.errors import UserError

_SPLIT_DIRECTORIES = {"train": "training", "val": "validation"}


def read_waymo(root: Path, splits: Sequence[str]) -> DetectionDataset:
    """Read the front camera's frames of one split.

    Args:
        root: Contains training/ and validation/, each with version 2's component directories or
            version 1's TFRecord files.
        splits: Names in order of preference: "train" or "val", optionally with a stride.
            "train:10" selects every tenth frame of each segment, starting with its first.

    Raises:
        UserError: No split name is valid, the split has no frames, or a file is malformed.
    """
    split, stride = _parse_split(splits)
    directory = find_child(root, _SPLIT_DIRECTORIES[split]) or root / _SPLIT_DIRECTORIES[split]
    for reader, pattern in (parquet, "camera_image/[!.]*.parquet"), (tfrecord, "[!.]*.tfrecord"):
        entries = [
            replace(entry, lidar_origin=TOP_LASER_ORIGIN)
            for path in sorted(directory.glob(pattern))
            for entry in reader.read_entries(path, stride)
        ]
        if entries:
            return DetectionDataset.from_entries(entries, DRIVING_CLASS_NAMES, split=split)
    raise UserError(f"{directory} has no frames; expected camera_image/*.parquet or *.tfrecord.")


def _parse_split(splits: Sequence[str]) -> tuple[str, int]:
    """Return the first valid split's name and stride."""
    for value in splits:
        name, _, stride = value.partition(":")
        is_stride_valid = not stride or (stride.isdecimal() and int(stride) > 0)
        if name.isalpha() and normalize_split_name(name) in _SPLIT_DIRECTORIES and is_stride_valid:
            return normalize_split_name(name), int(stride or 1)
    raise UserError(
        f"--split={splits[0]} is not a Waymo split; expected train or val, optionally with a "
        "positive stride as in val:10."
    )
