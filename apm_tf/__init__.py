"""Adversarial patches: attacks, defenses and audits. See docs/python.md."""

from typing import TYPE_CHECKING

from advdet import __version__
from advdet.utils.lazy_import import build_lazy_getattr

__all__ = [
    "AttackLoss",
    "CustomAttack",
    "DatasetHandle",
    "DefenseHandle",
    "DetectorHandle",
    "Found",
    "GroundTruth",
    "ImageBatch",
    "Labelled",
    "MaskNet",
    "NumPyDefense",
    "NumPyDetector",
    "OnnxDetector",
    "PatchGenerator",
    "PatchResult",
    "Pipeline",
    "RawPredictions",
    "Seen",
    "TensorFlowDefense",
    "TensorFlowDetector",
    "TorchDefense",
    "TorchDetector",
    "UserError",
    "__version__",
    "evaluate",
    "export",
    "generate_patches",
    "load_dataset",
    "load_defense",
    "load_detector",
    "train",
]

if TYPE_CHECKING:
    from apm_tf.api import (
        AttackLoss,
        CustomAttack,
        DatasetHandle,
        DefenseHandle,
        DetectorHandle,
        Found,
        GroundTruth,
        ImageBatch,
        Labelled,
        MaskNet,
        NumPyDefense,
        NumPyDetector,
        OnnxDetector,
        PatchGenerator,
        PatchResult,
        Pipeline,
        RawPredictions,
        Seen,
        TensorFlowDefense,
        TensorFlowDetector,
        TorchDefense,
        TorchDetector,
        UserError,
        evaluate,
        export,
        generate_patches,
        load_dataset,
        load_defense,
        load_detector,
        train,
    )
else:
    __getattr__ = build_lazy_getattr(__name__, __all__)
