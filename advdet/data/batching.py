"""Image batches, loaded in background threads so that decoding overlaps computation."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, DatasetEntry
from advdet.data.preprocessing import InputSample, ResizeMode, prepare_input_sample
from advdet.structures.boxes import GroundTruth
from advdet.utils.thread_pool import map_in_threads

PREFETCH_COUNT = 4  # batches


class ImageBatch(NamedTuple):
    """Images at a network's input size, with their boxes."""

    images: tf.Tensor  # [B, H, W, 3] float32 in [0, 1]
    ground_truth: GroundTruth  # without crowd regions; each image's valid boxes come first
    valid_region: tf.Tensor  # [B, 4] int32 xyxy: the region that is not padding
    random_keys: tf.Tensor  # [B, 2] int32: seeds of stateless random operations

    def slice_rows(self, rows: slice) -> ImageBatch:
        """Return the batch of the images in `rows`."""
        return tf.nest.map_structure(lambda tensor: tensor[rows], self)


class SampleMetadata(NamedTuple):
    """The source of one image of an evaluation batch."""

    dataset_index: int
    original_size: tuple[int, int]  # width, height
    annotations: Annotations  # in the original image's pixels


# Maps dataset indices to a batch and the metadata of each of its rows.
type EvaluationLoadFn = Callable[[Sequence[int]], tuple[Any, list[SampleMetadata]]]


def build_batch_signature(image_size: tuple[int, int]) -> ImageBatch:
    """Return specs with a dynamic batch size and box count, so that a function is traced once."""
    spec = tf.TensorSpec
    ground_truth = GroundTruth(
        spec([None, None, 4]), spec([None, None], tf.int32), spec([None, None], tf.bool)
    )
    return ImageBatch(
        spec([None, *image_size, 3]),
        ground_truth,
        spec([None, 4], tf.int32),
        spec([None, 2], tf.int32),
    )


def compute_random_key(entry: DatasetEntry, *context: int) -> np.ndarray:
    """Derive a key [2] int32 from the entry's name and from `context`, such as seed and epoch."""
    name_hash = zlib.crc32(repr(entry.name).encode())
    return np.random.SeedSequence([name_hash, *context]).generate_state(2).view(np.int32)


def collate_samples(
    samples: Sequence[InputSample], random_keys: Sequence[np.ndarray]
) -> ImageBatch:
    """Stack samples into a batch of NumPy arrays, dropping crowd regions and padding the boxes."""
    annotations = [sample.annotations.select_rows(~sample.annotations.crowd) for sample in samples]
    max_box_count = max(1, *(len(image_annotations.labels) for image_annotations in annotations))
    # A power of two, because XLA recompiles for each shape.
    shape = (len(samples), 1 << (max_box_count - 1).bit_length())
    ground_truth = GroundTruth(
        np.zeros((*shape, 4), np.float32), np.zeros(shape, np.int32), np.zeros(shape, bool)
    )
    for row, image_annotations in enumerate(annotations):
        fields = image_annotations.xyxy, image_annotations.labels, True
        for padded, field in zip(ground_truth, fields, strict=True):
            padded[row, : len(image_annotations.labels)] = field
    images = np.stack([sample.image for sample in samples]) / np.float32(255)
    valid_regions = np.stack([sample.valid_region for sample in samples])
    return ImageBatch(images, ground_truth, valid_regions, np.stack(random_keys))


def prefetch_items[T](
    load_fn: Callable[[int], T], indices: Iterable[int], prefetch_count: int = PREFETCH_COUNT
) -> Iterator[T]:
    """Yield `load_fn(index)` for each index in order, up to `prefetch_count` items ahead.

    An exception from `load_fn` is raised when its item is reached. Closing or discarding the
    iterator starts no further load, and does not wait for those in progress.
    """
    executor = ThreadPoolExecutor(prefetch_count, thread_name_prefix="prefetch")
    try:
        yield from executor.map(load_fn, indices, buffersize=prefetch_count)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def build_image_load_fn(
    dataset: DetectionDataset,
    image_size: tuple[int, int],
    seed: int,
    resize_mode: ResizeMode = "letterbox",
) -> EvaluationLoadFn:
    """Build the function that loads an evaluation batch, without augmentation.

    Args:
        dataset: The entries that the function's indices refer to.
        image_size: The network input's (height, width).
        seed: Combined with each entry's name into its random key.
        resize_mode: How each image is resized to `image_size`.
    """

    def load_example(index: int) -> tuple[InputSample, np.ndarray, SampleMetadata]:
        sample = dataset.entries[index].load()
        return (
            prepare_input_sample(sample, image_size, resize_mode),
            compute_random_key(dataset.entries[index], seed),
            SampleMetadata(index, sample.image.size, sample.annotations),
        )

    def load_batch(indices: Sequence[int]) -> tuple[ImageBatch, list[SampleMetadata]]:
        samples, random_keys, metadata = zip(*map_in_threads(load_example, indices), strict=True)
        return collate_samples(samples, random_keys), list(metadata)

    return load_batch


def iterate_batches(
    load_fn: EvaluationLoadFn, indices: Sequence[int], batch_size: int, consumer_count: int = 1
) -> Iterator[tuple[Any, list[SampleMetadata]]]:
    """Yield prefetched batches of the dataset `indices`. The last batch may be smaller.

    At least two batches are prefetched for each of the `consumer_count` devices that take them.
    """
    return prefetch_items(
        lambda start: load_fn(indices[start : start + batch_size]),
        range(0, len(indices), batch_size),
        max(PREFETCH_COUNT, 2 * consumer_count),
    )


def iterate_image_batches(
    dataset: DetectionDataset,
    indices: Sequence[int],
    image_size: tuple[int, int],
    batch_size: int,
    seed: int,
    resize_mode: ResizeMode = "letterbox",
) -> Iterator[tuple[ImageBatch, list[SampleMetadata]]]:
    """Yield prefetched evaluation batches. The arguments are those of `build_image_load_fn`."""
    load_fn = build_image_load_fn(dataset, image_size, seed, resize_mode)
    return iterate_batches(load_fn, indices, batch_size)
