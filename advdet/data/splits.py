"""Split names, and the selection of one split from a preference list."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from advdet.errors import UserError

_STANDARD_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?\d*", re.IGNORECASE)
# CVAT's Darknet export names its directories obj_train_data, obj_Validation_data and so on.
_CVAT_DIRECTORY = re.compile(r"obj_(.+)_data", re.IGNORECASE)


def parse_standard_split(name: str) -> str | None:
    """Return "train", "val" or "test" if `name` is a spelling of one, else None."""
    match = _STANDARD_SPLIT.fullmatch(name)
    return match[1].lower() if match else None


def normalize_split_name(name: str) -> str:
    """Return the standard split that `name` means, or else `name` in lower case.

    "Valid" gives "val"; "train2017" and "train:10" give "train".
    """
    return parse_standard_split(name.partition(":")[0]) or name.lower()


def normalize_declared_split(name: str) -> str | None:
    """Return `normalize_split_name(name)`, or None for "default", CVAT's name for no split."""
    return None if name.lower() == "default" else normalize_split_name(name)


def match_split(available: Collection[str], preferences: Sequence[str]) -> str | None:
    """Return the name in `available` that matches the earliest of `preferences`, or None.

    Letter case is ignored. An equal name takes precedence over another spelling of the same split.
    """
    for preference in preferences:
        for get_key in (str, str.lower, parse_standard_split):
            for name in available:
                if get_key(preference) and get_key(name) == get_key(preference):
                    return name
    return None


def select_split(source: object, available: Collection[str], preferences: Sequence[str]) -> str:
    """Return the name in `available` of the split to read.

    Args:
        source: Identifies the dataset in the error message.
        available: The splits that the dataset declares. A single one is always selected.
        preferences: Split names, the most preferred first.

    Raises:
        UserError: Several splits are available and none matches `preferences`.
    """
    if len(available) == 1:
        return next(iter(available))
    if (name := match_split(available, preferences)) is None:
        raise UserError(
            f"{source} has no {' or '.join(preferences)} split; "
            f"set --split to one of: {', '.join(available)}."
        )
    return name


def select_labeled_split(
    source: object,
    available: Collection[str],
    preferences: Sequence[str],
    has_labels: Callable[[str], bool],
) -> str:
    """Return `select_split`'s result, or the next preference after a test split with no labels."""
    name = select_split(source, available, preferences)
    if parse_standard_split(name) != "test":
        return name
    next_name = match_split([other for other in available if other != name], preferences)
    return next_name if next_name and not has_labels(name) else name


def infer_split_from_path(path: Path) -> str | None:
    """Return the standard split that a directory is, as in set/valid or set/valid/images."""
    directory = Path(os.path.abspath(path))
    if directory.name.lower() in ("images", "annotations"):
        directory = directory.parent
    return _parse_directory_split(directory.name)


def group_by_split_directory(root: Path, paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group `paths` by their outermost directory below `root` that is named as a standard split.

    Paths with no such directory are omitted. Where several directories mean one split, such as
    val2014 and val2017, the split has the paths of all, and each is also a group of its own.
    """
    groups: dict[str, list[Path]] = {}
    paths_by_directory_name: dict[str, list[Path]] = {}
    for path in paths:
        for name in path.parts[len(root.parts) : -1]:
            if split := _parse_directory_split(name):
                groups.setdefault(split, []).append(path)
                paths_by_directory_name.setdefault(name.lower(), []).append(path)
                break
    for name, directory_paths in paths_by_directory_name.items():
        if directory_paths not in groups.values():
            groups.setdefault(name, directory_paths)
    return groups


def _parse_directory_split(name: str) -> str | None:
    match = _CVAT_DIRECTORY.fullmatch(name)
    return parse_standard_split(match[1] if match else name)
