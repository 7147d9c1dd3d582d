"""Patch-local evaluation against full inference, on random graphs and windows."""

import numpy as np
import pytest
import tensorflow as tf
from factories import randomize_weights
from hypothesis import given, settings
from hypothesis import strategies as st

from advdet.nn.graph import ACTIVATIONS, Add, Concat, GraphBuilder, MaxPool, Relu, Split, Upsample
from advdet.nn.graph_model import GraphModel
from advdet.nn.local_inference import LocalInferenceModel
from advdet.nn.windows import Window, WindowedTensor, WindowScatter, crop_window

MAP_SIZE = (48, 64)


@st.composite
def draw_graph(draw):
    builder = GraphBuilder()
    x = builder.add_conv(0, 4, 3)
    for _ in range(draw(st.integers(2, 9))):
        stride, channels = builder.strides[x], builder.channels[x]
        same_stride_nodes = [i for i in range(1, x) if builder.strides[i] == stride]
        same_shape_nodes = [i for i in same_stride_nodes if builder.channels[i] == channels]
        activation = draw(st.sampled_from(ACTIVATIONS))
        size, conv_stride = (
            draw(st.sampled_from([1, 3, 5])),
            draw(st.integers(1, 2 if stride < 8 else 1)),
        )
        node_type = draw(
            st.sampled_from("conv conv depthwise pool centered spp up add concat split".split())
        )
        if node_type == "depthwise":
            x = builder.add_conv(
                x, channels, size, conv_stride, groups=channels, activation=activation
            )
        elif node_type == "pool" and stride < 8:
            x = builder.add(MaxPool((x,), 2, 2))
        elif node_type == "centered" and stride < 8:
            x = builder.add(MaxPool((builder.add(Relu((x,))),), 3, 2, centred=True))
        elif node_type == "spp":
            x = builder.add(MaxPool((x,), draw(st.sampled_from([2, 5])), 1))
        elif node_type == "up" and stride > 1:
            x = builder.add(Upsample((x,)))
        elif node_type == "add" and same_shape_nodes:
            x = builder.add(Add((x, draw(st.sampled_from(same_shape_nodes)))))
        elif node_type == "concat" and same_stride_nodes:
            x = builder.add(Concat((x, draw(st.sampled_from(same_stride_nodes)))))
        elif node_type == "split" and channels % 2 == 0:
            x = builder.add(Split((x,), 2, 1))
        else:
            x = builder.add_conv(
                x, draw(st.sampled_from([4, 8])), size, conv_stride, activation=activation
            )
    return builder.build_graph(draw(st.integers(1, x)), x)


@st.composite
def draw_window(draw):
    """Draw a window for each of two images. One that crosses the border is shifted inside."""
    size = [draw(st.integers(1, side // 2)) for side in MAP_SIZE]
    origin = [[draw(st.integers(-4, side)) for side in MAP_SIZE] for _ in range(2)]
    expected_size = draw(st.sampled_from([tuple(size), (1, 1)]))  # a wrong estimate must not matter
    return Window.create_clamped(tf.constant(origin), tf.constant(size), expected_size, MAP_SIZE)


@pytest.mark.slow
@settings(max_examples=80)
@given(draw_graph(), draw_window())
def test_local_outputs_and_gradients_match_full_inference(graph, window):
    rng = np.random.default_rng(0)
    network = randomize_weights(GraphModel(graph)).freeze()
    windowed_input = WindowedTensor(tf.constant(rng.random((2, *MAP_SIZE, 3), np.float32)), window)
    patch = tf.constant(rng.random(crop_window(windowed_input.base, window).shape, np.float32))
    local_model = LocalInferenceModel(network, windowed_input)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(patch)
        full_outputs = network(WindowScatter(windowed_input, None)(patch))
        local_outputs = [
            WindowScatter(output, None)(window_values)
            for output, window_values in zip(
                local_model.windowed_outputs, local_model(patch), strict=True
            )
        ]
    upstream = [
        tf.constant(rng.standard_normal(output.shape, np.float32)) for output in full_outputs
    ]
    for actual, expected in zip(
        [*local_outputs, tape.gradient(local_outputs, patch, upstream)],
        [*full_outputs, tape.gradient(full_outputs, patch, upstream)],
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_small_window_stays_local_until_overlapping_pool():
    builder = GraphBuilder()
    conv_index = builder.add_conv(builder.add_conv(0, 4, 3), 4, 3, 2)
    network = GraphModel(builder.build_graph(conv_index, builder.add(MaxPool((conv_index,), 5, 1))))
    window = Window.create_clamped(tf.constant([[20, 20]]), tf.constant([8, 8]), (8, 8), MAP_SIZE)
    local_model = LocalInferenceModel(network, WindowedTensor(tf.zeros([1, *MAP_SIZE, 3]), window))
    assert [output.shape[1:3] for output in local_model(tf.ones([1, 8, 8, 3]))] == [
        (6, 6),
        (24, 32),
    ]
