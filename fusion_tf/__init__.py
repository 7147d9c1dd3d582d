"""Camera-LiDAR detectors: training, attacks and sensor faults. See docs/python.md."""

from typing import TYPE_CHECKING

from advdet import __version__
from advdet.utils.lazy_import import build_lazy_getattr

__all__ = [
    "DenseMaps",
    "Found",
    "Pipeline",
    "SensorAttack",
    "SensorAttackResult",
    "TensorFlowFusionModel",
    "TorchFusionModel",
    "UserError",
    "__version__",
    "evaluate",
    "load_model",
    "render_depth_maps",
    "train",
]

if TYPE_CHECKING:
    from fusion_tf.api import (
        DenseMaps,
        Found,
        Pipeline,
        SensorAttack,
        SensorAttackResult,
        TensorFlowFusionModel,
        TorchFusionModel,
        UserError,
        evaluate,
        load_model,
        render_depth_maps,
        train,
    )
else:
    __getattr__ = build_lazy_getattr(__name__, __all__)
