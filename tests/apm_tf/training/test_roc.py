import numpy as np
import pytest
import tensorflow as tf
from factories import IMAGE_SIDE, build_random_batch, can_lower_to_xla, randomize_weights

from advdet.detectors.yolo.config import YoloArchitecture, YoloHeadConfig
from advdet.detectors.yolo.detector import YoloDetector
from advdet.nn.graph import Concat, GraphBuilder, MaxPool, Upsample
from advdet.nn.graph_model import GraphModel, compute_folded_feature_maps
from advdet.structures.boxes import compute_iou
from apm_tf.training.roc import build_roc_phase, compute_context_fraction

BATCH = build_random_batch([[8, 6, 28, 30]], [[30, 28, 58, 58]])


def build_detector(activation):
    """The features are followed by a stride-1 max-pool, a depthwise layer and an upsampling."""
    builder = GraphBuilder()
    features = builder.add_conv(
        builder.add_conv(0, 4, 3, 2, activation=activation), 6, 3, 2, activation=activation
    )
    x = builder.add_conv(features, 6, 3, 2, groups=6, activation=activation)
    x = builder.add_conv(
        builder.add(Concat((builder.add(MaxPool((x,), 5, 1)), x))), 6, 3, activation=activation
    )
    x = builder.add_conv(
        builder.add(Concat((builder.add(Upsample((x,))), features))), 6, 3, activation=activation
    )
    graph = builder.build_graph(builder.add_conv(x, 7, 1, batch_norm=False, activation="linear"))
    assert graph.backbone_indices[0] == features
    return YoloDetector(
        YoloArchitecture(graph, (YoloHeadConfig(((24, 24),)),), (IMAGE_SIDE, IMAGE_SIDE)),
        randomize_weights(GraphModel(graph)),
        "ab",
    )


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("activation", ["mish", "leaky"])
def test_context_fraction_graph_gradient_matches_finite_differences(activation):
    detector = build_detector(activation)
    kernels = [block.kernel for block in detector.network.blocks]

    def compute_penalty(images):
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(compute_context_fraction(detector, images, BATCH.ground_truth))
        return value, tape.gradient(value, [kernel.value for kernel in kernels])

    traced_penalty = tf.function(compute_penalty, autograph=False)
    value, gradients = traced_penalty(BATCH.images)
    # The penalty is discontinuous in the weights before a leaky ReLU, so only Mish checks those.
    for kernel, gradient in list(zip(kernels, gradients, strict=True))[
        0 if activation == "mish" else -1 :
    ]:
        initial_kernel, norm, differences = kernel.numpy(), np.linalg.norm(gradient), []
        # It is also discontinuous where a box enters a cell, so only one side must agree.
        for step in 3e-4, -3e-4:
            kernel.assign(initial_kernel + step * gradient / norm)
            differences.append(float(traced_penalty(BATCH.images)[0] - value) / step)
        kernel.assign(initial_kernel)
        assert pytest.approx(norm, rel=0.03) in differences
    assert can_lower_to_xla(compute_penalty, BATCH.images)


def test_context_fraction_equals_saliency_outside_predicted_box():
    detector, (images, ground_truth, *_) = build_detector("leaky"), BATCH.slice_rows(slice(1))
    network, predictions = detector.network, detector.predict_raw(images, tf.constant([[0, 1]]))
    iou = compute_iou(predictions.xyxy[0], ground_truth.xyxy[0, 0]).numpy()
    is_match = iou >= min(0.5, iou.max())
    best_index = np.argmax(np.exp(predictions.log_scores[0]).max(1) * is_match)
    with tf.GradientTape() as tape:
        maps = compute_folded_feature_maps(network.graph, images, network.get_folded_weights())
        probabilities = tf.sigmoid(tf.reshape(maps[-1], [-1, 7])[best_index])
        score = probabilities[4] * tf.reduce_max(probabilities[5:])
    saliency = np.abs(tape.gradient(score, maps[2])[0]).sum(-1) + 1e-5
    (left, top), (right, bottom) = np.maximum(predictions.xyxy[0, best_index], 0).reshape(2, 2) / 4
    inside = saliency[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))].sum()
    assert float(compute_context_fraction(detector, images, ground_truth)[0]) == pytest.approx(
        1 - inside / saliency.sum(), 1e-3
    )


def test_roc_phase_samples_every_object_and_skips_empty_images():
    phase = build_roc_phase(build_detector("leaky"), 1, 1e-3)
    boxes = [[0, 0, 20, 20], [10, 0, 30, 20], [20, 0, 40, 20]]
    batch, sampled_object = phase.prepare_inputs(build_random_batch([], *[boxes] * 20))
    assert set(sampled_object.xyxy[1:, 0, 0].numpy()) == {0, 10, 20}
    context = phase.loss_fn((batch, sampled_object))["context"].numpy()
    assert context[0] == 0 < context[1:].min()
