"""Small fusion models and frames that tests share."""

import io
from contextlib import chdir, redirect_stderr
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from factories import IMAGE_SIDE, SIMULATED_NAMES, build_tiny_detector, write_random_image
from PIL import Image

from advdet.data.entry import Annotations, Sample
from advdet.data.point_cloud import CameraCalibration, PointCloud
from fusion_tf.cli import PROGRAM
from fusion_tf.data.frames import FrameBatch, SensorFrame
from fusion_tf.models.avod.config import AvodConfig
from fusion_tf.models.avod.detector import AvodDetector
from fusion_tf.models.initialization import initialize_from_camera_model
from fusion_tf.models.serialization import get_yolo_class
from fusion_tf.models.yolo_fusion import NormalizationStats, YoloFusionDetector

NORMALIZATION_STATS = NormalizationStats((10.0, 1.0), (5.0, 1.0))
CAR, PEDESTRIAN = [8, 6, 30, 28], [40, 10, 52, 36]
# The calibration of `build_random_frame`.
PROJECTION = [[40, 0, 32, 0], [0, 40, 20, 0], [0, 0, 1, 0]]
TO_CAMERA = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
TINY_CFG = """
[net]
width=64
height=64
{layers}
[convolutional]
filters=16
size=1
activation=linear
[yolo]
mask=0,1
anchors=8,22,26,18
classes=3
num=2
scale_x_y=2
""".format(
    layers="".join(
        f"[convolutional]\nbatch_normalize=1\nfilters={filters}\nsize=3\nstride={stride}\npad=1\n"
        "activation=mish\n"
        for filters, stride in ((8, 2), (16, 2), (32, 2), (32, 1))
    )
)


def build_tiny_fusion_model(model_type, class_names=SIMULATED_NAMES):
    """Return a model whose output depends on every input channel."""
    yolo = initialize_from_camera_model(model_type, build_tiny_detector(class_names), 0)
    rng = np.random.default_rng(0)
    for block in yolo.network.blocks:
        kernel = block.kernel.numpy()
        block.kernel.assign(np.where(kernel == 0, rng.normal(0, 0.2, kernel.shape), kernel))
    yolo.network.freeze()
    return get_yolo_class(model_type)(model_type, yolo, NORMALIZATION_STATS)


def build_tiny_avod_model(image_size=(48, 128)):
    config = AvodConfig((18, 41), 0.5, 1 / 16, ((4.2, 1.8, 1.5),))
    return AvodDetector.create_untrained(config, image_size, 0)


def build_random_frame(seed=0, points=500, boxes=((CAR, 0), (PEDESTRIAN, 1))):
    """Return a frame of 64 x 40 pixels, so that the network's input has padding."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (40, IMAGE_SIDE, 3), np.uint8))
    annotations = Annotations.from_rows("a test", [(box, label, False) for box, label in boxes])
    calibration = CameraCalibration.from_forward_x_frame(np.eye(4), (40.0, 40.0), (32.0, 20.0))
    point_cloud = PointCloud.from_points(
        rng.uniform((6, -8, -5), (14, 8, 5), (points, 3)), calibration
    )
    return SensorFrame(Sample(image, annotations), point_cloud)


def build_frame_batch(*frames, start_index=0):
    keys = [np.int32([0, start_index + index]) for index in range(len(frames))]
    return FrameBatch.from_frames(frames, keys, (IMAGE_SIDE, IMAGE_SIDE))


def build_mixed_batch():
    """Return two ordinary frames, a frame without points, and a frame without objects."""
    return build_frame_batch(
        build_random_frame(0),
        build_random_frame(1, points=300),
        build_random_frame(2, points=0),
        build_random_frame(3, boxes=()),
    )


def write_tiny_models(directory):
    """Write the run directories `rgb`, `depth` and `early`, and `tiny.cfg`. Return `directory`."""
    for model_type in "rgb", "depth", "early":
        build_tiny_fusion_model(model_type).save(directory / model_type / "model.npz")
    (directory / "tiny.cfg").write_text(TINY_CFG)
    return directory


def write_yolo_dataset(root, image_count, class_names=SIMULATED_NAMES):
    """Write images 0.png, 1.png and so on, with one box of class 0 each, and no splits."""
    (root / "labels").mkdir(parents=True)
    for index in range(image_count):
        write_random_image(root / f"images/{index}.png", seed=index)
        (root / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    if class_names:
        (root / "classes.txt").write_text("\n".join(class_names))
    return root


def run_in_directory(directory, *arguments, status=0, optimize_graphs=False):
    """Run `fusion-tf` and return its standard error.

    This is for module-scoped fixtures, which precede the `fusion` fixture and the setting of the
    graph optimizer.
    """
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not optimize_graphs})
    with chdir(directory), redirect_stderr(io.StringIO()) as stderr:
        actual_status = PROGRAM.run(arguments)
    assert actual_status == status, stderr.getvalue()
    return stderr.getvalue()


class ForwardTrace(NamedTuple):
    """One traced forward pass of a `YoloFusionDetector`."""

    method_name: str
    convolution_dtypes: frozenset
    is_xla: bool


def record_forward_traces(monkeypatch):
    """Return a list that receives a `ForwardTrace` for each loss or detection in a graph."""
    traces = []

    def patch_method(name):
        method = getattr(YoloFusionDetector, name)

        def call_and_record(*arguments):
            if tf.executing_eagerly():
                return method(*arguments)
            graph = tf.compat.v1.get_default_graph()
            start_index = len(graph.get_operations())
            outputs = method(*arguments)
            operations = graph.get_operations()[start_index:]
            dtypes = frozenset(op.outputs[0].dtype for op in operations if op.type == "Conv2D")
            is_xla = tf.__internal__.get_enclosing_xla_context() is not None
            traces.append(ForwardTrace(name, dtypes, is_xla))
            return outputs

        monkeypatch.setattr(YoloFusionDetector, name, call_and_record)

    patch_method("compute_losses")
    patch_method("detect")
    return traces
