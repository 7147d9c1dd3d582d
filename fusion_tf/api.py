"""The public functions: each builds a config and calls a workflow, as the command line does."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from advdet.errors import UserError
from advdet.structures.image_detections import Found
from fusion_tf.config import FusionEvaluateConfig, FusionTrainConfig
from fusion_tf.data.depth_maps import DenseMaps, render_depth_maps
from fusion_tf.frame_attack import SensorAttack, SensorAttackResult
from fusion_tf.models.adapters import TensorFlowFusionModel, TorchFusionModel
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.serialization import load_model
from fusion_tf.pipeline import Pipeline
from fusion_tf.records import FusionRecord
from fusion_tf.workflows.evaluate import evaluate_models
from fusion_tf.workflows.train import train_model


def train(data: str, *, out: str | PathLike[str], **flags: Any) -> Path:
    """Train a model, as `fusion-tf train` does.

    Args:
        data: What `--data` takes.
        out: The run directory.
        **flags: Any other flag of the command, such as `model` or `steps`.

    Returns:
        The run directory, which names the new model.

    Raises:
        UserError: An argument is invalid, or `out` holds another run.
    """
    config = FusionTrainConfig.from_keywords({"data": data, "out": out, **flags})
    train_model(config)
    return config.output_directory


def evaluate(
    data: str,
    models: Sequence[str | PathLike[str] | FusionDetector],
    attacks: Sequence[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    **flags: Any,
) -> list[FusionRecord]:
    """Score each model under each attack, as `fusion-tf evaluate` does.

    Args:
        data: What `--data` takes.
        models: Directories of training runs, loaded models, or adapters.
        attacks: What `--attacks` takes. By default the paper's four.
        out: The run directory. Without it, nothing is written and nothing resumes.
        **flags: Any other flag of the command.

    Returns:
        One record per model and attack, in that order.

    Raises:
        UserError: An argument is invalid, or `out` holds another run.
    """
    keywords = {"data": data, "models": models, "attacks": attacks, "out": out, **flags}
    return evaluate_models(FusionEvaluateConfig.from_keywords(keywords))
