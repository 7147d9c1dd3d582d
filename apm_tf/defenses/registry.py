"""The values of `--defense`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from advdet.adapters.loading import import_adapter, is_adapter_reference
from advdet.certification.objectseeker import PUBLISHED_MIN_SCORE
from advdet.config.options import NamedObject, Source
from advdet.detectors.yolo.presets import DETECTOR_FILE
from advdet.errors import UserError
from advdet.runs.results_io import RESULTS_FILE, read_results
from advdet.runs.training_images import TrainingImages
from advdet.structures.records import DEFAULT_SCORE_THRESHOLD
from apm_tf.defenses.adapters import DefenseAdapter
from apm_tf.defenses.certified import VIEWS_FILE, CertifiedDefense, ObjectSeekerDefense
from apm_tf.defenses.handle import DefenseHandle
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.lgs import DEFAULT_WINDOW_SIZE, WINDOW_OVERLAP, LocalGradientSmoothing
from apm_tf.defenses.masknet import MaskNet
from apm_tf.defenses.serialization import MASKNET_FILE, read_defense, read_inpainter
from apm_tf.detectors.registry import read_detector_file

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"  # see docs/model_card.md
CERTIFIED_DIRECTORY = PRETRAINED_DIRECTORY / "certified"
_BUNDLED_DIRECTORIES = {"pretrained": PRETRAINED_DIRECTORY, "certified": CERTIFIED_DIRECTORY}
INPAINTER_SUFFIX = "+fill"  # after a run's name: use the inpainter of `pretrained`
_LGS_NAME = re.compile(r"lgs(?::(\d{1,4}))?", re.IGNORECASE)  # with its window size
_OBJECTSEEKER_NAME = re.compile(r"objectseeker(?::(\d*\.?\d+))?", re.IGNORECASE)  # with its score


def is_defense(name: str) -> bool:
    """Return whether `name` is built in, or is a run with a mask or views. It imports no code."""
    directory, uses_inpainter = _resolve_run(name)
    is_built_in = name == "none" or any(p.fullmatch(name) for p in (_LGS_NAME, _OBJECTSEEKER_NAME))
    has_files = any((directory / file).is_file() for file in (MASKNET_FILE, VIEWS_FILE))
    return is_built_in or uses_inpainter or has_files


def load_defense(source: Source[Any]) -> DefenseHandle:
    """Load a defense, independently of any detector.

    Args:
        source: What `--defense` takes, or a `DefenseAdapter` or `MaskNet`.

    Raises:
        UserError: The defense is unknown, or its files or its adapter are invalid.
    """
    name = str(source)
    if isinstance(source, NamedObject):
        if isinstance(source.value, MaskNet):
            return DefenseHandle(source=source, name=name, defense=source.value.to_defense())
        if not isinstance(source.value, DefenseAdapter):
            raise UserError(
                f"defense is a {type(source.value).__name__}; wrap it in a TensorFlowDefense, a "
                "TorchDefense or a NumPyDefense (see docs/own_detector.md)."
            )
        return DefenseHandle(source=source, name=name, defense=source.value)
    if name == "none":
        return DefenseHandle(source=source, name=name, defense=None)
    if match := _LGS_NAME.fullmatch(name):
        if (window_size := int(match[1] or DEFAULT_WINDOW_SIZE)) < 2 * WINDOW_OVERLAP:
            raise UserError(f"'{name}': the window must be {2 * WINDOW_OVERLAP} pixels or more.")
        return DefenseHandle(source=source, name=name, defense=LocalGradientSmoothing(window_size))
    if match := _OBJECTSEEKER_NAME.fullmatch(name):
        if not DEFAULT_SCORE_THRESHOLD <= (min_score := float(match[1] or PUBLISHED_MIN_SCORE)) < 1:
            raise UserError(
                f"'{name}': the score must be at least {DEFAULT_SCORE_THRESHOLD}, and below 1."
            )
        view_defense = ObjectSeekerDefense(min_score)
        return DefenseHandle(source=source, name=name, defense=None, view_defense=view_defense)
    if is_adapter_reference(name):
        adapter = import_adapter(name, DefenseAdapter)
        return DefenseHandle(source=source, name=adapter.name or name, defense=adapter)
    return _load_run(name)


def _resolve_run(name: str) -> tuple[Path, bool]:
    """Return the run's directory, and whether the name asks for the bundled inpainter."""
    uses_inpainter = name.endswith(INPAINTER_SUFFIX) and not Path(name).expanduser().exists()
    run = name.removesuffix(INPAINTER_SUFFIX) if uses_inpainter else name
    return _BUNDLED_DIRECTORIES.get(run, Path(run).expanduser()), uses_inpainter


def _load_run(name: str) -> DefenseHandle:
    directory, uses_inpainter = _resolve_run(name)
    defense = read_defense(directory) if (directory / MASKNET_FILE).is_file() else None
    view_defense = CertifiedDefense.load(directory) if (directory / VIEWS_FILE).is_file() else None
    detector_path = directory / DETECTOR_FILE
    tuned_detector = read_detector_file(detector_path) if detector_path.is_file() else None
    training_images = [TrainingImages.from_run(directory)]
    if uses_inpainter:
        if not isinstance(defense, HardMaskDefense):
            raise UserError(
                f"'{name}': {INPAINTER_SUFFIX} needs the directory of a sac or hardened run."
            )
        defense = replace(defense, inpainter=read_inpainter(PRETRAINED_DIRECTORY))
        training_images.append(TrainingImages.from_run(PRETRAINED_DIRECTORY))
    if not (defense or view_defense or tuned_detector):
        raise UserError(
            f"The defense '{name}' is unknown; use none, certified, pretrained, lgs, objectseeker, "
            "the directory of a finished training run, or FILE.py:NAME."
        )
    records = read_results(directory) if (directory / RESULTS_FILE).is_file() else []
    return DefenseHandle(
        source=name,
        name=name,
        defense=defense,
        view_defense=view_defense,
        tuned_detector=tuned_detector,
        training_images=TrainingImages.merge(training_images),
        training_record=records[0] if records else {},
    )
