"""Darknet files, checked against OpenCV's reader."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import tensorflow as tf
from factories import build_tiny_detector, randomize_weights, write_darknet_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from advdet.data.class_names import COCO_NAMES
from advdet.detectors.postprocessing import detect_objects
from advdet.detectors.yolo import architectures
from advdet.detectors.yolo.darknet import count_weights, read_cfg, read_weights
from advdet.detectors.yolo.detector import YoloDetector
from advdet.detectors.yolo.presets import load_yolo
from advdet.errors import UserError
from advdet.nn.graph_model import GraphModel

PRETRAINED_FILE_STEMS = {
    "yolo-fastest-xl": "yolo-fastest-1.1-xl",
    "yolo-fastest": "yolo-fastest-1.1",
    "mobilenet-yolov3": "MobileNetV2-YOLOv3-Nano-coco",
}
CFG = """[net]
width=32
height=32
[convolutional]
batch_normalize=1
filters=4
size=3
stride=2
pad=1
activation=leaky
[convolutional]
filters=6
size=1
pad=1
activation=linear
[yolo]
mask=1
anchors=4,6, 10,12
classes=1
"""


def load_dog_image(data_directory, size):
    return np.float32(Image.open(data_directory / "darknet/dog.jpg").resize(size[::-1]))[None] / 255


def load_opencv_network(cfg, weights, graph):
    """OpenCV adds 1e-6 to each variance where Darknet adds 1e-5, so add the difference."""
    content = bytearray(Path(weights).read_bytes())
    weight_values, start = np.frombuffer(content, "<f4", offset=20), 0
    for index, conv in graph.convs.items():
        start += conv.filters * (4 if conv.batch_norm else 1)
        if conv.batch_norm:
            weight_values[start - conv.filters : start] += 9e-6
        start += np.prod(graph.get_kernel_shape(index))
    return cv2.dnn.readNetFromDarknet(np.fromfile(cfg, np.uint8), np.frombuffer(content, np.uint8))


def assert_equals_opencv(detector, cfg, weights, images):
    net = load_opencv_network(cfg, weights, detector.network.graph)
    net.enableWinograd(False)
    heads = list(net.getUnconnectedOutLayersNames())
    convs = [f"conv_{int(name.partition('_')[2]) - 1}" for name in heads]
    net.setInput(images.transpose(0, 3, 1, 2))
    outputs = net.forward([*convs, *heads])
    for actual, expected in zip(detector.network(images), outputs[: len(convs)], strict=True):
        assert expected.std((1, 2)).mean() > 0.02  # the outputs depend on the image
        np.testing.assert_allclose(actual, expected.transpose(0, 2, 3, 1), rtol=0, atol=1e-3)

    rows = np.concatenate(outputs[len(convs) :])  # normalized center and size, objectness, scores
    predictions = detector.predict_raw(tf.constant(images), tf.range(80)[None])
    xyxy = predictions.xyxy[0].numpy() / images.shape[1]
    boxes = np.concatenate([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]], 1)
    np.testing.assert_allclose(boxes, rows[:, :4], rtol=1e-3, atol=1e-4)
    is_reported = rows[:, 5:] > 0  # OpenCV zeroes low scores
    np.testing.assert_allclose(
        np.exp(predictions.log_scores[0])[is_reported], rows[:, 5:][is_reported], atol=1e-3
    )


@pytest.mark.parametrize("name", PRETRAINED_FILE_STEMS)
def test_pretrained_detectors_match_opencv(name, data_directory):
    detector, stem = load_yolo(name), data_directory / "darknet" / PRETRAINED_FILE_STEMS[name]
    assert_equals_opencv(
        detector, f"{stem}.cfg", f"{stem}.weights", load_dog_image(data_directory, (320, 320))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov3", "yolov3-tiny", "yolov3-spp", "yolov4", "yolov4-tiny"])
def test_built_architectures_match_opencv_on_official_cfg(name, data_directory, tmp_path):
    network = load_yolo(name, "random").network
    weights = write_darknet_weights(tmp_path / "random.weights", randomize_weights(network))
    cfg = tmp_path / "416.cfg"
    cfg.write_text((data_directory / f"darknet/{name}.cfg").read_text().replace("=608", "=416"))
    detector = load_yolo(name, str(weights))
    assert detector.copy_with_resize_mode("stretch").architecture == read_cfg(cfg)
    assert_equals_opencv(detector, cfg, weights, load_dog_image(data_directory, (416, 416)))
    weights.unlink()


@pytest.mark.parametrize(
    ("architecture", "weight_count", "trainable_count"),
    [
        (architectures.build_yolov3(), 62_001_757, 61_949_149),
        (architectures.build_yolov3_tiny(), 8_858_734, 8_852_366),
        (architectures.build_yolov3(spp=True), 63_052_381, 62_998_749),
        (architectures.build_yolov4(), 64_429_405, 64_363_101),
        (architectures.build_yolov4_tiny(), 6_062_814, 6_056_606),
    ],
)
def test_parameter_counts_match_official_files(architecture, weight_count, trainable_count):
    network = GraphModel(architecture.graph)
    assert count_weights(architecture.graph) == network.count_params() == weight_count
    assert sum(np.prod(variable.shape) for variable in network.trainable_weights) == trainable_count


def test_pretrained_detector_finds_objects_in_dog_image(data_directory):
    predictions = detect_objects(
        load_yolo("yolo-fastest-xl"), load_dog_image(data_directory, (320, 320))
    )
    assert {COCO_NAMES[label] for label in predictions.labels[0, :3]} == {"dog", "bicycle", "car"}
    assert predictions.scores[0, 2] > 0.7


@pytest.mark.parametrize("version", [(0, 1, 0), (0, 2, 5)])
def test_read_weights_accepts_both_header_lengths(version, tmp_path):
    network = build_tiny_detector().network
    path = write_darknet_weights(tmp_path / "toy.weights", network, version)
    assert read_weights(path, network.graph).compute_fingerprint() == network.compute_fingerprint()


@pytest.mark.parametrize("corrupt_fn", [lambda b: b[:-4], lambda b: b + bytes(4), lambda b: b[:5]])
def test_read_weights_rejects_wrong_file_size(corrupt_fn, tmp_path):
    network = build_tiny_detector().network
    path = write_darknet_weights(tmp_path / "toy.weights", network)
    path.write_bytes(corrupt_fn(path.read_bytes()))
    with pytest.raises(UserError, match=r"toy\.weights"):
        read_weights(path, network.graph)


@pytest.mark.parametrize(
    "reformatted",
    [
        CFG.replace("\n", "\r\n\r\n"),
        "\ufeff# My detector\n" + CFG.upper(),
        CFG.replace("=", " = ").replace("\n", "  # note\n"),
    ],
)
def test_read_cfg_ignores_formatting(reformatted, tmp_path):
    (tmp_path / "a.cfg").write_text(CFG)
    (tmp_path / "b.cfg").write_text(reformatted, newline="", encoding="utf-8")
    assert read_cfg(tmp_path / "b.cfg") == read_cfg(tmp_path / "a.cfg")
    assert read_cfg(tmp_path / "b.cfg").heads[0].anchors == ((10, 12),)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[yolo]", "[detection]", r"line 16, \[detection\]"),
        ("[yolo]", "[region]", "softmax=0 is not supported"),
        ("[yolo]", "[region]\nsoftmax=1\ntree=9k.tree", "tree=9k.tree is not supported"),
        ("[yolo]", "[region]\nsoftmax=1\nnum=3", "num=3 is invalid"),
        ("[yolo]", "[yolo]\nnew_coords=1", "must be a logistic 1x1 convolution"),
        ("leaky", "leaky\n[reorg]\nstride=4", "square must divide the 4 input channels"),
        ("leaky", "leaky\n[reorg]\nreverse=1", "reverse=1 is not supported"),
        ("classes=1", "classes=2", "filters=7"),
        ("stride=2", "dilation=2", "dilation=2 is not supported"),
        ("leaky", "selu", "activation selu"),
        ("filters=4", "filters=4000000000", "limit"),
        ("[net]", "", "line 2"),
        ("width=32", "", r"line 1, \[net\]: width= is missing"),
        ("width=32", "width=33", "width=33 and height=32 .* multiples of .* 2"),
        ("size=3", "size=three", "size=three is invalid; expected an integer"),
        ("mask=1", "mask=2", "mask=2 is invalid; expected an integer from 0 to .* 1"),
        ("4,6, 10,12", "4,6, 10", "anchors= has 3 values"),
        ("4,6, 10,12", "4,6, 10,nan", "anchors=4,6,10,nan is invalid"),
        ("leaky", "leaky\n[route]\nlayers=-2", "layers=-2 is invalid"),
        ("leaky", "leaky\n[upsample]\nstride=5000", "stride=5000 is invalid"),
        ("leaky", "leaky\n[upsample]\nstride=4", "its stride is 1/2 pixels"),
    ],
)
def test_read_cfg_error_names_cause(old, new, message, tmp_path):
    (tmp_path / "a.cfg").write_text(CFG.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_cfg(tmp_path / "a.cfg")


def test_load_yolo_reads_class_names_file(tmp_path):
    (tmp_path / "a.cfg").write_text(CFG)
    (tmp_path / "names").write_text("\r\n stop sign \r\n\r\n")
    network = YoloDetector.create_untrained(read_cfg(tmp_path / "a.cfg"), ["x"], 0).network
    weights = write_darknet_weights(tmp_path / "a.weights", network)
    detector = load_yolo(str(tmp_path / "a.cfg"), str(weights), str(tmp_path / "names"))
    assert detector.class_names == ("stop sign",)


@pytest.mark.parametrize(
    ("option", "expected"),
    [("", "stretch"), ("letter_box=0", "stretch"), ("letter_box=1", "letterbox")],
)
def test_read_cfg_stretches_unless_letter_box_is_set(option, expected, tmp_path):
    (tmp_path / "a.cfg").write_text(CFG.replace("[net]", f"[net]\n{option}"))
    assert read_cfg(tmp_path / "a.cfg").resize_mode == expected


@pytest.mark.parametrize(
    ("filters", "expected"),
    [(512, f"{4096**2 * (3 + 512 + 6):,} activations"), (4, f"{4096**2:,} predictions")],
)
def test_read_cfg_rejects_network_above_memory_limits(filters, expected, tmp_path):
    text = CFG.replace("=32", "=4096").replace("stride=2", "stride=1")
    (tmp_path / "a.cfg").write_text(text.replace("filters=4", f"filters={filters}"))
    with pytest.raises(UserError, match=rf"a\.cfg computes {expected} per image"):
        read_cfg(tmp_path / "a.cfg")


ALL_LAYERS_CFG = """[net] width=24 height=24 channels=3 letter_box=1
[convolutional] batch_normalize=1 filters=4 size=3 stride=2 pad=1 activation=leaky
[convolutional] filters=4 size=3 groups=2 padding=1 activation=mish
[shortcut] from=-2 activation=linear
[maxpool] size=2 stride=2
[maxpool] size=3 stride=1 padding=2
[upsample] stride=2
[route] layers=-1,0 groups=2 group_id=1
[dropout]
[convolutional] filters=6 size=1 stride=1 activation=linear
[yolo] mask=1 anchors=4,6,10,12 classes=1 scale_x_y=1.1 ignore_thresh=.7
""".split()
FUZZ_VALUES = ["", *"0 1 2 3 4 6 -1 -3 255 5000 0.5 nan inf 1,2 , x é".split(), "9" * 5000]


def test_read_cfg_accepts_every_supported_layer_type(tmp_path):
    (tmp_path / "a.cfg").write_text("\n".join(ALL_LAYERS_CFG))
    assert read_cfg(tmp_path / "a.cfg").graph.channels == [3, 4, 4, 4, 4, 4, 4, 2, 2, 4, 6]


@st.composite
def mutate_cfg(draw):
    lines = list(ALL_LAYERS_CFG)
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.integers(0, len(lines) - 1))
        key, value = lines[index].partition("=")[0], draw(st.sampled_from(FUZZ_VALUES))
        changed_line, other_line = f"{key}={value}", draw(st.sampled_from(ALL_LAYERS_CFG))
        replacements = [[changed_line], [], [other_line, lines[index]]]
        lines[index : index + 1] = draw(st.sampled_from(replacements))
    return "\n".join(lines)


@pytest.mark.slow
@settings(max_examples=400)
@given(mutate_cfg())
def test_mutated_cfg_runs_or_raises_single_line_user_error(tmp_path, text):
    (tmp_path / "a.cfg").write_text(text)
    try:
        detector = load_yolo(str(tmp_path / "a.cfg"), "random")
    except UserError as error:
        message = str(error)
    else:
        predictions = detector.predict_raw(
            tf.zeros([1, *detector.image_size, 3]), tf.constant([[0]])
        )
        assert np.isfinite(predictions.xyxy).all()
        return
    assert re.fullmatch(r".*a\.cfg.{1,300}", message)
    assert not re.search("literal|out of range|zip|convert", message)
