"""Times each public function on a small input and on a large one, in this process."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import tensorflow as tf

import apm_tf
import fusion_tf
from advdet.data.entry import Modality
from advdet.data.registry import load_dataset
from advdet.utils.download import get_data_directory
from benchmarks.timing import configure_devices
from fusion_tf.data.frames import SensorFrame

DETECTOR = "yolo-fastest-xl"
# A call, as a function of its input's size, and its small and large size.
type Case = tuple[Callable[[int], object], int, int]


def list_apm_cases(directory: Path) -> dict[str, Case]:
    detector = apm_tf.load_detector(DETECTOR)
    photos = [np.asarray(e.load().image) for e in load_dataset("inria", ["test"], ()).entries[:32]]
    pipeline, generator = apm_tf.Pipeline(detector), apm_tf.PatchGenerator(detector, "pgd:10")
    masknet = apm_tf.MaskNet()

    def generate_patches(count: int) -> object:
        objects = np.float32([[[100, 60, 220, 280]]] * count), np.zeros((count, 1), np.int32)
        ground_truth = apm_tf.GroundTruth(*objects, np.ones((count, 1), bool))
        return generator(tf.random.uniform([count, 320, 320, 3]), ground_truth)

    return {
        "load_detector, calls": (
            lambda n: [apm_tf.load_detector(DETECTOR) for _ in range(n)],
            1,
            4,
        ),
        "load_defense, calls": (
            lambda n: [apm_tf.load_defense("pretrained") for _ in range(n)],
            1,
            4,
        ),
        "load_dataset, INRIA images": (lambda n: apm_tf.load_dataset("inria", limit=n), 2, 288),
        "Pipeline, photographs": (lambda n: pipeline(photos[:n]), 1, 32),
        "generate_patches, pgd:10, photographs": (
            lambda n: apm_tf.generate_patches(photos[:n], detector, "pgd:10"),
            1,
            16,
        ),
        "PatchGenerator, pgd:10, images": (generate_patches, 1, 16),
        "MaskNet, images of 416 px": (lambda n: masknet(tf.zeros([n, 416, 416, 3])), 1, 32),
        "evaluate, clean and pgd:10, photographs": (
            lambda n: apm_tf.evaluate("inria", detector, attacks=["clean", "pgd:10"], limit=n),
            2,
            32,
        ),
        "train, paper, updates": (
            lambda n: apm_tf.train(
                "simulated",
                "demo",
                method="paper",
                attack_steps=2,
                limit=32,
                validations=1,
                steps=n,
                out=directory / f"mask-{n}",
            ),
            2,
            20,
        ),
        "export, the mask; also the detector": (
            lambda n: apm_tf.export(
                "pretrained", [None, detector][n - 1], out=directory / f"export-{n}"
            ),
            1,
            2,
        ),
    }


def list_fusion_cases(directory: Path) -> dict[str, Case]:
    entry = load_dataset(f"kitti:{get_data_directory()}/kitti", ["all"], ()).entries[0]
    (image, _), point_cloud, geometry = SensorFrame.from_entry(entry, Modality.BOXES_3D)
    projection = point_cloud.calibration.matrix[:3] @ np.linalg.inv(geometry.to_camera)
    scan = point_cloud.points, projection, geometry.to_camera
    model_directory = directory / "early-2"
    get_pipeline = cache(lambda: fusion_tf.Pipeline(model_directory))
    get_attack = cache(lambda: fusion_tf.SensorAttack(model_directory))
    objects = {"boxes": [[700, 140, 810, 310]], "names": ["pedestrian"]}
    return {
        "train, early, updates": (
            lambda n: fusion_tf.train(
                "simulated", limit=32, validations=1, steps=n, out=directory / f"early-{n}"
            ),
            2,
            40,
        ),
        "load_model, calls": (
            lambda n: [fusion_tf.load_model(model_directory) for _ in range(n)],
            1,
            4,
        ),
        "evaluate, scenes": (
            lambda n: fusion_tf.evaluate("simulated", [model_directory], limit=n),
            2,
            8,
        ),
        "Pipeline, KITTI frames": (
            lambda n: [get_pipeline()(image, *scan) for _ in range(n)],
            1,
            32,
        ),
        "SensorAttack, KITTI frames": (
            lambda n: [get_attack()(image, *scan, **objects) for _ in range(n)],
            1,
            8,
        ),
        "render_depth_maps, KITTI frames": (
            lambda n: [fusion_tf.render_depth_maps(*scan, image.size[::-1]) for _ in range(n)],
            1,
            16,
        ),
    }


def benchmark_python_api() -> None:
    print("Python functions: the size and seconds, small and then large, on the same objects")
    configure_devices()
    with tempfile.TemporaryDirectory() as directory:
        for package, list_cases in ("apm_tf", list_apm_cases), ("fusion_tf", list_fusion_cases):
            for name, (call_function, *sizes) in list_cases(Path(directory)).items():
                timings = []
                for size in sizes:
                    start_time = time.perf_counter()
                    with contextlib.redirect_stdout(io.StringIO()):
                        call_function(size)
                    timings.append(f"{size}: {time.perf_counter() - start_time:.2f}")
                print(f"  {package}.{name}; {', '.join(timings)}", flush=True)
