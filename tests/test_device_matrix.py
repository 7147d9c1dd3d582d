"""Every model and training method on the GPU path, with two logical CPU devices as two GPUs.

XLA refuses a variable of the other device, as it does on a GPU. Each reference computes everything
on the first device, without XLA.
"""

from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from attack_helpers import compute_patch_mask
from detector_factories import DETECTOR_FACTORIES
from factories import (
    IMAGE_SIDE,
    build_random_batch,
    build_tiny_detector,
    build_tiny_hard_mask,
    build_tiny_soft_mask,
    load_simulated_dataset,
)
from fusion_factories import build_tiny_avod_model, build_tiny_fusion_model

from advdet.certification import objectseeker
from advdet.certification.merge import MergeRule
from advdet.certification.views import ViewSet
from advdet.data.datasets.simulated import read_driving
from advdet.data.entry import Modality
from advdet.data.training_loader import AugmentedImageLoader
from advdet.nn.windows import WindowedTensor
from advdet.runtime.compilation import TraceOptions, compile_function
from advdet.training.optimizers import create_sgd
from advdet.training.trainer import TrainerConfig, run_training_loop
from apm_tf.attacks.losses import build_patch_loss
from apm_tf.attacks.registry import load_attack
from apm_tf.attacks.victim import VictimModel
from apm_tf.config import METHOD_DEFAULTS, DetectorConfig, TrainConfig
from apm_tf.defenses import unet
from apm_tf.defenses.certified import CertifiedDefense
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.handle import DefenseHandle
from apm_tf.defenses.registry import load_defense
from apm_tf.defenses.sac import SegmentAndComplete
from apm_tf.detectors.detr import network as detr_network
from apm_tf.detectors.handle import DetectorHandle
from apm_tf.threat_model import ThreatModel
from apm_tf.training.distillation import build_distillation_phase
from apm_tf.training.finetuning import build_finetuning_phase
from apm_tf.training.printable_patch import (
    DEFAULT_PALETTE,
    PrintablePatch,
    build_printable_patch_phase,
)
from apm_tf.training.registry import build_training_method
from fusion_tf.attacks.parsing import parse_adversary
from fusion_tf.data.frames import FrameBatch, build_frame_load_fn
from fusion_tf.model_types import MODEL_TYPES
from fusion_tf.training.phases import OptimizationConfig, build_adversarial_phase

pytestmark = pytest.mark.slow

DEVICES = ("/CPU:0", "/CPU:1")
CPU_PATH, GPU_PATH = TraceOptions(on_accelerator=False), TraceOptions(on_accelerator=True)
BATCH = build_random_batch([[8, 6, 40, 50]])
ATTACK = f"pgd:1:step={1 / 255}"
VIEWS = ViewSet(((0, 0, 0.5, 1), (0.4, 0, 1, 0.6)))
LOADER = AugmentedImageLoader(load_simulated_dataset(2), (IMAGE_SIDE, IMAGE_SIDE), seed=0)


def build_handle(detector):
    return DetectorHandle(detector, "tiny", DetectorConfig(), "fingerprint", None)


@tf.autograph.experimental.do_not_convert  # which `tf.map_fn` would do to the eager reference
def assert_attack_matches_first_device(model, compiled_names, attack_text=ATTACK):
    """Compare one PGD step on the second device with the eager gradient on the first."""
    victim, attack = (
        VictimModel(model, ThreatModel(), trace_options=GPU_PATH),
        load_attack(attack_text),
    )
    patch_mask = tf.constant(compute_patch_mask(BATCH))
    loss_fn = build_patch_loss(
        model.bind_threat(BATCH),
        WindowedTensor(BATCH.images),
        BATCH.ground_truth,
        patch_mask,
        attack.weights,
    )
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(BATCH.images)
        loss = loss_fn(BATCH.images)
    step = tf.where(patch_mask, tf.sign(tape.gradient(loss, BATCH.images)), 0) / 255
    expected = np.clip(BATCH.images - step, 0, 1)

    optimizer = replace(attack.build_optimizer(victim), keep_best=False)
    weights = tf.nest.map_structure(tf.constant, attack.weights)  # so that every term is traced
    optimize = compile_function(
        lambda batch, mask: optimizer(batch, mask, batch.images, attack.schedule, weights),
        victim.batch_signature,
        tf.TensorSpec([None, IMAGE_SIDE, IMAGE_SIDE, 1], tf.bool),
        options=GPU_PATH,
    )
    with tf.device(DEVICES[1]):
        result = optimize(BATCH, patch_mask)

    assert compiled_names == ["run_loop"]
    assert result.loss.device.endswith("CPU:1")
    expected_loss = loss_fn(result.parameters) if attack.view_count else loss
    np.testing.assert_allclose(result.loss, expected_loss, rtol=1e-3, atol=1e-3)
    # Rounding may flip the sign of a gradient near zero.
    assert np.sum(np.abs(result.parameters - expected) > 1e-4) < 0.01 * np.count_nonzero(step)


@pytest.mark.parametrize("name", DETECTOR_FACTORIES)
def test_detector_matches_one_device(name, compiled_names, monkeypatch):
    monkeypatch.setattr(detr_network, "LAYER_COUNT", 1)
    monkeypatch.setattr(detr_network, "RESNET_50_BLOCK_COUNTS", (1, 1, 1, 1))
    model = DefendedDetector(None, DETECTOR_FACTORIES[name]())
    assert_attack_matches_first_device(model, compiled_names)


def build_certified_defense():
    return CertifiedDefense(build_tiny_detector(seed=1), VIEWS, MergeRule(0.5), "fingerprint")


def wrap_defense(defense=None, view_defense=None):
    return DefenseHandle(source="", name="", defense=defense, view_defense=view_defense)


DEFENSE_FACTORIES = {
    "lgs": lambda: load_defense("lgs"),
    "objectseeker": lambda: load_defense("objectseeker"),
    "certified": lambda: wrap_defense(view_defense=build_certified_defense()),
    "paper": lambda: wrap_defense(build_tiny_soft_mask()),
    "hardened": lambda: wrap_defense(build_tiny_hard_mask()),
    "sac": lambda: wrap_defense(SegmentAndComplete(build_tiny_soft_mask().network, None)),
}


@pytest.mark.parametrize("name", DEFENSE_FACTORIES)
def test_defense_matches_one_device(name, compiled_names, monkeypatch):
    monkeypatch.setattr(objectseeker, "LINE_COUNT", 1)
    model = (
        DEFENSE_FACTORIES[name]().attach(build_handle(build_tiny_detector()), ThreatModel()).model
    )
    text = f"{ATTACK}:confirm=1:views={len(VIEWS)}" if name == "certified" else ATTACK
    assert_attack_matches_first_device(model, compiled_names, text)


def build_fusion_model(model_type):
    return build_tiny_avod_model() if model_type == "avod" else build_tiny_fusion_model(model_type)


def build_frame_loader(model):
    dataset = read_driving("val").remap_classes(model.class_names)
    load_frames = build_frame_load_fn(dataset, model.image_size, 0, Modality.BOXES_3D)
    return SimpleNamespace(
        signature=FrameBatch.build_signature(model.image_size),
        load_batch=lambda indices: load_frames(indices)[0],
    )


def assert_updates_match_cpu_path(phases, loader, context, compiled_names, directory):
    """Compare one step of plain SGD in each phase, which is proportional to the gradient."""
    for index, phase in enumerate(phases):
        phase = replace(
            phase,
            steps=1,
            learning_rate=0.1,
            optimizer=create_sgd,
            lr_schedule=lambda peak, _: keras.optimizers.schedules.ExponentialDecay(peak, 1, 1.0),
        )
        variables = [*phase.variables, *phase.batch_norm_variables]
        initial_values, updates = [variable.numpy() for variable in variables], []
        for options in CPU_PATH, GPU_PATH:
            compiled_names.clear()
            for variable, value in zip(variables, initial_values, strict=True):
                variable.assign(value)
            config = TrainerConfig(2, weight_decay=0, trace_options=options)
            devices = DEVICES if options.on_accelerator else context.evaluation_devices
            run_training_loop(
                [phase],
                loader,
                config,
                replace(context, evaluation_devices=devices),
                directory / f"{index}-{len(updates)}",
                lambda _: None,
            )
            changes = map(
                np.subtract, map(read_second_copy, variables), initial_values, strict=True
            )
            updates.append(np.concatenate(list(changes), None))
        assert len(compiled_names) >= len(DEVICES) or not phase.allow_xla
        expected, actual = updates
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected), phase.name


def read_second_copy(variable):
    return variable.value.values[1].numpy()


def build_apm_phases(name, frozen_detector):
    """Call it in the strategy's scope."""
    if name == "patch":
        patch = PrintablePatch(4, 1, DEFAULT_PALETTE)
        return [build_printable_patch_phase(patch, frozen_detector, ThreatModel(), 1, 1)]
    if name in ("certified", "finetune"):
        # Not the teacher's weights: at equal boxes the IoU has a kink, and rounding picks a side.
        copy = build_tiny_detector(seed=1).copy_with_classes(frozen_detector.class_names, 0)
        if name == "certified":
            return [build_distillation_phase(frozen_detector, copy, lambda: VIEWS, 1, 1)]
        return [build_finetuning_phase(copy, 1, 1, batch_statistics=True)]
    attack_steps = min(METHOD_DEFAULTS[name]["attack_steps"], 1)
    options = {"steps": 10, "attack_steps": attack_steps, "masknet_width": 1, "patch_local": False}
    options["bare_patches"] = name != "paper"  # a second attack, which `adv` covers
    config = TrainConfig(method=name, out="unused", **options)
    detector = build_tiny_detector() if config.tunes_detector else frozen_detector
    return build_training_method(config, build_handle(detector), ThreatModel(), (0, 1, 2)).phases


@pytest.mark.parametrize("name", [*METHOD_DEFAULTS, "finetune", "patch"])
def test_training_method_matches_one_device(
    name, two_replicas, compiled_names, monkeypatch, tmp_path
):
    graph = build_tiny_soft_mask().network.graph
    for function_name in "build_masknet_graph", "build_sac_graph":
        monkeypatch.setattr(unet, function_name, lambda _: graph)
    # One method has a detector whose layers read their variables, instead of folded copies.
    frozen_detector = DETECTOR_FACTORIES["keras-hub" if name == "patch" else "yolo"]()
    with two_replicas.strategy.scope():
        phases = build_apm_phases(name, frozen_detector)
    assert_updates_match_cpu_path(phases, LOADER, two_replicas, compiled_names, tmp_path)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_fusion_model_matches_one_device(model_type, two_replicas, compiled_names, tmp_path):
    with two_replicas.strategy.scope():
        model = build_fusion_model(model_type)
    adversary = parse_adversary("joint", MODEL_TYPES[model_type].epsilons, "box")
    phase = build_adversarial_phase(
        model,
        OptimizationConfig(1, 1, 1, create_sgd, True),
        adversary.restrict_to_sensors(model.sensors),
        build_fusion_model(model_type),  # frozen, and outside the scope, as in evaluation
    )
    loader = build_frame_loader(model)
    assert_updates_match_cpu_path([phase], loader, two_replicas, compiled_names, tmp_path)
