"""The splits of a Pascal VOC dataset: lists in ImageSets, or else directory names."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from advdet.data.file_discovery import find_files, read_path_list, remove_aliases
from advdet.data.image_io import IMAGE_SUFFIXES
from advdet.data.splits import (
    group_by_split_directory,
    infer_split_from_path,
    normalize_declared_split,
    select_labeled_split,
    select_split,
)
from advdet.errors import UserError


def select_annotation_files(
    root: Path, annotation_paths: list[Path], splits: Sequence[str]
) -> tuple[str | None, list[Path]]:
    """Return the normalized name of the split to read, and its annotation files, with aliases.

    Lists of one name in several subdirectories, such as VOC2007 and VOC2012, are concatenated.

    Args:
        root: The dataset's directory.
        annotation_paths: All the XML files below `root`.
        splits: Split names, the most preferred first.

    Raises:
        UserError: The split is unknown or empty, or it lists an image that has no annotation.
    """
    if lists_by_split := _find_image_sets(root):
        return _select_listed_files(root, lists_by_split, annotation_paths, splits)
    if paths_by_split := group_by_split_directory(root, annotation_paths):
        name = select_split(root, paths_by_split, splits)
        return normalize_declared_split(name), paths_by_split[name]
    return infer_split_from_path(root), annotation_paths


def _find_image_sets(root: Path) -> dict[str, list[Path]]:
    """Return the list files in ImageSets/Main, or else in ImageSets, by lower-case name."""
    text_paths = find_files(root, (".txt",), keep_aliases=True)
    paths = [
        path
        for path in text_paths
        if (path.parent.parent.name.lower(), path.parent.name.lower()) == ("imagesets", "main")
    ] or [path for path in text_paths if path.parent.name.lower() == "imagesets"]
    stems = {path.stem for path in paths}
    lists_by_split = defaultdict(list)
    for path in paths:
        # The devkit's person_train.txt marks each image of train.txt with -1, 0 or 1.
        is_class_list = path.stem.rpartition("_")[2] in stems - {path.stem} and all(
            line.split()[-1] in ("-1", "0", "1") for line in read_path_list(path)[:10]
        )
        if not is_class_list:
            lists_by_split[path.stem.lower()].append(path)
    return lists_by_split


def _select_listed_files(
    root: Path,
    lists_by_split: dict[str, list[Path]],
    annotation_paths: list[Path],
    splits: Sequence[str],
) -> tuple[str | None, list[Path]]:
    def match_labeled_lists(name: str) -> dict[Path, dict[str, list[Path]]]:
        """Omit lists with no annotations, such as VOC2012's test.txt."""
        matches = {path: _match_list(path, annotation_paths) for path in lists_by_split[name]}
        return {path: match for path, match in matches.items() if any(match.values())}

    name = select_labeled_split(
        root, lists_by_split, splits, has_labels=lambda name: bool(match_labeled_lists(name))
    )
    if not (matches_by_list := match_labeled_lists(name)):
        raise UserError(
            f"{lists_by_split[name][0]} lists no image that has an .xml file; set another --split."
        )
    selected_paths = []
    for list_path, matches in matches_by_list.items():
        for line, paths in matches.items():
            if len(paths) != 1 and len(remove_aliases(paths)) != 1:
                raise UserError(
                    f"{list_path} lists '{line}', which matches {len(paths)} .xml files; "
                    "expected exactly one."
                )
            selected_paths += paths
    return normalize_declared_split(name), selected_paths


def _match_list(list_path: Path, annotation_paths: list[Path]) -> dict[str, list[Path]]:
    """Map each line of a list to the annotation files, beside its ImageSets, that it may mean."""
    image_sets = next(path for path in list_path.parents if path.name.lower() == "imagesets")
    prefix = image_sets.parent.parts
    paths_by_stem = defaultdict(list)
    for path in annotation_paths:
        if path.parts[: len(prefix)] == prefix:
            paths_by_stem[path.stem].append(path)
    matches = {}
    for line in read_path_list(list_path):
        *directories, stem = line.split("/")
        if stem not in paths_by_stem and stem.lower().endswith((*IMAGE_SUFFIXES, ".xml")):
            stem = stem.rpartition(".")[0]
        # CVAT's x/a is Annotations/x/a.xml, and not Annotations/a.xml or Annotations/y/a.xml.
        paths = paths_by_stem.get(stem, [])
        matches[line] = [
            path for path in paths if list(path.parts[len(prefix) + 1 : -1]) == directories
        ] or paths
    return matches
