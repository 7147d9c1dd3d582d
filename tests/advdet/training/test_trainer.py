from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_tiny_detector, load_simulated_dataset, read_weight_arrays

from advdet.data.training_loader import AugmentedImageLoader, EpochSampler
from advdet.errors import UserError
from advdet.runtime.compilation import TraceOptions
from advdet.runtime.distribute import DistributedContext
from advdet.training.optimizers import create_muon
from advdet.training.perturbation_replay import ReplayConfig, ReplayResult
from advdet.training.phase import TrainingPhase
from advdet.training.trainer import TrainerConfig, run_training_loop
from apm_tf.training.finetuning import build_finetuning_phase

LOADER = AugmentedImageLoader(load_simulated_dataset(5), (IMAGE_SIDE, IMAGE_SIDE), seed=0)
INITIAL_KERNEL = np.linspace(-1, 1, 12, dtype="f").reshape(1, 1, 3, 4)


def create_single_replica_context():
    return DistributedContext(tf.distribute.MirroredStrategy(["/CPU:0"]), ("/CPU:0",))


def interrupt_at_step_6(step):
    if step == 6:
        raise KeyboardInterrupt


def train_detector(
    context,
    directory,
    steps=1,
    batch_size=4,
    batch_statistics=False,
    validate=lambda _: None,
    micro_batch_size=None,
    **overrides,
):
    with context.strategy.scope():
        detector = build_tiny_detector()
    phase = replace(build_finetuning_phase(detector, steps, 1e-2, batch_statistics), **overrides)
    config = TrainerConfig(batch_size, weight_decay=0.1, micro_batch_size=micro_batch_size)
    run_training_loop([phase], LOADER, config, context, directory, validate)
    return read_weight_arrays(directory / "checkpoint.npz")


def train_with_replay(context, directory, validate=lambda _: None, micro_batch_size=None):
    """Train a kernel on offsets that accumulate their images' colors."""
    with context.strategy.scope():
        kernel = keras.Variable(INITIAL_KERNEL)

    def accumulate_offsets(replay):
        images = replay.replayed_batch.images + replay.fresh_batch.images
        offsets = replay.offsets + images[:, :2, :2]
        return ReplayResult(offsets, offsets)

    def compute_loss_terms(offsets):
        return {"square": tf.reduce_sum(tf.nn.conv2d(offsets, kernel, 1, "SAME") ** 2, [1, 2, 3])}

    phase = TrainingPhase(
        "replay",
        steps=8,
        variables=[kernel],
        loss_fn=compute_loss_terms,
        learning_rate=1e-2,
        prepare_inputs=accumulate_offsets,
        optimizer=create_muon,
        replay=ReplayConfig((2, 2, 3), 3, 2),
    )
    config = TrainerConfig(3, micro_batch_size=micro_batch_size)
    run_training_loop([phase], LOADER, config, context, directory, validate)
    return read_weight_arrays(directory / "checkpoint.npz")


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_training_state_is_independent_of_replica_count(batch_size, two_replicas, tmp_path):
    """The state includes Adam's moments, which reveal a gradient scale that the weights do not."""
    expected = train_detector(create_single_replica_context(), tmp_path / "one", 2, batch_size)
    actual = train_detector(two_replicas, tmp_path / "two", 2, batch_size)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_accumulation_equals_the_large_batch(two_replicas, tmp_path):
    """Two replicas with two passes of two examples hold a batch of five, and three of padding."""
    pass_sizes = []

    def record_pass_size(batch):
        tf.numpy_function(pass_sizes.append, [tf.shape(batch.images)[0]], [])
        return batch

    expected = train_detector(create_single_replica_context(), tmp_path / "large", 2, 5)
    actual = train_detector(
        two_replicas, tmp_path / "small", 2, 5, micro_batch_size=2, prepare_inputs=record_pass_size
    )
    assert pass_sizes == [2] * 8
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_accumulation_under_xla_has_the_batch_statistics_of_replicas(
    two_replicas, simulate_gpu, tmp_path
):
    expected = train_detector(two_replicas, tmp_path / "replicas", 1, 4, True)
    compiled_names, context = simulate_gpu(), create_single_replica_context()
    actual = train_detector(context, tmp_path / "passes", 1, 4, True, micro_batch_size=2)
    assert compiled_names == ["_compute_gradients"]
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-5)


def test_replay_is_independent_of_accumulation(two_replicas, tmp_path):
    expected = train_with_replay(create_single_replica_context(), tmp_path / "large")
    actual = train_with_replay(two_replicas, tmp_path / "small", micro_batch_size=1)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=2e-3, atol=1e-4)


@pytest.mark.slow
def test_resumed_training_equals_uninterrupted_training(two_replicas, tmp_path):
    def train(name, validate):
        return train_detector(
            two_replicas, tmp_path / name, 8, batch_statistics=True, validate=validate
        )

    validation_steps = []
    with pytest.raises(KeyboardInterrupt):
        train("resumed", interrupt_at_step_6)
    resumed = train("resumed", validation_steps.append)
    assert validation_steps == [6, 8]
    np.testing.assert_equal(resumed, train("uninterrupted", lambda _: None))


def test_training_stops_on_nan_before_saving_checkpoint(two_replicas, tmp_path):
    def insert_nan(batch):
        return batch._replace(images=batch.images * np.nan)

    with pytest.raises(UserError, match="not finite at step 1"):
        train_detector(two_replicas, tmp_path, prepare_inputs=insert_nan)
    assert not (tmp_path / "checkpoint.npz").exists()


def test_replay_is_independent_of_replica_count_and_resume(two_replicas, tmp_path):
    expected = train_with_replay(create_single_replica_context(), tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_with_replay(two_replicas, tmp_path / "resumed", interrupt_at_step_6)
    for name, array in train_with_replay(two_replicas, tmp_path / "resumed").items():
        np.testing.assert_allclose(array, expected[name], rtol=2e-3, atol=1e-4)
    assert np.linalg.norm(expected["variable_0"]) < np.linalg.norm(INITIAL_KERNEL) - 0.2


def test_replay_requires_replay_result(two_replicas, tmp_path):
    with pytest.raises(TypeError, match="must return a ReplayResult; received ReplayBatch"):
        train_detector(two_replicas, tmp_path, replay=ReplayConfig((1,), 2))


def test_training_phase_rejects_positional_fields():
    with pytest.raises(TypeError, match="positional"):
        TrainingPhase("name", 1, [], dict, 0.1)


@pytest.mark.parametrize(("on_accelerator", "trace_count"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_traced_dtype_follows_trace_options_on_two_replicas(
    dtype, on_accelerator, trace_count, two_replicas, tmp_path
):
    """On the accelerator path, each replica is traced in a thread of its own."""
    with two_replicas.strategy.scope():
        network = build_tiny_detector().network
    network.trainable = True
    traced_dtypes = []

    def compute_loss_terms(batch):
        (outputs,) = network(batch.images)
        operations = outputs.graph.get_operations()
        traced_dtypes.append({op.outputs[0].dtype for op in operations if op.type == "Conv2D"})
        return {"square": tf.reduce_mean(outputs**2, [1, 2, 3])}

    phase = TrainingPhase(
        "dtype",
        steps=1,
        variables=network.trainable_weights[-1:],
        loss_fn=compute_loss_terms,
        learning_rate=1e-3,
    )
    options = TraceOptions(compute_dtype=dtype, on_accelerator=on_accelerator, allow_xla=False)
    config = TrainerConfig(2, trace_options=options)
    run_training_loop([phase], LOADER, config, two_replicas, tmp_path, lambda _: None)
    assert two_replicas.strategy.num_replicas_in_sync == 2
    assert traced_dtypes == [{dtype}] * trace_count


def test_each_epoch_samples_each_image_once():
    sampler = EpochSampler(load_simulated_dataset(5), seed=0)
    indices = [sampler(example_index)[0] for example_index in range(10)]
    assert sorted(indices[:5]) == sorted(indices[5:]) == [0, 1, 2, 3, 4]
    assert indices[:5] != indices[5:]
