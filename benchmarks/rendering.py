"""Times the dense maps of a real KITTI frame, and the same search in faiss and in pykdtree."""

import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import tensorflow as tf
from pykdtree.kdtree import KDTree

from advdet.data.entry import DatasetEntry
from advdet.data.registry import load_dataset
from advdet.utils.download import get_data_directory
from benchmarks.processes import PEERS_PYTHON
from benchmarks.timing import configure_devices
from fusion_tf.data.depth_maps import render_point_cloud

ROUND_COUNT = 15


def benchmark_rendering() -> None:
    print("Dense maps of KITTI's frame 000000, at 1224 x 370; ms")
    configure_devices()
    timings = time_rendering(
        load_dataset(f"kitti:{get_data_directory()}/kitti", ["all"], ()).entries[0]
    )
    for name, seconds in timings.items():
        print(f"  {name}: {1000 * seconds:.1f} ({seconds / timings['advdet']:.2f}x)")


def time_rendering(entry: DatasetEntry) -> dict[str, float]:
    """Return seconds by method. advdet starts from 3D points, and the peers from projected ones."""
    point_cloud, (width, height) = entry.load_point_cloud(), entry.load().image.size
    pixels = point_cloud.pixels
    visible_points = pixels[((pixels >= 0) & (pixels < (width, height))).all(1)]
    pixel_centers = np.float32(np.argwhere(np.ones((height, width)))[:, ::-1] + 0.5).copy()
    render_compiled = tf.function(
        lambda offsets: render_point_cloud(point_cloud, (height, width), offsets), autograph=False
    )
    zero_offsets = tf.zeros_like(point_cloud.points)
    functions = {
        "advdet": lambda: render_point_cloud(point_cloud, (height, width)),
        "advdet, compiled": lambda: render_compiled(zero_offsets),
        "pykdtree": lambda: KDTree(visible_points).query(pixel_centers, sqr_dists=True),
    }
    rounds = [[timeit.timeit(f, number=1) for f in functions.values()] for _ in range(ROUND_COUNT)]
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, visible_points, pixel_centers)
        script = Path(__file__).with_name("faiss_peer.py")
        faiss_seconds = float(subprocess.check_output([PEERS_PYTHON, script, file.name]))
    return dict(zip(functions, np.median(rounds, 0), strict=True)) | {"faiss, flat": faiss_seconds}
