import re
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from fusion_factories import build_frame_batch, build_random_frame, build_tiny_fusion_model

from advdet.runtime.compilation import TraceOptions, bind_trace_options
from fusion_tf.attacks.losses import build_attack_loss_fn, compute_attack_loss

FRAMES = build_frame_batch(build_random_frame(0), build_random_frame(1))
GROUND_TRUTH = FRAMES.camera.ground_truth


def differentiate(loss_fn, inputs):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        loss = loss_fn(inputs)
    return loss, tf.concat(tape.gradient(loss, inputs), -1)


@pytest.mark.slow
@pytest.mark.parametrize("is_trainable", [False, True])
def test_compiled_attack_loss_computes_only_the_input_gradient(is_trainable, monkeypatch):
    """Adversarial training attacks trainable weights, and evaluation attacks frozen ones."""
    model = build_tiny_fusion_model("early")
    if is_trainable:
        model = replace(model, yolo=model.yolo.copy_with_classes(model.class_names, 0))
    inputs = model.build_inputs(FRAMES.camera.images, model.render_lidar(FRAMES))
    xla_functions, tf_function = [], tf.function

    def record_function(*arguments, **options):
        xla_functions.append(tf_function(*arguments, **options))
        return xla_functions[-1]

    monkeypatch.setattr(tf, "function", record_function)
    options = TraceOptions(on_accelerator=True)
    loss_fn = bind_trace_options(build_attack_loss_fn, options)(model, GROUND_TRUTH, "loss")
    step = tf_function(
        bind_trace_options(lambda x: differentiate(loss_fn, x), options), autograph=False
    )
    loss, gradient = step(inputs)

    expected_loss, expected_gradient = differentiate(
        lambda x: compute_attack_loss(model, x, GROUND_TRUTH, "loss"), inputs
    )
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-4)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4 * np.abs(gradient).max())

    # One XLA call, which returns no activation.
    operations = step.get_concrete_function(inputs).graph.get_operations()
    (call,) = (op for op in operations if op.type.endswith("PartitionedCall"))
    assert call.get_attr("_XlaMustCompile")
    assert [output.shape for output in call.outputs] == [tensor.shape for tensor in (loss, *inputs)]

    # Each convolution of the compiled graph gives a feature map, none a kernel.
    (function,) = xla_functions
    hlo = function.experimental_get_compiler_ir(inputs)("optimized_hlo")
    batch_sizes = re.findall(r"= f32\[(\d+),\S+ convolution\(", hlo)
    layer_count = sum(block.node.size > 1 for block in model.network.blocks)  # 1 x 1 is a dot
    assert batch_sizes == ["2"] * 2 * layer_count


def test_each_frame_gets_the_loss_of_its_own_objective():
    model = build_tiny_fusion_model("redundant")
    inputs = model.build_inputs(FRAMES.camera.images, model.render_lidar(FRAMES))
    losses = [compute_attack_loss(model, inputs, GROUND_TRUTH, name) for name in model.objectives]
    for indices in (0, 5), (1, 4), (2, 3), (3, 3):
        actual = compute_attack_loss(model, inputs, GROUND_TRUTH, tf.constant(indices))
        np.testing.assert_allclose(actual, np.array(losses)[indices, (0, 1)], rtol=1e-6)
