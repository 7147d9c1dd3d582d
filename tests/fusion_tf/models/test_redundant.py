from dataclasses import replace

import numpy as np
import pytest
from factories import build_tiny_detector
from fusion_factories import build_frame_batch, build_random_frame, build_tiny_fusion_model

from advdet.structures.boxes import Detections
from fusion_tf.attacks.losses import compute_attack_loss
from fusion_tf.attacks.parsing import parse_sensor_attack
from fusion_tf.attacks.sensor_attack import SensorOptimizer
from fusion_tf.models.initialization import initialize_from_camera_model
from fusion_tf.models.serialization import read_model_file

FRAMES = build_frame_batch(build_random_frame())
IMAGES, CLASSES = FRAMES.camera.images, np.int32([[0, 1, 2]])


@pytest.fixture(scope="module")
def model():
    return build_tiny_fusion_model("redundant")


def predict_by_head(model, images=IMAGES, offsets=None):
    inputs = model.build_inputs(images, model.render_lidar(FRAMES, offsets))
    return np.concatenate(model.predict_raw(inputs, CLASSES), -1).reshape(3, -1)


def test_single_sensor_heads_ignore_the_other_sensor(model):
    clean, offsets = predict_by_head(model), np.ones_like(FRAMES.point_clouds.points)
    assert (predict_by_head(model, 1 - IMAGES) != clean).any(1).tolist() == [True, True, False]
    assert (predict_by_head(model, offsets=offsets) != clean).any(1).tolist() == [True, False, True]


def test_fused_and_camera_heads_start_as_the_camera_model():
    camera_model = build_tiny_detector()
    yolo = initialize_from_camera_model("redundant", camera_model, 0)
    channels = np.concatenate([IMAGES, IMAGES[..., :2]], -1)
    fused, camera, _ = np.split(yolo.predict_raw(channels, CLASSES).log_scores, 3, 1)
    expected = camera_model.predict_raw(IMAGES, CLASSES).log_scores
    np.testing.assert_allclose([fused, camera], [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(("adversary", "first_label"), [("none", 1), ("balanced", 0)])
def test_only_balanced_model_ranks_weaker_camera_candidate_first(
    model, monkeypatch, adversary, first_label
):
    fused, camera, lidar = (
        Detections(np.float32([[[x, 0, x + 9, 9]]]), np.int32([[label]]), np.float32([[score]]))
        for x, label, score in ((0, 2, 0), (20, 0, 0.4), (40, 1, 0.9))
    )
    monkeypatch.setattr(type(model), "detect_by_head", lambda *_: (fused, [camera, lidar]))
    detections, _ = replace(model, adversary=adversary).detect((), (0, 1, 2))
    assert detections.labels[0, :2].numpy().tolist() == [first_label, 1 - first_label]


def test_saved_model_merges_as_before(model, tmp_path):
    model.save(tmp_path / "model.npz")
    expected, actual = (
        m.detect(m.build_inputs(IMAGES, m.render_lidar(FRAMES)), (0, 1, 2))[0]
        for m in (model, read_model_file(tmp_path / "model.npz"))
    )
    assert expected.scores[0, 0] > 0
    np.testing.assert_array_equal(actual.scores, expected.scores)


@pytest.mark.slow
def test_attacks_on_the_merge_lower_their_losses_below_noise(model):
    optimizer = SensorOptimizer(model)

    def compute_loss(objective, steps):
        attack = parse_sensor_attack(f"image:8+lidar:0.3:objective={objective}:steps={steps}")
        frames, offsets = optimizer(attack, FRAMES).inputs
        inputs = model.build_inputs(frames.camera.images, model.render_lidar(frames, offsets))
        return compute_attack_loss(model, inputs, FRAMES.camera.ground_truth, objective)[0]

    for objective in "outrank", "displace":
        assert compute_loss(objective, 5) < compute_loss(objective, 0)
