import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_tiny_detector, load_simulated_dataset

from advdet.data.training_loader import AugmentedImageLoader
from advdet.runtime.distribute import DistributedContext
from advdet.training.trainer import TrainerConfig
from apm_tf.training.finetuning import build_finetuning_phase
from benchmarks.memory import XlaMemoryRecorder, measure_phase


def test_recorder_counts_arguments_and_results():
    recorder = XlaMemoryRecorder(tf.function)

    def double(x):
        return 2 * x

    result = recorder.wrap_function(double, jit_compile=True, autograph=False)(tf.ones([1000]))
    assert recorder.sizes == {"double": pytest.approx(8000, abs=100)}
    assert result.shape == [1000]


@pytest.mark.slow
def test_compiled_memory_falls_with_the_micro_batch_size(monkeypatch):
    recorder, sizes = XlaMemoryRecorder(tf.function), []
    monkeypatch.setattr(tf, "function", recorder.wrap_function)
    phase = build_finetuning_phase(build_tiny_detector(), 1, 1e-3, False)
    loader = AugmentedImageLoader(load_simulated_dataset(2), (IMAGE_SIDE, IMAGE_SIDE), seed=0)
    context = DistributedContext(tf.distribute.get_strategy(), ("/CPU:0",))
    for micro_batch_size in None, 4:
        config = TrainerConfig(16, micro_batch_size=micro_batch_size)
        measure_phase("tiny", phase, loader, config, context, recorder)
        sizes.append(recorder.sizes["_compute_gradients"])
    assert sizes[1] < sizes[0] / 3
