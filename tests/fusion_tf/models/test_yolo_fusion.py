from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from factories import SIMULATED_NAMES, build_tiny_detector
from fusion_factories import (
    NORMALIZATION_STATS,
    build_frame_batch,
    build_random_frame,
    build_tiny_fusion_model,
)

from advdet.data.entry import Modality
from advdet.data.registry import TRAINING_SPLITS, load_dataset
from advdet.detectors.yolo.architectures import build_yolov4
from advdet.detectors.yolo.presets import load_yolo
from fusion_tf.data.depth_maps import render_batch_maps
from fusion_tf.data.frame_cache import FrameCache
from fusion_tf.data.training_loaders import MosaicLoader
from fusion_tf.model_types import MODEL_TYPES
from fusion_tf.models.fusion_architectures import build_fusion_architecture
from fusion_tf.models.initialization import initialize_from_camera_model, initialize_random_yolo
from fusion_tf.models.serialization import read_model_file
from fusion_tf.models.yolo_fusion import NormalizationStats, YoloFusionDetector

FRAMES = build_frame_batch(build_random_frame())
IMAGES, MAPS = (
    FRAMES.camera.images,
    render_batch_maps(FRAMES.point_clouds, FRAMES.valid_region, (64, 64)),
)


def compute_outputs(model, images=IMAGES, maps=MAPS):
    return np.concatenate(
        [np.ravel(x) for x in model.yolo.network(model.build_inputs(images, maps))]
    )


@pytest.mark.parametrize("model_type", ["rgb", "depth", "early", "late"])
def test_model_output_depends_only_on_its_sensors(model_type):
    model = build_tiny_fusion_model(model_type)
    changed = {
        "image": compute_outputs(model, images=1 - IMAGES),
        "lidar": compute_outputs(model, maps=MAPS._replace(depth=2 * MAPS.depth)),
    }
    assert (
        tuple(
            sensor
            for sensor, outputs in changed.items()
            if (outputs != compute_outputs(model)).any()
        )
        == MODEL_TYPES[model_type].sensors
    )


@pytest.mark.parametrize("model_type", ["rgb", "depth", "early", "late"])
def test_model_is_unchanged_by_saving(model_type, tmp_path):
    model = replace(build_tiny_fusion_model(model_type), adversary="car", adversary_epsilons=(2.0,))
    model.save(tmp_path / "model.npz")
    loaded = read_model_file(tmp_path / "model.npz")
    np.testing.assert_array_equal(compute_outputs(loaded), compute_outputs(model))
    assert (loaded.model_type, loaded.adversary, loaded.adversary_epsilons) == (
        model_type,
        "car",
        (2.0,),
    )


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["rgb", "early", "late"])
def test_initialize_from_camera_model_preserves_outputs(model_type, data_directory):
    trained = load_yolo("yolo-fastest", image_size=64)
    initialized = YoloFusionDetector(
        model_type, initialize_from_camera_model(model_type, trained, 0), NORMALIZATION_STATS
    )
    np.testing.assert_allclose(
        compute_outputs(initialized),
        compute_outputs(YoloFusionDetector("rgb", trained, NORMALIZATION_STATS)),
        atol=1e-3,
    )


def test_initialize_from_camera_model_gives_depth_model_that_reads_maps():
    model = YoloFusionDetector(
        "depth",
        initialize_from_camera_model("depth", build_tiny_detector(), 0),
        NORMALIZATION_STATS,
    )
    assert (
        compute_outputs(model) != compute_outputs(model, maps=MAPS._replace(depth=2 * MAPS.depth))
    ).any()


def test_late_fusion_has_two_backbones_and_necks_and_one_head():
    rgb, late = (
        build_yolov4(3).graph,
        build_fusion_architecture(build_yolov4(3), "late").architecture.graph,
    )
    assert (len(rgb.convs), len(late.convs)) == (110, 2 * 104 + 6)
    heads = [late.get_kernel_shape(late.nodes[output].sources[0]) for output in late.outputs]
    assert heads == [(3, 3, 256, 256), (3, 3, 512, 512), (3, 3, 1024, 1024)]


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "size"), [("early", (640, 640)), ("late", (192, 640))])
def test_paper_size_gradient_step_lowers_loss_on_kitti(model_type, size, data_directory, tmp_path):
    """`late` uses a size without padding, to fit in a laptop's memory."""
    data = load_dataset(f"kitti:{data_directory}/kitti", TRAINING_SPLITS, ()).take(2)
    cache = FrameCache(data, size, Modality.POINT_CLOUD, tmp_path)
    cache.populate()
    mean, std, box_sizes = cache.compute_statistics()
    yolo = initialize_random_yolo(model_type, SIMULATED_NAMES, (1, 1), box_sizes, 0).resize_input(
        size
    )
    model = YoloFusionDetector(model_type, yolo, NormalizationStats(mean, std))
    camera, maps = MosaicLoader(cache, 0).load_batch([1])
    inputs, variables = model.build_inputs(camera.images, maps), model.network.trainable_variables

    def compute_loss():
        return sum(model.compute_losses(inputs, camera.ground_truth, True).loss_terms.values())

    with tf.GradientTape() as tape:
        before = compute_loss()
    gradients, _ = tf.clip_by_global_norm(tape.gradient(before, variables), 1.0)
    assert all(np.abs(gradient).max() > 0 for gradient in gradients)
    for variable, gradient in zip(variables, gradients, strict=True):
        variable.assign_sub(1e-3 * gradient)
    assert compute_loss() < before


def test_image_normalization_is_applied_and_saved(tmp_path):
    statistics = NORMALIZATION_STATS._replace(image_mean=0.4, image_std=0.25)
    replace(build_tiny_fusion_model("rgb"), normalization=statistics).save(tmp_path / "model.npz")
    (inputs,) = read_model_file(tmp_path / "model.npz").build_inputs(IMAGES, ())
    np.testing.assert_allclose(inputs, (IMAGES - 0.4) / 0.25, atol=1e-6)
