from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from factories import randomize_weights

from advdet.nn.graph import GraphBuilder, Upsample
from advdet.nn.graph_model import BATCH_NORM_EPSILON, GraphModel
from advdet.runtime.compilation import TraceOptions, bind_trace_options

IMAGES = np.random.default_rng(0).random((2, 16, 12, 3), np.float32)


def build_two_layer_network(size=3, stride=1, groups=1):
    builder = GraphBuilder()
    last = builder.add_conv(builder.add_conv(0, 4, 1), 8, size, stride, groups=groups)
    return randomize_weights(GraphModel(builder.build_graph(builder.add(Upsample((last,))))))


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("channels", "filters", "stride"), [(128, 256, 1), (4, 512, 2)])
def test_frozen_wide_layer_matches_trainable(monkeypatch, thread_count, channels, filters, stride):
    monkeypatch.setattr("advdet.nn.ops.count_intra_op_threads", lambda: thread_count)
    builder, results = GraphBuilder(), []
    last = builder.add_conv(builder.add_conv(0, channels, 1), filters, 3, stride, activation="mish")
    network = randomize_weights(GraphModel(builder.build_graph(last)))
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(images := tf.constant(IMAGES))
            (output,) = network(images)
        results.append((output, tape.gradient(output, images)))
        network.freeze()
    assert network.get_folded_weights()[last].kernel is None
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def build_keras_reference(network):
    layers, blocks = keras.layers, []
    for block in network.blocks:
        node = block.node
        conv = layers.Conv2D(
            node.filters, node.size, node.stride, groups=node.groups, use_bias=False
        )
        norm = layers.BatchNormalization(epsilon=BATCH_NORM_EPSILON)
        blocks.append([layers.ZeroPadding2D(node.size // 2), conv, norm, layers.LeakyReLU(0.1)])
    model = keras.Sequential(
        [keras.Input(IMAGES.shape[1:]), *blocks[0], *blocks[1], layers.UpSampling2D()]
    )
    names = ("kernel", "gamma", "bias", "mean", "variance")
    model.set_weights([getattr(block, name).numpy() for block in network.blocks for name in names])
    return model


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 2, 1), (5, 1, 4), (3, 2, 4), (3, 1, 2)])
def test_outputs_and_gradients_match_keras_layers(shape, training):
    network, images = build_two_layer_network(*shape), tf.constant(IMAGES)
    reference, results = build_keras_reference(network), []
    for model, kernel in (
        (network, network.blocks[1].kernel),
        (reference, reference.layers[5].kernel),
    ):
        with tf.GradientTape() as tape:
            tape.watch(images)
            (output,) = tf.nest.flatten(model(images, training=training))
            loss = tf.reduce_sum(tf.sin(output))
        results.append([output, *tape.gradient(loss, [images, kernel])])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


def trace_convolution_dtypes(network, options):
    function = tf.function(bind_trace_options(network.call, options), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec(IMAGES.shape))
    assert [output.dtype for output in traced.outputs] == [tf.float32]
    return {op.outputs[0].dtype for op in traced.graph.get_operations() if op.type == "Conv2D"}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_traced_dtype_follows_trace_options(is_frozen):
    network = build_two_layer_network().freeze() if is_frozen else build_two_layer_network()
    for dtype in tf.bfloat16, tf.float32:
        assert trace_convolution_dtypes(network, TraceOptions(compute_dtype=dtype)) == {dtype}


def test_traced_dtype_ignores_global_dtype_policy(request):
    request.addfinalizer(partial(keras.config.set_dtype_policy, keras.config.dtype_policy()))
    keras.config.set_dtype_policy("mixed_float16")
    assert trace_convolution_dtypes(build_two_layer_network(), TraceOptions()) == {tf.float32}
