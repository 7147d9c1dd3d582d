"""A disk cache of frames, resized to the network's input and with rendered maps."""

import re
import threading
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from filelock import FileLock
from PIL import Image

from advdet.data.batching import SampleMetadata
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, Modality, Sample
from advdet.data.point_cloud import CameraCalibration, PointCloud
from advdet.data.scene_geometry import SceneGeometry
from advdet.data.training_loader import CACHE_BYTES
from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.serialization import save_arrays
from advdet.runtime.compilation import TraceOptions, bind_trace_options
from advdet.utils import console
from advdet.utils.npz_reader import read_npz_arrays
from advdet.utils.thread_pool import map_in_threads
from fusion_tf.data.depth_maps import render_point_cloud
from fusion_tf.data.frames import SensorFrame, compute_frame_capacity

FORMAT = 2  # in the subdirectory's name, so that files of another format are never read
_SUFFIXES = {Modality.IMAGE: "", Modality.POINT_CLOUD: "-lidar", Modality.BOXES_3D: "-3d"}
_LOCK_FILE = ".lock"
_SUBDIRECTORY_PATTERN = re.compile(r"\d+-\d+x\d+")
# ".partial-" marks the temporary file of an interrupted write.
_FRAME_FILE_PATTERN = re.compile(r"(\.partial-)?[0-9a-f]{16}(\.[0-9a-f]{8})?(-lidar|-3d)?\.npz")


class DepthSample(NamedTuple):
    """A sample with its rendered maps."""

    sample: Sample
    maps: np.ndarray  # [H, W, 2] float16: depth and distance


class DatasetStatistics(NamedTuple):
    """Statistics of the training frames at the network's input size."""

    mean: tuple[float, float]  # of depth and distance, over all pixels
    std: tuple[float, float]
    box_sizes: np.ndarray  # [M, 2] widths and heights in pixels


class FrameCache:
    """Stores each frame in a file whose name is the fingerprint of the frame's content.

    Args:
        dataset: The frames.
        image_size: (height, width) of the network's input.
        modality: The components to store.
        root: The cache directory. It has a subdirectory for each image size, and runs may share it.
    """

    def __init__(
        self, dataset: DetectionDataset, image_size: tuple[int, int], modality: Modality, root: Path
    ) -> None:
        self.dataset, self.image_size, self._modality = dataset, image_size, modality
        self._directory = root / f"{FORMAT}-{image_size[1]}x{image_size[0]}"
        self._paths = [
            self._directory / f"{fingerprint}{_SUFFIXES[modality]}.npz"
            for fingerprint in dataset.compute_entry_fingerprints(modality)
        ]
        sample_capacity = CACHE_BYTES // (8 * int(np.prod(image_size)))
        self.load_depth_sample = lru_cache(sample_capacity)(self._read_depth_sample)
        self.load_frame = lru_cache(compute_frame_capacity(image_size))(self._read_frame)

    def populate(self) -> None:
        """Write the missing files, on a thread per core.

        Frames from one source file, such as a Waymo segment, go to one thread in dataset order.
        Other processes that use the same directory block until this one finishes.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self._directory / _LOCK_FILE):
            missing = [index for index, path in enumerate(self._paths) if not path.exists()]
            frame_count = len(self._paths)
            with console.track_progress("maps", frame_count, frame_count - len(missing)) as advance:
                self._write_files(missing, advance)

    def delete_files(self) -> None:
        """Delete the cache files under the root, then the directories that this leaves empty.

        This includes the files of other datasets and image sizes, so do not call it on a root that
        other runs share. Files with names that a cache never writes are kept.
        """
        root = self._directory.parent
        for directory in root.glob("*/"):
            if _SUBDIRECTORY_PATTERN.fullmatch(directory.name) and not directory.is_symlink():
                for path in directory.iterdir():
                    is_cached = path.name == _LOCK_FILE or _FRAME_FILE_PATTERN.fullmatch(path.name)
                    if is_cached and path.is_file():
                        path.unlink(missing_ok=True)
                with suppress(OSError):  # not empty
                    directory.rmdir()
        with suppress(OSError):
            root.rmdir()

    def compute_statistics(self) -> DatasetStatistics:
        """Compute the statistics of the maps and of the non-crowd boxes.

        Raises:
            UserError: No frame has a box.
        """

        def measure_frame(index: int) -> tuple[np.ndarray, np.ndarray]:
            (_, annotations), maps = self.load_depth_sample(index)
            channels = maps.reshape(-1, 2).T.astype(float, "C")
            pixel_counts = np.full(2, channels.shape[1])
            moments = np.stack([pixel_counts, channels.sum(1), np.square(channels).sum(1)])
            boxes = annotations.xyxy[~annotations.crowd]
            return moments, boxes[:, 2:] - boxes[:, :2]

        measurements = map_in_threads(measure_frame, range(len(self.dataset)))
        moments = sum((frame_moments for frame_moments, _ in measurements), np.zeros((3, 2)))
        box_sizes = [sizes for _, sizes in measurements]
        if not sum(map(len, box_sizes)):
            raise UserError(
                "The training frames contain no object; check --data, --split and --limit."
            )
        mean, mean_square = moments[1:] / moments[0]
        std = np.sqrt(np.maximum(mean_square - mean**2, 1e-2))
        return DatasetStatistics(
            tuple(mean.tolist()), tuple(std.tolist()), np.concatenate(box_sizes)
        )

    def collect_car_boxes(self) -> np.ndarray:
        """Return the 3D car boxes [M, 7] of all frames, as in `SceneGeometry.cars`.

        Raises:
            UserError: No frame has a car.
        """
        cars = np.concatenate(
            [self.load_frame(index).geometry.cars for index in range(len(self.dataset))]
        )
        if not len(cars):
            raise UserError(
                "The training frames contain no car; check --data, --split and --limit."
            )
        return cars

    def load_resized_frame(self, index: int) -> tuple[SensorFrame, SampleMetadata]:
        """Return what `read_resized_frame` does, from the cache."""
        frame = self._read_frame(index)
        arrays = self._read_arrays(index, "original_size", "original_xyxy")
        width, height = arrays["original_size"].tolist()
        annotations = frame.sample.annotations._replace(xyxy=arrays["original_xyxy"])
        return frame, SampleMetadata(index, (width, height), annotations)

    def _write_files(self, indices: Sequence[int], advance: Callable[[int], None]) -> None:
        entries, stop_event = self.dataset.entries, threading.Event()
        # The k-d tree, so that a file does not depend on whether its writer had a GPU.
        write_file = bind_trace_options(self._write_file, TraceOptions(on_accelerator=False))

        def write_group(group: Sequence[int]) -> None:
            with tf.device("/CPU:0"):
                for index in takewhile(lambda _: not stop_event.is_set(), group):
                    write_file(index)
                    advance(1)

        groups = groupby(indices, lambda index: entries[index].point_cloud_paths or index)
        try:
            map_in_threads(write_group, [list(group) for _, group in groups])
        finally:
            stop_event.set()

    def _write_file(self, index: int) -> None:
        frame = SensorFrame.from_entry(self.dataset.entries[index], self._modality)
        (image, annotations), point_cloud, geometry = frame.resize_to_fit(self.image_size)
        maps = np.zeros((*image.size[::-1], 2))
        if self._modality >= Modality.POINT_CLOUD:
            maps = np.stack(render_point_cloud(point_cloud, image.size[::-1]), -1)
        # The keys, and the field names of `SceneGeometry` and `Annotations`, are the file format.
        arrays = {
            "picture": np.asarray(image),
            "maps": np.minimum(maps, np.finfo(np.float16).max).astype(np.float16),
            "points": point_cloud.points,
            "pixels": point_cloud.pixels,
            "lens": point_cloud.calibration.flatten(),
            "original_size": np.array(frame.sample.image.size),
            "original_xyxy": frame.sample.annotations.xyxy,
        }
        if self._modality >= Modality.BOXES_3D:
            arrays |= geometry._asdict()
        save_arrays(self._paths[index], arrays | annotations._asdict())

    def _read_arrays(self, index: int, *names: str) -> dict[str, np.ndarray]:
        with wrap_parse_errors(self._paths[index], "a cached frame", zipfile.BadZipFile):
            return read_npz_arrays(self._paths[index], names)

    def _read_sample(self, index: int, *names: str) -> tuple[Sample, dict[str, np.ndarray]]:
        """Return the image with its annotations, and the arrays `names`."""
        arrays = self._read_arrays(index, "picture", *Annotations._fields, *names)
        annotations = Annotations(*(arrays[name] for name in Annotations._fields))
        return Sample(Image.fromarray(arrays["picture"]), annotations), arrays

    def _read_depth_sample(self, index: int) -> DepthSample:
        sample, arrays = self._read_sample(index, "maps")
        return DepthSample(sample, arrays["maps"])

    def _read_frame(self, index: int) -> SensorFrame:
        geometry_names = SceneGeometry._fields if self._modality >= Modality.BOXES_3D else ()
        sample, arrays = self._read_sample(index, "points", "pixels", "lens", *geometry_names)
        calibration = CameraCalibration.from_flat(arrays["lens"].tolist())
        frame = SensorFrame(sample, PointCloud(arrays["points"], arrays["pixels"], calibration))
        if geometry_names:
            return frame._replace(geometry=SceneGeometry(*map(arrays.get, geometry_names)))
        return frame
