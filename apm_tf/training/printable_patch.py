"""The printable universal patch (Thys et al., 2019; section 4.5 of the APM paper)."""

from itertools import product
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from advdet.attacks.losses import compute_disappearance_loss
from advdet.data.batching import ImageBatch
from advdet.data.image_io import read_image
from advdet.detectors.base import Detector
from advdet.evaluation.visualization import convert_to_pillow_image
from advdet.training.phase import LossTerms, TrainingPhase
from advdet.utils.file_io import write_atomically
from apm_tf.attacks.eot import (
    TEXTURE_SIZE,
    EotParameters,
    render_printed_patch,
    resize_bilinear,
    sample_eot_parameters,
)
from apm_tf.attacks.losses import compute_total_variation
from apm_tf.threat_model import ThreatModel

# Of the non-printability score: ten times that of Thys et al., as a log-score has ten times the
# range of a score.
NPS_WEIGHT = 0.1
TV_WEIGHT = 2.5
MIN_TV_LOSS = 0.1  # a smoother patch gains nothing
PALETTE_SIZE = 64
CENTIMETERS_PER_INCH = 2.54
# An estimate, not a measurement: ink reproduces neither black, white nor saturated colors.
DEFAULT_PALETTE = np.array(list(product(np.linspace(0.1, 0.9, 4), repeat=3)), np.float32)


def read_palette(path: Path) -> np.ndarray:
    """Return the dominant colors [K, 3] in 0..1 of an image, such as a scanned color chart.

    Raises:
        UserError: `path` is not a readable image.
    """
    histogram = read_image(path).quantize(PALETTE_SIZE).convert("RGB").getcolors() or []
    return np.array([color for _, color in histogram], np.float32) / 255


class PrintablePatch:
    """A trainable grid of colors within a palette's range, interpolated to a texture.

    Args:
        grid_size: The number of cells along the side of a square patch of equal area.
        aspect: Height over width.
        palette: The printable colors [K, 3] in 0..1.
    """

    def __init__(self, grid_size: int, aspect: float, palette: np.ndarray) -> None:
        self.palette = palette
        grid_shape, self._texture_shape = (
            (max(round(size * aspect**0.5), 1), max(round(size * aspect**-0.5), 1))
            for size in (grid_size, TEXTURE_SIZE)
        )
        self.logits = keras.Variable(np.zeros((*grid_shape, 3), np.float32), name="logits")

    def compute_colors(self) -> tf.Tensor:
        """Return the grid's colors [rows, columns, 3] in 0..1."""
        return self.palette.min(0) + np.ptp(self.palette, 0) * tf.sigmoid(self.logits)

    def render_texture(self) -> tf.Tensor:
        """Return the interpolated patch [H, W, 3] in 0..1."""
        return resize_bilinear(self.compute_colors(), self._texture_shape)

    def render_image(self) -> Image.Image:
        """Return the texture as an 8-bit RGB image."""
        return convert_to_pillow_image(self.render_texture().numpy())

    def save(self, png_path: Path, pdf_path: Path, width_centimeters: float) -> None:
        """Write the patch for printing at `width_centimeters`: lossless, and without a margin."""
        from matplotlib.figure import Figure  # slow to import

        image, width_inches = self.render_image(), width_centimeters / CENTIMETERS_PER_INCH
        with write_atomically(png_path) as temporary_path:
            image.save(temporary_path, dpi=(image.width / width_inches,) * 2)
        figure = Figure((width_inches, width_inches * image.height / image.width))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(image, interpolation="none", aspect="auto")
        axes.set_axis_off()
        with write_atomically(pdf_path) as temporary_path:
            figure.savefig(temporary_path)


def build_printable_patch_phase(
    patch: PrintablePatch,
    detector: Detector,
    threat: ThreatModel,
    steps: int,
    learning_rate: float,
) -> TrainingPhase:
    """Build the phase that trains `patch` to hide objects under random print and view conditions.

    Args:
        patch: The patch to train.
        detector: The differentiable victim. Its weights are not updated.
        threat: Where the patch is placed.
        steps: The number of updates.
        learning_rate: The peak learning rate.
    """

    def sample_conditions(batch: ImageBatch) -> tuple[ImageBatch, EotParameters]:
        return batch, sample_eot_parameters(batch, threat.compute_patch_boxes(batch))

    def compute_loss_terms(inputs: tuple[ImageBatch, EotParameters]) -> LossTerms:
        (images, ground_truth, *_), eot_parameters = inputs
        texture = patch.render_texture()
        patched_images = render_printed_patch(texture, images, eot_parameters)
        predictions = detector.predict_raw(patched_images, ground_truth.labels)
        object_count = tf.maximum(tf.math.count_nonzero(ground_truth.valid, 1, dtype=tf.float32), 1)
        differences = patch.compute_colors()[:, :, None] - patch.palette
        squared_distances = tf.reduce_sum(tf.square(differences), -1)
        nps = tf.reduce_mean(tf.sqrt(tf.reduce_min(squared_distances, -1) + 1e-6)) / 3
        total_variation = compute_total_variation(texture[None], tf.ones_like(texture[None]))
        mean_variation = total_variation / np.prod(texture.shape)
        ones = tf.ones_like(object_count)
        return {
            "visibility": compute_disappearance_loss(predictions, ground_truth) / object_count,
            "unprintable": ones * NPS_WEIGHT * nps,
            "roughness": ones * tf.maximum(TV_WEIGHT * mean_variation, MIN_TV_LOSS),
        }

    return TrainingPhase(
        "patch",
        steps=steps,
        variables=[patch.logits],
        loss_fn=compute_loss_terms,
        learning_rate=learning_rate,
        prepare_inputs=sample_conditions,
    )
