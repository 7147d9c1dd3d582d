"""Loading of trained models."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from advdet.errors import UserError, wrap_parse_errors
from advdet.nn.serialization import load_arrays
from fusion_tf.model_types import MODEL_TYPES
from fusion_tf.models.avod.detector import AvodDetector
from fusion_tf.models.base import FusionDetector
from fusion_tf.models.redundant import RedundantDetector
from fusion_tf.models.yolo_fusion import YoloFusionDetector

MODEL_FILE = "model.npz"  # in a run directory


def get_yolo_class(model_type: str) -> type[YoloFusionDetector]:
    """Return the class of a model type other than "avod"."""
    return RedundantDetector if model_type == "redundant" else YoloFusionDetector


def read_model_file(path: Path) -> FusionDetector:
    """Read a file that `FusionDetector.save` wrote. The model's variables are not trainable.

    Raises:
        UserError: `path` is missing, is incomplete, or does not contain a known model type.
    """
    arrays, metadata = load_arrays(path)
    with wrap_parse_errors(path, "a fusion-tf model"):
        if (model_type := metadata["model"]) not in MODEL_TYPES:
            raise ValueError(f"its type is {model_type!r}; expected {', '.join(MODEL_TYPES)}")
        model_class = AvodDetector if model_type == "avod" else get_yolo_class(model_type)
        model: FusionDetector = model_class.from_archive(path, arrays, metadata)
        return replace(
            model,
            adversary=metadata["adversary"],
            adversary_epsilons=tuple(metadata["budgets"]),
            frozen_statistics=metadata["frozen_statistics"],
        )


def find_model_file(run_directory: str | PathLike[str]) -> Path:
    """Return the path of `MODEL_FILE` in `run_directory`, or raise `UserError` if it is missing."""
    path = Path(run_directory).expanduser() / MODEL_FILE
    if not path.is_file():
        raise UserError(
            f"{path} does not exist; name the output directory of a finished `fusion-tf train`."
        )
    return path


def load_model(run_directory: str | PathLike[str]) -> FusionDetector:
    """Load the model from the output directory of `fusion-tf train`.

    Raises:
        UserError: `run_directory` does not contain a readable `MODEL_FILE`.
    """
    return read_model_file(find_model_file(run_directory))
