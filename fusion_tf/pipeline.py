"""Inference with a trained model, one frame at a time."""

from os import PathLike

from numpy.typing import ArrayLike

from advdet.data.datasets.in_memory import ImageLike
from advdet.runtime.compilation import compile_function
from advdet.structures.boxes import Detections
from advdet.structures.image_detections import Found
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.input_builder import build_frame_batch_from_arrays
from fusion_tf.models.loading import open_model


class Pipeline:
    """Detects objects in an image and its point cloud.

    Args:
        model: A loaded model, an adapter, or the output directory of `fusion-tf train`.
        min_score: Detections with a lower score are dropped; in [0, 1].

    Raises:
        UserError: `model` is neither a model nor a directory that contains one.
    """

    def __init__(
        self,
        model: FusionDetector | str | PathLike[str],
        *,
        min_score: float = DEFAULT_SCORE_THRESHOLD,
    ) -> None:
        model = open_model(model)
        self._model, self._min_score = model, min_score
        self.class_names = model.class_names
        self._compiled_detect = compile_function(
            self._detect_batch, FrameBatch.build_signature(model.image_size)
        )

    def __call__(
        self, picture: ImageLike, points: ArrayLike, projection: ArrayLike, to_camera: ArrayLike
    ) -> Found:
        """Detect the objects in one frame.

        Args:
            picture: A Pillow image, or an array [H, W, 3] of uint8 or of floats in [0, 1].
            points: [N, 3] in meters. Further columns are ignored.
            projection: [3, 4] from the camera frame to pixels of `picture`; KITTI's P2.
            to_camera: [4, 4] from the frame of `points` to the camera frame, with x right, y down
                and z forward; KITTI's R0_rect · Tr_velo_to_cam.

        Returns:
            The detections, with xyxy boxes in pixels of `picture`.

        Raises:
            UserError: An argument has an unsupported shape, type or range.
        """
        frames, original_size, _ = build_frame_batch_from_arrays(
            self._model, picture, points, projection, to_camera
        )
        return Found.from_detections(
            self._compiled_detect(frames),
            frames.valid_region[0],
            original_size,
            self.class_names,
            self._min_score,
        )

    def _detect_batch(self, frames: FrameBatch) -> Detections:
        inputs = self._model.build_inputs(frames.camera.images, self._model.render_lidar(frames))
        return self._model.detect(inputs, tuple(range(len(self.class_names))))[0]
