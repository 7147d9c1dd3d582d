"""A user's own attack, or own attack loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.adapters.loading import get_probe_images
from advdet.data.batching import ImageBatch
from advdet.detectors.base import list_class_indices, tile_class_indices
from advdet.errors import UserError
from advdet.nn.graph_model import compute_array_fingerprint
from advdet.structures.boxes import GroundTruth, RawPredictions
from apm_tf.attacks.arguments import AttackArguments
from apm_tf.attacks.base import PatchAttack, PatchedImages, PatchRequest
from apm_tf.attacks.image_ops import quantize_pixels
from apm_tf.attacks.iterative_attack import PgdAttack
from apm_tf.attacks.losses import CustomLossFn
from apm_tf.attacks.victim import VictimModel

type PredictFn = Callable[[tf.Tensor], RawPredictions]
type CustomAttackFn = Callable[[tf.Tensor, tf.Tensor, GroundTruth, PredictFn], Any]

_PROBE_PREDICTION_COUNT = 64
_RANGE_TOLERANCE = 1e-3


class AttackAdapter:
    """The base class of `AttackLoss` and `CustomAttack`."""

    def __init__(self, function: Callable[..., Any], name: str | None) -> None:
        self.function, self.name = function, name

    def build_attack(self, name: str) -> PatchAttack:
        raise NotImplementedError


class AttackLoss(AttackAdapter):
    """PGD on a custom loss.

    Args:
        function: `function(predictions, ground_truth)` returns the loss [B] that the patches
            minimize, in TensorFlow operations. `predictions.xyxy` is [B, N, 4] in input pixels,
            and `predictions.log_scores` [B, N, classes], both before NMS. `ground_truth` has
            `xyxy` [B, M, 4], `labels` [B, M], and `valid` [B, M], which is false for padding.
        attack: A `pgd` attack, which gives the steps and the options.
        name: The attack's name in tables. By default the function's.

    Raises:
        UserError: `attack` is not a valid `pgd` attack.
    """

    def __init__(
        self, function: CustomLossFn, attack: str = "pgd:30", *, name: str | None = None
    ) -> None:
        super().__init__(function, name)
        arguments = AttackArguments(attack)
        if arguments.type_name != "pgd":
            raise arguments.build_error("an AttackLoss needs a pgd attack")
        self._pgd = _CustomLossAttack.parse(arguments)
        arguments.check_exhausted()

    def build_attack(self, name: str) -> PatchAttack:
        return replace(self._pgd, name=name, custom_loss=self.function)


class CustomAttack(AttackAdapter):
    """Any procedure that fills the patches. It runs eagerly.

    Args:
        function: `function(images, patch_masks, ground_truth, model)` returns the attacked images
            [B, H, W, 3] in 0..1. `images` are the clean ones, `patch_masks` is [B, H, W, 1] bool,
            and `ground_truth` is as for `AttackLoss`. `model(images)` gives the differentiable
            predictions of the defended detector. Only the pixels in `patch_masks` are kept,
            rounded to 8 bits.
        name: The attack's name in tables. By default the function's.
    """

    def __init__(self, function: CustomAttackFn, *, name: str | None = None) -> None:
        super().__init__(function, name)

    def build_attack(self, name: str) -> PatchAttack:
        return _FunctionAttack(name=name, function=self.function)


def _build_probe(image_size: tuple[int, int]) -> tuple[tf.Tensor, GroundTruth]:
    """Return two images, each with an object of class 0 in its central quarter."""
    box = np.float32(np.tile(image_size[::-1], 2) * np.array([0.25, 0.25, 0.75, 0.75]))
    labels, valid = tf.zeros([2, 1], tf.int32), tf.ones([2, 1], tf.bool)
    ground_truth = GroundTruth(tf.constant(np.tile(box, (2, 1, 1))), labels, valid)
    return tf.constant(get_probe_images(image_size)), ground_truth


def _predict_probe(images: tf.Tensor, class_count: int) -> RawPredictions:
    """A fixed, cheap and differentiable stand-in for a detector."""
    rng, (height, width) = np.random.default_rng(0), images.shape[1:3]
    features = tf.reshape(tf.image.resize(images, (8, 8), antialias=True), [-1, 192])
    weights = rng.normal(0, 0.2, (192, _PROBE_PREDICTION_COUNT * (4 + class_count))).astype("f")
    outputs = tf.reshape((features - 0.5) @ weights, [-1, _PROBE_PREDICTION_COUNT, 4 + class_count])
    fractions = 0.5 * tf.sigmoid(outputs[..., :4]) + [0, 0, 0.5, 0.5]
    return RawPredictions(fractions * ([width, height] * 2), tf.math.log_sigmoid(outputs[..., 4:]))


class _CustomLossAttack(PgdAttack):
    def compute_fingerprint(self, image_size: tuple[int, int], class_count: int) -> str:
        """Hash the loss and its gradient on fixed predictions, which also validates them."""
        assert self.custom_loss
        images, ground_truth = _build_probe(image_size)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            loss = self.custom_loss(_predict_probe(images, class_count), ground_truth)
        if not tf.is_tensor(loss) or loss.shape != [2] or loss.dtype != tf.float32:
            received = (
                f"{loss.dtype.name} {loss.shape}" if tf.is_tensor(loss) else type(loss).__name__
            )
            raise UserError(
                f"The loss of '{self.name}' must be a float32 tensor with one value per image; "
                f"for 2 images it returned {received}."
            )
        if (gradient := tape.gradient(loss, images)) is None:
            raise UserError(f"The loss of '{self.name}' has no gradient in the predictions.")
        options = (self.schedule, self.initialization, self.weights, self.smoothness, self.goal)
        text = repr((*options, self.bypass_defense, self.restart, self.epsilon)).encode()
        return compute_array_fingerprint([loss, gradient, np.frombuffer(text, np.uint8)])


@dataclass(frozen=True, kw_only=True)
class _FunctionAttack(PatchAttack):
    function: CustomAttackFn

    @property
    def needs_gradient(self) -> bool:
        return True

    def compute_fingerprint(self, image_size: tuple[int, int], class_count: int) -> str:
        """Hash what it does to two fixed images. A random attack has a new hash each time."""
        images, ground_truth = _build_probe(image_size)
        mask = np.zeros((2, *image_size, 1), bool)
        mask[
            :, image_size[0] // 3 : image_size[0] // 2, image_size[1] // 3 : image_size[1] // 2
        ] = 1
        attacked_images = self._run_function(
            images, tf.constant(mask), ground_truth, lambda x: _predict_probe(x, class_count)
        )
        return compute_array_fingerprint([attacked_images])

    def generate(self, victim: VictimModel, request: PatchRequest) -> PatchedImages:
        def predict_raw(batch: ImageBatch) -> RawPredictions:
            model = victim.differentiable_model.bind_threat(batch)
            classes = tile_class_indices(list_class_indices(model), batch.images)
            return model.predict_raw(batch.images, classes)

        predict = victim.get_compiled("predict_raw", predict_raw, victim.batch_signature)
        batch = tf.nest.map_structure(tf.convert_to_tensor, request.batch)
        images = self._run_function(
            batch.images,
            request.patch_mask,
            batch.ground_truth,
            lambda images: predict(batch._replace(images=images)),
        )
        return PatchedImages(images, request.patch_mask)

    def _run_function(
        self, images: tf.Tensor, mask: tf.Tensor, ground_truth: GroundTruth, predict: PredictFn
    ) -> tf.Tensor:
        output = np.asarray(self.function(images, mask, ground_truth, predict))
        if output.shape != images.shape or output.dtype.kind != "f":
            raise UserError(
                f"The attack '{self.name}' must return floating-point images of shape "
                f"{images.shape}; it returned {output.dtype} of shape {output.shape}."
            )
        if not np.isfinite(output).all():
            raise UserError(f"The attack '{self.name}' returned NaN or infinity.")
        if output.min() < -_RANGE_TOLERANCE or output.max() > 1 + _RANGE_TOLERANCE:
            raise UserError(
                f"The attack '{self.name}' must return images in 0..1; it returned values from "
                f"{output.min():g} to {output.max():g}. Scale or clip them."
            )
        return tf.where(mask, quantize_pixels(output.astype(np.float32)), images)
