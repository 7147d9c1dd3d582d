"""Frozen weights as plain tensors on each device. XLA refuses a variable of another device."""

import contextvars
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from advdet.runtime.compilation import get_current_device, get_trace_options

type WeightCopies = list[tuple[keras.Variable, tf.Tensor]]


class DeviceCache[T]:
    """A value for each device and compute dtype, kept outside any traced graph."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, tf.DType], T] = {}

    def get_or_compute(self, compute_value: Callable[[], T]) -> T:
        """Return the current device's value. If it is missing, compute it eagerly there."""
        with tf.init_scope():
            device = get_current_device()
        if (key := (device, get_trace_options().compute_dtype)) not in self._values:

            def compute_on_device() -> T:
                with tf.device(device):
                    return compute_value()

            # A custom gradient adds each variable that its thread reads to the graph.
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(contextvars.copy_context().run, compute_on_device)
                self._values[key] = future.result()
        return self._values[key]

    def clear(self) -> None:
        self._values.clear()


_copies_by_model = weakref.WeakKeyDictionary[keras.Model, DeviceCache[WeightCopies]]()


def use_local_weights(
    model: keras.Model, variables: Sequence[keras.Variable] | None = None
) -> AbstractContextManager[Any]:
    """Return a scope in which `model` reads its weights from the current device.

    A model that is trained is created in a strategy's scope, and so has variables on every device.
    Any other is frozen, and is copied once to each device that lacks it.

    Args:
        model: Owns the copies.
        variables: Those that are read inside the scope. Defaults to all of `model`'s.
    """
    if tf.executing_eagerly() or not get_trace_options().on_accelerator:
        return nullcontext()

    def copy_weights() -> WeightCopies:
        device = get_current_device()
        return [
            (variable, tf.identity(variable.value))
            for variable in variables or model.weights
            if not isinstance(variable.value, tf.distribute.DistributedValues)
            and variable.value.device != device
        ]

    copies = _copies_by_model.setdefault(model, DeviceCache()).get_or_compute(copy_weights)
    with tf.init_scope():
        return keras.StatelessScope(copies) if copies else nullcontext()
