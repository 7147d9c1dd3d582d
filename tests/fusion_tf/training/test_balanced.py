from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from fusion_factories import build_frame_batch, build_random_frame, build_tiny_fusion_model

from fusion_tf.attacks.losses import compute_attack_loss
from fusion_tf.attacks.parsing import parse_adversary
from fusion_tf.model_types import PAPER_EPSILONS
from fusion_tf.training.balanced import build_balanced_inputs

pytestmark = pytest.mark.slow

FRAMES = [build_random_frame(seed, points=200) for seed in range(24)]
BATCH = build_frame_batch(*FRAMES)


def build_inputs(model, frames):
    adversary = parse_adversary("balanced", PAPER_EPSILONS, None)
    tensors = tf.nest.map_structure(tf.constant, frames)
    return np.concatenate(build_balanced_inputs(model, model, adversary, tensors), -1)


@pytest.fixture(scope="module")
def result():
    model = build_tiny_fusion_model("early")
    clean = np.concatenate(model.build_inputs(BATCH.camera.images, model.render_lidar(BATCH)), -1)
    balanced = build_inputs(model, BATCH)
    change = np.abs(balanced - clean).max((1, 2))  # [B, channels]
    return SimpleNamespace(
        model=model,
        clean=clean,
        balanced=balanced,
        change=change,
        has_moved_points=change[:, 3:].max(1) > 1e-4,
    )


def test_balanced_moves_points_of_about_half_of_frames(result):
    assert 7 <= result.has_moved_points.sum() <= 17


def test_balanced_uses_full_epsilon_on_every_image(result):
    np.testing.assert_allclose(255 * result.change[:, :3], 2, atol=1e-3)


def test_balanced_lowers_attack_loss_of_every_frame(result):
    before, after = (
        compute_attack_loss(result.model, inputs, BATCH.camera.ground_truth, "loss").numpy()
        for inputs in (result.clean, result.balanced)
    )
    assert (after < before).all()


def test_balanced_is_independent_of_batching(result):
    for index in result.has_moved_points.argmax(), result.has_moved_points.argmin():
        single = build_inputs(result.model, build_frame_batch(FRAMES[index], start_index=index))
        assert np.mean(np.abs(single[0] - result.balanced[index]) > 1e-3) < 0.02
