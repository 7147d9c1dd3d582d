"""Training batches: mosaics of cached maps, or frames whose points an attack can perturb."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from advdet.data.augmentation import MAX_ZOOM, clip_annotations, flip_horizontal, jitter_colors
from advdet.data.batching import ImageBatch, build_batch_signature, collate_samples
from advdet.data.entry import Annotations, Sample
from advdet.data.preprocessing import PAD_VALUE, InputSample
from advdet.data.training_loader import EpochSampler
from advdet.utils.thread_pool import map_in_threads
from fusion_tf.data.depth_maps import DenseMaps
from fusion_tf.data.frame_cache import DepthSample, FrameCache
from fusion_tf.data.frames import FrameBatch

MOSAIC_PROBABILITY = 0.5  # as in Darknet
MOSAIC_CENTER_RANGE = (0.25, 0.75)  # where the four tiles meet, as a fraction of each side


class DepthBatch(NamedTuple):
    """Images with their rendered maps."""

    camera: ImageBatch
    maps: DenseMaps  # the depth is 0 in the padding


class PointCloudLoader:
    """Loads whole frames. A mosaic has no single calibration to project points with."""

    def __init__(self, cache: FrameCache, seed: int) -> None:
        self._cache, self._sampler = cache, EpochSampler(cache.dataset, seed)
        self.signature = FrameBatch.build_signature(cache.image_size)

    def load_batch(self, example_indices: Sequence[int]) -> FrameBatch:
        """Return the augmented frames at these positions of the training sequence."""
        indices, random_keys, rngs = zip(*map(self._sampler, example_indices), strict=True)
        frames = map_in_threads(
            lambda i, rng: self._cache.load_frame(i).augment(rng), indices, rngs
        )
        return FrameBatch.from_frames(frames, random_keys, self._cache.image_size)


class MosaicLoader:
    """Loads one augmented frame, or a mosaic of four (Bochkovskiy et al., 2020), per example."""

    def __init__(self, cache: FrameCache, seed: int) -> None:
        self._cache, self._sampler = cache, EpochSampler(cache.dataset, seed)
        map_spec = tf.TensorSpec([None, *cache.image_size])
        self.signature = DepthBatch(
            build_batch_signature(cache.image_size), DenseMaps(map_spec, map_spec)
        )

    def load_batch(self, example_indices: Sequence[int]) -> DepthBatch:
        """Return the examples at these positions of the training sequence."""
        indices, random_keys, rngs = zip(*map(self._sampler, example_indices), strict=True)
        samples, maps = zip(*map_in_threads(self._compose_example, indices, rngs), strict=True)
        return DepthBatch(collate_samples(samples, random_keys), DenseMaps(*np.stack(maps, 1)))

    def _compose_example(
        self, index: int, rng: np.random.Generator
    ) -> tuple[InputSample, np.ndarray]:
        """Return a sample and its maps [2, H, W]. The first tile shows frame `index`."""
        height, width = self._cache.image_size
        columns, rows = [(0, width)], [(0, height)]
        if rng.random() < MOSAIC_PROBABILITY:
            x, y = (rng.uniform(*MOSAIC_CENTER_RANGE, 2) * (width, height)).astype(int)
            columns, rows = [(0, x), (x, width)], [(0, y), (y, height)]
        image = np.full((height, width, 3), PAD_VALUE, np.uint8)
        maps = np.zeros((2, height, width), "f")
        tile_annotations = []
        for (left, right), (top, bottom) in product(columns, rows):
            tile = np.s_[top:bottom, left:right]
            source = self._cache.load_depth_sample(index)
            annotations = _fill_tile(image[tile], maps[:, *tile], source, rng)
            tile_annotations.append(annotations._replace(xyxy=annotations.xyxy + (left, top) * 2))
            index = int(rng.integers(len(self._cache.dataset)))
        annotations = Annotations(*map(np.concatenate, zip(*tile_annotations, strict=True)))
        return InputSample(image, annotations, np.array([0, 0, width, height], np.int32)), maps


def _fill_tile(
    tile_image: np.ndarray, tile_maps: np.ndarray, source: DepthSample, rng: np.random.Generator
) -> Annotations:
    """Write a randomly flipped, zoomed and shifted `source` into a tile, and return its boxes."""
    sample, maps = source.sample, source.maps.transpose(2, 0, 1)
    if rng.random() < 0.5:
        sample, maps = flip_horizontal(sample), maps[..., ::-1]
    zoom = MAX_ZOOM ** rng.uniform(-1, 1)
    source_size, tile_size = np.array(sample.image.size), np.array(tile_image.shape[1::-1])
    size = np.maximum(np.rint(source_size * zoom), 1).astype(int)
    offset = (rng.random(2) * (tile_size - size)).astype(int)
    start, end = np.maximum(offset, 0), np.minimum(offset + size, tile_size)
    image, annotations = _resize_and_crop(sample, size, start - offset, end - offset)
    region = np.s_[start[1] : end[1], start[0] : end[0]]
    tile_image[region] = jitter_colors(image, rng)
    x, y = (
        ((np.arange(start[i], end[i]) - offset[i] + 0.5) * source_size[i] / size[i]).astype(int)
        for i in (0, 1)
    )
    # A magnified object is nearer, and its points are farther apart in the image.
    scales = np.array([1 / zoom, zoom], "f")[:, None, None]
    tile_maps[:, *region] = maps.take(y, 1).take(x, 2) * scales
    shifted = annotations._replace(xyxy=annotations.xyxy + np.tile(offset, 2))
    return clip_annotations(shifted, np.concatenate([start, end]))


def _resize_and_crop(
    sample: Sample, size: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Sample:
    """Resize to `size` and crop the image from `start` to `end`. The boxes are only scaled."""
    scale = size / sample.image.size
    box = np.minimum(np.concatenate([start / scale, end / scale]), sample.image.size * 2)
    crop = sample.image.resize((end - start).tolist(), Image.Resampling.BILINEAR, box.tolist())
    return Sample(crop, sample.annotations.scale_boxes(*scale))
