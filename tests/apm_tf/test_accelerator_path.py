"""What a GPU would run, compiled by XLA for the CPU: whole batches, also in bfloat16."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from attack_helpers import build_victim, compute_final_loss, run_attack
from factories import (
    IMAGE_SIDE,
    build_random_batch,
    build_tiny_detector,
    build_tiny_inpainter,
    build_tiny_soft_mask,
    load_simulated_dataset,
    read_weight_arrays,
)

from advdet.data.training_loader import AugmentedImageLoader
from advdet.runtime import distribute
from advdet.runtime.compilation import TraceOptions, get_current_device
from advdet.runtime.distribute import DistributedContext
from advdet.training.optimizers import create_muon
from advdet.training.trainer import TrainerConfig, run_training_loop
from apm_tf.defenses.defended_detector import DefendedDetector
from apm_tf.defenses.inpainting import Inpainter
from apm_tf.defenses.sac import SegmentAndComplete
from apm_tf.defenses.unet import (
    build_hardened_graph,
    initialize_inpainter_network,
    initialize_mask_network,
)
from apm_tf.threat_model import ThreatModel
from apm_tf.training.apm import TrainingAttack, build_joint_tuning_phase, build_masknet_phase
from apm_tf.training.finetuning import build_finetuning_phase
from apm_tf.training.hardened import build_segmentation_phase
from apm_tf.training.inpainting import build_inpainting_phase
from apm_tf.training.segmentation import CropTrainingConfig

pytestmark = pytest.mark.slow

BATCH = build_random_batch([[8, 6, 28, 40]], [[36, 30, 62, 58], [30, 20, 44, 50]])


@pytest.fixture
def traced_dtypes(monkeypatch):
    """The input dtypes of the traced convolutions that have more than 3 output channels.

    Those belong to a network; color conversions have 3 or fewer.
    """
    dtypes, convolve = set(), tf.nn.conv2d

    def record_dtype(images, kernel, *args, **options):
        if not tf.executing_eagerly() and kernel.shape[-1] > 3:
            dtypes.add(images.dtype)
        return convolve(images, kernel, *args, **options)

    monkeypatch.setattr(tf.nn, "conv2d", record_dtype)
    return dtypes


def test_pgd_in_mixed_precision_matches_cpu_path(simulate_gpu, traced_dtypes):
    """tests/test_device_matrix.py covers float32."""
    dtype, tolerance = tf.bfloat16, 0.2
    text = "pgd:2:step=0.004:open=1:tv=0.001"
    expected_loss, compiled_names = compute_final_loss(text, BATCH), simulate_gpu()
    traced_dtypes.clear()
    victim = build_victim(build_tiny_soft_mask(), trace_options=TraceOptions(compute_dtype=dtype))
    assert run_attack(text, BATCH, victim).images.dtype == tf.float32
    assert compiled_names == ["run_loop"]
    assert traced_dtypes == {dtype}
    loss = compute_final_loss(text, BATCH, victim)
    assert loss.dtype == np.float32
    np.testing.assert_allclose(loss, expected_loss, atol=tolerance)


@pytest.mark.parametrize(("precision", "dtype"), [("float32", tf.float32), ("mixed", tf.bfloat16)])
def test_each_evaluation_thread_uses_precision_without_tf32(
    precision, dtype, apm, monkeypatch, simulate_gpu, tmp_path
):
    simulate_gpu()
    monkeypatch.setattr(distribute, "_configure_gpus", lambda: ("/CPU:0", "/CPU:1"))
    barrier, traces, predict = threading.Barrier(2, timeout=60), {}, DefendedDetector.predict

    def predict_and_record(*arguments):
        barrier.wait()  # so that each device gets one of the two images
        prediction = predict(*arguments)
        operations = prediction.input_images.graph.get_operations()
        with tf.init_scope():
            traces[get_current_device()[-5:]] = (
                {op.outputs[0].dtype for op in operations if op.type == "Conv2D"},
                tf.config.experimental.tensor_float_32_execution_enabled(),
            )
        return prediction

    monkeypatch.setattr(DefendedDetector, "predict", predict_and_record)
    build_tiny_detector().save(tmp_path / "tiny/detector.npz")
    flags = f"--detector={tmp_path}/tiny", "--limit=2", f"--precision={precision}"
    apm("detect", *flags, f"--out={tmp_path}/out")
    assert traces == dict.fromkeys(["CPU:0", "CPU:1"], ({dtype}, False))
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_warp_compiles_through_shape_completion_and_inpainting(simulate_gpu):
    def compute_loss():
        defense = SegmentAndComplete(build_tiny_soft_mask().network, build_tiny_inpainter())
        text = "pgd:1:start=picture:step=0.004:blur=1:warp=5:open=1"
        return compute_final_loss(text, BATCH, build_victim(defense))

    expected_loss, compiled_names = compute_loss(), simulate_gpu()
    np.testing.assert_allclose(compute_loss(), expected_loss, atol=0.05)
    assert compiled_names == ["run_loop"]


@pytest.mark.parametrize("text", ["universal", "search:2"])
def test_other_attacks_run_on_accelerator(text, simulate_gpu):
    simulate_gpu()
    assert 0 < np.mean(run_attack(text, BATCH, build_victim()).images != BATCH.images) < 0.2


def test_every_training_step_compiles_in_mixed_precision(simulate_gpu, traced_dtypes, tmp_path):
    compiled_names = simulate_gpu()
    context = DistributedContext(tf.distribute.MirroredStrategy(["/CPU:0"]), ("/CPU:0",))
    with context.strategy.scope():
        masknet, detector = build_tiny_soft_mask(), build_tiny_detector()
        masknet.network.trainable = True
        arguments = masknet, detector, TrainingAttack(ThreatModel(), 1), False, 1, 1e-3
        crops = CropTrainingConfig(1e-3, 1, build_tiny_detector(), ThreatModel(), create_muon)
        phases = [
            build_masknet_phase(*arguments),
            build_joint_tuning_phase(*arguments),
            build_segmentation_phase(initialize_mask_network(build_hardened_graph(1), 0), crops, 1),
            build_inpainting_phase(Inpainter(initialize_inpainter_network(0)), crops, (0,), 1),
        ]
    phases.append(build_finetuning_phase(detector, 1, 1e-3, batch_statistics=True))
    fingerprints = masknet.network.compute_fingerprint(), detector.network.compute_fingerprint()
    loader = AugmentedImageLoader(load_simulated_dataset(2), (IMAGE_SIDE, IMAGE_SIDE), seed=0)
    config = TrainerConfig(2, trace_options=TraceOptions(compute_dtype=tf.bfloat16))

    run_training_loop(phases, loader, config, context, tmp_path, lambda _: None)

    assert compiled_names == ["run_loop", "_compute_gradients"] * 3 + ["_compute_gradients"] * 2
    assert traced_dtypes == {tf.bfloat16}
    assert masknet.network.compute_fingerprint() != fingerprints[0]
    assert detector.network.compute_fingerprint() != fingerprints[1]
    weights = read_weight_arrays(tmp_path / "checkpoint.npz")
    assert all(np.isfinite(values).all() for values in weights.values())
