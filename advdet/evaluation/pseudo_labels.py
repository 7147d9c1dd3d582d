"""Labels for unlabeled images: the detector's own detections on the clean image."""

from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from advdet.data.batching import iterate_image_batches
from advdet.data.dataset import DetectionDataset
from advdet.data.entry import Annotations, DatasetEntry, Sample
from advdet.detectors.base import LoadedDetector
from advdet.detectors.postprocessing import detect_objects
from advdet.errors import UserError
from advdet.runtime.compilation import compile_function
from advdet.structures.image_detections import Found
from advdet.utils import console

MIN_SCORE = 0.5


def add_pseudo_labels(dataset: DetectionDataset, detector: LoadedDetector) -> DetectionDataset:
    """Return `dataset` itself if it has labels, or else labeled by `detector`.

    Raises:
        UserError: The detector finds no object with a score of `MIN_SCORE` or more.
    """
    if dataset.label_source != "none":
        return dataset
    size = detector.image_size
    detect = compile_function(partial(detect_objects, detector), tf.TensorSpec([None, *size, 3]))
    batches = iterate_image_batches(
        dataset, range(len(dataset)), size, 1, 0, resize_mode=detector.resize_mode
    )
    entries, object_count = [], 0
    with console.track_progress("label", len(dataset)) as advance:
        for batch, (sample,) in batches:
            boxes, _, labels, _ = Found.from_detections(
                detect(batch.images),
                batch.valid_region[0],
                sample.original_size,
                detector.class_names,
                MIN_SCORE,
            )
            annotations = Annotations(boxes, labels, np.zeros(len(labels), bool))
            entry = dataset.entries[sample.dataset_index]
            entries.append(replace(entry, load=partial(_load_with_annotations, entry, annotations)))
            object_count += len(labels)
            advance(1)
    if not object_count:
        raise UserError(
            f"The detector finds nothing with a score of {MIN_SCORE} or more in the unlabeled "
            "--data, so there is nothing to attack."
        )
    return replace(dataset, entries=tuple(entries), label_source="detector")


def _load_with_annotations(entry: DatasetEntry, annotations: Annotations) -> Sample:
    return entry.load()._replace(annotations=annotations)
