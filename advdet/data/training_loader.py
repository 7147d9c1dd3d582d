"""Loaders of training batches, addressed by example index."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from advdet.data.augmentation import MAX_ZOOM, augment_sample, erase_random_boxes
from advdet.data.batching import (
    ImageBatch,
    build_batch_signature,
    collate_samples,
    compute_random_key,
)
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Sample
from advdet.data.preprocessing import InputSample, ResizeMode, compute_resized_size, resize_sample
from advdet.utils.thread_pool import map_in_threads

CACHE_BYTES = 1 << 30  # for decoded training images

type TrainingExample = tuple[InputSample, np.ndarray]  # a training image and its random key


class BatchLoader(Protocol):
    """A run's n-th example depends only on the seed and n, so that a resume is exact."""

    @property
    def signature(self) -> Any:
        """The `tf.TensorSpec` structure of a batch."""

    def load_batch(self, example_indices: Sequence[int], /) -> Any:
        """Load the examples, whose indices count from the start of the run, as one batch."""


class ImageLoader:
    """A `BatchLoader` of images. A subclass's `__call__` loads one example."""

    image_size: tuple[int, int]

    def __call__(self, example_index: int, /) -> TrainingExample:
        raise NotImplementedError

    @property
    def signature(self) -> ImageBatch:
        return build_batch_signature(self.image_size)

    def load_batch(self, example_indices: Sequence[int]) -> ImageBatch:
        return collate_samples(*zip(*map_in_threads(self, example_indices), strict=True))


class EpochSampler:
    """Samples a dataset without replacement, in a new order in each epoch."""

    def __init__(self, dataset: DetectionDataset, seed: int) -> None:
        self._entries, self._seed = dataset.entries, seed
        self._get_permutation = lru_cache(2)(self._compute_permutation)

    def _compute_permutation(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._entries))

    def __call__(self, example_index: int) -> tuple[int, np.ndarray, np.random.Generator]:
        """Return the example's dataset index, random key, and generator for its augmentation."""
        epoch, position = divmod(example_index, len(self._entries))
        dataset_index = int(self._get_permutation(epoch)[position])
        random_key = compute_random_key(self._entries[dataset_index], self._seed, epoch + 1)
        return dataset_index, random_key, np.random.default_rng(random_key.view(np.uint32))


class AugmentedImageLoader(ImageLoader):
    """Loads randomly augmented images, caching up to `CACHE_BYTES` of decoded ones.

    Args:
        dataset: The training images.
        image_size: The network input's (height, width).
        seed: Determines the order and the augmentation.
        random_erasing: Also occlude random rectangles.
        resize_mode: The detector's resize mode.
    """

    def __init__(
        self,
        dataset: DetectionDataset,
        image_size: tuple[int, int],
        seed: int,
        random_erasing: bool = False,
        *,
        resize_mode: ResizeMode = "letterbox",
    ) -> None:
        self.image_size = image_size
        self._dataset, self._sampler = dataset, EpochSampler(dataset, seed)
        self._random_erasing = random_erasing
        self._resize_mode: ResizeMode = resize_mode
        self._max_image_size = (int(image_size[0] * MAX_ZOOM), int(image_size[1] * MAX_ZOOM))
        cached_image_count = CACHE_BYTES // (4 * int(np.prod(self._max_image_size)))
        self._get_sample = lru_cache(cached_image_count)(self._load_downscaled_sample)

    def _load_downscaled_sample(self, dataset_index: int) -> Sample:
        """Load a sample at no more than the size that the largest zoom needs."""
        sample = self._dataset.entries[dataset_index].load()
        width, height = size = sample.image.size
        max_width, max_height = compute_resized_size(size, self._max_image_size, self._resize_mode)
        return resize_sample(sample, (min(width, max_width), min(height, max_height)))

    def __call__(self, example_index: int) -> TrainingExample:
        dataset_index, random_key, rng = self._sampler(example_index)
        sample = self._get_sample(dataset_index)
        augmented = augment_sample(sample, self.image_size, rng, self._resize_mode)
        if self._random_erasing:
            augmented = erase_random_boxes(augmented, rng)
        return augmented, random_key
