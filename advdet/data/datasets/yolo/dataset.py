"""Datasets with YOLO text labels, as Ultralytics, Darknet, Roboflow and CVAT lay them out."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, filterfalse
from pathlib import Path

from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.yolo.config import (
    CONFIG_SUFFIXES,
    YoloConfig,
    find_config,
    list_dataset_directories,
    read_config,
)
from advdet.data.datasets.yolo.label_paths import find_label_paths
from advdet.data.datasets.yolo.label_rows import read_label_files
from advdet.data.datasets.yolo.names_files import find_class_names
from advdet.data.datasets.yolo.split_images import (
    SplitImages,
    find_declared_splits,
    find_directory_splits,
)
from advdet.data.entry import build_file_entry
from advdet.data.file_discovery import find_files, remove_aliases
from advdet.data.image_io import IMAGE_SUFFIXES, find_images, is_segmentation_mask
from advdet.data.splits import normalize_declared_split, select_labeled_split
from advdet.errors import UserError
from advdet.utils import console


def read_yolo(
    path: Path, splits: Sequence[str], detector_class_names: Sequence[str]
) -> DetectionDataset:
    """Read one split of a YOLO dataset.

    Args:
        path: The dataset's directory, a part of it such as set/valid, its data.yaml or obj.data,
            or one of its images.
        splits: Split names, the most preferred first.
        detector_class_names: Used if the dataset names no classes. Only the classes that occur in
            its labels are then scored.

    Raises:
        UserError: The split is unknown or has no labels, or a file is malformed or ambiguous.
    """
    path = Path(os.path.abspath(path))
    root = path.parent if path.is_file() else path
    is_config = path.is_file() and path.suffix.lower() in CONFIG_SUFFIXES
    config = read_config(path) if is_config else find_config(root)
    if path.is_file() and not is_config:
        split, image_paths = None, [path]
    else:
        split, image_paths = _find_split(path, root, config, splits)
    image_paths, label_paths = _pair_with_labels(path, split, image_paths)
    declared_names = _get_class_names(root, config, list(filter(None, label_paths)))
    class_names = declared_names or detector_class_names
    annotations = read_label_files(label_paths, len(class_names), config)
    # A config may declare images outside its directory.
    prefix_length = len(Path(os.path.commonpath([root, image_paths[0], image_paths[-1]])).parts)
    entries = (
        build_file_entry(image_path, "/".join(image_path.parts[prefix_length:]), image_id, objects)
        for image_id, (image_path, objects) in enumerate(
            zip(image_paths, annotations, strict=True), 1
        )
    )
    dataset = DetectionDataset.from_entries(entries, class_names, split=split)
    if declared_names:
        return dataset
    if used_labels := sorted(
        {label for objects in annotations for label in objects.labels.tolist()}
    ):
        dataset = dataset.remap_classes([class_names[label] for label in used_labels])
    return replace(dataset, uses_detector_class_names=True)


def _find_split(
    path: Path, root: Path, config: YoloConfig | None, splits: Sequence[str]
) -> tuple[str | None, list[Path]]:
    """Return the normalized name and the images of the split to read."""
    # A directory with a config and no images stands for that config.
    if (
        config
        and config.split_locations
        and config.path.parent == root
        and (path == config.path or not find_files(root, IMAGE_SUFFIXES, keep_aliases=True))
    ):
        return _select_images(path, find_declared_splits(config), splits)
    image_paths = list(filterfalse(is_segmentation_mask, find_images(root, keep_aliases=True)))
    if images_by_split := find_directory_splits(root, image_paths, config):
        return _select_images(path, images_by_split, splits)
    return None, image_paths


def _select_images(
    source: Path, images_by_split: dict[str, SplitImages], splits: Sequence[str]
) -> tuple[str | None, list[Path]]:
    name = select_labeled_split(
        source,
        images_by_split,
        splits,
        has_labels=lambda name: any(find_label_paths(images_by_split[name].paths)),
    )
    image_paths, missing_locations = images_by_split[name]
    if not image_paths:
        cause = (
            f"there is no image at {missing_locations[0]}" if missing_locations else "it is empty"
        )
        raise UserError(
            f"Cannot read the {name} split that {source} declares: {cause}; "
            "correct its path, or set another --split."
        )
    if missing_locations:
        console.log_info(
            f"{len(missing_locations):,} of the paths in the {name} split are not images and are "
            f"skipped, such as {missing_locations[0]}."
        )
    return normalize_declared_split(name), image_paths


def _pair_with_labels(
    source: Path, split: str | None, image_paths: list[Path]
) -> tuple[list[Path], list[Path | None]]:
    """Return one path to each image, and its label file if it has one."""
    all_label_paths = find_label_paths(image_paths)
    labels_by_image = dict(zip(image_paths, all_label_paths, strict=True))
    image_paths = remove_aliases(image_paths, set(compress(image_paths, all_label_paths)))
    label_paths = [labels_by_image[image_path] for image_path in image_paths]
    if not any(label_paths):
        subject = f"The {split} split of {source}" if split else source
        raise UserError(
            f"{subject} has no labels; expected a .txt file per image, beside it or under labels/. "
            "For unlabeled images, use images:DIRECTORY."
        )
    if unlabeled_count := label_paths.count(None):
        console.log_info(
            f"{unlabeled_count:,} of the {len(image_paths):,} images have no label file and count "
            f"as having no objects, such as {image_paths[label_paths.index(None)]}."
        )
    return image_paths, label_paths


def _get_class_names(
    root: Path, config: YoloConfig | None, label_paths: list[Path]
) -> tuple[str, ...]:
    """Return the names from the nearest declaration, or () if there is none."""
    config_names = config.class_names if config else ()
    if config and config_names and config.path.parent in list_dataset_directories(root):
        return config_names
    if file_names := find_class_names(root, label_paths):
        return file_names
    if config and config_names:
        console.log_info(f"The class names of {root} are read from {config.path}.")
    return config_names
