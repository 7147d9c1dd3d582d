"""The images in each split of a YOLO dataset, from its config, list files or directory names."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from advdet.data.datasets.yolo.config import (
    YoloConfig,
    iterate_candidate_paths,
    list_dataset_directories,
    resolve_location,
)
from advdet.data.file_discovery import find_files, list_children, read_path_list, sort_paths
from advdet.data.image_io import IMAGE_SUFFIXES
from advdet.data.splits import (
    group_by_split_directory,
    infer_split_from_path,
    parse_standard_split,
)


class SplitImages(NamedTuple):
    """The sorted image files of a split, and the declared paths that were not found."""

    paths: list[Path]
    missing_locations: Sequence[str] = ()


def find_declared_splits(config: YoloConfig) -> dict[str, SplitImages]:
    """Return the splits that `config` declares, wherever their images are."""
    return {
        split: _find_split_images(locations, config.base_directories)
        for split, locations in config.split_locations.items()
    }


def find_directory_splits(
    root: Path, image_paths: list[Path], config: YoloConfig | None
) -> dict[str, SplitImages]:
    """Return the splits of a directory, or nothing if it has none.

    What `config` or a list file declares takes precedence over the names of directories.

    Args:
        root: An absolute path: a dataset, or a part of one such as set/valid.
        image_paths: All the images below `root`.
        config: The config that describes `root`.
    """
    splits = _find_declared_splits_in_directory(root, config)
    training_paths = set(splits["train"].paths if "train" in splits else ())
    for split, paths in group_by_split_directory(root, image_paths).items():
        if not (split in splits and splits[split].paths) and training_paths.isdisjoint(paths):
            splits[split] = SplitImages(paths)
    if not splits and (root_split := infer_split_from_path(root)):
        splits[root_split] = SplitImages(image_paths)
    return splits


def _find_declared_splits_in_directory(
    root: Path, config: YoloConfig | None
) -> dict[str, SplitImages]:
    dataset_directories = list_dataset_directories(root)
    if config and config.split_locations:
        declaring_directory, split_locations = config.path.parent, config.split_locations
        # The named directory comes first: `path` may be the original of which this is a copy.
        base_directories = sorted(
            [*config.base_directories, dataset_directories[-1]],
            key=lambda directory: (
                not Path(os.path.abspath(directory)).is_relative_to(declaring_directory)
            ),
        )
    else:
        declaring_directory, split_locations = _find_list_files(dataset_directories)
        base_directories = [declaring_directory]
    splits = {
        split: _find_split_images(locations, base_directories)
        for split, locations in split_locations.items()
    }
    if declaring_directory == root:
        return splits
    # The declaration is above `root`, so `root` may hold only some of the splits.
    prefix = os.path.join(root, "")
    return {
        split: SplitImages(paths)
        for split, images in splits.items()
        if (paths := [path for path in images.paths if str(path).startswith(prefix)])
    }


def _find_list_files(directories: Sequence[Path]) -> tuple[Path, dict[str, tuple[str, ...]]]:
    """Return the first directory with lists such as train.txt, and each split's list files."""
    for directory in directories:
        split_locations: dict[str, tuple[str, ...]] = {}
        for path in list_children(directory, (".txt",)):
            split = parse_standard_split(path.stem)
            # test.txt may instead be the label file of test.jpg.
            if split and any(
                line.lower().endswith(IMAGE_SUFFIXES) for line in read_path_list(path)
            ):
                split_locations[split] = (*split_locations.get(split, ()), path.name)
        if split_locations:
            return directory, split_locations
    return directories[0], {}


def _find_split_images(locations: Sequence[str], base_directories: Sequence[Path]) -> SplitImages:
    paths: list[Path] = []
    missing_locations: list[str] = []
    for location in locations:
        path = resolve_location(location, base_directories)
        if path is None:
            missing_locations.append(location)
        elif path.is_dir():
            paths += find_files(path, IMAGE_SUFFIXES, keep_aliases=True)
        else:
            listed_images = _read_image_list(path, base_directories)
            paths += listed_images.paths
            missing_locations += listed_images.missing_locations
    return SplitImages(sort_paths(set(paths)), missing_locations)


def _read_image_list(list_path: Path, base_directories: Sequence[Path]) -> SplitImages:
    base_directories = [list_path.parent, *base_directories]

    @cache
    def find_candidate_directories(location: str) -> list[Path]:
        # The file name counts as a component, so that every directory can be stripped.
        candidates = iterate_candidate_paths(f"{location}*", base_directories)
        directories = [path.parent for path in candidates]
        directories.append(list_path.parent / "images" / location)
        return list(filter(os.path.isdir, dict.fromkeys(directories)))

    paths, missing_locations = [], []
    for line in read_path_list(list_path):
        directory, separator, name = line.rpartition("/")
        candidates = (parent / name for parent in find_candidate_directories(directory + separator))
        if name.lower().endswith(IMAGE_SUFFIXES) and (
            path := next(filter(os.path.isfile, candidates), None)
        ):
            paths.append(path)
        elif not line.startswith("#"):
            missing_locations.append(f"{line} in {list_path}")
    return SplitImages(paths, missing_locations)
