"""The adapter against each library's `predict` and loss."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_hub_retinanet, build_random_batch

from advdet.detectors.postprocessing import detect_objects
from advdet.errors import UserError
from apm_tf.detectors.registry import load_detector, read_detector_file
from apm_tf.detectors.retinanet import keras_backends

BATCH = build_random_batch([(8, 10, 40, 44), (30, 20, 62, 50)], [(2, 2, 50, 60)], [])
PIXEL_VALUES = np.rint(BATCH.images * 255)


def build_keras_cv_model():
    import keras_cv

    backbone = keras_cv.models.ResNetBackbone(
        stackwise_filters=[64, 4, 4, 4],
        stackwise_blocks=[1, 1, 1, 1],
        stackwise_strides=[1, 2, 2, 2],
        include_rescaling=True,
        block_type="basic_block",
    )
    model = keras_cv.models.RetinaNet(backbone, 3, "xywh")
    kernel, bias = model.classification_head.weights[-2:]
    kernel.assign(20 * kernel)
    bias.assign(0 * bias)
    return model


@pytest.fixture(scope="module", params=["keras-cv", "keras-hub"])
def model_and_adapter(request, tmp_path_factory):
    """A user's model, and the detector loaded from its saved copy."""
    keras.utils.set_random_seed(0)
    path = tmp_path_factory.mktemp("model")
    if request.param == "keras-cv":
        model, path = build_keras_cv_model(), path / "model.keras"
        model.save(path)
    else:
        model = build_hub_retinanet()
        model.save_to_preset(str(path))
    return model, load_detector(str(path), image_size=IMAGE_SIDE)


@pytest.mark.slow
def test_detections_match_library_predict(model_and_adapter):
    model, adapter = model_and_adapter
    model.run_eagerly = True  # tracing its NMS takes longer than running it
    expected, actual = model.predict(PIXEL_VALUES, verbose=0), detect_objects(adapter, BATCH.images)
    xyxy = keras.utils.bounding_boxes.convert_format(
        expected["boxes"], model.bounding_box_format, "xyxy"
    )
    labels = expected["labels"] if "labels" in expected else expected["classes"]
    for row, box_count in enumerate(expected["num_detections"]):
        assert 5 < box_count == np.sum(actual.scores[row] > 0.5)
        np.testing.assert_allclose(
            actual.scores[row, :box_count], expected["confidence"][row, :box_count], 1e-4
        )
        np.testing.assert_allclose(actual.xyxy[row, :box_count], xyxy[row, :box_count], 1e-4, 1e-2)
        np.testing.assert_array_equal(actual.labels[row, :box_count], labels[row, :box_count])


@pytest.mark.slow
def test_training_loss_matches_keras_cv_on_each_image(tmp_path):
    model = build_keras_cv_model()
    model.save(tmp_path / "a.keras")
    model.compile(box_loss="smoothl1", classification_loss="focal")
    actual = load_detector(str(tmp_path / "a.keras"), image_size=IMAGE_SIDE).compute_training_loss(
        *BATCH[:2], False
    )
    for row, box_count in enumerate([2, 1]):
        xyxy = BATCH.ground_truth.xyxy[row : row + 1, :box_count]
        boxes = {
            "boxes": keras.utils.bounding_boxes.convert_format(xyxy, "xyxy", "xywh"),
            "classes": tf.zeros([1, box_count]),
        }
        image = tf.constant(PIXEL_VALUES[row : row + 1])
        expected = model.compute_loss(image, boxes, model(image), None)
        np.testing.assert_allclose(actual[row], expected, 1e-3)
    assert 0 < actual[2] < np.inf


@pytest.mark.slow
def test_saved_copy_with_classes_keeps_weights_of_shared_classes(model_and_adapter, tmp_path):
    _, adapter = model_and_adapter
    adapter.copy_with_classes(["zebra", "class 2"], seed=0).save(tmp_path / "detector.npz")
    before = adapter.predict_raw(BATCH.images[:1], [[2]])
    after = read_detector_file(tmp_path / "detector.npz").predict_raw(BATCH.images[:1], [[1, 0]])
    np.testing.assert_allclose(after.xyxy, before.xyxy, atol=1e-3)
    np.testing.assert_allclose(after.log_scores[..., :1], before.log_scores, atol=1e-4)
    np.testing.assert_allclose(np.exp(after.log_scores[..., 1]), 0.01, atol=1e-3)


@pytest.mark.slow
def test_random_coco_model_matches_preset_parameter_count():
    presets = pytest.importorskip("keras_hub").models.RetinaNetObjectDetector.presets
    detector = load_detector("retinanet", "random")
    assert (
        detector.network.count_params() == presets[keras_backends.COCO_PRESET]["metadata"]["params"]
    )
    assert (detector.image_size, detector.class_names[90]) == ((800, 800), "toothbrush")


def test_load_rejects_stored_function_without_running_it(tmp_path):
    marker_path = str(tmp_path / "ran")
    layer = keras.layers.Lambda(
        lambda x, path: (open(path, "w").close(), x)[1], arguments={"path": marker_path}
    )
    keras.Sequential([keras.Input([1]), layer]).save(tmp_path / "a.keras")
    (tmp_path / "ran").unlink()
    with pytest.raises(UserError, match="not a saved RetinaNet"):
        load_detector(str(tmp_path / "a.keras"))
    config = json.loads(zipfile.ZipFile(tmp_path / "a.keras").read("config.json"))
    text = json.dumps({"format": 1, "retinanet": config}).encode()
    np.savez(tmp_path / "detector.npz", description=np.frombuffer(text, np.uint8))
    with pytest.raises(UserError, match="not an advdet detector"):
        load_detector(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_load_rejects_other_model_type(tmp_path):
    keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]).save(tmp_path / "a.keras")
    with pytest.raises(UserError, match="contains a Sequential"):
        load_detector(str(tmp_path / "a.keras"))
