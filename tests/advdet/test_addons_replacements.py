"""Compares the replacements for tensorflow-addons (see BUILD_NOTES.md) with its outputs.

The reference file holds float32 inputs and the outputs of tfa-nightly 0.23.0-dev for them:
`tfa.activations.mish` with its gradient, and `tfa.losses.giou_loss(*boxes, mode="iou")`.
"""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from advdet.nn.ops import apply_mish
from advdet.structures.boxes import compute_iou

REFERENCE_FILE = Path(__file__).parents[1] / "fixtures/tensorflow_addons_reference.npz"


@pytest.fixture(scope="module")
def reference():
    with np.load(REFERENCE_FILE) as arrays:
        return dict(arrays)


def test_mish_matches_addons(reference):
    outputs = apply_mish(tf.constant(reference["mish_inputs"]))
    np.testing.assert_allclose(outputs, reference["mish_outputs"], rtol=1e-5, atol=1e-6)


def test_mish_gradient_matches_addons(reference):
    inputs = tf.constant(reference["mish_inputs"])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = apply_mish(inputs)
    gradients = tape.gradient(outputs, inputs)
    np.testing.assert_allclose(gradients, reference["mish_gradients"], atol=1e-5)


def test_iou_matches_addons(reference):
    iou = compute_iou(*tf.constant(reference["boxes"]))
    np.testing.assert_allclose(iou, 1 - reference["iou_losses"], atol=1e-6)


def test_adamw_decouples_weight_decay():
    """tensorflow-addons' AdamW cannot be built under Keras 3, so the reference is its equation."""
    learning_rate, weight_decay, expected = 0.01, 0.5, np.array([1.0, -2.0, 3.0])
    optimizer = keras.optimizers.AdamW(learning_rate, weight_decay)
    weights = keras.Variable(np.float32(expected))
    first_moment = second_moment = 0
    for step in range(1, 11):
        optimizer.apply([tf.sin(weights)], [weights])
        gradient = np.sin(expected)
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        update = first_moment / (1 - 0.9**step) / np.sqrt(second_moment / (1 - 0.999**step))
        expected -= learning_rate * (update + weight_decay * expected)
    np.testing.assert_allclose(weights.numpy(), expected, atol=1e-5)
