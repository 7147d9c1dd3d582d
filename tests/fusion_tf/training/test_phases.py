from types import SimpleNamespace

import pytest
import tensorflow as tf
from fusion_factories import build_mixed_batch, build_tiny_fusion_model, record_forward_traces

from advdet.runtime.compilation import TraceOptions
from advdet.runtime.distribute import DistributedContext
from advdet.training.optimizers import create_sgd
from advdet.training.trainer import TrainerConfig, run_training_loop
from fusion_tf.attacks.parsing import parse_adversary
from fusion_tf.data.frames import FrameBatch
from fusion_tf.model_types import PAPER_EPSILONS
from fusion_tf.training.phases import OptimizationConfig, build_adversarial_phase


@pytest.mark.slow
def test_adversarial_update_runs_with_xla_in_mixed_precision(monkeypatch, tmp_path):
    traces = record_forward_traces(monkeypatch)
    context = DistributedContext(tf.distribute.MirroredStrategy(["/CPU:0"]), ("/CPU:0",))
    with context.strategy.scope():
        model = build_tiny_fusion_model("late")
    initial_fingerprint = model.compute_fingerprint()
    adversary = parse_adversary("joint", PAPER_EPSILONS, "box")
    optimization = OptimizationConfig(1, 1e-3, 1, create_sgd, True)
    phase = build_adversarial_phase(model, optimization, adversary, model)
    loader = SimpleNamespace(
        signature=FrameBatch.build_signature((64, 64)), load_batch=lambda _: build_mixed_batch()
    )
    options = TraceOptions(compute_dtype=tf.bfloat16, on_accelerator=True)
    config = TrainerConfig(4, trace_options=options)
    run_training_loop([phase], loader, config, context, tmp_path, lambda _: None)
    assert len(traces) >= 2  # the attack and the update
    assert set(traces) == {("compute_losses", frozenset([tf.bfloat16]), True)}
    assert model.compute_fingerprint() != initial_fingerprint
