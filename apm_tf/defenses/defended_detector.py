"""A defense in front of a detector, which together are a `Detector`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from advdet.certification.certificate import CertifiableDetector
from advdet.data.batching import ImageBatch
from advdet.detectors.base import Detector, bind_padding_mask, build_local_forward
from advdet.detectors.postprocessing import detect_objects
from advdet.nn.windows import Window, WindowedTensor
from advdet.structures.boxes import Detections, RawPredictions
from apm_tf.defenses.base import Defense, ThreatAwareDefense

# From a window's pixels and a `GradientMode` to the predictions and the mask's logits.
type DefendedForwardFn = Callable[
    [tf.Tensor, int | tf.Tensor], tuple[RawPredictions, tf.Tensor | None]
]


class DefensePrediction(NamedTuple):
    detections: Detections
    input_images: tf.Tensor  # [B, H, W, 3] in 0..1
    defense_mask: tf.Tensor | None  # [B, H, W, 1], where 1 keeps a pixel; None without a defense
    defended_images: tf.Tensor  # what the detector was given

    def get_input_image(self, row: int) -> np.ndarray:
        return np.asarray(self.input_images[row])

    def get_panels(self, row: int) -> tuple[Sequence[np.ndarray], int]:
        """Return the input, any mask, and the defended image, as in the paper's Figure 3."""
        panels = [np.asarray(batch[row]) for batch in self[1:] if batch is not None]
        return panels, len(panels) - 1


@dataclass(frozen=True, eq=False)
class DefendedDetector:
    """With `bypass_defense`, `build_local_forward` gives the defense's logits, but the
    predictions of the undefended detector.
    """

    defense: Defense | None
    detector: Detector
    bypass_defense: bool = False

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.detector.class_names

    @property
    def image_size(self) -> tuple[int, int]:
        return self.detector.image_size

    @property
    def is_certifiable(self) -> bool:
        return isinstance(self.detector, CertifiableDetector)

    @property
    def base_detector(self) -> Detector:
        """The detector, without any views around it."""
        detector = self.detector
        return detector.base if isinstance(detector, CertifiableDetector) else detector

    def bind_threat(self, batch: ImageBatch) -> DefendedDetector:
        """Give the batch's patch sizes to a defense that requires them."""
        if isinstance(self.defense, ThreatAwareDefense):
            return replace(self, defense=self.defense.bind_threat(batch))
        return self

    def predict_raw(self, images: tf.Tensor, classes: tf.Tensor) -> RawPredictions:
        defended_images = self.defense(images).images if self.defense else images
        return bind_padding_mask(self.detector, images).predict_raw(defended_images, classes)

    def build_local_forward(
        self, windowed_input: WindowedTensor, classes: tf.Tensor
    ) -> tuple[Window | None, DefendedForwardFn]:
        """Return the window of the mask's logits, and the model as a function of a window."""
        if self.defense is None:
            predict = build_local_forward(self.detector, windowed_input, classes)
            return windowed_input.window, lambda pixels, _: (predict(pixels), None)
        defended_input, defend = self.defense.build_local_forward(windowed_input)
        predict = build_local_forward(
            bind_padding_mask(self.detector, windowed_input.base),
            windowed_input if self.bypass_defense else defended_input,
            classes,
        )

        def run_forward(
            pixels: tf.Tensor, gradient_mode: int | tf.Tensor
        ) -> tuple[RawPredictions, tf.Tensor]:
            defended_pixels, logits = defend(pixels, gradient_mode)
            return predict(pixels if self.bypass_defense else defended_pixels), logits

        return defended_input.window, run_forward

    def predict(self, images: tf.Tensor, classes: tuple[int, ...]) -> DefensePrediction:
        """Defend images [B, H, W, 3] in 0..1, and detect the objects of `classes`."""
        defended_images, mask = self.defense(images)[:2] if self.defense else (images, None)
        detector = bind_padding_mask(self.detector, images)
        detections = detect_objects(detector, defended_images, classes)
        return DefensePrediction(detections, images, mask, defended_images)
