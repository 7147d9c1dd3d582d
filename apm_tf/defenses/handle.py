"""A loaded defense, with what the workflows must know about it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf

from advdet.config.options import Source
from advdet.data.preprocessing import ResizeMode
from advdet.detectors.base import LoadedDetector, SupportsFeatures
from advdet.errors import UserError
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import EvaluationRecord
from apm_tf.defenses.adapters import DefenseAdapter
from apm_tf.defenses.base import Defense, DefenseOutput
from apm_tf.defenses.certified import ViewDefense
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.inpainting import CELL_SIZE
from apm_tf.defenses.masknet import MaskNet, SoftMaskDefense
from apm_tf.defenses.sac import SegmentAndComplete
from apm_tf.defenses.serialization import list_networks
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.threat_model import ThreatModel


class AttachedDefense(NamedTuple):
    model: DefendedDetector
    resize_mode: ResizeMode  # of the detector in `model`
    fingerprint: str | None  # of the weights that the defense brought


@dataclass(frozen=True, kw_only=True, eq=False)
class DefenseHandle:
    """A frozen defense. Calling it gives the defended images and the mask.

    Attributes:
        source: What loads it again.
        name: Its name in records.
        defense: What changes the images. `None` for `none`, for views, and for a tuned detector.
        view_defense: Wraps the detector, instead of changing its input.
        tuned_detector: Replaces the detector that the defense is attached to.
        training_images: Those that its weights depend on.
        training_record: The first record of the run that trained it, if any.
    """

    source: Source[Any]
    name: str
    defense: Defense | None
    view_defense: ViewDefense | None = None
    tuned_detector: LoadedDetector | None = None
    training_images: TrainingImages = field(default_factory=TrainingImages)
    training_record: EvaluationRecord = field(default_factory=EvaluationRecord)

    @property
    def runs_user_code(self) -> bool:
        return isinstance(self.defense, DefenseAdapter)

    def __call__(self, images: tf.Tensor) -> DefenseOutput:
        """Defend images [B, H, W, 3] in 0..1.

        Returns:
            The defended `images`, the `mask` [B, H, W, 1] where 1 keeps a pixel, and its `logits`.

        Raises:
            UserError: The defense does not change images, or cannot take their size.
        """
        if self.defense is None:
            raise UserError(f"The defense '{self.name}' has no mask to apply.")
        images = tf.convert_to_tensor(images)
        self._check_image_size(images.shape[1:3])
        return self.defense(images)

    def to_masknet(self) -> MaskNet:
        """Return a trainable Keras model with a copy of the weights of a `--method=paper` run."""
        if not isinstance(self.defense, SoftMaskDefense):
            raise UserError(f"'{self.name}' has no soft mask; expected a run of --method=paper.")
        network = self.defense.network
        copy = type(network)(network.graph)
        for old_block, new_block in zip(network.blocks, copy.blocks, strict=True):
            for variable in new_block.weights:
                variable.assign(getattr(old_block, variable.name))
        return MaskNet.from_network(copy)

    def compute_fingerprint(self, image_size: tuple[int, int]) -> str | None:
        """Check the defense at `image_size` (height, width), and hash its weights or function."""
        if isinstance(self.defense, DefenseAdapter):
            return self.defense.compute_fingerprint(image_size)
        self._check_image_size(image_size)
        if isinstance(self.defense, SoftMaskDefense | HardMaskDefense):
            return "+".join(n.compute_fingerprint() for n in list_networks(self.defense))
        return None

    def _check_image_size(self, image_size: tuple[int, int]) -> None:
        if not isinstance(self.defense, SoftMaskDefense | HardMaskDefense):
            return
        # The inpainter's network runs on cells, not pixels.
        networks = zip(list_networks(self.defense), (1, CELL_SIZE), strict=False)
        multiple = max(network.graph.size_multiple * scale for network, scale in networks)
        if any(side % multiple for side in image_size):
            raise UserError(
                f"{self.name} needs an --image_size that is a multiple of {multiple}, received "
                f"{image_size[1]} x {image_size[0]}."
            )

    def attach(self, detector: DetectorHandle, threat_model: ThreatModel) -> AttachedDefense:
        """Put the defense in front of `detector`, or of its own tuned copy.

        Raises:
            UserError: The input size does not fit, or the tuned detector is of another type.
        """
        defense, model = self.defense, detector.model
        if self.view_defense:
            wrapped = DefendedDetector(None, self.view_defense.wrap_detector(detector))
            return AttachedDefense(
                wrapped, model.resize_mode, self.view_defense.compute_fingerprint()
            )
        fingerprints = [self.compute_fingerprint(model.image_size)]
        if isinstance(defense, SegmentAndComplete):
            defense = replace(defense, threat=threat_model)
        if self.tuned_detector:
            if not has_same_architecture(self.tuned_detector, model):
                raise UserError(
                    f"{self.name} holds a tuned detector of another architecture than "
                    f"{detector.name}; use the --detector in its run.flags."
                )
            tuned = self.tuned_detector.resize_input(model.image_size)
            model = (
                tuned.copy_with_resize_mode(model.resize_mode) if detector.config.resize else tuned
            )
            fingerprints.append(tuned.compute_fingerprint())
        fingerprint = "+".join(filter(None, fingerprints)) or None
        return AttachedDefense(DefendedDetector(defense, model), model.resize_mode, fingerprint)


def has_same_architecture(detector1: LoadedDetector, detector2: LoadedDetector) -> bool:
    """Return whether one detector could be the other after tuning."""
    if not (isinstance(detector1, SupportsFeatures) and isinstance(detector2, SupportsFeatures)):
        return False
    shapes = [[weight.shape for weight in d.network.weights] for d in (detector1, detector2)]
    return detector1.class_names == detector2.class_names and shapes[0] == shapes[1]
