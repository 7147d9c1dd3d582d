"""Small networks, batches and files that tests share."""

import json
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from advdet.data.batching import collate_samples
from advdet.data.datasets.simulated import read_simulated
from advdet.data.entry import Annotations
from advdet.data.preprocessing import InputSample
from advdet.detectors.yolo.config import YoloArchitecture, YoloHeadConfig
from advdet.detectors.yolo.detector import YoloDetector
from advdet.nn.graph import Add, GraphBuilder, Upsample
from advdet.nn.graph_model import GraphModel
from apm_tf.defenses.hard_mask import HardMaskDefense
from apm_tf.defenses.inpainting import Inpainter
from apm_tf.defenses.masknet import SoftMaskDefense
from apm_tf.defenses.unet import initialize_inpainter_network
from apm_tf.evaluation.cases import EvaluatedModel
from apm_tf.threat_model import ThreatModel

IMAGE_SIDE = 64
SIMULATED_NAMES = ("car", "pedestrian", "cyclist")


def randomize_weights(network, seed=0):
    """Randomize biases and batch norm, whose initial values would hide a wrong formula."""
    rng = np.random.default_rng(seed)
    for block in network.blocks:
        for variable in block.weights:
            if variable.name in ("gamma", "variance"):
                variable.assign(variable * rng.uniform(0.7, 1.2, variable.shape))
            elif variable.name != "kernel":
                variable.assign(variable + rng.normal(0, 0.1, variable.shape))
    return network


def build_tiny_detector(names=SIMULATED_NAMES, seed=0):
    builder = GraphBuilder()
    x = builder.add_conv(builder.add_conv(0, 4, 3, 2), 8, 3, 2)
    x = builder.add(Add((builder.add_conv(x, 8, 3, groups=8), x)))
    x = builder.add_conv(x, 8, 3, 2)
    head = builder.add_conv(x, 2 * (5 + len(names)), 1, batch_norm=False, activation="linear")
    architecture = YoloArchitecture(
        builder.build_graph(head), (YoloHeadConfig(((12, 20), (28, 28))),), (IMAGE_SIDE, IMAGE_SIDE)
    )
    network = randomize_weights(GraphModel(architecture.graph, seed), seed).freeze()
    return YoloDetector(architecture, network, names)


def build_hub_retinanet():
    hub = pytest.importorskip("keras_hub")
    encoder = hub.models.ResNetBackbone(
        [64], [3], [64, 4, 4, 4], [1] * 4, [1, 2, 2, 2], "basic_block"
    )
    converter = hub.layers.RetinaNetImageConverter(
        (IMAGE_SIDE, IMAGE_SIDE), [0.02, 0.01, 0.03], [-2, -1, -3]
    )
    model = hub.models.RetinaNetObjectDetector(
        hub.models.RetinaNetBackbone(encoder, 3, 7, use_p5=True),
        3,
        pre_logits_num_conv_layers=1,
        preprocessor=hub.models.RetinaNetObjectDetectorPreprocessor(converter),
    )
    for weight in model.box_head.weights[-2:]:  # keras-hub drops boxes outside the image
        weight.assign(0.03 * weight)
    return model


def build_tiny_soft_mask(graph=None):
    """Return a defense that masks about 10% of a random image."""
    builder = GraphBuilder()
    logits = builder.add_conv(
        builder.add_conv(builder.add_conv(0, 4, 3, 2), 4, 3, 2),
        1,
        3,
        batch_norm=False,
        activation="linear",
    )
    network = randomize_weights(
        GraphModel(graph or builder.build_graph(builder.add(Upsample((logits,), 4))))
    )
    bias = network.blocks[-1].bias
    bias.assign(bias - np.quantile(network(build_random_batch([]).images)[0], 0.1))
    return SoftMaskDefense(network.freeze())


def build_tiny_inpainter():
    network = initialize_inpainter_network(0)
    kernel = network.blocks[-1].kernel
    kernel.assign(np.random.default_rng(0).normal(0, 0.02, kernel.shape))
    return Inpainter(network.freeze())


def build_tiny_hard_mask(graph=None):
    return HardMaskDefense(build_tiny_soft_mask(graph).network, build_tiny_inpainter())


def build_random_batch(*boxes_per_image, side=IMAGE_SIDE, seed=0):
    """Return a batch of random images whose boxes all have class 0."""
    rng = np.random.default_rng(seed)
    samples = [
        InputSample(
            rng.integers(0, 256, (side, side, 3), np.uint8),
            Annotations.from_rows("a test", [(box, 0, False) for box in boxes]),
            np.int32([0, 0, side, side]),
        )
        for boxes in boxes_per_image
    ]
    keys = [np.int32([seed, index]) for index in range(len(samples))]
    return tf.nest.map_structure(tf.constant, collate_samples(samples, keys))


def write_random_image(path, size=(40, 30), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def write_kitti_dataset(root):
    """Write one validation frame of 40 x 30 pixels. Two of its four points are in view."""
    box_3d = "1.5 1.6 3.9 1 1.5 9 0.1"
    files = {
        "ImageSets/val.txt": "000007\n000009\n",
        "training/label_2/000007.txt": "".join(
            f"{object_type} 0.00 0 -1.5 2 3 12 13 {box_3d}\n"
            for object_type in ("Car", "Truck", "Van", "DontCare")
        ),
        "training/calib/000007.txt": "P2: 50 0 20 0 0 50 15 0 0 0 1 0\nR0_rect: 1 0 0 0 1 0 0 0 1\n"
        "Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0\n",
        "training/velodyne/000007.bin": "",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    points = [[10, 0, 0, 1], [5, 1.5, 0, 1], [-3, 0, 0, 1], [4, 9, 0, 1]]
    np.array(points, "<f4").tofile(root / "training/velodyne/000007.bin")
    write_random_image(root / "training/image_2/000007.png")
    return root


def write_darknet_weights(path, network, version=(0, 2, 0)):
    seen_image_count = struct.pack("<q" if version >= (0, 2) else "<i", 0)
    with path.open("wb") as file:
        file.write(struct.pack("<3i", *version) + seen_image_count)
        for block in network.blocks:
            names = ("bias", "gamma", "mean", "variance") if block.node.batch_norm else ("bias",)
            for name in names:
                file.write(getattr(block, name).numpy().tobytes())
            file.write(block.kernel.numpy().transpose(3, 2, 0, 1).tobytes())
    return path


def read_records(directory):
    records = json.loads((directory / "results.json").read_text())["records"]
    return {
        (record.get("model") or record["defense"], record["attack"]): record for record in records
    }


def read_weight_arrays(path):
    with np.load(path) as archive:
        return {name: archive[name] for name in archive if name != "description"}


def can_lower_to_xla(function, *arguments):
    """Return whether XLA has a kernel for each operation, without the slow compilation."""
    lowered = tf.function(function, jit_compile=True, autograph=False)
    return "ENTRY" in lowered.experimental_get_compiler_ir(*arguments)(stage="hlo")


def load_simulated_dataset(count):
    return read_simulated("train").take(count)


def build_evaluated_model(model):
    return EvaluatedModel.from_model(model, ThreatModel(), load_simulated_dataset(2))


def format_voc_annotation(name):
    """Return the XML for a 40 x 30 image. The second object is difficult, and has a part."""
    format_box = (
        "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format
    )
    return f"""<annotation>
<filename>C:\\old\\name.jpg</filename><size><width>40</width><height>30</height></size>
<object><name>{name}</name>{format_box(3, 4, 20, 25)}</object>
<object><part><name>head</name>{format_box(5, 5, 9, 9)}</part>
<name>person</name><difficult>1</difficult>{format_box(1, 1, 40, 30)}</object>
</annotation>"""
