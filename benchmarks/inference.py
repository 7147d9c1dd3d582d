"""Times detectors and defenses at inference."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from advdet.data.batching import ImageBatch, build_batch_signature, iterate_image_batches
from advdet.data.dataset import DetectionDataset
from advdet.detectors.yolo.presets import load_yolo
from advdet.nn.graph_model import GraphModel
from advdet.runtime.compilation import compile_function
from advdet.structures.boxes import rasterize_boxes
from apm_tf.attacks.static_patch import NoisePatch
from apm_tf.attacks.victim import VictimModel
from apm_tf.defenses.base import Defense
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.registry import load_defense
from apm_tf.defenses.sac import SegmentAndComplete
from apm_tf.defenses.unet import build_sac_graph, initialize_mask_network
from apm_tf.threat_model import ThreatModel
from benchmarks.timing import (
    build_untrained_masknet,
    configure_devices,
    load_pedestrians,
    load_single_image_batches,
    time_batches,
)

IMAGE_COUNT = 16
ROUND_COUNT = 5  # after one for warm-up


def benchmark_inference() -> None:
    print(f"Inference on {IMAGE_COUNT} Penn-Fudan test images with per_object noise; ms per image")
    configure_devices()
    sac = SegmentAndComplete(initialize_mask_network(build_sac_graph(), seed=0).freeze(), None)
    pretrained = load_defense("pretrained").defense
    for name, weights in ("yolov3", "random"), ("yolo-fastest-xl", None):
        detector = load_yolo(name, weights)
        model = DefendedDetector(None, detector)
        add_noise = partial(NoisePatch(name="noise"), VictimModel(model, ThreatModel()))
        batches = load_single_image_batches(load_pedestrians(model).take(IMAGE_COUNT), model)
        batches = [batch._replace(images=add_noise(batch).images) for batch in batches]
        functions = {
            f"{name}, without NMS": partial(_run_network, detector.network),
            "the paper's MaskNet": partial(_run_defense, build_untrained_masknet()),
            "SAC": partial(_run_sac, sac),
            "SAC with our inpainter": partial(
                _run_sac, replace(sac, inpainter=pretrained.inpainter)
            ),
            "pretrained": partial(_run_defense, pretrained),
        }
        timings = time_functions(functions, batches)
        for label, seconds in timings.items():
            fraction = seconds / next(iter(timings.values()))
            print(f"  {detector.image_size[0]} px, {label}: {1000 * seconds:.2f} ({fraction:.1%})")
    model = DefendedDetector(pretrained, detector)
    rate = measure_throughput(model, load_pedestrians(model))
    print(f"  {name} with pretrained, from PNG files to boxes: {rate:.1f} images per second")


def time_functions(
    functions: Mapping[str, Callable[[ImageBatch], object]], batches: Sequence[ImageBatch]
) -> dict[str, float]:
    """Return each function's median seconds per batch, over rounds in which they alternate."""
    signature = build_batch_signature(batches[0].images.shape[1:3])
    compiled = [compile_function(function, signature) for function in functions.values()]
    rounds = [[time_batches(f, batches) for f in compiled] for _ in range(1 + ROUND_COUNT)]
    return dict(zip(functions, np.median(rounds[1:], 0) / len(batches), strict=True))


def measure_throughput(model: DefendedDetector, dataset: DetectionDataset) -> float:
    """Return images per second, with reading, decoding, letterboxing and NMS of every class."""
    classes = tuple(range(len(model.class_names)))
    detect_objects = compile_function(
        lambda images: model.predict(images, classes).detections,
        tf.TensorSpec([None, *model.image_size, 3]),
    )
    detect_objects(tf.zeros([1, *model.image_size, 3]))
    start_time = time.perf_counter()
    batches = iterate_image_batches(dataset, range(len(dataset)), model.image_size, 1, seed=0)
    with ThreadPoolExecutor(len(configure_devices())) as executor:
        list(executor.map(lambda item: detect_objects(item[0].images).scores.numpy(), batches))
    return len(dataset) / (time.perf_counter() - start_time)


def _run_network(network: GraphModel, batch: ImageBatch) -> list[tf.Tensor]:
    return network(batch.images)


def _run_defense(defense: Defense, batch: ImageBatch) -> tf.Tensor:
    return defense(batch.images).images


def _run_sac(sac: SegmentAndComplete, batch: ImageBatch) -> tf.Tensor:
    """An untrained segmenter finds no patch, so its logits are set from the true patches."""
    patch_mask = rasterize_boxes(sac.threat.compute_patch_boxes(batch), batch.images.shape[1:3])
    oracle = replace(sac, network=lambda x: [tf.where(patch_mask, -1.0, sac.network(x)[0] ** 2)])
    return _run_defense(oracle.bind_threat(batch), batch)
