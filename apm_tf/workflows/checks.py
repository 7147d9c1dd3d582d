"""Checks of a command's inputs that train nothing and load no weights."""

from collections.abc import Callable
from pathlib import Path

from advdet.adapters.loading import is_adapter_reference
from advdet.config.base import Config
from advdet.data.class_names import COCO_NAMES
from advdet.data.registry import TEST_SPLITS, TRAINING_SPLITS, VALIDATION_SPLITS
from advdet.errors import UserError
from advdet.workflows.data_selection import check_split
from apm_tf import config as configs
from apm_tf.attacks.registry import load_attack
from apm_tf.defenses.registry import is_defense, load_defense
from apm_tf.detectors.registry import DETECTOR_NAMES, is_detector, load_detector
from apm_tf.threat_model import ThreatModel

_FILE_FLAGS = ("weights", "class_names", "palette")


def check_inputs(config: Config, is_pending: Callable[[str], bool]) -> None:
    """Raise the `UserError` that the command would raise for its data, files or names.

    Args:
        config: Any `apm-tf` command.
        is_pending: Whether a value names the output of an earlier command, not yet written.
    """
    if isinstance(config, configs.ThreatConfig):
        ThreatModel.from_config(config)
    if isinstance(config, configs.DetectorRunConfig):
        _check_files(config)
        _check_names(config, is_pending)
        _check_data(config)


def _check_files(config: Config) -> None:
    for name, value in config.to_flags().items():
        is_path = name in _FILE_FLAGS and (name, value) != ("weights", "random")
        if is_path and not Path(value).expanduser().exists():
            raise UserError(f"--{name}={value} does not exist; check the path.")


def _check_names(config: configs.DetectorRunConfig, is_pending: Callable[[str], bool]) -> None:
    def is_known_model(name: str) -> bool:
        return is_pending(name) or is_detector(name) or is_adapter_reference(name)

    defenses, attacks = [], []
    if isinstance(config, configs.DetectConfig | configs.AttackConfig):
        defenses.append(config.defense)
    if isinstance(config, configs.EvaluateConfig | configs.PatchConfig):
        defenses += config.defenses
    if isinstance(config, configs.AttackConfig):
        attacks.append(config.attack)
    if isinstance(config, configs.EvaluateConfig):
        attacks += config.attacks
    sources = [attack.source for attack in map(load_attack, attacks) if attack.source]

    # Each loader is called only with a name that it refuses, for the command's own message.
    if not is_known_model(str(config.detector)):
        load_detector(str(config.detector))
    for name in map(str, [*defenses, *sources]):
        # A defense may be a run with a tuned detector, and a source may be any detector.
        may_be_model = name in sources or name not in DETECTOR_NAMES
        if not (is_defense(name) or (may_be_model and is_known_model(name))):
            load_defense(name)


def _check_data(config: configs.DetectorRunConfig) -> None:
    is_training = isinstance(config, configs.DetectorTrainingConfig)
    splits = TRAINING_SPLITS if is_training else TEST_SPLITS
    check_split(str(config.data), config.split, splits, COCO_NAMES, config.images)
    if isinstance(config, configs.DetectorTrainingConfig) and config.val_data:
        check_split(config.val_data, None, VALIDATION_SPLITS, COCO_NAMES)
    if isinstance(config, configs.TrainConfig):
        for source in config.more_data:
            check_split(source, None, TRAINING_SPLITS, COCO_NAMES)
    if isinstance(config, configs.PatchConfig):
        test_data = config.test_data or str(config.data)
        image_directory = None if config.test_data else config.images
        check_split(test_data, config.test_split, TEST_SPLITS, COCO_NAMES, image_directory)
