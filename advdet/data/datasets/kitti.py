"""The layouts of KITTI's object and tracking benchmarks (Geiger, Lenz and Urtasun, 2012)."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advdet.data.box_validation import check_pixel_boxes, warn_about_boxes_past_border
from advdet.data.class_names import DRIVING_CLASS_NAMES
from advdet.data.dataset import DetectionDataset
from advdet.data.datasets import kitti_formats
from advdet.data.datasets.kitti_formats import LabelRow
from advdet.data.entry import Annotations, DatasetEntry, Sample, escape_undecodable_bytes
from advdet.data.file_discovery import find_child, list_children
from advdet.data.image_io import IMAGE_SUFFIXES, find_images, read_image, read_image_sizes
from advdet.data.point_cloud import PointCloud
from advdet.data.splits import normalize_split_name
from advdet.errors import UserError
from advdet.utils import console
from advdet.utils.file_io import read_text

# The split of Chen et al. (2015), with 3,712 training and 3,769 validation frames.
SPLIT_LISTS_URL = "https://github.com/open-mmlab/OpenPCDet/tree/master/data/kitti/ImageSets"
# The object benchmark's name, then the tracking benchmark's.
_IMAGE_DIRECTORIES = ("image_2", "image_02")
_LABEL_DIRECTORIES = ("label_2", "label_02")


class _FramePaths(NamedTuple):
    """A frame's files. Only the image is known to exist."""

    image: Path
    labels: Path
    calibration: Path
    point_cloud: Path
    plane: Path
    sequence: str  # empty in the object layout


def read_kitti(root: Path, splits: Sequence[str]) -> DetectionDataset:
    """Read one split. Directory and file names may have any letter case.

    Args:
        root: Contains training/ or object/training/, or is training/ itself.
        splits: Names in order of preference: "all", or the name of a list in ImageSets/. If the
            only name is "test", the unlabeled testing/ is read.

    Raises:
        UserError: No split exists, a label file is missing or malformed, or the boxes do not fit
            their images.
    """
    directory = _find_training_directory(root)
    is_test_only = all(_get_list_key(split) == "test" for split in splits)
    if is_test_only:
        parent = Path(os.path.abspath(directory)).parent if directory == root else directory.parent
        if not (testing_directory := find_child(parent, "testing")):
            raise UserError(
                f"KITTI's test split has no labels, and {parent / 'testing'} does not exist; "
                "set --split=val."
            )
        entries = [_build_entry(frame, None) for frame in _find_frames(testing_directory)]
        return DetectionDataset.from_entries(entries, DRIVING_CLASS_NAMES, "none", "test")

    frames, split = _find_frames(directory), "all"
    if "all" not in map(str.lower, splits):
        list_path = _find_split_list(root, directory, splits)
        frames = _select_listed_frames(frames, list_path, directory)
        split = normalize_split_name(list_path.stem)
    labels = _read_labels(frames)
    _check_boxes(frames, labels)
    _report_unknown_types(labels)
    entries = list(map(_build_entry, frames, labels, strict=True))
    return DetectionDataset.from_entries(entries, DRIVING_CLASS_NAMES, split=split)


def _resolve_child(directory: Path, *names: str) -> Path:
    """Return the first of `names` that exists in any letter case, or else the first name."""
    return next(filter(None, (find_child(directory, name) for name in names)), directory / names[0])


def _find_training_directory(root: Path) -> Path:
    if _resolve_child(root, *_IMAGE_DIRECTORIES).is_dir() and not find_child(root, "training"):
        return root
    parent = root if find_child(root, "training") else find_child(root, "object") or root
    return _resolve_child(parent, "training")


def _find_frames(directory: Path) -> list[_FramePaths]:
    """Return the frames in image order. In the tracking layout, each sequence is a subdirectory."""
    image_directory = _resolve_child(directory, *_IMAGE_DIRECTORIES)
    label_directory = _resolve_child(directory, *_LABEL_DIRECTORIES)
    calibration_directory, point_cloud_directory, plane_directory = (
        _resolve_child(directory, name) for name in ("calib", "velodyne", "planes")
    )

    @cache  # `find_child` would list a directory again for each frame
    def index_children(parent: Path) -> dict[str, Path]:
        return {path.name.lower(): path for path in list_children(parent, (".txt", ".bin"))}

    def resolve_file(parent: Path, name: str) -> Path:
        return index_children(parent).get(name.lower(), parent / name)

    frames: dict[tuple[str, str], _FramePaths] = {}
    for image in find_images(image_directory):
        sequence_file = f"{image.parent.name}.txt".lower()
        is_tracking = image.parent != image_directory and any(
            sequence_file in index_children(parent)
            for parent in (label_directory, calibration_directory)
        )
        sequence = image.parent.name if is_tracking else ""
        previous = frames.get((sequence, image.stem))
        if previous and previous.image.parent != image.parent:
            raise UserError(
                f"{previous.image} and {image} have the same frame name. Rename one, or add a "
                f"file for each sequence, such as {label_directory / sequence_file}."
            )
        frames[sequence, image.stem] = _FramePaths(
            image,
            resolve_file(label_directory, f"{sequence or image.stem}.txt"),
            resolve_file(calibration_directory, f"{sequence or image.stem}.txt"),
            resolve_file(point_cloud_directory / sequence, f"{image.stem}.bin"),
            resolve_file(plane_directory / sequence, f"{image.stem}.txt"),
            sequence,
        )
    return list(frames.values())


def _get_list_key(name: str) -> str:
    """Return one key for spellings such as val and Validation. val1 and val2 stay distinct."""
    return normalize_split_name(name) if name.isalpha() else name.lower()


def _find_split_list(root: Path, training_directory: Path, splits: Sequence[str]) -> Path:
    """Return the list of the first split that has one.

    test.txt is never read: it lists frames of testing/, whose numbers training/ also uses.
    """
    parents = [root, training_directory]
    ancestor = Path(os.path.abspath(training_directory))
    for name in "training", "object":
        if ancestor.name.lower() == name:
            parents.append(ancestor := ancestor.parent)
    directories = []
    for parent in parents:
        image_sets = _resolve_child(parent, "ImageSets")
        directories += [image_sets, parent, _resolve_child(image_sets, "Main")]
    paths = [
        path
        for directory in directories
        for path in list_children(directory, (".txt",))
        if _get_list_key(path.stem) != "test" and path.is_file()
    ]
    names = [split for split in splits if _get_list_key(split) != "test"]
    for name in names:
        for get_key in str, _get_list_key:
            if matches := [path for path in paths if get_key(path.stem) == get_key(name)]:
                return matches[0]
    known = {p.stem for p in paths if "imagesets" in map(str.lower, p.parts[-3:-1])} | {
        path.stem for path in paths if _get_list_key(path.stem) in ("train", "val", "trainval")
    }
    missing = f"{directories[0] / names[0]}.txt does not exist"
    if known:
        raise UserError(f"{missing}; set --split to one of: {', '.join(sorted(known))}, all.")
    raise UserError(
        f"{missing}, and KITTI's own archives have no split lists. Copy train.txt and val.txt "
        f"there from {SPLIT_LISTS_URL} (for the object benchmark), or set --split=all."
    )


def _normalize_frame_name(name: str) -> str:
    """Remove leading zeros from each number: "0001/000007" gives "1/7"."""
    return "/".join(
        part.lstrip("0") or "0" if part.isdecimal() else part for part in name.split("/")
    )


def _select_listed_frames(
    frames: Sequence[_FramePaths], list_path: Path, directory: Path
) -> list[_FramePaths]:
    """Keep the listed frames. In the tracking layout, an item is SEQUENCE or SEQUENCE/FRAME."""
    frame_keys = [
        {
            _normalize_frame_name(name)
            for name in (frame.sequence, f"{frame.sequence}/{frame.image.stem}")
        }
        if frame.sequence
        else {_normalize_frame_name(frame.image.stem)}
        for frame in frames
    ]
    present, listed = set().union(*frame_keys), set()
    for item in re.findall(r"[^\s,;]+", read_text(list_path)):
        stem, suffix = os.path.splitext(item)
        key = _normalize_frame_name(stem if suffix.lower() in IMAGE_SUFFIXES else item)
        if key not in present and not re.fullmatch(r"\d+(/\d+)?", key):
            raise UserError(
                f"{list_path} contains {item!r}; expected frame numbers, or names of images in "
                f"{directory}."
            )
        listed.add(key)
    if not listed:
        raise UserError(f"{list_path} is empty; expected one frame number per line.")
    if not (match_count := len(listed & present)):
        raise UserError(
            f"None of the {len(listed):,} items in {list_path} has an image in {directory}."
        )
    if match_count < len(listed):
        console.log_info(
            f"{match_count:,} of the {len(listed):,} frames in {list_path} are present."
        )
    return [frame for frame, keys in zip(frames, frame_keys, strict=True) if keys & listed]


def _read_labels(frames: Iterable[_FramePaths]) -> list[list[LabelRow]]:
    read_sequence, labels = cache(kitti_formats.read_tracking_labels), []
    for frame in frames:
        if not frame.sequence:
            labels.append(kitti_formats.read_object_labels(frame.labels))
        elif frame.image.stem.isdecimal():
            labels.append(read_sequence(frame.labels).get(int(frame.image.stem), []))
        else:
            raise UserError(f"{frame.image} must be named by its frame number in {frame.labels}.")
    return labels


def _check_boxes(frames: Sequence[_FramePaths], labels: Sequence[Sequence[LabelRow]]) -> None:
    """Check the boxes of the scored classes against the sizes in the images' headers."""
    images = []
    for frame, rows in zip(frames, labels, strict=True):
        if boxes := [
            row.annotation.xyxy for row in rows if row.annotation.object_type in DRIVING_CLASS_NAMES
        ]:
            with suppress(UserError):  # the fingerprint reports all corrupt images together
                images.append(
                    (frame.labels, np.array(boxes), read_image_sizes(frame.image).upright)
                )
    for image in images:
        check_pixel_boxes(*image)
    warn_about_boxes_past_border(images)


def _report_unknown_types(labels: Iterable[Sequence[LabelRow]]) -> None:
    counts = Counter(
        row.annotation.object_type
        for rows in labels
        for row in rows
        if row.annotation.object_type not in kitti_formats.ROWS_BY_OBJECT_TYPE
    )
    if counts:
        listing = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(20))
        console.log_info(f"Objects of types that KITTI lacks are treated as background: {listing}.")


def _build_entry(frame: _FramePaths, labels: Sequence[LabelRow] | None) -> DatasetEntry:
    """Build the entry of a frame. `labels` is None in testing/."""
    kitti_annotations = [row.annotation for row in labels or ()]
    annotations = kitti_formats.convert_kitti_boxes(
        frame.labels,
        ((annotation.object_type, annotation.xyxy) for annotation in kitti_annotations),
    )
    prefix = f"{frame.sequence}/" if frame.sequence else ""
    stem = escape_undecodable_bytes(prefix + frame.image.stem)
    load_geometry = partial(
        kitti_formats.read_geometry, frame.calibration, frame.plane, labels or ()
    )
    entry = DatasetEntry(
        name=stem + frame.image.suffix,
        image_id=int(stem) if stem.isdecimal() else stem,
        load=partial(_load_sample, frame.image, annotations),
        checksum=b"%d" % frame.image.stat().st_size + annotations.tobytes(),
        load_point_cloud=partial(
            kitti_formats.read_point_cloud, frame.point_cloud, frame.calibration
        ),
        compute_point_cloud_checksum=partial(
            kitti_formats.compute_point_cloud_checksum, frame.point_cloud, frame.calibration
        ),
        kitti_annotations=None if labels is None else kitti_annotations,
        load_geometry=load_geometry,
        compute_geometry_checksum=lambda: load_geometry().tobytes(),
        image_path=frame.image,
        point_cloud_paths=(frame.point_cloud,),
    )
    # A sequence can have frames for which no LiDAR sweep was recorded.
    if frame.sequence and frame.point_cloud.parent.is_dir() and not frame.point_cloud.exists():
        return replace(
            entry,
            load_point_cloud=partial(_load_empty_point_cloud, frame),
            compute_point_cloud_checksum=bytes,
            point_cloud_paths=(frame.calibration,),
        )
    return entry


def _load_sample(image_path: Path, annotations: Annotations) -> Sample:
    return Sample(read_image(image_path), annotations)


def _load_empty_point_cloud(frame: _FramePaths) -> PointCloud:
    console.log_info(f"{frame.point_cloud} does not exist, so this frame has no LiDAR points.")
    calibration = kitti_formats.read_calibration(frame.calibration)
    return PointCloud.from_points(np.zeros((0, 3)), calibration)
