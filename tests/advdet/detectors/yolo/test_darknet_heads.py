"""`[region]` with `[reorg]`, and `[yolo]` with `new_coords=1`, against OpenCV's reader."""

import cv2
import numpy as np
import pytest
import tensorflow as tf
from factories import randomize_weights, write_darknet_weights

from advdet.detectors.yolo.box_decoding import build_anchor_grid, decode_predictions
from advdet.detectors.yolo.config import YoloHeadConfig, serialize_heads
from advdet.detectors.yolo.darknet import read_cfg
from advdet.detectors.yolo.detector import YoloDetector
from advdet.detectors.yolo.presets import load_yolo
from advdet.detectors.yolo.yolov3_loss import compute_yolov3_loss
from advdet.errors import UserError
from advdet.nn.graph_model import GraphModel
from advdet.nn.windows import Window, WindowedTensor, WindowScatter
from advdet.structures.boxes import GroundTruth, compute_centers, compute_sizes

HEIGHT, WIDTH = 64, 96
IMAGES = np.random.default_rng(0).random((2, HEIGHT, WIDTH, 3), np.float32)
ALL_CLASSES = tf.constant([[0, 1, 2]] * 2)
CFGS = {
    "region": """[net] width=96 height=64 channels=3
[convolutional] filters=8 size=3 stride=2 pad=1 activation=leaky
[maxpool] size=2 stride=2
[convolutional] filters=8 size=3 stride=1 pad=1 activation=leaky
[convolutional] filters=8 size=3 stride=2 pad=1 activation=leaky
[route] layers=-2
[reorg] stride=2
[route] layers=-1,-3
[convolutional] filters=16 size=1 stride=1 pad=1 activation=linear
[region] anchors=0.6,1.3,3.5,2.25 classes=3 coords=4 num=2 softmax=1 thresh=0""",
    "new_coords": """[net] width=96 height=64 channels=3
[convolutional] filters=8 size=3 stride=2 pad=1 activation=swish
[convolutional] filters=8 size=3 stride=2 pad=1 activation=mish
[convolutional] filters=16 size=1 stride=1 pad=1 activation=logistic
[yolo] mask=0,1 anchors=5,9,14,11,30,20 classes=3 num=3 scale_x_y=2.0 new_coords=1 thresh=0
[route] layers=-3
[convolutional] filters=8 size=3 stride=2 pad=1 activation=swish
[convolutional] filters=8 size=1 stride=1 pad=1 activation=logistic
[yolo] mask=2 anchors=5,9,14,11,30,20 classes=3 num=3 scale_x_y=1.5 new_coords=1 thresh=0""",
}


def write_cfg(directory, text):
    (path := directory / "net.cfg").write_text("\n".join(text.split()) + "\n")
    return path


@pytest.fixture(params=CFGS)
def detector(request, tmp_path):
    """A detector with random weights, read from `net.cfg` and `net.weights` in `tmp_path`."""
    cfg = write_cfg(tmp_path, CFGS[request.param])
    network = randomize_weights(GraphModel(read_cfg(cfg).graph))
    return load_yolo(str(cfg), str(write_darknet_weights(tmp_path / "net.weights", network)))


def test_predictions_equal_opencv(detector, tmp_path):
    net = cv2.dnn.readNetFromDarknet(str(tmp_path / "net.cfg"), str(tmp_path / "net.weights"))
    net.setInput(IMAGES.transpose(0, 3, 1, 2))
    rows = np.concatenate(net.forward(net.getUnconnectedOutLayersNames()), 1)
    xyxy, log_scores = detector.predict_raw(tf.constant(IMAGES), ALL_CLASSES)
    size = [WIDTH, HEIGHT]
    np.testing.assert_allclose(compute_centers(xyxy), rows[..., :2] * size, atol=1e-3)
    np.testing.assert_allclose(compute_sizes(xyxy), rows[..., 2:4] * size, rtol=1e-3, atol=1e-4)
    is_reported = rows[..., 5:] > 0  # OpenCV zeroes the scores that it suppresses
    assert is_reported.sum() > 100
    np.testing.assert_allclose(
        np.exp(log_scores)[is_reported], rows[..., 5:][is_reported], atol=1e-5
    )


def test_scores_of_selected_classes_equal_those_among_all(detector):
    classes = tf.constant([[2], [0]])
    expected = detector.predict_raw(tf.constant(IMAGES), ALL_CLASSES).log_scores.numpy()
    actual = detector.predict_raw(tf.constant(IMAGES), classes).log_scores[..., 0]
    np.testing.assert_allclose(actual, [expected[0, :, 2], expected[1, :, 0]], atol=1e-5)


def test_local_inference_equals_full_inference(detector):
    origin, size = tf.constant([[5, 60], [40, 3]]), (9, 11)
    window = Window.create_clamped(origin, tf.constant(size), size, (HEIGHT, WIDTH))
    windowed_images = WindowedTensor(tf.constant(IMAGES), window)
    pixels, classes = tf.constant(IMAGES[::-1, :9, :11]), tf.constant([[2], [0]])
    results = []
    for predict in (
        detector.build_local_forward(windowed_images, classes),
        lambda x: detector.predict_raw(WindowScatter(windowed_images, None)(x), classes),
    ):
        with tf.GradientTape() as tape:
            tape.watch(pixels)
            predictions = predict(pixels)
        results.append([*predictions, tape.gradient(predictions.log_scores, pixels)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_saved_detector_keeps_head_type(detector, tmp_path):
    detector.save(tmp_path / "detector.npz")
    loaded = YoloDetector.load(tmp_path / "detector.npz")
    assert loaded.architecture == detector.architecture
    assert loaded.compute_fingerprint() == detector.compute_fingerprint()


def test_serialize_heads_omits_flags_that_are_off():
    expected = {"anchors": ((1, 2),), "scale_xy": 1.0, "ignore_iou": 0.7}
    assert serialize_heads((YoloHeadConfig(((1, 2),)),)) == [expected]


def test_training_loss_is_minimal_where_decoding_gives_ground_truth(detector):
    box, grid = [20.0, 12.0, 46.0, 31.0], build_anchor_grid(detector.architecture)
    ground_truth = GroundTruth(tf.constant([[box]]), tf.constant([[1]]), tf.constant([[True]]))
    raw_outputs = tf.Variable(tf.zeros([1, len(grid.cell), 8]))

    @tf.function(autograph=False)
    def apply_gradient_step():
        with tf.GradientTape() as tape:
            loss = compute_yolov3_loss(raw_outputs[:], ground_truth, detector.architecture, grid)
        raw_outputs.assign_sub(0.5 * tape.gradient(loss, raw_outputs))

    for _ in range(150):
        apply_gradient_step()
    xyxy, labels, scores = decode_predictions(raw_outputs[:], grid).select_best_classes()
    best_index = np.argmax(scores[0])
    np.testing.assert_allclose(xyxy[0, best_index], box, atol=0.1)
    assert labels[0, best_index] == 1
    assert scores[0, best_index] > 0.95


def test_read_cfg_treats_silu_as_swish(tmp_path):
    expected = read_cfg(write_cfg(tmp_path, CFGS["new_coords"]))
    assert read_cfg(write_cfg(tmp_path, CFGS["new_coords"].replace("swish", "silu"))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CFGS["new_coords"].replace("layers=-3", "layers=-2"), "reads the output of a head"),
        (
            CFGS["new_coords"].replace("logistic", "linear", 1).replace("new_coords=1", "", 1),
            "the same new_coords=",
        ),
    ],
)
def test_read_cfg_rejects_unsupported_use_of_new_coords(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_cfg(write_cfg(tmp_path, text))
