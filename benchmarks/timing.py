"""What the sections that run in this process share: devices, inputs and the timer."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import tensorflow as tf

from advdet.data.batching import ImageBatch, iterate_image_batches
from advdet.data.dataset import DetectionDataset
from advdet.data.registry import TEST_SPLITS, load_dataset
from advdet.runtime.distribute import create_distributed_context
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.defenses.unet import build_masknet_graph, initialize_mask_network


@cache
def configure_devices() -> tuple[str, ...]:
    """Return the default evaluation devices. Call this before TensorFlow runs anything."""
    tf.get_logger().setLevel("ERROR")
    return create_distributed_context().evaluation_devices


def load_pedestrians(model: DefendedDetector) -> DetectionDataset:
    dataset = load_dataset("pennfudan", TEST_SPLITS, model.class_names)
    return dataset.remap_classes(model.class_names)


def load_single_image_batches(
    dataset: DetectionDataset, model: DefendedDetector
) -> list[ImageBatch]:
    """Return one letterboxed batch for each image."""
    batches = iterate_image_batches(dataset, range(len(dataset)), model.image_size, 1, seed=0)
    return [batch for batch, _ in batches]


def build_untrained_masknet() -> SoftMaskDefense:
    """Return the paper's MaskNet, whose time does not depend on its weights."""
    return SoftMaskDefense(initialize_mask_network(build_masknet_graph(), seed=0).freeze())


def time_batches(function: Callable[[ImageBatch], object], batches: Sequence[ImageBatch]) -> float:
    """Return the wall-clock seconds of `function` on all `batches`, with one thread per device."""
    devices = configure_devices()

    def run_batch(index: int) -> None:
        with tf.device(devices[index % len(devices)]):
            tf.nest.map_structure(np.asarray, function(batches[index]))

    with ThreadPoolExecutor(len(devices)) as executor:
        start_time = time.perf_counter()
        list(executor.map(run_batch, range(len(batches))))
        return time.perf_counter() - start_time
