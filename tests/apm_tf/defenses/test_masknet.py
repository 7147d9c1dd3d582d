import keras
import numpy as np
import pytest
import tensorflow as tf
from factories import build_tiny_soft_mask

from advdet.errors import UserError
from apm_tf.defenses.masknet import MaskNet, SoftMaskDefense
from apm_tf.defenses.unet import build_masknet_graph, initialize_mask_network

IMAGES = np.random.default_rng(0).random((2, 32, 64, 3), np.float32)


def shift_weights(model):
    model.set_weights([weight + 0.01 for weight in model.get_weights()])
    return model


def test_masknet_equals_initial_network_of_paper_method():
    expected = SoftMaskDefense(initialize_mask_network(build_masknet_graph(4), 3))(IMAGES).mask
    masknet = MaskNet(width=4, seed=3)
    assert expected.shape == (2, 32, 64, 1)
    np.testing.assert_array_equal(masknet(IMAGES), expected)
    assert len(masknet.trainable_variables) == 2 * len(masknet.network.blocks)


def test_masknet_ignores_global_dtype_policy():
    expected = MaskNet(2)(IMAGES)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        masks = MaskNet(2)(IMAGES)
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_array_equal(masks, expected, strict=True)


@pytest.mark.slow
def test_masknet_fit_on_two_replicas_equals_gradient_step(two_replicas):
    reference = MaskNet(1)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(reference(IMAGES) ** 2)
    gradients = tape.gradient(loss, reference.trainable_variables)
    with two_replicas.strategy.scope():
        masknet = MaskNet(1)
        masknet.compile(keras.optimizers.SGD(1.0), "mean_squared_error")
    masknet.fit(IMAGES, np.zeros((2, 32, 64, 1)), verbose=0)
    for weight, initial_weight, gradient in zip(
        masknet.get_weights(), reference.get_weights(), gradients, strict=True
    ):
        np.testing.assert_allclose(weight, initial_weight - gradient, atol=1e-6)
    assert abs(gradients[-1]) > 0.01


@pytest.mark.parametrize(
    "create_masknet",
    [lambda: MaskNet(2, seed=1), lambda: MaskNet.from_network(build_tiny_soft_mask().network)],
)
def test_masknet_survives_save_and_load(create_masknet, tmp_path):
    masknet = shift_weights(create_masknet())
    masknet.save(tmp_path / "masknet.keras")
    loaded = keras.saving.load_model(tmp_path / "masknet.keras")
    np.testing.assert_array_equal(loaded(IMAGES), masknet(IMAGES))


def test_masknet_config_recreates_initial_weights():
    masknet = MaskNet(2, seed=5)
    np.testing.assert_equal(
        MaskNet.from_config(masknet.get_config()).get_weights(), masknet.get_weights()
    )


def test_masknet_summary_counts_parameters(capsys):
    masknet = MaskNet()
    masknet.summary()
    assert f"{sum(weight.size for weight in masknet.get_weights()):,}" in capsys.readouterr().out


def test_masknet_composes_in_functional_model():
    masknet, images = MaskNet(1), keras.Input((None, None, 3))
    model = keras.Model(images, images * masknet(images))
    np.testing.assert_allclose(model(IMAGES), IMAGES * masknet(IMAGES))


def test_from_network_keeps_masks_of_loaded_network():
    defense = build_tiny_soft_mask()
    expected = defense(IMAGES).mask
    masknet = MaskNet.from_network(defense.network)
    np.testing.assert_allclose(masknet(IMAGES), expected, atol=1e-6)
    assert masknet.trainable_variables


def test_to_defense_follows_weight_updates():
    masknet = MaskNet(1)
    defense = masknet.to_defense()
    initial_mask = defense(IMAGES).mask
    np.testing.assert_array_equal(shift_weights(masknet)(IMAGES), defense(IMAGES).mask)
    assert not np.allclose(defense(IMAGES).mask, initial_mask)


def test_frozen_masknet_follows_set_weights():
    masknet = MaskNet(1, trainable=False)
    masknet(IMAGES), masknet.to_defense()(IMAGES)
    expected = shift_weights(MaskNet(1))(IMAGES)
    np.testing.assert_array_equal(shift_weights(masknet)(IMAGES), expected)
    np.testing.assert_allclose(masknet.to_defense()(IMAGES).mask, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((1, 40, 64, 3), np.float32), "multiples of 32, received 40 x 64"),
        (np.zeros((32, 32, 3), np.float32), r"received shape \[32, 32, 3\]"),
        (np.zeros((1, 32, 32, 3), np.uint8), "received uint8"),
    ],
)
def test_masknet_rejects_invalid_images(images, message):
    with pytest.raises(UserError, match=message):
        MaskNet(1)(images)


def test_masknet_rejects_invalid_sides_unknown_at_trace_time():
    compute_masks = tf.function(MaskNet(1), [tf.TensorSpec([None, None, None, 3])])
    assert compute_masks(IMAGES).shape == (2, 32, 64, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="multiples of 32"):
        compute_masks(IMAGES[:, :, :40])
