"""COCO, and KITTI without its LiDAR, from tensorflow-datasets (TFDS)."""

import importlib
import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from advdet.data.class_names import DRIVING_CLASS_NAMES
from advdet.data.content_hashes import compute_bytes_hash
from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.kitti_formats import convert_kitti_boxes
from advdet.data.datasets.tfrecord_index import index_tfrecord_file
from advdet.data.entry import Annotations, DatasetEntry, Sample
from advdet.data.image_io import read_image
from advdet.data.splits import match_split, normalize_split_name
from advdet.errors import UserError, wrap_parse_errors

_DECODERS = {"image": tfds.decode.SkipDecoding()}


class _ExampleLabels(NamedTuple):
    name: str
    image_id: int
    xyxy: np.ndarray  # [M, 4] fractions of the image, for objects of every type
    annotations: Annotations  # in fractions of the image


class _TFRecordSource:
    """Random access to a split's examples, as `as_data_source` gives only for ArrayRecord."""

    def __init__(self, info: Any, split: str) -> None:
        self._features = info.features
        paths = map(Path, info.splits[split].filepaths)
        self._records = [record for path in paths for record in index_tfrecord_file(path)]

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        serialized = self._records[index].read_bytes()
        return self._features.deserialize_example_np(serialized, decoders=_DECODERS)


def read_tfds(name: str, splits: Sequence[str]) -> DetectionDataset:
    """Read one split, ordered by image id. A named builder downloads its data on first use.

    Args:
        name: A COCO or KITTI builder's name, such as coco/2017, or a prepared dataset's directory.
        splits: Names in order of preference.

    Raises:
        UserError: The dataset or the split does not exist, its features are not those of COCO or
            KITTI, or preparing KITTI requires OpenCV and it is not installed.
    """
    builder = _load_builder(name)
    info = builder.info
    if (split := match_split(list(info.splits), splits)) is None:
        raise UserError(
            f"tfds:{name} has no {splits[0]} split; set --split={' or '.join(info.splits)}."
        )
    with wrap_parse_errors(f"tfds:{name}", "a dataset with the features of COCO or KITTI"):
        object_features = info.features["objects"]
        if "image/file_name" in info.features:
            class_names = DRIVING_CLASS_NAMES
            parse_labels = partial(_parse_kitti_labels, object_features["type"].names)
        else:
            class_names, parse_labels = object_features["label"].names, partial(_parse_coco_labels)
        if info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            source = builder.as_data_source(split, decoders=_DECODERS)
        else:
            source = _TFRecordSource(info, split)
        shards = zip(info.splits[split].filepaths, info.splits[split].shard_lengths, strict=True)
        shard_paths = [path for file, length in shards for path in [Path(file)] * length]
        entries = []
        for index, shard_path in zip(range(len(source)), shard_paths, strict=True):
            example = source[index]
            labels = parse_labels(example)
            entries.append(
                DatasetEntry(
                    labels.name,
                    labels.image_id,
                    partial(_load_sample, source, index, labels),
                    checksum=labels.xyxy.tobytes(),
                    # The bytes are in memory now, and reading them again would cost more.
                    compute_image_hash=partial(str, compute_bytes_hash(example["image"])),
                    annotation_paths=(shard_path,),
                )
            )
    entries.sort(key=lambda entry: entry.image_id)
    return DetectionDataset.from_entries(entries, class_names, split=normalize_split_name(split))


def _load_builder(name: str) -> Any:
    if Path(name).is_dir():
        with wrap_parse_errors(name, "a prepared TFDS dataset"):
            return tfds.builder_from_directory(name)
    builder_name = name.partition("/")[0].partition(":")[0]
    if builder_name not in ("coco", "kitti"):
        raise UserError(f"tfds:{name} is not coco, kitti or a directory; try tfds:coco/2017.")
    with wrap_parse_errors(f"tfds:{name}", "available", RuntimeError):
        builder = tfds.builder(name)
        if builder_name == "kitti" and not builder.is_prepared():
            _check_opencv()
        builder.download_and_prepare()
    return builder


def _check_opencv() -> None:
    """TFDS's KITTI builder imports OpenCV only after its download."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise UserError(
            "Preparing tfds:kitti requires OpenCV, which cannot be imported; run "
            "`pip install opencv-python-headless`, or use --data=kitti:DIR."
        ) from error


def _decode_text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _get_xyxy(objects: dict[str, Any]) -> np.ndarray:
    return np.reshape(objects["bbox"], (-1, 4))[:, [1, 0, 3, 2]]  # from (ymin, xmin, ymax, xmax)


def _parse_coco_labels(example: dict[str, Any]) -> _ExampleLabels:
    name, objects = _decode_text(example["image/filename"]), example["objects"]
    xyxy = _get_xyxy(objects)
    rows = zip(xyxy, objects["label"], objects["is_crowd"], strict=True)
    return _ExampleLabels(name, int(example["image/id"]), xyxy, Annotations.from_rows(name, rows))


def _parse_kitti_labels(type_names: Sequence[str], example: dict[str, Any]) -> _ExampleLabels:
    name, objects = _decode_text(example["image/file_name"]), example["objects"]
    # This builder's y axis points up.
    xyxy = _get_xyxy(objects)[:, [0, 3, 2, 1]] * (1, -1, 1, -1) + (0, 1, 0, 1)
    boxes = zip((type_names[index] for index in objects["type"]), xyxy, strict=True)
    return _ExampleLabels(name, int(Path(name).stem), xyxy, convert_kitti_boxes(name, boxes))


def _load_sample(source: Any, index: int, labels: _ExampleLabels) -> Sample:
    image = read_image(io.BytesIO(source[index]["image"]), name=labels.name)
    return Sample(image, labels.annotations.scale_boxes(*image.size))
