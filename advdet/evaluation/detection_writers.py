"""A case's outputs as files: its input images, and its detections in COCO's and KITTI's formats."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from math import atan2, remainder, tau
from pathlib import Path
from typing import Any

from advdet.data.class_names import DRIVING_CLASS_NAMES, match_classes
from advdet.data.dataset import DetectionDataset
from advdet.evaluation.case import BatchOutcome
from advdet.evaluation.coco_matching import convert_to_coco_box
from advdet.evaluation.prediction_log import PredictionLog
from advdet.evaluation.visualization import convert_to_pillow_image
from advdet.utils.file_io import write_atomically, write_text


@dataclass(frozen=True)
class ImageWriter:
    """Saves each attacked image under `pictures/`, at the network's resolution, unpadded."""

    run_directory: Path
    dataset: DetectionDataset

    def __call__(self, outcome: BatchOutcome[Any, Any, Any], row: int, dataset_index: int) -> None:
        left, top, right, bottom = outcome.clean_batch.valid_region[row]
        pixels = outcome.prediction.get_input_image(row)[top:bottom, left:right]
        name = self.dataset.png_names[dataset_index]
        with write_atomically(self.run_directory / "pictures" / name) as path:
            convert_to_pillow_image(pixels).save(path, compress_level=1)


def _format_kitti_geometry(xyxy: Sequence[float], box_3d: Sequence[float] | None) -> str:
    """Return columns 3 to 14 of a label. `box_3d` is as in `SceneGeometry.cars`."""
    box = " ".join(f"{value:.4f}" for value in xyxy)
    if box_3d is None:
        return f"-10 {box} -1 -1 -1 -1000 -1000 -1000 -10"
    x, y, z, length, width, height, rotation = box_3d
    alpha, rotation_y = (remainder(angle, tau) for angle in (rotation - atan2(x, z), rotation))
    columns = " ".join(f"{value:.4f}" for value in (height, width, length, x, y, z, rotation_y))
    return f"{alpha:.4f} {box} {columns}"


def write_kitti_results(directory: Path, log: PredictionLog, dataset: DetectionDataset) -> None:
    """Write a file for each frame, also an empty one. Unknown 3D fields hold KITTI's markers."""
    class_mapping = match_classes(dataset.class_names, DRIVING_CLASS_NAMES)
    type_names = {label: DRIVING_CLASS_NAMES[i].capitalize() for label, i in class_mapping.items()}
    for result in log:
        boxes_3d = result["notes"].get("cuboids", repeat(None))
        lines = (
            f"{type_names[label]} -1 -1 {_format_kitti_geometry(xyxy, box_3d)} {score}\n"
            for (*xyxy, label, score), box_3d in zip(result["detections"], boxes_3d, strict=False)
            if label in type_names
        )
        path = (directory / dataset.png_names[result["place"]]).with_suffix(".txt")
        write_text(path, "".join(lines))


def write_coco_results(directory: Path, log: PredictionLog, dataset: DetectionDataset) -> None:
    """Write `detections.json`: COCO results, with the file and class names added."""
    lines_by_index = {}
    for result in log:
        entry = dataset.entries[result["place"]]
        lines_by_index[result["place"]] = ",\n".join(
            json.dumps(
                {
                    "image_id": entry.image_id,
                    "file_name": entry.name,
                    "category_id": dataset.category_ids[row[4]],
                    "category": dataset.class_names[row[4]],
                    "bbox": [round(value, 4) for value in convert_to_coco_box(row)],
                    "score": row[5],
                }
            )
            for row in result["detections"]
        )
    with (
        write_atomically(directory / "detections.json") as path,
        path.open("w", encoding="utf-8") as file,
    ):
        file.write("[")
        chunks = (lines for _, lines in sorted(lines_by_index.items()) if lines)
        print(*chunks, sep=",\n", end="]\n", file=file)
