import numpy as np
import pytest
import tensorflow as tf
from onnx import TensorProto, numpy_helper
from onnx_factories import (
    SIDE,
    ModelBuilder,
    build_ultralytics_model,
    build_yolox_model,
    convert_model,
    run_onnxruntime,
    to_channels_first,
)

from advdet.errors import UserError
from advdet.runtime.compilation import TraceOptions, bind_trace_options

IMAGES = np.random.default_rng(0).random((3, SIDE, SIDE, 3), np.float32)


def assert_matches_onnxruntime(network, model, images=IMAGES):
    (expected,) = run_onnxruntime(model, to_channels_first(images))
    np.testing.assert_allclose(network(images)[0], expected[:, 0], atol=1e-4, rtol=1e-5)


def compute_score_sum(network, images):
    return tf.reduce_sum(network.call(images)[0][:, 4:])


def trace_network(network, **options):
    function = bind_trace_options(network.call, TraceOptions(**options))
    return tf.function(function, autograph=False).get_concrete_function(tf.constant(IMAGES))


@pytest.mark.parametrize("version", ["v8", "top-k"])
def test_network_runs_batch_although_file_is_fixed_at_one_image(version):
    model = build_ultralytics_model(version)
    assert_matches_onnxruntime(convert_model(model), model)


def test_network_runs_dynamic_file_at_any_size():
    model = build_yolox_model(is_dynamic=True)
    assert_matches_onnxruntime(convert_model(model), model, 255 * IMAGES[:, :32])


def test_network_accepts_channels_last_input():
    net = ModelBuilder()
    output = net.add_conv(net.add("Transpose", "images", perm=[0, 3, 1, 2]), 3, 4, 3)
    model = net.build_model([output], (1, SIDE, SIDE, 3))
    expected = run_onnxruntime(model, IMAGES)[0][:, 0]
    np.testing.assert_allclose(convert_model(model)(IMAGES)[0], expected, atol=1e-5)


def test_network_computes_half_precision_file_in_float32():
    net = ModelBuilder()
    output = net.add("Mul", net.add("Cast", "images", to=TensorProto.FLOAT16), np.float16(3))
    (actual,) = convert_model(net.build_model([output]))(IMAGES)
    np.testing.assert_array_equal(actual, 3 * to_channels_first(IMAGES), strict=True)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 3, 8, 8), "fixed batch size of 4"), ((1, 1, 8, 8), "expected one image input")],
)
def test_network_rejects_unsupported_input(shape, message):
    net = ModelBuilder()
    with pytest.raises(UserError, match=message):
        convert_model(net.build_model([net.add("Relu", "images")], shape))


def test_convolutions_are_not_surrounded_by_transposes():
    net = ModelBuilder()
    x = net.add("Concat", net.add_conv("images", 3, 4, 3), "images", axis=1)
    x = net.add_conv(net.add("Resize", x, "", [1.0, 1, 2, 2]), 7, 4)
    graph = trace_network(convert_model(net.build_model([x]))).graph
    assert [op.type for op in graph.get_operations()].count("Transpose") == 1  # of the output


def test_weights_have_onnx_names_and_values():
    model = build_yolox_model()
    expected = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if "/" in t.name}
    weights = convert_model(model).weights_by_name
    np.testing.assert_equal({name: w.numpy() for name, w in weights.items()}, expected)


def test_gradients_of_images_and_weights_match_finite_differences():
    network, rng = convert_model(build_ultralytics_model()), np.random.default_rng(0)
    network.trainable = True
    images = tf.Variable(IMAGES[:1])
    variables = [images, *(weight.value for weight in network.weights[:8])]
    with tf.GradientTape() as tape:
        score_sum = compute_score_sum(network, images)
    for variable, gradient in zip(variables, tape.gradient(score_sum, variables), strict=True):
        step = 2e-3 * tf.math.l2_normalize(gradient * rng.uniform(0, 2, variable.shape))
        initial, sums = variable.numpy(), []
        for sign in 1, -1:
            variable.assign(initial + sign * step)
            sums.append(float(compute_score_sum(network, images)))
        variable.assign(initial)
        assert (sums[0] - sums[1]) / 2 == pytest.approx(np.sum(gradient * step), rel=0.03)


def test_tuned_weights_written_back_give_same_outputs_in_onnxruntime():
    model = build_ultralytics_model()
    network = convert_model(model)
    initial_output = network(IMAGES)[0]
    network.trainable = True
    with tf.GradientTape() as tape:
        score_sum = compute_score_sum(network, IMAGES)
    gradients = tape.gradient(score_sum, network.weights)
    for weight, gradient in zip(network.weights, gradients, strict=True):
        weight.assign_sub(0.01 * tf.sign(gradient))
    tuned_model = network.freeze().to_model()
    assert np.abs(network(IMAGES)[0] - initial_output).max() > 0.1
    assert_matches_onnxruntime(network, tuned_model)
    assert tuned_model.graph.node == model.graph.node
    assert tuned_model.metadata_props == model.metadata_props


def test_fingerprint_covers_weights_constants_attributes_and_edges():
    models = [build_ultralytics_model() for _ in range(6)]
    for model, index in (models[2], 0), (models[3], -1):
        tensor = model.graph.initializer[index]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) + 1, tensor.name))
    next(node for node in models[4].graph.node if node.op_type == "Softmax").attribute[0].i = 2
    [node for node in models[5].graph.node if node.op_type == "Sub"][-1].input.reverse()
    first, second, *others = (convert_model(model).compute_fingerprint() for model in models)
    assert first == second
    assert len({first, *others}) == 5


def test_embed_weights_traces_graph_without_captures():
    network = convert_model(build_ultralytics_model())
    function = trace_network(network, embed_weights=True)
    assert not function.captured_inputs
    np.testing.assert_allclose(function(tf.constant(IMAGES))[0], network(IMAGES)[0], atol=1e-4)


def test_compute_dtype_applies_to_weighted_convolutions_but_not_outputs():
    network = convert_model(build_yolox_model())
    function = trace_network(network, compute_dtype=tf.bfloat16)
    operations = function.graph.get_operations()
    assert {op.outputs[0].dtype for op in operations if op.type == "Conv2D"} == {tf.bfloat16}
    (output,) = function(tf.constant(255 * IMAGES))
    assert output.dtype == tf.float32
    np.testing.assert_allclose(output, network(255 * IMAGES)[0], atol=0.1)


def test_two_replicas_give_gradients_of_one(two_replicas):
    strategy = two_replicas.strategy
    with strategy.scope():
        network = convert_model(build_ultralytics_model())
    network.trainable = True

    def compute_gradient(images):
        with tf.GradientTape() as tape:
            score_sum = compute_score_sum(network, images)
        return tape.gradient(score_sum, network.weights[0])

    shards = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(IMAGES[context.replica_id_in_sync_group][None])
    )
    gradients = tf.function(lambda: strategy.run(compute_gradient, (shards,)), autograph=False)()
    total = strategy.reduce("sum", gradients, None)
    np.testing.assert_allclose(total, compute_gradient(IMAGES[:2]), rtol=1e-3, atol=1e-3)
