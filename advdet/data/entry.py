"""One image of a dataset: its annotations, and how it is loaded."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from advdet.data.image_io import read_image
from advdet.data.point_cloud import PointCloud
from advdet.data.scene_geometry import SceneGeometry
from advdet.errors import UserError

MAX_BOXES_PER_IMAGE = 2000


class Annotations(NamedTuple):
    """The objects in one image."""

    xyxy: np.ndarray  # [M, 4] float64
    labels: np.ndarray  # [M] int32
    crowd: np.ndarray  # [M] bool: regions where a detection is neither a true nor a false positive

    @staticmethod
    def from_rows(source: object, rows: Iterable[tuple[Sequence[float], int, bool]]) -> Annotations:
        """Build annotations from (xyxy, label, crowd) rows.

        Args:
            source: Identifies the rows in error messages.
            rows: One per object.

        Raises:
            UserError: There are too many boxes, or one is inverted or not finite.
        """
        xyxy, labels, crowd = list(zip(*rows, strict=True)) or ((), (), ())
        if len(labels) > MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{source} has {len(labels)} boxes in an image; the limit is {MAX_BOXES_PER_IMAGE}."
            )
        boxes = np.array(xyxy, float).reshape(len(labels), 4)
        is_valid = np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
        if not is_valid.all():
            raise UserError(
                f"{source} has an inverted or non-finite box, {boxes[~is_valid][0].tolist()}; "
                "expected left <= right and top <= bottom."
            )
        return Annotations(boxes, np.array(labels, np.int32), np.array(crowd, bool))

    def select_rows(self, keep_mask: np.ndarray) -> Annotations:
        """Return the objects for which `keep_mask` [M] is true."""
        return Annotations(*(column[keep_mask] for column in self))

    def tobytes(self) -> bytes:
        """Return the concatenated bytes of the arrays, for checksums."""
        return b"".join(column.tobytes() for column in self)

    def scale_boxes(self, x_scale: float, y_scale: float) -> Annotations:
        """Return a copy with the box coordinates multiplied by the scales."""
        return self._replace(xyxy=self.xyxy * (x_scale, y_scale, x_scale, y_scale))


class Sample(NamedTuple):
    """A decoded image and its objects."""

    image: Image.Image  # RGB
    annotations: Annotations  # in pixels of `image`


class KittiAnnotation(NamedTuple):
    """A KITTI label, with the fields that determine its difficulty."""

    object_type: str  # the object type, in lower case
    truncation: float
    occlusion: float
    xyxy: Sequence[float]


class Modality(IntEnum):
    """How much of an entry is read. Each member includes those before it."""

    IMAGE = 0
    POINT_CLOUD = 1
    BOXES_3D = 2


@dataclass(frozen=True)
class DatasetEntry:
    """One image of a dataset, with functions that load it.

    Attributes:
        name: Unique in the dataset. It seeds the attacks on this image.
        image_id: The id in result files.
        load: Decodes the image and returns it with its annotations.
        checksum: Cheap to compute: usually the file size and the annotations. The three checksums
            make up the structure part of the fingerprint, which stored runs are compared with.
        load_point_cloud: Present if the dataset has LiDAR.
        compute_point_cloud_checksum: Covers the point count and the calibration.
        kitti_annotations: Present if the dataset has KITTI's difficulty fields.
        lidar_origin: The sensor's position in the point cloud's frame, in meters.
        lidar_beam_count: The number of beams over the vertical field of view of KITTI's scanner.
        load_geometry: Present if cars are labeled in 3D.
        compute_geometry_checksum: Covers the result of `load_geometry`.
        image_path: Present if the image is a file of its own.
        compute_image_hash: For an image in memory, a container or a video. It must depend on the
            image's content alone. With neither this nor `image_path`, the pixels are hashed.
        point_cloud_paths: The files whose bytes determine the point cloud.
        annotation_paths: The files that hold the annotations, if `checksum` does not cover them.
        stated_size: The (width, height) that the annotations state for `image_path`.
        is_simulated: The name determines the content, so fingerprints need no content part.
    """

    name: str
    image_id: int | str
    load: Callable[[], Sample]
    checksum: bytes = b""
    load_point_cloud: Callable[[], PointCloud] | None = None
    compute_point_cloud_checksum: Callable[[], bytes] = bytes
    kitti_annotations: Sequence[KittiAnnotation] | None = None
    lidar_origin: tuple[float, float, float] = (0.0, 0.0, 0.0)
    lidar_beam_count: int = 64
    load_geometry: Callable[[], SceneGeometry] | None = None
    compute_geometry_checksum: Callable[[], bytes] = bytes
    image_path: Path | None = None
    compute_image_hash: Callable[[], str] | None = None
    point_cloud_paths: tuple[Path, ...] = ()
    annotation_paths: tuple[Path, ...] = ()
    stated_size: tuple[int, int] | None = None
    is_simulated: bool = False


def escape_undecodable_bytes(name: str) -> str:
    """Replace each byte of a file name that is not UTF-8 by %XX, so that it can be written."""
    return re.sub(r"[\ud800-\udfff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def build_file_entry(
    path: Path,
    name: str,
    image_id: int | str,
    annotations: Annotations,
    stated_size: tuple[int, int] | None = None,
) -> DatasetEntry:
    """Build the entry of an image file, without opening the file.

    Args:
        path: The image file.
        name: The entry's name. Bytes that are not UTF-8 are escaped.
        image_id: The id in result files.
        annotations: In pixels of `stated_size` or, without it, in fractions of the upright image.
        stated_size: (width, height).

    Raises:
        UserError: `path` does not exist.
    """

    def load_sample() -> Sample:
        image = read_image(path, stated_size)
        return Sample(image, annotations if stated_size else annotations.scale_boxes(*image.size))

    if not path.is_file():
        raise UserError(f"The image {path} does not exist; restore it or remove its annotations.")
    return DatasetEntry(
        escape_undecodable_bytes(name),
        image_id,
        load_sample,
        checksum=b"%d" % path.stat().st_size + annotations.tobytes(),
        image_path=path,
        stated_size=stated_size,
    )
