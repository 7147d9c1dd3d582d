"""Prints, as JSON, each fusion model's processor time per frame, from points to detections.

Usage: python -m experiments.fusion_timing RUN_DIRECTORY ...
"""

import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from advdet.data.datasets.simulated import read_driving
from advdet.data.entry import Modality
from fusion_tf.attacks.sensor_attack import PerturbedFrames
from fusion_tf.data.frames import build_frame_load_fn
from fusion_tf.evaluation.predictor import FusionPredictor
from fusion_tf.models.serialization import load_model

BATCH_SIZES = (1, 8)
FRAME_COUNT, ROUND_COUNT = 16, 9


def measure_milliseconds(directories: Sequence[str], batch_size: int) -> dict[str, float]:
    """Return each model's median over rounds. The models alternate, so they share any load."""
    models = {Path(directory).name: load_model(directory) for directory in directories}
    dataset, image_size = read_driving("test", "calibrated"), next(iter(models.values())).image_size
    load_batch = build_frame_load_fn(dataset, image_size, 0, Modality.POINT_CLOUD)
    batches = [
        PerturbedFrames.from_clean(load_batch(range(start, start + batch_size))[0])
        for start in range(0, FRAME_COUNT, batch_size)
    ]
    predictors = {name: FusionPredictor(m, dataset.class_indices) for name, m in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUND_COUNT):
        for name, predictor in predictors.items():
            start_time = time.process_time()
            for batch in batches:
                predictor.predict(batch)
            seconds[name].append(time.process_time() - start_time)
    return {
        name: round(1000 * statistics.median(values) / FRAME_COUNT, 2)
        for name, values in seconds.items()
    }


if __name__ == "__main__":
    print(json.dumps({size: measure_milliseconds(sys.argv[1:], size) for size in BATCH_SIZES}))
