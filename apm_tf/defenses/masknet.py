"""MaskNet (Chiang, Chan and Wu, 2021): the detector receives x * g(x), with g in 0..1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from advdet.errors import UserError
from advdet.nn.graph import LayerGraph
from advdet.nn.graph_model import GraphModel, compute_folded_feature_maps, gather_outputs
from advdet.nn.local_inference import LocalInferenceModel
from advdet.nn.windows import WindowedTensor, WindowScatter
from apm_tf.defenses.base import DefenseOutput, LocalDefenseFn
from apm_tf.defenses.mask_gradient import apply_mask
from apm_tf.defenses.unet import build_masknet_graph, initialize_mask_network


@dataclass(frozen=True, eq=False)
class SoftMaskDefense:
    """A `Defense` that multiplies each image by the sigmoid of the logits of `network`."""

    network: GraphModel

    def compute_mask(self, logits: tf.Tensor) -> tf.Tensor:
        """Convert logits [B, H, W, 1] to a mask in 0..1, where 1 keeps a pixel."""
        return tf.sigmoid(logits)

    def __call__(self, images: tf.Tensor) -> DefenseOutput:
        (logits,) = self.network(images)
        mask = self.compute_mask(logits)
        return DefenseOutput(images * mask, mask, logits)

    def build_local_forward(
        self, windowed_input: WindowedTensor
    ) -> tuple[WindowedTensor, LocalDefenseFn]:
        """Return the defense restricted to the window that the input window affects."""
        local_model = LocalInferenceModel(self.network, windowed_input)
        (windowed_logits,) = local_model.windowed_outputs
        scatter_window = WindowScatter(windowed_input, windowed_logits.window)

        def defend_window(
            window_pixels: tf.Tensor, gradient_mode: int | tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            (logits,) = local_model(window_pixels)
            mask = self.compute_mask(logits)
            pixels = scatter_window(window_pixels)
            return apply_mask(pixels, 0.0, mask, logits, gradient_mode), logits

        defended_base = windowed_input.base * self.compute_mask(windowed_logits.base)
        return WindowedTensor(defended_base, windowed_logits.window), defend_window


@keras.saving.register_keras_serializable(package="advdet")
class MaskNet(keras.Model):
    """The paper's mask generator g, as a Keras model. The defended images are `x * masknet(x)`.

    It maps RGB images [B, H, W, 3] in 0..1 to masks [B, H, W, 1] in 0..1, where 1 keeps a pixel.
    H and W must be multiples of 32. Weights and masks are float32 under any global dtype policy.

    Args:
        width: The base filter count; each layer has 2 to 8 times as many filters.
        seed: Determines the initial weights, which equal those of `train --method=paper`.
        network: Replaces the network that `width` and `seed` describe; see `from_network`.
        name: The name of the Keras model.
        trainable: Whether the weights are trainable.

    Raises:
        UserError: `width` is less than 1.
    """

    def __init__(
        self,
        width: int = 8,
        seed: int = 0,
        *,
        network: GraphModel | None = None,
        name: str | None = None,
        trainable: bool = True,
    ) -> None:
        if width < 1:
            raise UserError(f"MaskNet's width must be at least 1, received {width}.")
        super().__init__(name=name, dtype="float32", autocast=False)
        self.seed = seed
        self.network = network or initialize_mask_network(build_masknet_graph(width), seed)
        self.trainable = self.network.trainable = trainable
        self.built = True

    @classmethod
    def from_network(cls, network: GraphModel) -> Self:
        """Wrap a soft-mask network, sharing its weights and making them trainable."""
        return cls(network=network)

    def to_defense(self) -> SoftMaskDefense:
        """Return the defense that applies this mask with the same weight variables.

        It follows later weight updates, unless this model is not `trainable`.
        """
        # Freezing again discards folded weights that were cached before an update.
        return SoftMaskDefense(self.network if self.trainable else self.network.freeze())

    def call(self, images: tf.Tensor) -> tf.Tensor:
        """Compute the masks [B, H, W, 1] of `images` [B, H, W, 3].

        Raises:
            UserError: `images` has another shape, or an integer dtype.
        """
        self._check_shape(images.shape)
        if not images.dtype.is_floating:
            raise UserError(
                f"MaskNet expects floating-point images in 0..1, received {images.dtype.name}; "
                "divide them by 255."
            )
        graph = self.network.graph
        if None in tuple(images.shape[1:3]):
            sides = tf.shape(images)[1:3]
            message = f"MaskNet expects image sides that are multiples of {graph.size_multiple}:"
            is_valid = tf.reduce_all(sides % graph.size_multiple == 0)
            with tf.control_dependencies([tf.Assert(is_valid, [message, sides])]):
                images = tf.identity(images)
        # A frozen `GraphModel` caches its folded weights, so it would ignore `load_weights`.
        weights = {index: self.network.get_block(index).fold() for index in graph.convs}
        feature_maps = compute_folded_feature_maps(graph, images, weights)
        (logits,) = gather_outputs(feature_maps, graph.outputs)
        return tf.sigmoid(logits)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        """Return [B, H, W, 1] for [B, H, W, 3]."""
        self._check_shape(input_shape)
        return *input_shape[:3], 1

    def get_config(self) -> dict[str, Any]:
        """Return the architecture and the seed, without the weights."""
        graph = self.network.graph.to_json()
        return {"name": self.name, "trainable": self.trainable, "seed": self.seed, "graph": graph}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Create a model with initial weights from the result of `get_config`."""
        options = dict(config)
        graph = LayerGraph.from_json(options.pop("graph"))
        return cls(network=initialize_mask_network(graph, options["seed"]), **options)

    def _check_shape(self, shape: Sequence[int | None]) -> None:
        multiple = self.network.graph.size_multiple
        if len(shape) != 4 or shape[-1] != 3:
            raise UserError(f"MaskNet expects images [B, H, W, 3], received shape {list(shape)}.")
        if any(side and side % multiple for side in shape[1:3]):
            raise UserError(
                f"MaskNet expects a height and a width that are multiples of {multiple}, received "
                f"{shape[1]} x {shape[2]}; resize or pad the images."
            )
