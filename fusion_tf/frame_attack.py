"""The sensor attack as a building block, for one frame in memory."""

from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from advdet.data.box_validation import check_pixel_boxes
from advdet.data.class_names import match_classes
from advdet.data.datasets.in_memory import ImageLike
from advdet.data.entry import Annotations
from advdet.errors import UserError
from advdet.evaluation.pseudo_labels import MIN_SCORE as PSEUDO_LABEL_MIN_SCORE
from advdet.structures.boxes import Detections
from advdet.structures.image_detections import Found
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from fusion_tf.attacks.config import SensorAttackConfig
from fusion_tf.attacks.parsing import parse_sensor_attack
from fusion_tf.attacks.perturbation import find_car_label
from fusion_tf.attacks.sensor_attack import (
    PerturbedFrames,
    check_attack_gradients,
    check_attack_source,
)
from fusion_tf.data.array_validation import convert_to_boxes, convert_to_points
from fusion_tf.data.frames import FrameBatch
from fusion_tf.evaluation.cases import EvaluatedFusionModel
from fusion_tf.model_types import ALL_MODEL_TYPES
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.input_builder import SingleFrameInput, build_frame_batch_from_arrays
from fusion_tf.models.loading import open_model

SCORE_OBJECTIVES = ("hide", "invent")  # they need only 2D boxes, whatever the model's own loss


class SensorAttackResult(NamedTuple):
    """One attacked frame. `Pipeline` takes `image`, `points` and `projection` as they are.

    Attributes:
        image: The attacked image, uint8 [h, w, 3] at the network's resolution, without padding.
        projection: [3, 4] from the camera's frame to the pixels of `image`.
        points: [N, 3]: every input point, moved.
        point_offsets: [N, 3] in meters. They are 0 for points behind the camera.
        detections_before: On the clean frame, in the pixels of the input image.
        detections_after: On the attacked frame, likewise.
    """

    image: np.ndarray
    projection: np.ndarray
    points: np.ndarray
    point_offsets: np.ndarray
    detections_before: Found
    detections_after: Found


class SensorAttack:
    """Attacks the camera, the LiDAR, or both. One trace serves every call.

    Args:
        model: The directory of a `fusion-tf train`, the result of `load_model`, or an adapter.
        attack: What `--attack` takes, except a sensor fault or `@MODEL`. The objectives `box` and
            `loss` of an avod model need 3D labels, so its default is `hide`.
        min_score: The lowest score of a returned detection.

    Raises:
        UserError: `attack` is invalid, or needs a sensor, a class or labels that are missing.
    """

    def __init__(
        self,
        model: str | PathLike[str] | FusionDetector,
        attack: str = "image:2+lidar:0.3",
        *,
        min_score: float = DEFAULT_SCORE_THRESHOLD,
    ) -> None:
        self._model, self._min_score = open_model(model), min_score
        self._config = _parse_attack(attack, self._model)
        evaluated = EvaluatedFusionModel(self._model, tuple(range(len(self._model.class_names))))
        self._attack, self._predictor = evaluated.bind_attack(self._config), evaluated.predictor

    def __call__(
        self,
        image: ImageLike,
        points: ArrayLike,
        projection: ArrayLike,
        to_camera: ArrayLike,
        *,
        boxes: ArrayLike | None = None,
        names: Sequence[str] = (),
        seed: int = 0,
    ) -> SensorAttackResult:
        """Attack one frame. The first four arguments are those of `Pipeline`.

        Args:
            boxes: The objects [M, 4] as left, top, right and bottom in the image's pixels. By
                default, the model's own detections with a score of 0.5 or more.
            names: The class name of each box.
            seed: Of the random start.

        Returns:
            The attacked frame, and the detections before and after the attack.

        Raises:
            UserError: An argument is invalid, or there is no object to attack.
        """
        arrays = image, points, projection, to_camera
        frame = build_frame_batch_from_arrays(self._model, *arrays)
        clean_detections = self._detect(frame.frames)
        if boxes is None and not len(names):
            annotations = self._build_pseudo_labels(clean_detections, frame)
        else:
            annotations = self._build_annotations(boxes, names, frame.original_size)
        self._check_has_car(annotations)
        frame = build_frame_batch_from_arrays(self._model, *arrays, annotations, seed)
        attacked = self._attack.perturb(frame.frames).inputs

        left, top, right, bottom = frame.frames.valid_region[0]
        pixels = np.rint(attacked.frames.camera.images[0, top:bottom, left:right] * 255)
        scale = np.append(np.divide((right - left, bottom - top), frame.original_size), 1)
        clean_points = convert_to_points(points)
        offsets = np.zeros_like(clean_points)
        offsets[frame.point_indices] = attacked.point_offsets[0, : len(frame.point_indices)]
        image, points = pixels.astype(np.uint8), clean_points + offsets
        projection = scale[:, None] * np.asarray(projection, float)
        # The frame is built again, since avod fits its ground plane to the moved points.
        result = build_frame_batch_from_arrays(self._model, image, points, projection, to_camera)
        return SensorAttackResult(
            image,
            projection,
            points,
            offsets,
            self._convert_detections(clean_detections, frame, self._min_score),
            self._convert_detections(self._detect(result.frames), frame, self._min_score),
        )

    def _detect(self, frames: FrameBatch) -> Detections:
        return self._predictor.predict(PerturbedFrames.from_clean(frames)).detections

    def _convert_detections(
        self, detections: Detections, frame: SingleFrameInput, min_score: float
    ) -> Found:
        region, class_names = frame.frames.valid_region[0], self._model.class_names
        return Found.from_detections(
            detections, region, frame.original_size, class_names, min_score
        )

    def _build_pseudo_labels(self, detections: Detections, frame: SingleFrameInput) -> Annotations:
        boxes, _, labels, _ = self._convert_detections(detections, frame, PSEUDO_LABEL_MIN_SCORE)
        if not len(labels):
            raise UserError(
                f"The model detects no object with a score of {PSEUDO_LABEL_MIN_SCORE} or more, so "
                "there is none to attack. Give boxes= and names=."
            )
        return Annotations(boxes.astype(float), labels, np.zeros(len(labels), bool))

    def _build_annotations(
        self, boxes: ArrayLike | None, names: Sequence[str], size: tuple[int, int]
    ) -> Annotations:
        if boxes is None:
            raise UserError("names is given without boxes; give both, or neither.")
        xyxy, class_names = convert_to_boxes(boxes), self._model.class_names
        if isinstance(names, str) or len(names) != len(xyxy):
            raise UserError(
                f"names is {names!r}; expected a list of {len(xyxy)} class names, one for each box."
            )
        labels = match_classes(list(map(str, names)), class_names)
        for index, name in enumerate(names):
            if index not in labels:
                raise UserError(f"names has {name!r}; expected any of {', '.join(class_names)}.")
        check_pixel_boxes("boxes", xyxy, size)
        return Annotations.from_rows(
            "boxes", ((box, labels[index], False) for index, box in enumerate(xyxy))
        )

    def _check_has_car(self, annotations: Annotations) -> None:
        is_car_only = {constraint.on_cars for constraint in self._config.constraints} == {True}
        if is_car_only and find_car_label(self._model.class_names) not in annotations.labels:
            raise UserError(
                f"{self._config.name} changes only cars, and no object is a car. Give a car in "
                "boxes= and names=."
            )


def _parse_attack(text: str, model: FusionDetector) -> SensorAttackConfig:
    """Return the attack on the sensors that `model` reads."""
    if not isinstance(text, str):
        raise UserError(f"attack is {text!r}; expected a string, such as 'image:2+lidar:0.3'.")
    needs_3d_labels = ALL_MODEL_TYPES[model.model_type].reads_geometry
    config = parse_sensor_attack(text, SCORE_OBJECTIVES[0] if needs_3d_labels else "box")
    if config.fault or config.source:
        raise UserError(f"SensorAttack takes no sensor fault or @MODEL, received '{text}'.")
    if needs_3d_labels and config.objective not in SCORE_OBJECTIVES:
        raise UserError(
            f"objective={config.objective} of {model.model_type} needs 3D labels, which "
            "SensorAttack does not take. Use objective=hide or objective=invent, or run "
            "fusion_tf.evaluate on labeled data."
        )
    applied = config.restrict_to_sensors(model.sensors)
    checked = applied if applied.constraints else config
    check_attack_source(checked, model.model_type, model.class_names)
    check_attack_gradients(applied, model)
    return applied
