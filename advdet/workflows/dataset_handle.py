"""A dataset, as Python callers get it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from os import PathLike, fspath
from typing import Any, Protocol, overload

import numpy as np
import tensorflow as tf

from advdet.config.base import SelectionConfig
from advdet.data.batching import ImageBatch, prefetch_items
from advdet.data.class_names import COCO_NAMES
from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.in_memory import Labelled
from advdet.data.registry import TEST_SPLITS
from advdet.data.training_loader import AugmentedImageLoader
from advdet.detectors.base import LoadedDetector
from advdet.evaluation.pseudo_labels import add_pseudo_labels
from advdet.workflows.data_selection import load_split, remap_to_detector


class _HasDetector(Protocol):
    @property
    def model(self) -> LoadedDetector: ...


@dataclass(frozen=True, eq=False)
class DatasetHandle(Sequence[Labelled]):
    """A sequence of `Labelled` images, which are read on access. Crowd regions are left out."""

    source: str
    selection: SelectionConfig
    image_directory: str | None
    dataset: DetectionDataset

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.dataset.class_names

    @property
    def split(self) -> str | None:
        """The split that was read, or `None` if the source declares none."""
        return self.dataset.split

    def __len__(self) -> int:
        return len(self.dataset)

    @overload
    def __getitem__(self, index: int) -> Labelled: ...

    @overload
    def __getitem__(self, index: slice) -> list[Labelled]: ...

    def __getitem__(self, index: int | slice) -> Labelled | list[Labelled]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        image, annotations = self.dataset.entries[index].load()
        xyxy, labels, _ = annotations.select_rows(~annotations.crowd)
        return Labelled(np.array(image), xyxy, [self.class_names[label] for label in labels])

    def to_keywords(self) -> dict[str, Any]:
        """Return the options with which a command reads the same images."""
        split = self.selection.split or (None if self.split == "train" else self.split)
        keywords = {"data": self.source, "split": split, "limit": self.selection.limit}
        return keywords | ({"images": self.image_directory} if self.image_directory else {})

    def to_training_batches(
        self, detector: _HasDetector, batch_size: int = 8, seed: int = 0
    ) -> tf.data.Dataset:
        """Return an endless `tf.data.Dataset` of shuffled and augmented `ImageBatch`es.

        Args:
            detector: From `load_detector`. It sets the input size, the resize mode and the class
                indices, and labels the images if they have no labels.
            batch_size: Images per batch.
            seed: Of the order and the augmentation.
        """
        model, selection = detector.model, self.selection
        dataset = load_split(
            self.source, selection.split, TEST_SPLITS, model.class_names, self.image_directory
        )
        dataset = remap_to_detector(dataset.take(selection.limit), model.class_names)
        loader = AugmentedImageLoader(
            add_pseudo_labels(dataset, model), model.image_size, seed, resize_mode=model.resize_mode
        )

        def generate_batches() -> Iterator[ImageBatch]:
            return prefetch_items(
                lambda start: loader.load_batch(range(start, start + batch_size)),
                count(0, batch_size),
            )

        return tf.data.Dataset.from_generator(generate_batches, output_signature=loader.signature)


def load_dataset(
    data: str,
    split: str | None = None,
    *,
    limit: int | None = None,
    images: str | PathLike[str] | None = None,
) -> DatasetHandle:
    """Open a dataset. No image is decoded until it is accessed.

    Args:
        data: What `--data` takes.
        split: By default `test`, or else `val`.
        limit: Use only the first images.
        images: The directory of a COCO file's images, if it is not next to the file.

    Raises:
        UserError: The source is unknown or unreadable, or lacks `split`.
    """
    selection = SelectionConfig(split=split, limit=limit)
    image_directory = fspath(images) if images else None
    dataset = load_split(data, selection.split, TEST_SPLITS, COCO_NAMES, image_directory)
    return DatasetHandle(data, selection, image_directory, dataset.take(selection.limit))


def expand_data(data: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` with `data`, where a handle becomes the options that read it."""
    return (data.to_keywords() if isinstance(data, DatasetHandle) else {"data": data}) | keywords
