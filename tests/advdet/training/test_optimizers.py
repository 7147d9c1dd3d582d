import keras
import numpy as np

from advdet.training.optimizers import SGD_MOMENTUM, create_sgd


def test_sgd_converges_to_minimum_with_l2_penalty():
    weight, optimizer = keras.Variable([0.0]), create_sgd(0.01, 0.5)
    for _ in range(int(10 / (1 - SGD_MOMENTUM))):
        optimizer.apply([weight - 3], [weight])
    np.testing.assert_allclose(weight.numpy(), 3 / (1 + 0.5), rtol=0.05)
