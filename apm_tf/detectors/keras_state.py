"""Construction of Keras models that neither reads nor changes the caller's global state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import keras


@contextmanager
def isolate_keras_state(seed: int = 0) -> Iterator[None]:
    """Build layers in float32 with weights from `seed`, then restore the caller's state.

    keras-cv and keras-hub create their own initializers and layers, which accept no seed or dtype:
    an initializer draws its seed from Python's `random`, and a layer reads the global dtype policy.
    """
    random_state, dtype_policy = random.getstate(), keras.config.dtype_policy()
    random.seed(seed)
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(dtype_policy)
        random.setstate(random_state)
