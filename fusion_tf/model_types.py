"""The model types and their properties. This module does not import TensorFlow."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The L-infinity radii of Wang et al. (2022): 8-bit levels for the image, meters for the LiDAR.
PAPER_EPSILONS = {"image": 2.0, "lidar": 0.3}
OBJECTIVES: tuple[str, ...] = ("box", "loss", "hide", "invent")  # of an attack on any model
ALL_OBJECTIVES = (*OBJECTIVES, "outrank", "displace")  # with those on the merge of `redundant`


@dataclass(frozen=True)
class ModelType:
    """The properties of a model type that do not depend on its weights. Defaults are YOLO's.

    Attributes:
        sensors: The inputs, of "image" and "lidar", in channel order.
        epsilons: The paper's L-infinity radius for each sensor, in 8-bit levels and meters.
        reads_geometry: Whether it requires KITTI's 3D boxes and camera transform.
        supports_mosaic: Whether it trains on mosaics of cached depth maps.
        uses_one_cycle_schedule: Whether adversarial training uses a one-cycle learning rate.
        adversarial_learning_rate: The paper's rate for adversarial training, if it states one.
        objectives: What an attack can optimize: a prefix of `ALL_OBJECTIVES`.
    """

    sensors: tuple[str, ...]
    epsilons: Mapping[str, float] = field(default_factory=PAPER_EPSILONS.copy)
    reads_geometry: bool = False
    supports_mosaic: bool = True
    uses_one_cycle_schedule: bool = True
    adversarial_learning_rate: float | None = None
    objectives: tuple[str, ...] = OBJECTIVES


MODEL_TYPES: dict[str, ModelType] = {
    "rgb": ModelType(("image",)),
    "depth": ModelType(("lidar",)),
    "early": ModelType(("image", "lidar")),
    "late": ModelType(("image", "lidar")),
    "redundant": ModelType(("image", "lidar"), objectives=ALL_OBJECTIVES),
    "avod": ModelType(
        ("image", "lidar"),
        epsilons=PAPER_EPSILONS | {"lidar": 0.15},
        reads_geometry=True,
        supports_mosaic=False,
        uses_one_cycle_schedule=False,
        adversarial_learning_rate=5e-5,
    ),
}

ADAPTER_MODEL_TYPE = "custom"  # a user's function, which is scored but never trained or stored
ALL_MODEL_TYPES = MODEL_TYPES | {ADAPTER_MODEL_TYPE: ModelType(("image", "lidar"))}


def get_paper_epsilons(model_type: str) -> dict[str, float]:
    """Return the paper's epsilon for each sensor, given a key of `ALL_MODEL_TYPES`."""
    return dict(ALL_MODEL_TYPES[model_type].epsilons)
