"""Checks of a command's inputs that train nothing and load no weights."""

from collections.abc import Callable
from itertools import filterfalse
from pathlib import Path

from advdet.adapters.loading import is_adapter_reference
from advdet.config.base import Config
from advdet.data.class_names import COCO_NAMES
from advdet.data.registry import TEST_SPLITS, TRAINING_SPLITS, VALIDATION_SPLITS
from advdet.detectors.yolo.presets import DETECTOR_FILE, YOLO_NAMES, is_cfg_path
from advdet.errors import UserError
from advdet.workflows.data_selection import check_split
from fusion_tf import config as configs
from fusion_tf.attacks.parsing import parse_adversary
from fusion_tf.model_types import PAPER_EPSILONS
from fusion_tf.models.serialization import MODEL_FILE, find_model_file
from fusion_tf.workflows.evaluate import list_attacks, list_model_names


def check_inputs(config: Config, is_pending: Callable[[str], bool]) -> None:
    """Raise the `UserError` that the command would raise for its data, attacks or model names.

    Args:
        config: Any `fusion-tf` command.
        is_pending: Whether a value names the output of an earlier command, not yet written.
    """
    if not isinstance(config, configs.FrameDataConfig):
        return
    is_training = isinstance(config, configs.FusionTrainConfig)
    _check_data(config.data, config.split, TRAINING_SPLITS if is_training else TEST_SPLITS)
    run_names: list[str | None] = []
    match config:
        case configs.FusionTrainConfig():
            if config.val_data:
                _check_data(config.val_data, config.val_split, VALIDATION_SPLITS)
            if config.init and not is_pending(config.init):
                _check_initial_model(config.init)
            if config.adversary:
                adversary = parse_adversary(config.adversary, PAPER_EPSILONS, config.objective)
                run_names = [adversary.source]
        case (
            configs.FusionEvaluateConfig()
            | configs.FusionAttackConfig()
            | configs.FusionDetectConfig()
        ):
            run_names = [*list_model_names(config), *(a.source for a in list_attacks(config))]
            run_names = [name for name in run_names if name and not is_adapter_reference(name)]
    for name in filterfalse(is_pending, filter(None, run_names)):
        find_model_file(name)


def _check_data(data: str, split: str | None, default_splits: tuple[str, ...]) -> None:
    # The model's class names are unknown here. COCO's 80 admit the labels of the usual models.
    check_split(configs.resolve_data_source(data), split, default_splits, COCO_NAMES)


def _check_initial_model(name: str) -> None:
    path = Path(name).expanduser()
    files = [path] if is_cfg_path(path) else [path / MODEL_FILE, path / DETECTOR_FILE]
    if name not in YOLO_NAMES and not any(file.is_file() for file in files):
        raise UserError(
            f"--init={name} is unknown; use the directory of a finished training run, an existing "
            f"Darknet .cfg, or one of {', '.join(YOLO_NAMES)}."
        )
