"""Pascal VOC's XML annotations (Everingham et al., 2010), also as labeling tools write them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from advdet.data.box_validation import AnnotatedImageFile, build_validated_entries
from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.voc_image_sets import select_annotation_files
from advdet.data.entry import Annotations
from advdet.data.file_discovery import find_files, remove_aliases
from advdet.data.image_io import find_images, is_segmentation_mask
from advdet.errors import UserError, wrap_parse_errors
from advdet.utils.file_io import check_file_size

_BOOLEANS = {"0": False, "0.0": False, "false": False, "no": False, "unspecified": False}
_BOOLEANS |= {"1": True, "1.0": True, "true": True, "yes": True}


class _VocAnnotation(NamedTuple):
    image_name: str
    size: tuple[int, int]  # width, height; 0 if the tool omitted it
    objects: list[tuple[Sequence[float], str, bool]]  # xyxy, class name, difficult


def read_voc(root: Path, splits: Sequence[str]) -> DetectionDataset:
    """Read one split of the XML files and images at any depth below `root`.

    Classes are numbered over all splits, so that the splits agree. Difficult objects become crowd
    regions.

    Args:
        root: A directory such as VOCdevkit or VOC2007.
        splits: Split names, the most preferred first.

    Raises:
        UserError: The split is unknown, a file is malformed, or an annotation has no image.
    """
    annotations = {
        path: _read_annotation(path) for path in find_files(root, (".xml",), keep_aliases=True)
    }
    class_names = sorted(
        {name for annotation in annotations.values() for _, name, _ in annotation.objects}
    )
    if not class_names:
        raise UserError(
            f"{root} has no .xml file with an object; for unlabeled images, use images:{root}."
        )
    labels = {name: label for label, name in enumerate(class_names)}
    images_by_stem = defaultdict(list)
    for image_path in find_images(root, keep_aliases=True):
        if not is_segmentation_mask(image_path):
            images_by_stem[image_path.stem].append(image_path)
    split, annotation_paths = select_annotation_files(root, list(annotations), splits)
    images = []
    for image_id, path in enumerate(remove_aliases(annotation_paths), 1):
        image_name, size, objects = annotations[path]
        candidates = images_by_stem[path.stem] or images_by_stem[Path(image_name).stem]
        image_path = _select_nearest_image(path, candidates, image_name)
        rows = ((xyxy, labels[name], is_difficult) for xyxy, name, is_difficult in objects)
        entry_name = image_path.relative_to(root).as_posix()
        images.append(
            AnnotatedImageFile(
                image_path, entry_name, image_id, path, Annotations.from_rows(path, rows), size
            )
        )
    return DetectionDataset.from_entries(build_validated_entries(images), class_names, split=split)


def _select_nearest_image(annotation_path: Path, image_paths: list[Path], image_name: str) -> Path:
    """Return the image that shares the most directory names with the annotation."""
    ranks = [
        (
            len(set(path.parent.parts) & set(annotation_path.parent.parts)),
            path.name == image_name,
            len(path.parts) == len(annotation_path.parts),
        )
        for path in image_paths
    ]
    best_rank = max(ranks, default=None)
    nearest_paths = [
        path for path, rank in zip(image_paths, ranks, strict=True) if rank == best_rank
    ]
    if len(nearest_paths) > 1:
        nearest_paths = remove_aliases(nearest_paths)
    if len(nearest_paths) != 1:
        raise UserError(
            f"{annotation_path} matches {len(nearest_paths)} images; expected exactly one named "
            f"{annotation_path.stem}."
        )
    return nearest_paths[0]


def _read_annotation(path: Path) -> _VocAnnotation:
    with wrap_parse_errors(path, "a Pascal VOC annotation", ElementTree.ParseError, LookupError):
        root = ElementTree.parse(check_file_size(path)).getroot()
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # without any namespace
        if root.tag != "annotation":
            raise ValueError(f"its root element is <{root.tag}>; expected <annotation>")
        width, height = (
            int(_get_number(root, f"size/{side}", "0")) for side in ("width", "height")
        )
        image_name = re.split(r"[/\\]", root.findtext("filename", "").strip())[-1]
        objects = [_parse_object(element) for element in root.findall("object")]
        return _VocAnnotation(image_name, (width, height), objects)


def _get_text(element: ElementTree.Element, name: str, default: str = "") -> str:
    if not (text := element.findtext(name, "").strip() or default):
        raise KeyError(name)
    return text


def _get_number(element: ElementTree.Element, name: str, default: str = "") -> float:
    return float(_get_text(element, name, default).replace(",", "."))


def _parse_object(element: ElementTree.Element) -> tuple[Sequence[float], str, bool]:
    # The corners are 1-based indices of pixels inside the box.
    left, top, right, bottom = (
        _get_number(element, f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")
    )
    difficult = _get_text(element, "difficult", "0").lower()
    if difficult not in _BOOLEANS:
        raise ValueError(f"<difficult> is '{difficult}'; expected 0 or 1")
    xyxy = max(left - 1, 0), max(top - 1, 0), right, bottom
    return xyxy, _get_text(element, "name").lower(), _BOOLEANS[difficult]
