"""What an attack may change in a batch of frames: the fusion paper's equation 1."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from advdet.attacks.pgd import (
    OptimizationResult,
    StepSizeSchedule,
    expand_per_example,
    minimize_with_pgd,
)
from advdet.data.class_names import match_classes
from advdet.nn.ops import keep_gradient_only
from advdet.structures.boxes import GroundTruth, rasterize_boxes
from advdet.utils.stateless_random import fold_in, sample_uniform
from fusion_tf.attacks.losses import build_attack_loss_fn
from fusion_tf.data.frames import FrameBatch
from fusion_tf.models.base import FusionDetector


class PerturbationBound(NamedTuple):
    """One sensor's bound. As tensors, scalar or [B], one trace serves every epsilon and region."""

    epsilon: float | tf.Tensor  # 8-bit levels or meters
    on_cars: bool | tf.Tensor


class PerturbedInputs(NamedTuple):
    images: tf.Tensor  # [B, H, W, 3] in 0..1, at 8-bit levels
    point_offsets: tf.Tensor | None  # [B, N, 3] meters


def find_car_label(class_names: Sequence[str]) -> int:
    """Return the index of the class `car`, or -1."""
    return match_classes(["car"], class_names).get(0, -1)


def _compute_epsilon_map(
    is_present: tf.Tensor, is_in_car: tf.Tensor, bound: PerturbationBound
) -> tf.Tensor:
    epsilon, on_cars = (expand_per_example(value, is_in_car) for value in bound)
    return tf.cast(is_present & (is_in_car | ~on_cars), tf.float32) * tf.cast(epsilon, tf.float32)


def _compute_pixel_epsilons(
    frames: FrameBatch, cars: GroundTruth, bound: PerturbationBound
) -> tf.Tensor:
    size = frames.camera.images.shape[1:3]
    is_in_car = rasterize_boxes(tf.where(cars.valid[..., None], cars.xyxy, 0.0), size)
    is_valid = rasterize_boxes(frames.valid_region[:, None], size)
    return _compute_epsilon_map(is_valid[..., 0], is_in_car[..., 0], bound)


def _compute_point_epsilons(
    frames: FrameBatch, cars: GroundTruth, bound: PerturbationBound
) -> tf.Tensor:
    x, y = tf.split(frames.point_clouds.pixels, 2, -1)
    left, top, right, bottom = tf.unstack(cars.xyxy[:, None], 4, -1)
    is_inside = (x >= left) & (x < right) & (y >= top) & (y < bottom) & cars.valid[:, None]
    return _compute_epsilon_map(frames.point_clouds.valid, tf.reduce_any(is_inside, -1), bound)


class PerturbationSpace:
    """Maps parameters [B, P] in -1..1, in epsilons, to perturbed frames: pixels, then points."""

    def __init__(
        self, model: FusionDetector, frames: FrameBatch, bounds: Mapping[str, PerturbationBound]
    ) -> None:
        self._model, self._frames = model, frames
        objects, car_label = frames.camera.ground_truth, find_car_label(model.class_names)
        cars = objects._replace(valid=objects.valid & (objects.labels == car_label))
        builders = {"image": _compute_pixel_epsilons, "lidar": _compute_point_epsilons}
        # How far each value may move: 8-bit levels [B, H, W, 3], and meters [B, N, 3].
        self._epsilon_maps = {
            sensor: tf.stack([builders[sensor](frames, cars, bounds[sensor])] * 3, -1)
            for sensor in sorted(bounds)
        }
        self._pixel_levels = tf.round(frames.camera.images * 255)
        # Points that cannot move are rendered once, for all steps.
        self._fixed_maps = None if "lidar" in bounds else model.render_lidar(frames)

    def _flatten(self, tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
        batch_size = tf.shape(self._pixel_levels)[0]
        return tf.concat([tf.reshape(tensors[s], [batch_size, -1]) for s in self._epsilon_maps], 1)

    def broadcast_by_sensor(self, values: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return [1, P], in which each parameter has the scalar value of its sensor."""
        maps = self._epsilon_maps
        return tf.concat([tf.fill([1, tf.size(maps[s][0])], values[s]) for s in maps], 1)

    def __call__(self, parameters: tf.Tensor) -> PerturbedInputs:
        lengths = tf.stack([tf.size(epsilons[0]) for epsilons in self._epsilon_maps.values()])
        parts = zip(self._epsilon_maps.items(), tf.split(parameters, lengths, 1), strict=True)
        offsets = {
            sensor: epsilons * tf.reshape(part, tf.shape(epsilons))
            for (sensor, epsilons), part in parts
        }
        images = self._frames.camera.images
        if "image" in offsets:
            exact = self._pixel_levels + offsets["image"]
            rounded = tf.stop_gradient(tf.clip_by_value(tf.round(exact), 0, 255))
            # The gradient passes the rounding. A separate division keeps the levels exact.
            perturbed = tf.math.divide_no_nan(rounded + keep_gradient_only(exact), 255.0)
            images = tf.ensure_shape(perturbed, images.shape)
        return PerturbedInputs(images, offsets.get("lidar"))

    def build_inputs(
        self, model: FusionDetector, parameters: tf.Tensor, edges: float | tf.Tensor | None = None
    ) -> Any:
        """Return the perturbed inputs of `model`, which need not be the attacked one."""
        images, point_offsets = self(parameters)
        is_rendered = model is self._model and point_offsets is None
        maps = (
            self._fixed_maps
            if is_rendered
            else model.render_lidar(self._frames, point_offsets, edges)
        )
        return model.build_inputs(images, maps)

    def optimize(
        self,
        objective: str | tf.Tensor,
        edges: float | tf.Tensor,
        schedule: StepSizeSchedule,
        keep_best: bool,
    ) -> OptimizationResult:
        """Run PGD from a uniform random start. A frame with nothing to attack is not `stalled`."""
        model, camera = self._model, self._frames.camera
        loss_fn = build_attack_loss_fn(model, camera.ground_truth, objective)
        random_values = {
            sensor: sample_uniform(fold_in(camera.random_keys, sensor), [tf.size(epsilons[0])])
            for sensor, epsilons in self._epsilon_maps.items()
        }
        trainable_mask = self._flatten(self._epsilon_maps) > 0
        result = minimize_with_pgd(
            lambda parameters: loss_fn(self.build_inputs(model, parameters, edges)),
            2 * self._flatten(random_values) - 1,
            lambda parameters: tf.clip_by_value(parameters, -1, 1),
            schedule,
            keep_best,
            trainable_mask,
            allow_xla=False,
        )
        is_attackable = tf.reduce_any(trainable_mask, 1) & tf.reduce_any(
            camera.ground_truth.valid, 1
        )
        return result._replace(stalled=result.stalled & is_attackable)
