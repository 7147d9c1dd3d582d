import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from advdet.nn import winograd


@given(
    st.builds(winograd.WinogradPlan, st.integers(2, 4), st.just(128), st.integers(1, 8)),
    st.integers(1, 3),
    st.integers(1, 14),
    st.integers(1, 14),
    st.sampled_from([(5, 4), (256, 3), (2, 384)]),  # with and without filter blocks
)
def test_winograd_matches_direct_convolution(plan, batch_size, height, width, widths):
    rng = np.random.default_rng(0)
    x = tf.constant(rng.standard_normal((batch_size, height, width, widths[0]), np.float32))
    kernel = tf.constant(
        rng.standard_normal((3, 3, *widths), np.float32) * (5 / max(widths)) ** 0.5
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        winograd_output = winograd.WinogradKernel(kernel, plan).convolve(x)
        direct_output = tf.nn.conv2d(x, kernel, 1, "SAME")
    np.testing.assert_allclose(winograd_output, direct_output, atol=2e-4)
    np.testing.assert_allclose(
        tape.gradient(winograd_output, x, direct_output),
        tape.gradient(direct_output, x, direct_output),
        atol=2e-3,
    )
