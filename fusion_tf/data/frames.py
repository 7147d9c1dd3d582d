"""Frames (an image with its point cloud), and batches of them for rendering in the graph."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.data.augmentation import flip_horizontal, jitter_colors
from advdet.data.batching import (
    EvaluationLoadFn,
    ImageBatch,
    SampleMetadata,
    build_batch_signature,
    collate_samples,
    compute_random_key,
)
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import DatasetEntry, Modality, Sample
from advdet.data.point_cloud import PointCloud
from advdet.data.preprocessing import compute_letterbox_size, prepare_input_sample, resize_sample
from advdet.data.scene_geometry import SceneGeometry
from advdet.data.training_loader import CACHE_BYTES
from advdet.utils.thread_pool import map_in_threads
from fusion_tf.data.depth_maps import POINT_CLOUD_SIGNATURE, PointCloudBatch

EXPECTED_POINT_CLOUD_BYTES = 1 << 20


class SensorFrame(NamedTuple):
    """One frame. `point_cloud` and `geometry` are empty unless the modality includes them."""

    sample: Sample
    point_cloud: PointCloud  # with pixel coordinates in the sample's image
    geometry: SceneGeometry = SceneGeometry.create_empty()

    @staticmethod
    def from_entry(entry: DatasetEntry, modality: Modality) -> SensorFrame:
        """Load the components of `entry` that `modality` includes."""
        point_cloud = (
            entry.load_point_cloud()
            if modality >= Modality.POINT_CLOUD and entry.load_point_cloud
            else PointCloud.create_empty()
        )
        geometry = (
            entry.load_geometry()
            if modality >= Modality.BOXES_3D and entry.load_geometry
            else SceneGeometry.create_empty()
        )
        geometry = geometry.fit_missing_plane(point_cloud.points)
        return SensorFrame(entry.load(), point_cloud, geometry)

    def resize_to_fit(self, image_size: tuple[int, int]) -> SensorFrame:
        """Resize to the largest size of the same aspect within `image_size` (height, width)."""
        size = compute_letterbox_size(self.sample.image.size, image_size)
        scale = np.divide(size, self.sample.image.size).tolist()
        return SensorFrame(
            resize_sample(self.sample, size),
            self.point_cloud.transform_pixels(scale),
            self.geometry,
        )

    def augment(self, rng: np.random.Generator) -> SensorFrame:
        """Jitter the colors, and flip horizontally with probability 0.5."""
        (image, annotations), point_cloud, geometry = self
        sample = Sample(jitter_colors(image, rng), annotations)
        if rng.random() < 0.5:
            point_cloud = point_cloud.transform_pixels((-1, 1), (image.width, 0))
            return SensorFrame(flip_horizontal(sample), point_cloud, geometry.flip_horizontal())
        return SensorFrame(sample, point_cloud, geometry)


class FrameBatch(NamedTuple):
    """Frames at the network's input size."""

    camera: ImageBatch
    point_clouds: PointCloudBatch
    geometry: SceneGeometry

    @property
    def valid_region(self) -> tf.Tensor:
        """[B, 4] int32 xyxy: each image without its padding."""
        return self.camera.valid_region

    @staticmethod
    def from_frames(
        frames: Sequence[SensorFrame],
        random_keys: Sequence[np.ndarray],
        image_size: tuple[int, int],
    ) -> FrameBatch:
        """Center and pad frames in the network's input.

        Args:
            frames: Results of `SensorFrame.resize_to_fit(image_size)`.
            random_keys: One int32 key [2] for each frame.
            image_size: (height, width) of the network's input.
        """
        camera = collate_samples(
            [prepare_input_sample(frame.sample, image_size) for frame in frames], random_keys
        )
        point_clouds = PointCloudBatch.from_point_clouds(
            [
                frame.point_cloud.transform_pixels((1, 1), offset)
                for frame, offset in zip(frames, camera.valid_region[:, :2], strict=True)
            ]
        )
        to_camera, planes, cars = zip(*(frame.geometry for frame in frames), strict=True)
        max_car_count = max(1, *map(len, cars))
        padded_cars = [np.pad(boxes, [(0, max_car_count - len(boxes)), (0, 0)]) for boxes in cars]
        geometry = SceneGeometry(*map(np.stack, (to_camera, planes, padded_cars)))
        return FrameBatch(camera, point_clouds, geometry)

    @staticmethod
    def build_signature(image_size: tuple[int, int]) -> FrameBatch:
        """Return tensor specs whose batch size, point count and box count are dynamic."""
        specs = (tf.TensorSpec([None, *shape], tf.float64) for shape in ([4, 4], [4], [None, 7]))
        return FrameBatch(
            build_batch_signature(image_size), POINT_CLOUD_SIGNATURE, SceneGeometry(*specs)
        )


def compute_frame_capacity(image_size: tuple[int, int]) -> int:
    """Return the number of frames of `image_size` that fit in `CACHE_BYTES` of memory."""
    return CACHE_BYTES // (4 * int(np.prod(image_size)) + EXPECTED_POINT_CLOUD_BYTES)


def read_resized_frame(
    dataset: DetectionDataset, image_size: tuple[int, int], modality: Modality, index: int
) -> tuple[SensorFrame, SampleMetadata]:
    """Read one entry, fitted to `image_size`, with its original size and annotations."""
    frame = SensorFrame.from_entry(dataset.entries[index], modality)
    metadata = SampleMetadata(index, frame.sample.image.size, frame.sample.annotations)
    return frame.resize_to_fit(image_size), metadata


def build_frame_load_fn(
    dataset: DetectionDataset,
    image_size: tuple[int, int],
    seed: int,
    modality: Modality,
    read_frame: Callable[[int], tuple[SensorFrame, SampleMetadata]] | None = None,
) -> EvaluationLoadFn:
    """Return the evaluator's function from dataset indices to a `FrameBatch` and its metadata.

    It keeps frames in memory, because every evaluation case reads them again. `read_frame`
    replaces `read_resized_frame`.
    """
    read_frame = read_frame or partial(read_resized_frame, dataset, image_size, modality)
    load_frame = lru_cache(compute_frame_capacity(image_size))(read_frame)

    def load_batch(indices: Sequence[int]) -> tuple[FrameBatch, list[SampleMetadata]]:
        frames, metadata = zip(*map_in_threads(load_frame, indices), strict=True)
        random_keys = [compute_random_key(dataset.entries[index], seed) for index in indices]
        return FrameBatch.from_frames(frames, random_keys, image_size), list(metadata)

    return load_batch
