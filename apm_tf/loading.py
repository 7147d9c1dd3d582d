"""Detectors and defenses from a Python caller's arguments."""

from os import PathLike
from typing import Any

from advdet.config.options import NamedObject
from apm_tf.config import DetectorConfig, ExportConfig
from apm_tf.defenses import registry
from apm_tf.defenses.adapters import DefenseAdapter
from apm_tf.defenses.handle import DefenseHandle
from apm_tf.defenses.masknet import MaskNet
from apm_tf.detectors.adapters import DetectorAdapter
from apm_tf.detectors.handle import DetectorHandle

type DetectorLike = str | PathLike[str] | DetectorAdapter | DetectorHandle
type DefenseLike = str | PathLike[str] | DefenseAdapter | MaskNet | DefenseHandle

DETECTOR_OPTIONS = ("weights", "class_names", "image_size", "resize", "onnx_head")


def _unwrap_source(source: Any) -> Any:
    return source.value if isinstance(source, NamedObject) else source


def expand_detector(detector: DetectorLike | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` with `detector`, where a handle becomes the options that loaded it."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if not isinstance(detector, DetectorHandle):
        return {"detector": detector, **keywords}
    options = {name: getattr(detector.config, name) for name in DETECTOR_OPTIONS}
    return {"detector": _unwrap_source(detector.config.detector), **options, **keywords}


def expand_defense(defense: DefenseLike) -> Any:
    """Return what a config takes: for a handle, what loaded it."""
    return _unwrap_source(defense.source) if isinstance(defense, DefenseHandle) else defense


def load_detector(
    detector: DetectorLike,
    *,
    weights: str | PathLike[str] | None = None,
    class_names: str | PathLike[str] | None = None,
    image_size: int | None = None,
    resize: str | None = None,
    onnx_head: str | None = None,
) -> DetectorHandle:
    """Load a frozen detector.

    Args:
        detector: What `--detector` takes, or an adapter.
        weights: A weights file, or "random".
        class_names: A file with one class name per line.
        image_size: The side of the network input in pixels. By default the detector's.
        resize: `stretch` or `letterbox`. By default as the detector was trained.
        onnx_head: `yolox` for a YOLOX file. Ultralytics' files describe themselves.

    Raises:
        UserError: The detector is unknown, or its files or its adapter are invalid.
    """
    options = dict(
        zip(DETECTOR_OPTIONS, (weights, class_names, image_size, resize, onnx_head), strict=True)
    )
    if isinstance(detector, DetectorHandle) and not any(options.values()):
        return detector
    return DetectorHandle.from_config(
        DetectorConfig.from_keywords(expand_detector(detector, options))
    )


def load_defense(defense: DefenseLike) -> DefenseHandle:
    """Load a frozen defense.

    Args:
        defense: What `--defense` takes, an adapter, or a `MaskNet`.

    Raises:
        UserError: The defense is unknown, or its files or its adapter are invalid.
    """
    if isinstance(defense, DefenseHandle):
        return defense
    return registry.load_defense(ExportConfig(defense=expand_defense(defense)).defense)
