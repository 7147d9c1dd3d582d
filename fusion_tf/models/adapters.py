"""Adapters for a custom camera-LiDAR model: a TensorFlow or a PyTorch function."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
import tensorflow as tf

from advdet.adapters import detector_outputs
from advdet.adapters.loading import call_adapter_function, compute_function_fingerprint
from advdet.attacks.losses import compute_detection_loss, compute_localization_loss
from advdet.data.datasets.simulated import read_driving
from advdet.data.entry import Modality
from advdet.detectors.base import check_image_size, tile_class_indices
from advdet.detectors.postprocessing import apply_nms
from advdet.errors import UserError
from advdet.structures.boxes import Detections, GroundTruth, RawPredictions
from fusion_tf.data.depth_maps import COLORMAP_MAX_DEPTH, render_batch_maps, unpack_calibrations
from fusion_tf.data.frames import FrameBatch, build_frame_load_fn
from fusion_tf.model_types import ADAPTER_MODEL_TYPE, OBJECTIVES
from fusion_tf.models.base import FusionDetector, LossOutputs

SUBJECT = "The model"  # of error messages
SENSOR_ARGUMENTS = {"image": "images", "lidar": "points"}  # the leading fields of `AdapterInputs`


class AdapterInputs(NamedTuple):
    """The arguments of a user's function."""

    images: Any  # [B, H, W, 3] in [0, 1]
    points: Any  # [B, N, 3] meters; 0 where `point_mask` is False
    point_mask: Any  # [B, N] bool
    projections: Any  # [B, 3, 4] from (x, y, z, 1) to homogeneous pixel coordinates

    @staticmethod
    def from_scans(images: tf.Tensor, scans: LidarScans) -> AdapterInputs:
        clouds, offsets = scans.frames.point_clouds, scans.point_offsets
        points = clouds.points if offsets is None else clouds.points + offsets
        calibration = unpack_calibrations(clouds.calibrations)
        right, down, w = (tf.concat(row, 1) for row in calibration.matrix[:3])
        (fx, fy), (cx, cy) = calibration.focal_length, calibration.principal_point
        return AdapterInputs(
            tf.convert_to_tensor(images),
            tf.where(clouds.valid[..., None], points, 0.0),
            tf.convert_to_tensor(clouds.valid),
            tf.stack([fx * right + cx * w, fy * down + cy * w, w], 1),
        )


class LidarScans(NamedTuple):
    """What stands for rendered maps, since a user's function reads the points themselves."""

    frames: FrameBatch
    point_offsets: tf.Tensor | None  # [B, N, 3] meters


@lru_cache(2)
def get_probe_inputs(image_size: tuple[int, int]) -> AdapterInputs:
    """Return the arrays of two simulated frames, to validate a function on."""
    frames, _ = build_frame_load_fn(read_driving("val"), image_size, 0, Modality.POINT_CLOUD)(
        [0, 1]
    )
    inputs = AdapterInputs.from_scans(frames.camera.images, LidarScans(frames, None))
    return AdapterInputs(*map(np.asarray, inputs))


class FusionAdapter(FusionDetector):
    """The base class of the models that call a user's function.

    Attributes:
        differentiable_sensors: Those that an output has a gradient for. `validate_outputs` sets it.
        gradient_blockers: The usual causes of a missing gradient, for error messages.
    """

    allow_xla: ClassVar[bool] = False  # XLA may lack the operations of a user's function
    gradient_blockers: ClassVar[str]

    def __init__(
        self,
        function: Callable[..., Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int],
        size_multiple: int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(ADAPTER_MODEL_TYPE)
        _check_parameters(function)
        self.function, self.name = function, name
        self.differentiable_sensors: tuple[str, ...] = ()
        self._class_names = detector_outputs.parse_class_names(class_names)
        self._image_size = detector_outputs.parse_image_size(image_size)
        self._size_multiple = size_multiple

    @abstractmethod
    def _call_function(self, inputs: AdapterInputs) -> list[tf.Tensor]:
        """Return the function's boxes and scores, unchecked."""

    @abstractmethod
    def _has_gradient(self, inputs: AdapterInputs, argument_index: int) -> bool:
        """Return whether the boxes or the scores have a gradient for one of the arrays `inputs`."""

    @property
    def sensors(self) -> tuple[str, ...]:
        return tuple(SENSOR_ARGUMENTS)

    @property
    def objectives(self) -> tuple[str, ...]:
        return OBJECTIVES

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._class_names

    @property
    def image_size(self) -> tuple[int, int]:
        return self._image_size

    @property
    def size_multiple(self) -> int:
        return self._size_multiple or 1

    def validate_outputs(self) -> None:
        """Call the function on probe frames, and raise `UserError` if its outputs are invalid."""
        inputs = get_probe_inputs(self.image_size)
        outputs = self._compute_outputs(*map(tf.constant, inputs))
        detector_outputs.check_output_values(SUBJECT, *map(np.asarray, outputs))
        self.differentiable_sensors = tuple(
            sensor for index, sensor in enumerate(self.sensors) if self._has_gradient(inputs, index)
        )

    def resize_input(self, image_size: tuple[int, int]) -> Self:
        if image_size == self.image_size:
            return self
        if not self._size_multiple:
            requested, own = (
                f"{width}x{height}" for height, width in (image_size, self.image_size)
            )
            raise UserError(
                f"--image_size={requested} differs from the adapter's {own}; drop the flag, or "
                "set size_multiple in the adapter."
            )
        check_image_size(image_size, self.size_multiple)
        adapter = copy(self)
        adapter._image_size = image_size
        adapter.validate_outputs()
        return adapter

    def render_lidar(
        self,
        frames: FrameBatch,
        point_offsets: tf.Tensor | None = None,
        edge_weight: float | tf.Tensor | None = None,
    ) -> LidarScans:
        return LidarScans(frames, point_offsets)

    def build_inputs(self, images: tf.Tensor, maps: LidarScans) -> AdapterInputs:
        return AdapterInputs.from_scans(images, maps)

    def visualize_maps(self, maps: LidarScans) -> list[tf.Tensor]:
        frames, offsets = maps
        dense = render_batch_maps(
            frames.point_clouds, frames.valid_region, self.image_size, offsets
        )
        return [dense.depth / COLORMAP_MAX_DEPTH]

    def predict_raw(self, inputs: AdapterInputs, classes: tf.Tensor) -> RawPredictions:
        return detector_outputs.select_class_scores(*self._compute_outputs(*inputs), classes)

    def compute_losses(
        self,
        inputs: AdapterInputs,
        ground_truth: GroundTruth,
        training: bool = False,
        batch_statistics: bool = False,
    ) -> LossOutputs:
        """Compute the losses from the predictions, since the model's own are unknown."""
        predictions = self.predict_raw(inputs, ground_truth.labels)
        loss_terms = {
            "box": compute_localization_loss(predictions, ground_truth),
            "score": compute_detection_loss(predictions, ground_truth),
        }
        return LossOutputs(predictions, loss_terms)

    def detect(
        self, inputs: AdapterInputs, classes: tuple[int, ...]
    ) -> tuple[Detections, dict[str, Any]]:
        outputs = self._compute_outputs(*inputs)
        # NMS drops NaN, so a function that fails on a frame without points would seem to miss.
        tf.numpy_function(partial(detector_outputs.check_finite_outputs, SUBJECT), outputs, [])
        class_indices = tile_class_indices(classes, inputs.images)
        return apply_nms(detector_outputs.select_class_scores(*outputs, class_indices), classes), {}

    def _compute_outputs(self, *arguments: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs, batch_size = self._call_function(AdapterInputs(*arguments)), arguments[0].shape[0]
        return detector_outputs.convert_outputs(SUBJECT, outputs, batch_size, len(self.class_names))

    @property
    def network(self) -> NoReturn:
        _reject_weight_access()

    def copy(self, class_names: tuple[str, ...], seed: int) -> NoReturn:
        _reject_weight_access()

    def _write_archive(self, path: Path, **metadata: Any) -> NoReturn:
        _reject_weight_access()


def _reject_weight_access() -> NoReturn:
    raise UserError("An adapter cannot be trained or saved; use your model's own code for that.")


def _check_parameters(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*AdapterInputs._fields)
    except TypeError as error:
        raise UserError(
            f"function must take {', '.join(AdapterInputs._fields)}; {error}."
        ) from None
    except ValueError:  # a compiled function has no signature
        pass


class TensorFlowFusionModel(FusionAdapter):
    """A camera-LiDAR model as a TensorFlow function. Its weights are never changed.

    Args:
        function: Takes the four fields of `AdapterInputs`, and returns the predictions before NMS:
            boxes [B, M, 4] as left, top, right and bottom in pixels, and scores [B, M, K] in
            [0, 1].
        class_names: The K class names, in the order of the scores.
        image_size: The input's side length, or (H, W). Images are letterboxed to it.
        size_multiple: Set it if `function` accepts any H and W that are multiples of it.
        name: Identifies the model in the results of `evaluate`.

    Raises:
        UserError: `function`, `class_names` or `image_size` is invalid.
    """

    gradient_blockers = "a cast to integers, rounding, NumPy or NMS"

    def _call_function(self, inputs: AdapterInputs) -> list[tf.Tensor]:
        return call_adapter_function(
            SUBJECT, lambda x: self.function(*x), inputs, detector_outputs.OUTPUT_NAMES
        )

    def _has_gradient(self, inputs: AdapterInputs, argument_index: int) -> bool:
        tensors = list(map(tf.constant, inputs))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensors[argument_index])
            outputs = self._compute_outputs(*tensors)
        return tape.gradient(outputs, tensors[argument_index]) is not None

    def compute_fingerprint(self) -> str:
        spec = tf.TensorSpec
        further_specs = spec([None, None, 3]), spec([None, None], tf.bool), spec([None, 3, 4])
        return compute_function_fingerprint(self._compute_outputs, self.image_size, *further_specs)


class TorchFusionModel(FusionAdapter):
    """A camera-LiDAR model as a PyTorch module or function. Its weights are never changed.

    The arguments are those of `TensorFlowFusionModel`, except that `function` receives images as
    [B, 3, H, W]. Its modules must be in evaluation mode, and it is never called concurrently.

    Args:
        device: Where `function` receives its arguments, such as "cuda:0". Defaults to the device
            of its parameters if it is a module, and otherwise to the CPU.
    """

    gradient_blockers = "torch.no_grad, detach, a cast to integers, NumPy or NMS"

    def __init__(
        self,
        function: Callable[..., Any],
        class_names: Sequence[str],
        image_size: int | tuple[int, int],
        size_multiple: int | None = None,
        *,
        name: str | None = None,
        device: Any = None,
    ) -> None:
        from advdet.nn import torch_bridge  # PyTorch is optional

        def predict_boxes(*arguments: Any) -> list[Any]:
            names, convert_fn = detector_outputs.OUTPUT_NAMES, torch_bridge.convert_to_torch
            return call_adapter_function(
                SUBJECT, lambda x: function(*x), arguments, names, convert_fn
            )

        super().__init__(function, class_names, image_size, size_multiple, name=name)
        device = torch_bridge.select_device(function, device)
        self._bridge = torch_bridge.TorchBridge(SUBJECT, predict_boxes, device, len(self.sensors))

    def _call_function(self, inputs: AdapterInputs) -> list[tf.Tensor]:
        shapes = [[inputs.images.shape[0], None, size] for size in (4, len(self.class_names))]
        return self._bridge(inputs.images, shapes, *inputs[1:])

    def _has_gradient(self, inputs: AdapterInputs, argument_index: int) -> bool:
        return any(
            self._bridge.has_gradient(*inputs, output_index=index, argument_index=argument_index)
            for index in (1, 0)
        )

    def compute_fingerprint(self) -> str:
        return self._bridge.compute_fingerprint(*get_probe_inputs(self.image_size))
