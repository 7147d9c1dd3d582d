import keras
import numpy as np
import pytest
import tensorflow as tf

from advdet.training.grouped_optimizer import GroupedOptimizer
from advdet.training.optimizers import create_relative_adam


@pytest.mark.parametrize("filter_axis", [-1, 0], ids=["tensorflow", "onnx"])
def test_first_step_is_proportional_to_each_filter(filter_axis):
    filters = np.float32([0.001, 1, 30]) * np.ones((3, 3, 4, 1), np.float32)
    values = filters if filter_axis else filters.transpose(3, 2, 0, 1)
    kernel, bias = keras.Variable(values, name="kernel"), keras.Variable(tf.zeros([3]), name="bias")
    optimizer = GroupedOptimizer([kernel, bias], create_relative_adam(0.01, 0))
    optimizer.apply_gradients(optimizer.groups.stack_values([tf.ones_like(kernel), tf.ones([3])]))
    np.testing.assert_allclose(kernel.numpy(), 0.99 * values, rtol=1e-5)
    np.testing.assert_allclose(bias.numpy(), -0.01 * 0.05, rtol=1e-4)
