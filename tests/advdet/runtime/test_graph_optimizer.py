"""The graph optimizer's passes on a CPU."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from advdet.runtime.compilation import compile_function
from advdet.runtime.graph_optimizer import limit_optimizer_passes


def get_serialized_config():
    return context.context().function_call_options.config_proto_serialized


@pytest.mark.optimized
def test_compiled_function_still_fuses_convolution_bias_and_activation():
    kernel, bias = tf.ones([3, 3, 4, 8]), tf.range(8.0)

    def apply_layer(x):
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))

    images = tf.random.stateless_normal([1, 8, 8, 4], [0, 0])
    compiled = compile_function(apply_layer, tf.TensorSpec([None, 8, 8, 4]))
    context.enable_run_metadata()
    try:
        outputs = compiled(images)
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    nodes = [node for graph in graphs for node in graph.post_optimization_graph.node]
    assert any("FusedConv2D" in node.op for node in nodes)
    np.testing.assert_allclose(outputs, apply_layer(images), atol=1e-4)


def test_options_of_the_caller_are_restored():
    expected_config = get_serialized_config()
    with limit_optimizer_passes():
        assert get_serialized_config() != expected_config
    assert get_serialized_config() == expected_config


def test_accelerator_keeps_every_pass(simulate_gpu):
    expected_config = get_serialized_config()
    simulate_gpu()
    with limit_optimizer_passes():
        assert get_serialized_config() == expected_config
