from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from factories import read_records
from fusion_factories import build_tiny_avod_model

from advdet.data.datasets.kitti import read_kitti
from advdet.data.datasets.simulated import read_driving
from advdet.data.entry import Modality
from advdet.nn.graph_model import GraphModel
from advdet.structures.boxes import compute_pairwise_iou
from fusion_tf.attacks.losses import compute_attack_loss
from fusion_tf.config import FusionTrainConfig
from fusion_tf.data.frame_cache import FrameCache
from fusion_tf.data.frames import FrameBatch, SensorFrame, build_frame_load_fn
from fusion_tf.data.training_loaders import PointCloudLoader
from fusion_tf.model_types import OBJECTIVES
from fusion_tf.models.avod import losses
from fusion_tf.models.avod.config import AvodConfig, fit_anchor_sizes
from fusion_tf.models.avod.network import sample_camera_weight
from fusion_tf.models.serialization import read_model_file
from fusion_tf.training.model_builder import ModelBuilder

PAPER_CONFIG = Path(__file__).parents[4] / "configs/avod-paper/plain.flags"
SIZE, CAR = (48, 128), (4.2, 1.8, 1.5)
DATA = read_driving("val").remap_classes(["car"])
load_frames = build_frame_load_fn(DATA, SIZE, 0, Modality.BOXES_3D)


@pytest.fixture(scope="module")
def tiny_model():
    return build_tiny_avod_model(SIZE)


def run_detection(model, frames):
    return model.detect(model.build_inputs(frames.camera.images, model.render_lidar(frames)), (0,))


@pytest.mark.parametrize("source", ["simulated", "kitti"])
def test_project_to_image_matches_2d_boxes_after_augmentation(source, tiny_model, request):
    data, ious = DATA, []
    if source == "kitti":
        data = read_kitti(request.getfixturevalue("data_directory") / "kitti", ["all"])
    for index, entry in enumerate(data.remap_classes(["car"]).entries[:10]):
        frame = SensorFrame.from_entry(entry, Modality.BOXES_3D).resize_to_fit((96, 256))
        frames = FrameBatch.from_frames(
            [frame.augment(np.random.default_rng(index))], [[0, 0]], (96, 256)
        )
        avod_inputs, ground_truth = tiny_model.render_lidar(frames), frames.camera.ground_truth
        iou = compute_pairwise_iou(
            ground_truth.xyxy,
            avod_inputs.clip_boxes(avod_inputs.project_to_image(avod_inputs.cars)),
        )
        ious += np.max(iou, -1)[ground_truth.valid].tolist()
    assert len(ious) > 8
    assert min(ious) > 0.7


@pytest.mark.slow
def test_attack_losses_have_gradients_in_all_channels_and_axes(tiny_model):
    frames, _ = load_frames([0, 1, 2, 3])
    frames = tf.nest.map_structure(
        lambda array: np.repeat(array[frames.camera.ground_truth.valid[:, 0]][:1], 4, 0), frames
    )
    variables = tf.constant(frames.camera.images), tf.zeros_like(frames.point_clouds.points)
    with tf.GradientTape() as tape:
        tape.watch(variables)
        inputs = tiny_model.build_inputs(
            variables[0], tiny_model.render_lidar(frames, variables[1], 1.0)
        )
        loss = compute_attack_loss(
            tiny_model, inputs, frames.camera.ground_truth, tf.range(len(OBJECTIVES))
        )
    for gradient in tape.gradient(loss, variables):
        assert np.isfinite(gradient).all()
        assert (np.abs(gradient).reshape(4, -1, 3).max(1) > 0).all()


def test_camera_pyramid_has_gradient_with_negative_biases():
    camera = GraphModel(AvodConfig((18, 41), 0.5, 1 / 16, (CAR,)).build_graphs()["camera"], 0)
    for block in camera.blocks[-2:]:
        block.bias.assign_sub(1e3 * tf.ones_like(block.bias))
    images = tf.random.stateless_normal([1, *SIZE, 3], (0, 0))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        maps = camera(images)
    assert all(np.any(tape.gradient(feature_map, images)) for feature_map in maps)


@pytest.mark.slow
def test_detect_is_unchanged_by_batching_and_saving(tiny_model, tmp_path):
    replace(tiny_model, adversary="lidar", adversary_epsilons=(0.15,)).save(tmp_path / "model.npz")
    loaded = read_model_file(tmp_path / "model.npz")
    assert (loaded.compute_fingerprint(), loaded.adversary) == (
        tiny_model.compute_fingerprint(),
        "lidar",
    )
    batched, single = (
        run_detection(tiny_model, load_frames([0, 1])[0]),
        run_detection(loaded, load_frames([1])[0]),
    )
    assert single[0].scores[0, 0] > 0
    for batched_values, single_values in zip(*map(tf.nest.flatten, (batched, single)), strict=True):
        np.testing.assert_allclose(batched_values[1, :3], single_values[0, :3], atol=1e-3)


def test_frame_without_points_has_no_detections_and_zero_loss(tiny_model):
    frames, _ = load_frames([0])
    frames = frames._replace(
        point_clouds=frames.point_clouds._replace(valid=~frames.point_clouds.valid)
    )
    assert not np.any(run_detection(tiny_model, frames)[0].scores)
    inputs = tiny_model.build_inputs(frames.camera.images, tiny_model.render_lidar(frames))
    assert (
        sum(tiny_model.compute_losses(inputs, frames.camera.ground_truth, True).loss_terms.values())
        == 0
    )


def test_path_drop_has_paper_probabilities():
    random_keys = np.random.default_rng(0).integers(2**31, size=(3000, 2), dtype=np.int32)
    weights, counts = np.unique(tf.function(sample_camera_weight)(random_keys), return_counts=True)
    assert weights.tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(counts / 3000, [0.095, 0.81, 0.095], atol=0.02)


def test_sample_boxes_caps_positives_and_ignores_intermediate_iou():
    x_offsets = np.repeat(np.float32([0.1, 1.6, 3.9]), 20)  # IoU 0.95, 0.45 and 0.04
    blocks = np.float32([[[x, 1.6, 20, 4.2, 1.5, 1.8] for x in x_offsets]])
    cars, valid = np.float32([[[0, 1.6, 20, *CAR, 0]]]), np.arange(60)[None] < 43
    sampled = losses.sample_boxes(
        blocks, valid, tf.constant(cars), losses.SamplerConfig(0.3, 0.5, 16), tf.constant([[0, 1]])
    )
    groups = (sampled.indices // 20).numpy()
    assert groups[sampled.valid > 0].tolist() == [0] * 8 + [2] * 3
    assert groups[sampled.positive > 0].tolist() == [0] * 8
    predictions = tf.zeros([1, 16, 2]) + [0.5, 3]
    np.testing.assert_allclose(sampled.compute_regression_loss(predictions, 0.0), 0.125 + 2.5)
    np.testing.assert_allclose(sampled.compute_class_loss(0 * predictions), np.log(2), rtol=1e-6)


def test_fit_anchor_sizes_returns_two_centroids():
    cars = np.zeros((6, 7))
    cars[:, 3:6] = np.repeat([[3.4], [3.5], [3.6], [4.4], [4.5], [4.6]], 3, 1)
    assert fit_anchor_sizes(cars) == ((3.5,) * 3, (4.5,) * 3)
    assert fit_anchor_sizes(cars[:1]) == ((3.4,) * 3,) * 2


@pytest.mark.slow
def test_paper_size_gradient_step_lowers_loss_on_kitti(data_directory, tmp_path):
    config = FusionTrainConfig.from_keywords({"flagfile": PAPER_CONFIG, "model": "avod"})
    data = read_kitti(data_directory / "kitti", ["all"]).remap_classes(["car"])
    data, builder = replace(data, entries=data.entries[8:9]), ModelBuilder.from_config(config)
    cache = FrameCache(data, builder.select_image_size(data), Modality.BOXES_3D, tmp_path)
    cache.populate()
    model = builder.build_model(cache)
    assert (model.image_size, model.config.bev_shape) == ((360, 1200), (700, 800))
    assert model.network.subnetworks["refiner"].blocks[0].kernel.shape == (1, 1, 7 * 7 * 32, 2048)
    frames = PointCloudLoader(cache, 0).load_batch([1])  # path drop keeps both views in this one
    inputs = model.build_inputs(frames.camera.images, model.render_lidar(frames))
    variables = model.network.trainable_variables

    def compute_loss():
        outputs = model.compute_losses(inputs, frames.camera.ground_truth, True, True)
        return sum(outputs.loss_terms.values())

    with tf.GradientTape() as tape:
        before = compute_loss()
    gradients, _ = tf.clip_by_global_norm(tape.gradient(before, variables), 1.0)
    by_variable = dict(zip(map(id, variables), gradients, strict=True))
    for subnetwork in model.network.subnetworks.values():
        assert np.abs(by_variable[id(subnetwork.blocks[0].kernel)]).max() > 0
    for variable, gradient in zip(variables, gradients, strict=True):
        variable.assign_sub(1e-2 * gradient)
    assert compute_loss() < before


@pytest.mark.slow
def test_adversarially_trained_model_writes_3d_results(tiny_model, fusion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model.save(tmp_path / "plain/model.npz")
    short_flags = "--limit=4", "--batch_size=2"
    fusion(
        "train",
        *short_flags,
        "--init=plain",
        "--adversary=joint",
        "--steps=1",
        "--strategy=single",
        "--out=a",
    )
    assert {"--gamma=0.15", "--learning_rate=5e-05"} <= set(Path("a/run.flags").read_text().split())
    assert (
        read_model_file(tmp_path / "a/model.npz").compute_fingerprint()
        != tiny_model.compute_fingerprint()
    )
    assert ("a", "image:2+lidar:0.15:objective=box") in read_records(tmp_path / "a")

    fusion("detect", *short_flags, "--model=a", "--out=d")
    rows = np.loadtxt("d/kitti/test_000000.txt", usecols=range(3, 16), ndmin=2)
    alpha, left, _, right, _, height, width, length, x, y, z, rotation, _ = rows.T
    np.testing.assert_allclose(np.cos(alpha), np.cos(rotation - np.arctan2(x, z)), atol=1e-3)
    np.testing.assert_allclose([height.mean(), y.mean()], [1.5, 1.65], atol=0.5)
    assert (np.maximum(width, length) > 3).all()
    center_x = np.clip(128 + 190 * x / z, 0, 256)
    assert ((left <= center_x) & (center_x <= right)).all()
