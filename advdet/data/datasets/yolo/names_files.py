"""The names files that Darknet, Roboflow, CVAT and LabelImg write beside YOLO labels."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from advdet.data.class_names import read_class_names
from advdet.data.datasets.yolo.config import list_dataset_directories
from advdet.data.file_discovery import find_files, list_children
from advdet.errors import UserError

# In order of precedence.
_NAME_PATTERNS = (
    "obj.names",
    "*.names",
    "*.labels",
    "classes.txt",
    "_classes.txt",
    "class_names.txt",
    "names.txt",
    "labelmap.txt",
    "label_map.txt",
    "labels.txt",
)
_SUFFIXES = tuple(pattern.lstrip("*") for pattern in _NAME_PATTERNS)
_CVAT_LABEL = re.compile(r"(.+?):(?:\d+,\d+,\d+)?:[^:]*:[^:]*")  # name:color:parts:actions


def find_class_names(root: Path, label_paths: Collection[Path]) -> tuple[str, ...]:
    """Return the class names in the dataset's names file, or () if it has none.

    Args:
        root: An absolute path: a dataset, or a part of one such as set/valid.
        label_paths: The label files that are being read.

    Raises:
        UserError: Names files that apply equally disagree.
    """
    label_directories = {path.parent for path in label_paths}
    nearby_directories = {*list_dataset_directories(root)[1:], *label_directories}
    nearby_directories |= {
        path.parent for path in label_directories if path.parent.name.lower() == "labels"
    }
    candidates = {
        *find_files(root, _SUFFIXES),
        *(path for directory in nearby_directories for path in list_children(directory, _SUFFIXES)),
    }
    ranks = {
        path: rank for path in candidates - set(label_paths) if (rank := _rank_file(path, root))
    }
    if not ranks:
        return ()
    best_rank = min(ranks.values())
    names_by_path = {path: _read_names(path) for path in sorted(ranks) if ranks[path] == best_rank}
    # LabelImg writes a classes.txt per directory, which has the classes used up to then.
    split_paths = [
        path
        for path in names_by_path
        if any(directory.is_relative_to(path.parent) for directory in label_directories)
    ]
    for paths in names_by_path, split_paths:
        longest = max((names_by_path[path] for path in paths), key=len, default=())
        if longest and all(
            longest[: len(names_by_path[path])] == names_by_path[path] for path in paths
        ):
            return longest
    raise UserError(
        f"{' and '.join(map(str, list(names_by_path)[:5]))} list different class names; "
        f"keep one, or put `names` in {root / 'data.yaml'}."
    )


def _rank_file(path: Path, root: Path) -> tuple[bool, bool, int, int] | None:
    """Return a key that is lowest for the most specific names file, or None for another file."""
    name = path.name.lower()
    for index, pattern in enumerate(_NAME_PATTERNS):
        if fnmatchcase(name, pattern):
            # Darknet's data/ directory comes with the names of its pretrained models.
            is_stock_file = name in ("coco.names", "voc.names", "openimages.names", "9k.names")
            distance = abs(len(path.parent.parts) - len(root.parts))
            return not path.is_relative_to(root), is_stock_file, distance, index
    return None


def _read_names(path: Path) -> tuple[str, ...]:
    lines = read_class_names(path)
    matches = [_CVAT_LABEL.fullmatch(line) for line in lines if not line.startswith("#")]
    if not all(matches):
        return lines
    # CVAT adds a background class for segmentation masks, which its YOLO labels do not count.
    return tuple(match[1] for match in matches if match and match[1] != "background")
