import numpy as np
import pytest
import tensorflow as tf
from onnx_factories import SIDE, ModelBuilder, convert_model, run_onnxruntime, to_channels_first

from advdet.nn.graph import Conv
from advdet.nn.onnx.layer_prefix import extract_layer_prefix
from advdet.nn.windows import Window, WindowedTensor, WindowScatter

RNG = np.random.default_rng(0)
IMAGES = tf.constant(RNG.random((2, SIDE, SIDE, 3), np.float32))
PATCHES = tf.constant(RNG.random((2, 9, 12, 3), np.float32))
WINDOW = Window.create_clamped(tf.constant([[0, 31], [40, 60]]), [9, 12], (9, 12), (SIDE, SIDE))


def add_csp_block(net, x):
    first, second = net.add("Split", x, axis=1, output_count=2)
    residual = net.add("Add", second, net.add_conv(second, 4, 4, 3))
    return net.add_conv(net.add("Concat", first, second, residual, axis=-3), 12, 8)


def add_shared_preactivation(net, x):
    x = net.add_conv(x, 8, 8, 3, swish=False)
    return net.add("Add", net.add("Relu", x), x)


def add_strided_stack(net, x):
    for _ in range(5):
        x = net.add_conv(x, 8, 8, 3, 2)
    return x


# Each block follows a convolution of stride 2, and has this many more that are converted.
BLOCKS = {
    "csp": (add_csp_block, 2),
    "relu": (lambda net, x: net.add("Relu", net.add_conv(x, 8, 8, 3, swish=False)), 1),
    "shared preactivation": (add_shared_preactivation, 1),
    "strides up to 64": (add_strided_stack, 3),
    "depthwise": (lambda net, x: net.add_conv(net.add_conv(x, 8, 8, 3, groups=8), 8, 8), 0),
    "even kernel": (lambda net, x: net.add_conv(x, 8, 8, 2), 0),
    "constant addend": (lambda net, x: net.add("Add", x, RNG.random((1, 8, 32, 32))), 0),
    "concatenated rows": (lambda net, x: net.add("Concat", x, x, axis=2), 0),
    "split rows": (lambda net, x: net.add("Split", x, axis=2, output_count=2)[1], 0),
    "unequal split": (lambda net, x: net.add("Split", x, [3, 5], axis=1, output_count=2)[1], 0),
}


@pytest.mark.parametrize(("add_block", "conv_count"), BLOCKS.values(), ids=BLOCKS)
def test_local_forward_matches_onnxruntime_and_full_gradient(add_block, conv_count):
    net = ModelBuilder()
    model = net.build_model([add_block(net, net.add_conv("images", 3, 8, 3, 2))])
    network, windowed_images = convert_model(model), WindowedTensor(IMAGES, WINDOW)
    plan, convs = network.get_plan((SIDE, SIDE)), network._get_prepared_weights().convs
    layers = extract_layer_prefix(network.graph, plan, convs).graph.nodes
    assert sum(isinstance(layer, Conv) for layer in layers) == 1 + conv_count

    compute_values = network.build_local_forward(windowed_images)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(PATCHES)
        images = WindowScatter(windowed_images, None)(PATCHES)
        (local,), (full,) = network.gather_outputs(compute_values(PATCHES)), network(images)
    expected = run_onnxruntime(model, to_channels_first(images))[0][:, 0]
    np.testing.assert_allclose(local, expected, atol=1e-4)
    upstream = tf.constant(np.random.default_rng(1).standard_normal(full.shape, np.float32))
    gradients = (tape.gradient(output, PATCHES, upstream) for output in (local, full))
    np.testing.assert_allclose(*gradients, atol=1e-4)
