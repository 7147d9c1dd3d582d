"""The public functions: each builds a config and calls a workflow, as the command line does."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from advdet.data.batching import ImageBatch
from advdet.data.datasets.in_memory import ImageLike, Labelled
from advdet.errors import UserError
from advdet.structures.boxes import GroundTruth, RawPredictions
from advdet.structures.image_detections import Found
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from advdet.workflows.dataset_handle import DatasetHandle, expand_data, load_dataset
from apm_tf.attacks.adapters import AttackAdapter, AttackLoss, CustomAttack
from apm_tf.config import AttackConfig, EvaluateConfig, ExportConfig, TrainConfig
from apm_tf.defenses.adapters import NumPyDefense, TensorFlowDefense, TorchDefense
from apm_tf.defenses.handle import DefenseHandle
from apm_tf.defenses.masknet import MaskNet
from apm_tf.detectors.adapters import NumPyDetector, TensorFlowDetector, TorchDetector
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.detectors.onnx.detector import OnnxDetector
from apm_tf.loading import (
    DETECTOR_OPTIONS,
    DefenseLike,
    DetectorLike,
    expand_defense,
    expand_detector,
    load_defense,
    load_detector,
)
from apm_tf.patch_generator import PatchGenerator
from apm_tf.pipeline import Pipeline, Seen
from apm_tf.records import DefenseRecord
from apm_tf.workflows.evaluate import evaluate_defenses
from apm_tf.workflows.export import export_models
from apm_tf.workflows.generate_patches import PatchResult, generate_patched_images
from apm_tf.workflows.train_defense import train_defense

type DataLike = str | DatasetHandle | Iterable[ImageLike | Labelled]
type AttackLike = str | AttackAdapter


def evaluate(
    data: DataLike,
    detector: DetectorLike,
    defenses: Sequence[DefenseLike] = ("none",),
    attacks: Sequence[AttackLike] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    **flags: Any,
) -> list[DefenseRecord]:
    """Score each defense under each attack, as `apm-tf evaluate` does.

    Args:
        data: What `--data` takes, a loaded dataset, a list of images, or a list of `Labelled`.
        detector: As for `load_detector`.
        defenses: Each as for `load_defense`.
        attacks: What `--attack` takes, `AttackLoss`es or `CustomAttack`s. The default has an audit.
        out: The run directory. Without it, nothing is written and nothing resumes.
        **flags: Any other flag of the command.

    Returns:
        One record per defense and attack, in that order.

    Raises:
        UserError: An argument is invalid, or `out` holds another run.
    """
    if isinstance(defenses, list | tuple):
        defenses = list(map(expand_defense, defenses))
    keywords = expand_detector(detector, expand_data(data, flags))
    keywords |= {"defenses": defenses, "attacks": attacks, "out": out}
    return evaluate_defenses(EvaluateConfig.from_keywords(keywords))


def generate_patches(
    images: DataLike,
    detector: DetectorLike,
    attack: AttackLike = "pgd:30",
    defense: DefenseLike = "none",
    *,
    min_score: float = DEFAULT_SCORE_THRESHOLD,
    **flags: Any,
) -> PatchResult:
    """Attack images, and return them with the detections before and after.

    Args:
        images: As `data` for `evaluate`. Without labels, the detector's own detections with a
            score of 0.5 or more are attacked.
        detector: As for `load_detector`.
        attack: What `--attack` takes, an `AttackLoss` or a `CustomAttack`.
        defense: As for `load_defense`. The patches are optimized through it.
        min_score: The lowest score of a returned detection.
        **flags: Any other flag of `apm-tf attack`, such as `patch_size` or `seed`, but `out`.

    Raises:
        UserError: An argument is invalid, or no object is found in unlabeled images.
    """
    if flags.get("out"):
        raise UserError("generate_patches writes no files; for out=, use `apm-tf attack`.")
    keywords = expand_detector(detector, expand_data(images, flags))
    keywords |= {"attack": attack, "defense": expand_defense(defense)}
    config = AttackConfig.from_keywords(keywords)
    if not isinstance(detector, DetectorHandle) or flags.keys() & DETECTOR_OPTIONS:
        detector = DetectorHandle.from_config(config, config.seed)
    return generate_patched_images(config, detector, min_score)


def train(
    data: DataLike, detector: DetectorLike, *, out: str | PathLike[str], **flags: Any
) -> Path:
    """Train a defense, as `apm-tf train` does.

    Args:
        data: As for `evaluate`.
        detector: As for `load_detector`. A loaded detector is never changed.
        out: The run directory.
        **flags: Any other flag of the command, such as `method` or `steps`.

    Returns:
        The run directory, which names the new defense.

    Raises:
        UserError: An argument is invalid, or `out` holds another run.
    """
    keywords = expand_detector(detector, expand_data(data, flags))
    config = TrainConfig.from_keywords(keywords | {"out": out})
    train_defense(config)
    return config.output_directory


def export(
    defense: DefenseLike,
    detector: DetectorLike | None = None,
    *,
    out: str | PathLike[str],
    **flags: Any,
) -> Path:
    """Write a defense for other runtimes, as `apm-tf export` does.

    Args:
        defense: As for `load_defense`.
        detector: If given, the whole pipeline is written too.
        out: The directory to write to.
        **flags: Any other flag of the command.

    Returns:
        The directory.

    Raises:
        UserError: The defense or the detector cannot be exported.
    """
    keywords = expand_detector(detector, flags) | {"defense": expand_defense(defense), "out": out}
    return export_models(ExportConfig.from_keywords(keywords))
