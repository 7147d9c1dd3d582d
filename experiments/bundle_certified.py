"""`python -m experiments.bundle_certified RUN` makes a run the bundled `certified` defense."""

import shutil
import sys
from pathlib import Path

import numpy as np

from advdet.nn.serialization import load_arrays, save_arrays
from advdet.runs.training_images import TrainingImages
from apm_tf.defenses.certified import VIEW_DETECTOR_FILE, VIEWS_FILE
from apm_tf.defenses.registry import CERTIFIED_DIRECTORY, PRETRAINED_DIRECTORY


def bundle_run(run_directory: Path, output_directory: Path = CERTIFIED_DIRECTORY) -> None:
    """Copy the defense of the `certified` experiment, with its kernels rounded to float16."""
    arrays, description = load_arrays(run_directory / VIEW_DETECTOR_FILE)
    rounded = {name: a.astype(np.float16) if a.ndim > 1 else a for name, a in arrays.items()}
    save_arrays(output_directory / VIEW_DETECTOR_FILE, rounded, **description)
    shutil.copy(run_directory / VIEWS_FILE, output_directory)
    # Both defenses use the same COCO images, of which coco_person/ has only resized copies.
    keys = TrainingImages.from_run(PRETRAINED_DIRECTORY).keys
    coco_images = TrainingImages(frozenset(key for key in keys if key.startswith("coco:")))
    TrainingImages.merge([TrainingImages.from_run(run_directory), coco_images]).write(
        output_directory
    )


if __name__ == "__main__":
    bundle_run(Path(sys.argv[1]))
