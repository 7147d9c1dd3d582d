"""What the commands that run a model need to know about it and about the data."""

from collections.abc import Collection, Sequence

from advdet.data.class_names import DRIVING_CLASS_NAMES
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Modality
from advdet.errors import UserError
from advdet.workflows.data_selection import load_split
from fusion_tf.config import FrameDataConfig, resolve_data_source
from fusion_tf.model_types import ALL_MODEL_TYPES
from fusion_tf.models.base import FusionDetector
from fusion_tf.records import FusionRecord


def load_frames(
    config: FrameDataConfig,
    default_splits: Sequence[str],
    class_names: Sequence[str] = DRIVING_CLASS_NAMES,
) -> DetectionDataset:
    """Load the whole split that `config` names. `class_names` serve a source that has none."""
    return load_split(resolve_data_source(config.data), config.split, default_splits, class_names)


def get_required_modality(model_types: Collection[str]) -> Modality:
    """Return the smallest modality that includes the inputs of every type in `model_types`."""
    if any(ALL_MODEL_TYPES[name].reads_geometry for name in model_types):
        return Modality.BOXES_3D
    reads_lidar = any("lidar" in ALL_MODEL_TYPES[name].sensors for name in model_types)
    return Modality.POINT_CLOUD if reads_lidar else Modality.IMAGE


def check_dataset_modality(dataset: DetectionDataset, modality: Modality, source: str) -> None:
    """Raise `UserError`, naming `source`, unless every entry of `dataset` provides `modality`."""
    if modality >= Modality.POINT_CLOUD and not all(e.load_point_cloud for e in dataset.entries):
        raise UserError(
            f"{source} has no LiDAR, which only an rgb model can do without; use simulated, "
            "kitti:DIR or waymo:DIR."
        )
    if modality >= Modality.BOXES_3D and not all(entry.load_geometry for entry in dataset.entries):
        raise UserError(f"avod needs KITTI's 3D labels, and {source} has none; use kitti:DIR.")


def has_compatible_labels(class_names1: Sequence[str], class_names2: Sequence[str]) -> bool:
    """Return whether one list begins with the other, as the driving classes do with AVOD's car."""
    return all(name1 == name2 for name1, name2 in zip(class_names1, class_names2, strict=False))


def describe_model(name: str, model: FusionDetector) -> FusionRecord:
    return {
        "model": name,
        "detector": model.model_type,
        "weights": model.compute_fingerprint(),
        "adversary": model.adversary,
        "adversary_budgets": list(model.adversary_epsilons),
    }
