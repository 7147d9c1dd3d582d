"""The paper-size configs' own networks and methods, with random weights and a small input."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf

from advdet.data.training_loader import AugmentedImageLoader
from advdet.runs import context
from advdet.runtime.distribute import DistributedContext
from apm_tf.detectors import handle
from apm_tf.workflows import finetune, train_defense
from experiments.registry import build_plan

SMALL_INPUT_FLAGS = "--weights=random --data=simulated --limit=2 --image_size=64 --nopatch_local"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("detector_name", "experiment"), [("yolov3", "table2"), ("retinanet", "retinanet-inria")]
)
def test_each_training_phase_has_a_finite_gradient(detector_name, experiment, apm, monkeypatch):
    """Table 2 has every method and phase. The other tables change only numbers and the threat."""
    phase_names = []

    def run_one_step(_config, _distributed, detector, task):
        """Run eagerly, since tracing these networks takes a minute."""
        batch = AugmentedImageLoader(task.dataset, detector.image_size, 0).load_batch([0])
        for phase in task.phases:
            inputs = phase.prepare_inputs(tf.nest.map_structure(tf.constant, batch))
            with tf.GradientTape() as tape:
                loss = sum(phase.loss_fn(inputs).values())
            gradients = tape.gradient(loss, phase.variables[:1])
            assert 0 < tf.linalg.global_norm(gradients) < np.inf
            phase.variables[0].assign_sub(1e-4 * tf.sign(gradients[0]))
            phase_names.append(phase.name)

    distributed = DistributedContext(tf.distribute.get_strategy(), ())
    monkeypatch.setattr(context, "create_distributed_context", lambda *_: distributed)
    monkeypatch.setattr(handle, "load_detector", cache(handle.load_detector))
    for module in finetune, train_defense:
        monkeypatch.setattr(module, "run_training_task", run_one_step)
    for command in build_plan(experiment).commands.values():
        if command.name not in ("finetune", "train"):
            continue
        flags = [f"--detector={detector_name}", *SMALL_INPUT_FLAGS.split()]
        if command.name == "finetune":
            flags.remove("--nopatch_local")
        elif "apm-paper/roc" not in command.config_names:
            flags.append("--attack_steps=1")
        apm(*command.arguments, *flags)
    assert phase_names == ["finetune", "mask", "mask and detector", "adv", "roc"]
