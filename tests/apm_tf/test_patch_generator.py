import keras
import numpy as np
import pytest
import tensorflow as tf

import apm_tf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def detector():
    return apm_tf.load_detector("demo")


@pytest.fixture(scope="module")
def batch(detector):
    dataset = apm_tf.load_dataset("simulated", "train", limit=4)
    return next(iter(dataset.to_training_batches(detector, 2)))


def test_generator_raises_the_detection_loss_only_through_the_patches(detector, batch):
    result = apm_tf.PatchGenerator(detector, "pgd:10")(batch.images, batch.ground_truth)
    outside = ~result.patch_mask.numpy()[..., 0]
    np.testing.assert_array_equal(result.images.numpy()[outside], batch.images.numpy()[outside])
    noise = tf.where(result.patch_mask, tf.random.uniform(batch.images.shape), batch.images)
    attacked_loss, noise_loss = (
        np.mean(detector.compute_loss(images, batch.ground_truth))
        for images in (result.images, noise)
    )
    assert attacked_loss > 1.5 * noise_loss


def test_generator_gives_the_same_patches_in_a_function_and_in_replicas(
    detector, batch, two_replicas
):
    generator, strategy = apm_tf.PatchGenerator(detector, "pgd:2"), two_replicas.strategy
    expected = generator(*batch).images
    np.testing.assert_array_equal(tf.function(generator)(*batch).images, expected)
    shards = strategy.experimental_distribute_values_from_function(
        lambda context: tf.nest.map_structure(
            lambda x: x[context.replica_id_in_sync_group][None], batch
        )
    )
    result = tf.function(lambda x: strategy.run(lambda b: generator(*b).images, [x]))(shards)
    # A sign step can flip where a gradient is within rounding of 0.
    assert np.mean(strategy.gather(result, 0) != expected) < 0.001


def test_custom_loop_trains_a_mirrored_masknet(detector, batch, two_replicas):
    strategy = two_replicas.strategy
    with strategy.scope():
        masknet, optimizer = apm_tf.MaskNet(width=1), keras.optimizers.Adam(1e-2)
        optimizer.build(masknet.trainable_variables)
    generator = apm_tf.PatchGenerator(detector, "pgd:1", masknet)

    def train_step(batch):
        images = generator(*batch).images
        with tf.GradientTape() as tape:
            losses = detector.compute_loss(images * masknet(images), batch.ground_truth)
            loss = tf.nn.compute_average_loss(losses)
        optimizer.apply(tape.gradient(loss, masknet.trainable_variables))
        return loss

    run_step = tf.function(lambda x: strategy.reduce("sum", strategy.run(train_step, [x]), None))
    losses = [float(run_step(batch)) for _ in range(8)]
    assert losses[-1] < losses[0]


def test_generator_follows_the_current_weights_of_a_masknet(detector, batch):
    masknet = apm_tf.MaskNet(width=1)
    generate = tf.function(apm_tf.PatchGenerator(detector, "pgd:2", masknet))
    before = generate(*batch).images
    masknet.set_weights((other := apm_tf.MaskNet(width=1, seed=1)).get_weights())
    after = generate(*batch).images
    assert np.any(after != before)
    expected = apm_tf.PatchGenerator(detector, "pgd:2", other)(*batch).images
    np.testing.assert_array_equal(after, expected)


@pytest.mark.parametrize("attack", ["worst", "universal", "pgd:3@lgs"])
def test_generator_refuses_an_attack_that_needs_more_than_a_batch(detector, attack):
    with pytest.raises(apm_tf.UserError, match="Use generate_patches"):
        apm_tf.PatchGenerator(detector, attack)


def test_generator_names_a_wrong_image_size(detector, batch):
    with pytest.raises(apm_tf.UserError, match=r"\[B, 192, 192, 3\], received float32 \(2, 96,"):
        apm_tf.PatchGenerator(detector)(batch.images[:, :96], batch.ground_truth)
