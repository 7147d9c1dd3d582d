"""The protocols of a defense, which preprocesses images for a detector."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

import tensorflow as tf

from advdet.data.batching import ImageBatch
from advdet.nn.windows import WindowedTensor


class GradientMode(IntEnum):
    """The gradient that an attack takes through a mask. The forward pass is the same in all."""

    TRUE = 0
    STRAIGHT = 1  # as if the mask were linear in its logits
    CONSTANT = 2  # as if the mask did not depend on the image
    BYPASS = 3  # as if the defense were the identity (BPDA; Athalye et al., 2018)


class DefenseOutput(NamedTuple):
    """The result of a defense on a batch."""

    images: tf.Tensor  # [B, H, W, 3] in 0..1: the detector's input
    mask: tf.Tensor  # [B, H, W, 1]: 1 keeps a pixel, 0 removes it
    logits: tf.Tensor  # [B, H, W, 1]: positive values keep a pixel


# Maps the pixels in the input window and a `GradientMode` to the defended pixels and the mask
# logits, both in the output window.
type LocalDefenseFn = Callable[[tf.Tensor, int | tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


class Defense(Protocol):
    """Maps images to the images that the detector receives."""

    def __call__(self, images: tf.Tensor) -> DefenseOutput:
        """Defend RGB images [B, H, W, 3] in 0..1."""

    def build_local_forward(
        self, windowed_input: WindowedTensor
    ) -> tuple[WindowedTensor, LocalDefenseFn]:
        """Restrict the defense to the region that an attack can affect.

        Args:
            windowed_input: The images, and the window in which their pixels can change.

        Returns:
            The defended images with the output window, outside which they cannot change, and the
            function that computes the values inside it.
        """


@runtime_checkable
class ThreatAwareDefense(Protocol):
    """A defense that uses knowledge of each image's threat, as SAC does."""

    def bind_threat(self, batch: ImageBatch) -> Defense:
        """Return the defense for the images of `batch`."""
