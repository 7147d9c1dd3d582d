"""Conversion of a Python caller's arrays to a model's input batch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from advdet.data.datasets.in_memory import ImageLike
from advdet.data.entry import Annotations, Sample
from advdet.data.image_io import convert_to_rgb_image
from advdet.data.point_cloud import CameraCalibration, PointCloud
from advdet.data.scene_geometry import SceneGeometry
from advdet.errors import UserError
from fusion_tf.data.array_validation import convert_to_camera_matrices, convert_to_points
from fusion_tf.data.frames import FrameBatch, SensorFrame
from fusion_tf.model_types import ALL_MODEL_TYPES
from fusion_tf.models.base import FusionDetector

MAX_SEED = 2**31 - 1


class SingleFrameInput(NamedTuple):
    """A batch of one frame, with what maps results back to the caller's arrays."""

    frames: FrameBatch
    original_size: tuple[int, int]  # (width, height) of the caller's image
    # [K] ascending: `frames.point_clouds.points[0, :K]` is `points[point_indices, :3]`.
    point_indices: np.ndarray


def build_frame_batch_from_arrays(
    model: FusionDetector,
    image: ImageLike,
    points: ArrayLike,
    projection: ArrayLike,
    to_camera: ArrayLike,
    annotations: Annotations | None = None,
    seed: int = 0,
) -> SingleFrameInput:
    """Validate one frame and letterbox it to the input size of `model`.

    Args:
        model: Sets the input size, and whether a ground plane is fitted to the points.
        image: A Pillow image, or an array [H, W, 3] of uint8 or of floats in [0, 1].
        points: [N, 3] in meters. Further columns are ignored. Rows that are not finite, or are
            behind the camera, are dropped.
        projection: [3, 4] from the camera frame to pixels of `image`; KITTI's P2.
        to_camera: [4, 4] from the frame of `points` to the camera frame, with x right, y down
            and z forward; KITTI's R0_rect · Tr_velo_to_cam.
        annotations: 2D boxes in pixels of `image`, with indices into `model.class_names`.
            The batch never has 3D boxes.
        seed: Sets the frame's random key; in [0, 2**31 - 1].

    Returns:
        The batch, the size of `image`, and the indices of the kept points. If none is kept, the
        batch has one point that is marked invalid.

    Raises:
        UserError: An argument has an unsupported shape, type or range.
    """
    rgb_image, points = convert_to_rgb_image(image), convert_to_points(points)
    projection, to_camera = convert_to_camera_matrices(projection, to_camera)
    if annotations is None:
        annotations = Annotations.from_rows("annotations", [])
    _check_labels(annotations.labels, len(model.class_names))
    if not isinstance(seed, int | np.integer) or not 0 <= seed <= MAX_SEED:
        raise UserError(f"seed is {seed!r}; expected an integer in [0, {MAX_SEED}].")

    calibration = CameraCalibration.from_matrices(projection, to_camera)
    point_indices = calibration.find_projectable_indices(points)
    point_cloud = PointCloud.from_points(points[point_indices], calibration)
    geometry = SceneGeometry.create_empty()
    if ALL_MODEL_TYPES[model.model_type].reads_geometry:
        geometry = geometry._replace(to_camera=to_camera, plane=None)
        geometry = geometry.fit_missing_plane(point_cloud.points)
    frame = SensorFrame(Sample(rgb_image, annotations), point_cloud, geometry)
    frames = FrameBatch.from_frames(
        [frame.resize_to_fit(model.image_size)], [np.array([0, seed], np.int32)], model.image_size
    )
    return SingleFrameInput(frames, rgb_image.size, point_indices)


def _check_labels(labels: np.ndarray, class_count: int) -> None:
    if len(invalid := labels[(labels < 0) | (labels >= class_count)]):
        raise UserError(
            f"annotations has the label {invalid[0]}; expected an index into the model's "
            f"class_names, in [0, {class_count - 1}]."
        )
