"""Pairing images with their YOLO label files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from advdet.data.datasets.yolo.config import IMAGE_DIRECTORY_NAMES
from advdet.data.file_discovery import list_children

_LABEL_DIRECTORY_NAMES = ("labels", "label", "yolo-labels", "yolo_labels")


def find_label_paths(image_paths: Sequence[Path]) -> list[Path | None]:
    """Return the label file of each image, or None for an image without one.

    All the images of a directory use one label directory: the first candidate that has a label
    file for any of them. Names match in any letter case.
    """
    images_by_directory = defaultdict(list)
    for image_path in image_paths:
        images_by_directory[image_path.parent].append(image_path)
    label_paths: dict[Path, Path | None] = {}
    for directory, directory_images in images_by_directory.items():
        for label_directory in _iterate_label_directories(directory):
            matches = _match_label_files(directory_images, label_directory)
            if any(matches):
                label_paths.update(zip(directory_images, matches, strict=True))
                break
    return [label_paths.get(image_path) for image_path in image_paths]


def _iterate_label_directories(image_directory: Path) -> Iterator[Path]:
    """Yield labels/val for images/val, then the directory itself, then the rarer layouts."""
    images_roots = [
        directory
        for directory in (image_directory, *image_directory.parents)
        if directory.name.lower() in IMAGE_DIRECTORY_NAMES
    ]
    for images_root in images_roots:
        for labels_root in _find_children(images_root.parent, _LABEL_DIRECTORY_NAMES):
            yield from _descend(labels_root, image_directory.relative_to(images_root))
    yield image_directory
    yield from _find_children(image_directory, _LABEL_DIRECTORY_NAMES)
    for labels_root in _find_children(image_directory.parent, _LABEL_DIRECTORY_NAMES):
        yield from _descend(labels_root, Path(image_directory.name))
    for images_root in images_roots:
        for labels_root in _find_children(images_root.parent, ("annotations",)):
            yield from _descend(labels_root, image_directory.relative_to(images_root))


def _find_children(directory: Path, names: tuple[str, ...]) -> list[Path]:
    """Return the children that have one of the lower-case `names`, in the order of `names`."""
    children = list_children(directory, names)
    return [child for name in names for child in children if child.name.lower() == name]


def _descend(directory: Path, relative_path: Path) -> list[Path]:
    """Return `directory / relative_path` or, if it is missing, its variants in letter case."""
    if (directory / relative_path).is_dir():
        return [directory / relative_path]
    directories = [directory]
    for name in relative_path.parts:
        directories = [
            child for parent in directories for child in _find_children(parent, (name.lower(),))
        ]
    return directories


def _match_label_files(image_paths: Sequence[Path], label_directory: Path) -> list[Path | None]:
    paths_by_stem = {
        path.name[: -len(".txt")]: path for path in list_children(label_directory, (".txt",))
    }
    # A label file whose stem is exactly an image's belongs to no other image.
    image_stems = {path.stem for path in image_paths}
    unpaired_paths = {
        stem.lower(): path for stem, path in paths_by_stem.items() if stem not in image_stems
    }
    return [
        paths_by_stem.get(path.stem)
        or unpaired_paths.get(path.stem.lower())
        or unpaired_paths.get(path.name.lower())
        for path in image_paths
    ]
