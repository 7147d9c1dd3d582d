"""Custom gradients that are freed with their graph."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops as tf_ops


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient`, without its memory leak.

    TensorFlow puts the gradient function of each traced call into a global registry, which keeps
    the whole graph and its weights alive. Here the graph owns it, and the registry refers weakly.
    """
    decorated = tf.custom_gradient(function)

    @functools.wraps(function)
    def call_function(*args: Any) -> Any:
        outputs = decorated(*args)
        if not tf.executing_eagerly():
            _transfer_gradient_to_graph(tf.nest.flatten(outputs)[0].op)
        return outputs

    return call_function


def _transfer_gradient_to_graph(operation: tf.Operation) -> None:
    registry = tf_ops._gradient_registry._registry
    name = operation.get_attr("_gradient_op_type").decode()
    gradient_fn, graph = registry[name]["type"], operation.graph
    # An enclosing graph may differentiate a loop or branch after Python has dropped its body.
    while graph.building_function:
        if not hasattr(graph, "custom_gradient_fns"):
            graph.custom_gradient_fns = []
        graph.custom_gradient_fns.append(gradient_fn)
        graph = graph.outer_graph
    if operation.graph.building_function:
        reference: Any = weakref.ref(gradient_fn)
        registry[name]["type"] = lambda *args: reference()(*args)
        weakref.finalize(gradient_fn, registry.pop, name, None)
