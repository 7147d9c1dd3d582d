"""The mapping from a `--data` value to its reader."""

from collections.abc import Sequence
from pathlib import Path

from advdet.data.dataset import DetectionDataset
from advdet.data.datasets.coco import read_coco
from advdet.data.datasets.image_directory import read_image_directory
from advdet.data.datasets.inria_pennfudan import read_inria, read_pennfudan
from advdet.data.datasets.kitti import read_kitti
from advdet.data.datasets.pascal_voc import read_voc
from advdet.data.datasets.simulated import (
    DRIVING_LIDARS,
    SCENE_COUNTS,
    read_driving,
    read_simulated,
)
from advdet.data.datasets.yolo.dataset import read_yolo
from advdet.data.splits import select_split
from advdet.errors import UserError
from advdet.utils.download import download_if_missing, get_data_directory

PENNFUDAN_URL = "https://www.cis.upenn.edu/~jshi/ped_html/PennFudanPed.zip"

# Splits in order of preference.
TRAINING_SPLITS = ("train",)
TEST_SPLITS = ("test", "val")
VALIDATION_SPLITS = ("val", "train")


def load_dataset(
    source: str, splits: Sequence[str], class_names: Sequence[str], images: str | None = None
) -> DetectionDataset:
    """Read a dataset's annotations, without decoding or hashing its images.

    Args:
        source: A dataset's name, or FORMAT:PATH.
        splits: Split names in any letter case, the most preferred first. They are ignored if the
            source is one split or has none; the result's `split` says what was read.
        class_names: The detector's, for a source that names no classes.
        images: The image directory of a coco:FILE source.

    Raises:
        UserError: The source or the split is unknown, or the data is missing or malformed.
    """
    source_type, _, location = source.partition(":")
    path = Path(location).expanduser()
    match source_type.lower(), bool(location):
        case "simulated", False:
            return read_simulated(select_split(source, SCENE_COUNTS, splits))
        case "simulated", True if location.lower() in DRIVING_LIDARS:
            return read_driving(select_split(source, SCENE_COUNTS, splits), location.lower())
        case "pennfudan", False:
            return read_pennfudan(download_if_missing("PennFudanPed", PENNFUDAN_URL), splits)
        case "pennfudan", True:
            return read_pennfudan(path, splits)
        case "inria", False:
            return read_inria(_get_installed_path("INRIAPerson", "INRIA Person"), splits)
        case "inria", True:
            return read_inria(path, splits)
        case "coco", False:
            split = select_split(source, ("train", "val"), splits)  # the test split has no labels
            relative_path = f"coco/annotations/instances_{split}2017.json"
            return read_coco(_get_installed_path(relative_path, "COCO 2017"))
        case "coco", True:
            return read_coco(path, Path(images).expanduser() if images else None)
        case "yolo", True:
            return read_yolo(path, splits, class_names)
        case "images", True:
            return read_image_directory(path, class_names)
        case "voc", True:
            return read_voc(path, splits)
        case "video", True:
            from advdet.data.video_io import read_video  # slow to import

            return read_video(path, class_names)
        case "kitti", True:
            return read_kitti(path, splits)
        case "waymo", True:
            from advdet.data.datasets.waymo.dataset import read_waymo  # slow to import

            return read_waymo(path, splits)
        case "tfds", True:
            from advdet.data.datasets.tfds import read_tfds  # slow to import

            # COCO's test split has no labels, so it is read only if nothing else is requested.
            return read_tfds(location, [split for split in splits if split != "test"] or splits)
    raise UserError(
        f"--data={source} is unknown; use simulated, simulated:driving, simulated:calibrated, "
        "pennfudan, coco, inria, or FORMAT:PATH with the format coco, inria, pennfudan, voc, yolo, "
        "images, video, kitti, waymo or tfds."
    )


def _get_installed_path(relative_path: str, dataset_name: str) -> Path:
    if not (path := get_data_directory() / relative_path).exists():
        raise UserError(
            f"{dataset_name} is not downloaded automatically; unpack it so that {path} exists."
        )
    return path
