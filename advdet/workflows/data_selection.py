"""Which images a command trains on or scores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any

import numpy as np

from advdet.config.options import NamedObject, Source
from advdet.data.class_names import match_classes
from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.in_memory import read_in_memory_dataset
from advdet.data.registry import load_dataset
from advdet.data.splits import normalize_split_name
from advdet.errors import UserError
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import EvaluationRecord
from advdet.utils import console

HOLDOUT_FRACTION = 0.2
_HOLDOUT_STREAM = 5  # keeps the holdout independent of the validation split of the same seed


def is_train_split(split: str | None) -> bool:
    return split is not None and normalize_split_name(split) == "train"


def load_split(
    source: Source[Any],
    split: str | None,
    default_splits: Sequence[str],
    class_names: Sequence[str],
    image_directory: str | None = None,
    flag_name: str = "--split",
) -> DetectionDataset:
    """Load one split of a data source, with the source's own class names.

    Args:
        source: What `--data` takes, or images in memory.
        split: The requested split. `train` is also accepted for a source that declares none.
        default_splits: Used without `split`, in order of preference.
        class_names: The detector's, for a source that has none.
        image_directory: Of a COCO file's images.
        flag_name: The flag that gave `split`, for the error message.

    Raises:
        UserError: The source is unreadable, or lacks `split`.
    """
    if isinstance(source, NamedObject):
        dataset = read_in_memory_dataset(source.value, class_names)
    else:
        splits = [split] if split else default_splits
        dataset = load_dataset(source, splits, class_names, image_directory)
    if split and not is_train_split(split) and normalize_split_name(split) != dataset.split:
        declared = f"is the {dataset.split} split" if dataset.split else "declares no splits"
        raise UserError(f"{flag_name}={split} does not exist: {source} {declared}. Omit the flag.")
    return dataset


def estimate_image_count(source: Source[Any], limit: int | None) -> int | None:
    """Return a bound on the number of images, if one is known without reading the dataset."""
    source_type, _, location = str(source).partition(":")
    is_one_file = source_type.lower() == "images" and os.path.isfile(os.path.expanduser(location))
    return 1 if is_one_file else limit


def list_data_notes(*datasets: DetectionDataset) -> list[str]:
    """Return what a reader of the results must know about the labels of `datasets`."""
    note = "The data names no classes, so its label numbers were read as the detector's classes."
    return [note] if any(dataset.uses_detector_class_names for dataset in datasets) else []


def remap_to_detector(dataset: DetectionDataset, class_names: Sequence[str]) -> DetectionDataset:
    """Relabel `dataset` with a detector's class indices, and log the classes that it lacks."""
    remapped = dataset.remap_classes(class_names)
    mapping = match_classes(dataset.class_names, class_names)
    if unknown := [name for index, name in enumerate(dataset.class_names) if index not in mapping]:
        console.log_info(
            f"The detector has no class for {', '.join(unknown)}; those objects are not scored."
        )
    return remapped


def remove_holdout(dataset: DetectionDataset, split: str | None, seed: int) -> DetectionDataset:
    """Remove a seeded fifth for testing, unless the images are a training split.

    Args:
        dataset: The images of `--data`.
        split: The requested split. With one, every image is used. `all` is not a split: it would
            leave no image to evaluate on.
        seed: Selects the fifth.
    """
    holdout_count = round(HOLDOUT_FRACTION * len(dataset))
    is_named_split = split and normalize_split_name(split) != "all"
    if is_named_split or is_train_split(dataset.split) or not holdout_count:
        return dataset
    console.log_info(
        f"No training split is selected, so {holdout_count} of the {len(dataset)} images are held "
        "out for evaluate." + ("" if split else " --split=train trains on all of them.")
    )
    order = np.random.default_rng([seed, _HOLDOUT_STREAM]).permutation(len(dataset))
    return dataset.select_entries(sorted(order[holdout_count:].tolist()))


def remove_training_images(
    validation: DetectionDataset, training: DetectionDataset, source: str
) -> DetectionDataset:
    """Return the images of `--val_data=source` that are not in `training`.

    Raises:
        UserError: None is left.
    """
    unseen, count = _take_unseen(validation, TrainingImages.from_dataset(training), None)
    if not len(unseen):
        raise UserError(
            f"Every image of --val_data={source} is a training image. Name other images, or omit "
            "the flag to validate on a part of --data."
        )
    if count:
        console.log_info(f"Validation leaves out {count} training images of --val_data.")
    return unseen


@dataclass(frozen=True)
class ScoredData:
    """The images of an evaluation.

    Attributes:
        dataset: The images to process.
        metadata: The record fields that describe the selection.
        excluded_indices: The entries of `dataset` to leave out of the scores.
    """

    dataset: DetectionDataset
    metadata: EvaluationRecord = field(default_factory=EvaluationRecord)
    excluded_indices: frozenset[int] = frozenset()


def select_scored_images(
    dataset: DetectionDataset,
    training_images: TrainingImages,
    *,
    source: str,
    split: str | None,
    limit: int | None,
    keep_excluded: bool = False,
    flag_prefix: str = "",
) -> ScoredData:
    """Select the first `limit` images that no scored model was trained on.

    Args:
        dataset: From `load_split`.
        training_images: Of every model that is scored.
        source: The `--data` value.
        split: The requested split. `train` scores training images: for a source without such a
            split, exactly those of `training_images`.
        limit: The maximum image count.
        keep_excluded: Process the first `limit` images whether or not they are scored.
        flag_prefix: Precedes `data` and `split` in the names of the flags, for error messages.

    Raises:
        UserError: No image is left.
    """
    metadata: EvaluationRecord = {"data": source, "split": split or dataset.split}
    notes = list_data_notes(dataset)
    excluded: Sequence[bool] = ()
    if is_train_split(split) and not is_train_split(dataset.split):
        indices = list(compress(range(len(dataset)), training_images.find_members(dataset)))
        if not indices:
            raise UserError(
                f"--{flag_prefix}split={split} does not exist: {source} declares no such split, "
                "and no scored model was trained on its images. Omit the flag."
            )
        dataset = dataset.select_entries(indices)
    elif not is_train_split(split):
        notes += [
            f"{run} does not record its training images, so they could not be left out."
            for run in training_images.unrecorded_runs
        ]
        if keep_excluded:
            excluded = training_images.find_members(dataset.take(limit))
        else:
            dataset, excluded_count = _take_unseen(dataset, training_images, limit)
            if not len(dataset):
                raise UserError(
                    f"Every image of {source} is a training image of a scored model or patch. Use "
                    f"other --{flag_prefix}data, or --{flag_prefix}split=train to score them."
                )
            if excluded_count:
                metadata["unscored"] = excluded_count
    if any(excluded):
        metadata["unscored"] = sum(excluded)
    if notes:
        metadata["notes"] = notes
    return ScoredData(
        dataset.take(limit), metadata, frozenset(compress(range(len(excluded)), excluded))
    )


def _take_unseen(
    dataset: DetectionDataset, training_images: TrainingImages, limit: int | None
) -> tuple[DetectionDataset, int]:
    """Also return how many images were skipped. No image past the last one taken is hashed."""
    limit, end = limit or len(dataset), 0
    indices: list[int] = []
    while len(indices) < limit and end < len(dataset):
        chunk = range(end, min(end + limit - len(indices), len(dataset)))
        is_seen = training_images.find_members(dataset.select_entries(chunk))
        indices += [index for index, seen in zip(chunk, is_seen, strict=True) if not seen]
        end = chunk.stop
    return dataset.select_entries(indices), end - len(indices)


@cache
def check_split(
    source: str,
    split: str | None,
    default_splits: Sequence[str],
    class_names: Sequence[str],
    image_directory: str | None = None,
) -> None:
    """Raise what `load_split` would. Cached, since an experiment's commands share their data."""
    load_split(source, split, default_splits, class_names, image_directory)
