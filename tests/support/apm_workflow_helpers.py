"""Running `apm-tf` from a shared fixture, and the files that its commands read and write."""

import hashlib
import io
import json
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import tensorflow as tf
from factories import read_records, write_random_image

from advdet.data.datasets.simulated import build_scene, render_sample
from advdet.evaluation.prediction_log import PredictionLog
from apm_tf.cli import PROGRAM

ONE_STEP_FLAGS = ("--steps=1", "--batch_size=2", "--validations=1", "--strategy=single")
CLASS_NAMES_NOTE = "label numbers were read as the detector's classes"


def run_apm(*arguments, use_graph_optimizer=False):
    """Run a command that must succeed, and return its standard output and standard error.

    Unlike the `apm` fixture, this works in a fixture of any scope.
    """
    tf.config.optimizer.set_experimental_options(
        {"disable_meta_optimizer": not use_graph_optimizer}
    )
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = PROGRAM.run(list(map(str, arguments)))
    assert status == 0, errors.getvalue()
    return output.getvalue(), errors.getvalue()


def write_yolo_images(directory, indices, class_name="car"):
    """Write distinct 40 x 30 images. Image i has i + 1 boxes, which identifies it in a journal."""
    for index in indices:
        write_random_image(directory / f"{index:02d}.png", seed=index)
        (directory / f"{index:02d}.txt").write_text("0 0.5 0.5 0.4 0.4\n" * (index + 1))
    if class_name:
        (directory / "classes.txt").write_text(f"{class_name}\n")
    return directory


def render_scene(index):
    """Return a simulated 192 x 192 image that `demo` was not trained on, and its annotations."""
    return render_sample(build_scene(f"val_{index:06d}"))


def write_simulated_cars(directory, image_count, class_name):
    """Write simulated scenes as a YOLO dataset in which only the cars are labeled."""
    directory.mkdir(parents=True)
    (directory / "classes.txt").write_text(f"{class_name}\n")
    for index in range(image_count):
        image, annotations = render_scene(index)
        image.save(directory / f"{index}.png")
        corners = annotations.xyxy[annotations.labels == 0].reshape(-1, 2, 2) / image.width
        rows = np.concatenate([0 * corners[:, 0, :1], corners.mean(1), np.ptp(corners, 1)], 1)
        np.savetxt(directory / f"{index}.txt", rows)
    return directory


def read_scored_indices(run_directory):
    """Return which images of `write_yolo_images` the first case of a run processed."""
    return sorted(len(result["truth"]) - 1 for result in PredictionLog(run_directory / "journal/0"))


def read_training_indices(run_directory, data_directory):
    """Return which images of `write_yolo_images` have their SHA-256 in a run's list."""
    hashes = (run_directory / "training_images.txt").read_text().split()
    paths = sorted(data_directory.glob("*.png"))
    return [int(p.stem) for p in paths if hashlib.sha256(p.read_bytes()).hexdigest()[:16] in hashes]


def read_only_record(run_directory):
    (record,) = read_records(run_directory).values()
    return record


def read_detections(run_directory):
    return json.loads((run_directory / "detections.json").read_text())


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
