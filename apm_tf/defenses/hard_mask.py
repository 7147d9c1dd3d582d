"""A defense with a binary mask, whose masked pixels are inpainted."""

from dataclasses import dataclass

import tensorflow as tf

from advdet.nn.graph_model import GraphModel
from advdet.nn.local_inference import LocalInferenceModel
from advdet.nn.ops import tile_to_rgb, upsample_nearest
from advdet.nn.windows import WindowedTensor, WindowScatter
from apm_tf.defenses.base import DefenseOutput, LocalDefenseFn
from apm_tf.defenses.inpainting import CELL_SIZE, Inpainter
from apm_tf.defenses.mask_gradient import apply_mask

CLOSING_RADIUS = 2  # in cells; gaps up to twice as wide between masked regions are masked too


@dataclass(frozen=True, eq=False)
class HardMaskDefense:
    """A `Defense` that replaces the pixels with negative logits, and keeps the others exactly.

    Attributes:
        network: Maps images to logits [B, H, W, 1] that are constant in each cell.
        inpainter: Computes the replacement pixels. If None, they are black.
    """

    network: GraphModel
    inpainter: Inpainter | None

    def compute_mask(self, logits: tf.Tensor) -> tf.Tensor:
        """Threshold logits [B, H, W, 1] per cell, and apply a morphological closing.

        Returns:
            The mask [B, H, W, 1]: 1 keeps a pixel, 0 removes it.
        """
        removed_cells = tf.cast(logits[:, ::CELL_SIZE, ::CELL_SIZE] < 0, tf.float32)
        kept_cells = _dilate_cells(1 - _dilate_cells(removed_cells))
        mask = upsample_nearest(kept_cells, CELL_SIZE)
        mask.set_shape(logits.shape)  # LiteRT has no `tf.ensure_shape` for dynamic sizes
        return mask

    def __call__(self, images: tf.Tensor) -> DefenseOutput:
        (logits,) = self.network(images)
        mask = self.compute_mask(logits)
        defended = tf.where(tile_to_rgb(mask > 0), images, self._inpaint_images(images, mask))
        return DefenseOutput(defended, mask, logits)

    def build_local_forward(
        self, windowed_input: WindowedTensor
    ) -> tuple[WindowedTensor, LocalDefenseFn]:
        """Compute only the logits locally, since inpainting can change every masked pixel."""
        local_model = LocalInferenceModel(self.network, windowed_input)
        scatter_pixels = WindowScatter(windowed_input, None)
        scatter_logits = WindowScatter(local_model.windowed_outputs[0], None)

        def defend_window(
            window_pixels: tf.Tensor, gradient_mode: int | tf.Tensor
        ) -> tuple[tf.Tensor, tf.Tensor]:
            images = scatter_pixels(window_pixels)
            logits = scatter_logits(local_model(window_pixels)[0])
            mask = self.compute_mask(tf.stop_gradient(logits))
            inpainted = self._inpaint_images(images, mask)
            return apply_mask(images, inpainted, mask, logits, gradient_mode), logits

        return WindowedTensor(windowed_input.base), defend_window

    def _inpaint_images(self, images: tf.Tensor, mask: tf.Tensor) -> tf.Tensor | float:
        return self.inpainter(images, mask) if self.inpainter else 0.0


def _dilate_cells(cells: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool2d(cells, 2 * CLOSING_RADIUS + 1, 1, "SAME")
