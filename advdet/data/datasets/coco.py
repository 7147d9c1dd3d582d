"""COCO's annotation JSON (Lin et al., 2014), also as labeling tools write it."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from advdet.data.box_validation import AnnotatedImageFile, build_validated_entries
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, escape_undecodable_bytes
from advdet.data.file_discovery import find_child
from advdet.data.splits import infer_split_from_path, parse_standard_split
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils import console
from advdet.utils.file_io import MAX_JSON_BYTES, read_text

type _JsonObject = dict[str, Any]
type _Row = tuple[Sequence[float], int, bool]  # xyxy, label, crowd


def read_coco(path: Path, image_directory: Path | None = None) -> DetectionDataset:
    """Read a COCO annotation file, ordered by image id.

    Args:
        path: The JSON file. Its name or its directory's name gives the split, if any.
        image_directory: What the file names are relative to. By default it is searched for near
            `path`.

    Raises:
        UserError: The file is malformed, an image is missing, or a box does not fit its image.
    """
    with wrap_parse_errors(path, "a COCO annotation file", AttributeError):
        document = json.loads(read_text(path, MAX_JSON_BYTES))
        if not isinstance(document, dict):
            raise ValueError("expected an object with images, annotations and categories")
        categories = _index_by_id(document, "categories")
        images = _index_by_id(document, "images")
        labels = {category_id: label for label, category_id in enumerate(categories)}
        rows = _parse_annotations(path, document["annotations"], images, labels)
        resolve_path = _build_path_resolver(
            path, image_directory, next(iter(images.values()))["file_name"]
        )
        image_files = []
        for image_id, image in images.items():
            source = f"{path}, image {image_id},"
            with wrap_parse_errors(source, "a COCO image", AttributeError):
                image_files.append(
                    AnnotatedImageFile(
                        resolve_path(image["file_name"]),
                        image["file_name"],
                        image_id,
                        source,
                        Annotations.from_rows(source, rows[image_id]),
                        (int(image.get("width") or 0), int(image.get("height") or 0)),
                    )
                )
        entries = build_validated_entries(image_files)
        class_names = list(map(_get_category_name, categories.values()))
    annotated_labels = {label for image_rows in rows.values() for _, label, _ in image_rows}
    _warn_about_duplicate_names(path, [class_names[label] for label in sorted(annotated_labels)])
    return DetectionDataset(
        tuple(entries),
        tuple(class_names),
        dict(enumerate(categories)),
        split=_infer_split(path),
        unannotated_labels=frozenset(labels.values()) - annotated_labels,
    )


def _index_by_id(document: _JsonObject, key: str) -> dict[Any, _JsonObject]:
    """Return the items of the list `document[key]` by id, in ascending order."""
    items: dict[Any, _JsonObject] = {}
    for item in sorted(document[key], key=lambda item: item["id"]):
        if item["id"] in items and (key == "images" or item != items[item["id"]]):
            raise ValueError(f"two of its {key} have the id {item['id']}")
        items[item["id"]] = item
    if not items:
        raise ValueError(f"it lists no {key}")
    return items


def _get_category_name(category: _JsonObject) -> str:
    if category.get("name") is None:
        raise ValueError(f"category {category['id']} has no name")
    return escape_undecodable_bytes(str(category["name"]))


def _parse_annotations(
    path: Path,
    annotations: list[_JsonObject],
    images: dict[Any, _JsonObject],
    labels: dict[Any, int],
) -> dict[Any, list[_Row]]:
    """Return the rows of each image id."""
    rows = defaultdict(list)
    for index, annotation in enumerate(annotations):
        identifier = annotation.get("id", f"at index {index}")
        with wrap_parse_errors(f"{path}, annotation {identifier},", "a COCO annotation"):
            image_id, category_id = annotation["image_id"], annotation["category_id"]
            if image_id not in images:
                raise ValueError(f"its image_id {image_id!r} is not among the images")
            if category_id not in labels:
                raise ValueError(f"its category_id {category_id!r} is not among the categories")
            is_crowd = bool(int(annotation.get("iscrowd") or 0))
            rows[image_id].append((_parse_box(annotation), labels[category_id], is_crowd))
    return rows


def _parse_box(annotation: _JsonObject) -> Sequence[float]:
    """Return the xyxy corners of `bbox` or, if it is empty, the bounds of the polygons."""
    bbox, polygons = annotation.get("bbox"), annotation.get("segmentation")
    if not bbox and isinstance(polygons, list) and any(polygons):
        x, y = (
            [float(value) for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1)
        )
        return min(x), min(y), max(x), max(y)
    if not isinstance(bbox, list) or len(bbox) != 4 or None in bbox:
        raise ValueError(
            f"its bbox is {json.dumps(bbox)}; expected [x, y, width, height]. Correct or remove it"
        )
    left, top, width, height = map(float, bbox)
    return left, top, left + width, top + height


def _build_path_resolver(
    path: Path, image_directory: Path | None, first_file_name: str
) -> Callable[[str], Path]:
    """Return a function from `file_name` to a path, of the kind that finds the first image."""
    directories = [image_directory] if image_directory else _list_image_directories(path)
    # Label Studio writes the paths of its own server, and exports the images without directories.
    for convert_name in _normalize_separators, _strip_directories:
        for directory in directories:
            if (directory / convert_name(first_file_name)).is_file():
                return lambda file_name: directory / convert_name(file_name)
    location = f"in --images={image_directory}" if image_directory else "near that file"
    raise UserError(
        f"{path} lists {first_file_name}, which is not {location}; "
        "set --images to the directory of the images."
    )


def _normalize_separators(file_name: str) -> str:
    return file_name.replace("\\", "/")


def _strip_directories(file_name: str) -> str:
    return _normalize_separators(file_name).rpartition("/")[2]


def _list_image_directories(path: Path) -> list[Path]:
    subset = path.stem.rpartition("_")[2]  # instances_val2017.json belongs to val2017/
    directories = []
    for root in path.absolute().parent, path.absolute().parent.parent:
        images = find_child(root, "images")
        directories += [find_child(root, subset), images and find_child(images, subset), images]
        directories += [find_child(root, "data"), root, find_child(root, "JPEGImages")]
    return list(filter(None, directories))


def _infer_split(path: Path) -> str | None:
    """Return the split that instances_train2017.json or valid/_annotations.coco.json is."""
    splits = set(filter(None, map(parse_standard_split, re.split(r"[\W_]+", path.stem))))
    if not splits:
        return infer_split_from_path(path.parent)
    return splits.pop() if len(splits) == 1 else None


def _warn_about_duplicate_names(path: Path, annotated_names: Sequence[str]) -> None:
    if duplicates := sorted({name for name in annotated_names if annotated_names.count(name) > 1}):
        console.log_info(
            f"{path} has several annotated categories named {', '.join(duplicates)}. They are "
            "scored as one class, and detections get the lowest of their ids."
        )
