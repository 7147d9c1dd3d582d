"""Times the defenses with views, through `Pipeline`."""

import time

import numpy as np

import apm_tf
from advdet.data.registry import TEST_SPLITS, load_dataset

DEFENSES = ("none", "certified", "objectseeker")
IMAGE_COUNT = 4


def benchmark_views() -> None:
    print(f"yolo-fastest-xl on {IMAGE_COUNT} Penn-Fudan images, one at a time; median seconds")
    entries = load_dataset("pennfudan", TEST_SPLITS, ()).entries[: IMAGE_COUNT + 1]
    pipelines = [apm_tf.Pipeline("yolo-fastest-xl", defense) for defense in DEFENSES]

    def time_pipeline(pipeline: apm_tf.Pipeline, image: np.ndarray) -> float:
        start_time = time.perf_counter()
        pipeline(image)
        return time.perf_counter() - start_time

    # The defenses alternate, so that a drift in the machine's speed affects all.
    images = [np.asarray(entry.load().image) for entry in entries]
    seconds = [[time_pipeline(pipeline, image) for pipeline in pipelines] for image in images]
    medians = np.median(seconds[1:], 0)  # the first image includes tracing
    for defense, median in zip(DEFENSES, medians, strict=True):
        print(f"  {defense}: {median:.3f}, or {median / medians[-1]:.3f} of ObjectSeeker's")
