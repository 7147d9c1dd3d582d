"""Loading of a RetinaNet from a name, a user's file or preset directory, or a run directory."""

import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from advdet.data.class_names import COCO_IDS, COCO_NAMES, get_default_class_names
from advdet.data.preprocessing import parse_resize_mode
from advdet.errors import UserError, wrap_parse_errors
from apm_tf.detectors.keras_state import isolate_keras_state
from apm_tf.detectors.retinanet import keras_backends
from apm_tf.detectors.retinanet.detector import RetinaNetDetector

RETINANET_NAMES = ("retinanet", "retinanet-small")
_PRESET_FILE = "task.json"


def is_saved_model(path: Path) -> bool:
    """Return whether `path` names a .keras file or a keras-hub preset directory."""
    return path.suffix.lower() == ".keras" or (path / _PRESET_FILE).is_file()


def is_retinanet_description(description: dict[str, Any]) -> bool:
    """Return whether an archive's description is that of a saved `RetinaNetDetector`."""
    return "retinanet" in description


def restore_retinanet(
    path: Path, arrays: dict[str, np.ndarray], description: dict[str, Any]
) -> RetinaNetDetector:
    """Build a saved detector from the results of `load_arrays`. Errors name `path`."""
    with wrap_parse_errors(path, "an advdet detector", AttributeError):
        network = keras_backends.build_model(description["retinanet"])
        keras_backends.get_components(network)
        for index, weight in enumerate(network.weights):
            weight.assign(arrays[f"weight_{index}"])
        names, size = (tuple(description[key]) for key in ("class_names", "image_size"))
    resize_mode = parse_resize_mode(description.get("resize", "letterbox"), f"{path}: resize")
    return RetinaNetDetector(network, names, size, resize_mode)


def load_retinanet(
    name: str, weights: str | None, class_names: tuple[str, ...] | None, seed: int
) -> RetinaNetDetector:
    """Load a RetinaNet.

    Args:
        name: One of `RETINANET_NAMES`, a .keras file, or a preset directory.
        weights: "random" for one of `RETINANET_NAMES`, or `None` for the model's own.
        class_names: Defaults to COCO's names if the class count matches, else numbered names.
        seed: Seeds random weights.

    Raises:
        UserError: The download fails, the file is not a RetinaNet, or `weights` does not apply.
    """
    is_random = weights == "random"
    if name == "retinanet-small":
        if not is_random:
            raise UserError("--detector=retinanet-small needs --weights=random.")
        names = class_names or COCO_NAMES
        return RetinaNetDetector(
            keras_backends.build_small_model(len(names), seed), names, (192, 192)
        )
    if weights and not (is_random and name in RETINANET_NAMES):
        raise UserError(f"--detector={name} has its own weights; drop --weights.")
    if name in RETINANET_NAMES:
        network = keras_backends.build_coco_model(seed) if is_random else _download_coco_model()
    else:
        network = _load_saved_model(Path(name).expanduser())
    size = keras_backends.get_components(network).default_size
    class_count = network.num_classes
    names = (
        get_default_class_names(class_count, COCO_IDS)
        if class_count > len(COCO_NAMES)
        else get_default_class_names(class_count)
    )
    return RetinaNetDetector(network, class_names or names, size)


def _download_coco_model() -> keras.Model:
    detector_class = keras_backends.import_keras_hub().models.RetinaNetObjectDetector
    try:
        with isolate_keras_state():
            return detector_class.from_preset(keras_backends.COCO_PRESET)
    except Exception as error:  # Kaggle's client raises errors of many types
        raise UserError(
            f"Could not download {keras_backends.COCO_PRESET} from Kaggle; fetch it from "
            "https://www.kaggle.com/models/keras/retinanet and pass --detector=DIRECTORY."
        ) from error


def _load_saved_model(path: Path) -> keras.Model:
    with (
        wrap_parse_errors(path, "a saved RetinaNet", AttributeError, zipfile.BadZipFile),
        isolate_keras_state(),
    ):
        if path.is_dir():
            return keras_backends.import_keras_hub().models.RetinaNetObjectDetector.from_preset(
                str(path.absolute())
            )
        path.stat()  # raises FileNotFoundError, where Keras raises ValueError
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
