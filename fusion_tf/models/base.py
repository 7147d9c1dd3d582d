"""The interface through which attacks, training and evaluation use a camera or LiDAR model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import keras
import tensorflow as tf

from advdet.structures.boxes import Detections, GroundTruth, RawPredictions
from fusion_tf.data.frames import FrameBatch
from fusion_tf.model_types import MODEL_TYPES


class LossOutputs(NamedTuple):
    """The results of one forward pass with ground truth."""

    predictions: RawPredictions  # with scores for the ground-truth boxes' classes
    loss_terms: dict[str, tf.Tensor]  # terms of the detection loss, each [B]; includes "box"


@dataclass(frozen=True, eq=False)
class FusionDetector(ABC):
    """A detector with its LiDAR renderer.

    A forward pass is `render_lidar`, then `build_inputs`, then `predict_raw`, `compute_losses` or
    `detect`. The types of the maps and the inputs depend on the subclass.

    Attributes:
        model_type: A key of `MODEL_TYPES`.
        adversary: The adversary of the latest training, or "none".
        adversary_epsilons: That adversary's epsilon for each sensor that it perturbed.
        frozen_statistics: Whether training kept the batch normalization statistics fixed.
        allow_xla: Whether XLA can compile everything after `render_lidar`.
    """

    model_type: str
    _: KW_ONLY
    adversary: str = "none"
    adversary_epsilons: tuple[float, ...] = ()
    frozen_statistics: bool = False
    allow_xla: ClassVar[bool] = True

    @property
    def sensors(self) -> tuple[str, ...]:
        """The model's inputs, of "image" and "lidar"."""
        return MODEL_TYPES[self.model_type].sensors

    @property
    def objectives(self) -> tuple[str, ...]:
        """What an attack on this model can optimize."""
        return MODEL_TYPES[self.model_type].objectives

    @property
    @abstractmethod
    def class_names(self) -> tuple[str, ...]:
        """The name of each class index."""

    @property
    @abstractmethod
    def image_size(self) -> tuple[int, int]:
        """The input's (height, width) in pixels."""

    @property
    @abstractmethod
    def size_multiple(self) -> int:
        """The number of which the input's height and width must be multiples."""

    @property
    @abstractmethod
    def network(self) -> keras.Model:
        """The Keras model that owns all variables."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a hash of the weights."""

    @abstractmethod
    def resize_input(self, image_size: tuple[int, int]) -> Self:
        """Return a model with the same variables and the input size (height, width).

        Raises:
            UserError: A side is not a multiple of `size_multiple`.
        """

    @abstractmethod
    def copy(self, class_names: tuple[str, ...], seed: int) -> Self:
        """Return a model with new variables. Only the weights of new classes are random."""

    @abstractmethod
    def render_lidar(
        self,
        frames: FrameBatch,
        point_offsets: tf.Tensor | None = None,
        edge_weight: float | tf.Tensor | None = None,
    ) -> Any:
        """Render the point clouds to the maps that this model reads.

        Args:
            frames: A batch at `image_size`.
            point_offsets: [B, N, 3] in meters. The maps are differentiable in it.
            edge_weight: Weights an estimate of the terms that the exact gradient omits. It does
                not change the maps' values.
        """

    @abstractmethod
    def build_inputs(self, images: tf.Tensor, maps: Any) -> Any:
        """Combine `images` [B, H, W, 3] in [0, 1] with the result of `render_lidar`."""

    @abstractmethod
    def visualize_maps(self, maps: Any) -> list[tf.Tensor]:
        """Return single-channel images [B, h, w] for figures, with most values in [0, 1]."""

    @abstractmethod
    def predict_raw(self, inputs: Any, classes: tf.Tensor) -> RawPredictions:
        """Return the boxes before NMS, with log scores for the class indices `classes` [B, K]."""

    @abstractmethod
    def compute_losses(
        self,
        inputs: Any,
        ground_truth: GroundTruth,
        training: bool = False,
        batch_statistics: bool = False,
    ) -> LossOutputs:
        """Compute the detection loss of each frame.

        Args:
            inputs: The result of `build_inputs`.
            ground_truth: 2D boxes in pixels of the input.
            training: Enables dropout and other behavior that is specific to training.
            batch_statistics: Normalize with the batch's statistics instead of the stored ones.
        """

    def build_merge_loss_fns(
        self, predictions: RawPredictions, ground_truth: GroundTruth
    ) -> dict[str, Callable[[], tf.Tensor]]:
        """Return a function for the attacker's loss [B], for each objective that others lack.

        `predictions` are those of `compute_losses`.
        """
        return {}

    @abstractmethod
    def detect(self, inputs: Any, classes: tuple[int, ...]) -> tuple[Detections, dict[str, Any]]:
        """Return the detections of `classes` after NMS, and extra fields for the prediction log."""

    @abstractmethod
    def _write_archive(self, path: Path, **metadata: Any) -> None:
        """Write the weights, the architecture and `metadata` to `path`."""

    def save(self, path: Path) -> None:
        """Write the model to the .npz file `path`, which `read_model_file` reads."""
        self._write_archive(
            path,
            model=self.model_type,
            adversary=self.adversary,
            budgets=self.adversary_epsilons,
            frozen_statistics=self.frozen_statistics,
        )
