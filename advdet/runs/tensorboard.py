"""Records in TensorBoard."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from advdet.runs.results_io import list_figure_files
from advdet.structures.records import EvaluationRecord


@contextmanager
def open_summary_writer(directory: Path | None) -> Iterator[None]:
    """Send `tf.summary` calls to the `tensorboard/` of a run directory, or drop them if `None`."""
    try:
        writer = tf.summary.create_noop_writer()
        if directory:
            writer = tf.summary.create_file_writer(str(directory / "tensorboard"))
        with writer.as_default():
            yield
        writer.close()
    except tf.errors.OpError as error:
        if os.strerror(errno.ENOSPC) in error.message:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory)) from error
        raise


def log_records(
    prefix: str,
    model_names: Sequence[str],
    records: Sequence[EvaluationRecord],
    directory: Path,
    step: int,
) -> None:
    """Write each record's AP and figures, which are in `directory`, to the current writer."""
    for model_name, record in zip(model_names, records, strict=True):
        name = f"{model_name}/{record['attack']}"
        for metric, value in ("ap50", record["ap50"]), ("ap", record["ap"]):
            if value is not None:
                tf.summary.scalar(f"{prefix}_{metric}/{name}", value, step)
        if panels := [np.asarray(Image.open(p)) for p in list_figure_files(directory, record)]:
            tf.summary.image(f"{prefix}_pictures/{name}", np.concatenate(panels, 1)[None], step)
