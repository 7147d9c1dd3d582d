import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from advdet.attacks.pgd import StepSizeSchedule, minimize_with_pgd


def clip_to_unit_box(x):
    return tf.clip_by_value(x, 0, 1)


def build_squared_distance_fn(target):
    return lambda x: tf.reduce_sum(tf.square(x - target), 1)


@given(st.integers(0, 6), st.floats(0.01, 0.5), st.integers(0, 99))
def test_pgd_matches_reference_loop(step_count, step_size, seed):
    initial_value, target = (
        np.random.default_rng(seed).uniform(-0.5, 1.5, (2, 3, 4)).astype(np.float32)
    )
    expected = initial_value.clip(0, 1)
    for _ in range(step_count):
        expected = (expected - step_size * np.sign(expected - target)).clip(0, 1)
    result = minimize_with_pgd(
        build_squared_distance_fn(target),
        tf.constant(initial_value),
        clip_to_unit_box,
        StepSizeSchedule(step_count, step_size, step_size),
        keep_best=False,
    )
    np.testing.assert_allclose(result.parameters, expected, atol=1e-5)


def test_pgd_keeps_best_iterate_per_example():
    target = tf.constant([[0.05], [0.45], [1.0]])
    result = minimize_with_pgd(
        build_squared_distance_fn(target),
        tf.zeros([3, 1]),
        clip_to_unit_box,
        StepSizeSchedule(2, 0.4, 0.4),
        keep_best=True,
    )
    np.testing.assert_allclose(result.parameters, [[0], [0.4], [0.8]], atol=1e-6)
    np.testing.assert_allclose(result.loss, [0.05**2, 0.05**2, 0.2**2], atol=1e-6)


def test_pgd_stalls_on_zero_or_non_finite_gradient():
    def compute_loss(x):
        return tf.stack([0 * x[0, 0], tf.sqrt(x[1, 0]), -x[2, 0]])

    result = minimize_with_pgd(
        compute_loss,
        tf.zeros([3, 1]),
        clip_to_unit_box,
        StepSizeSchedule(3, 0.1, 0.1, 0.5),
        keep_best=True,
    )
    assert result.stalled.numpy().tolist() == [True, True, False]
    np.testing.assert_allclose(result.parameters, [[0], [0], [0.3]], atol=1e-6)
