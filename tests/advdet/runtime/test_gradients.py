import gc
import weakref

import pytest
import tensorflow as tf
from factories import build_tiny_detector

from advdet.runtime.gradients import custom_gradient


def double_gradient(x):
    y = tf.identity(x)
    return y, lambda upstream: upstream * 2 * tf.ones_like(y)


@pytest.mark.parametrize(
    ("decorate", "is_freed"), [(custom_gradient, True), (tf.custom_gradient, False)]
)
def test_graph_is_freed_with_its_function(decorate, is_freed):
    function = tf.function(decorate(double_gradient), autograph=False)
    graph = weakref.ref(function.get_concrete_function(tf.constant(1.0)).graph)
    del function
    gc.collect()
    assert (graph() is None) == is_freed


def test_gradient_of_loop_body_survives_collection():
    @tf.function(autograph=False)
    def apply_three_times(x):
        step = custom_gradient(double_gradient)
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, step(y)), (0, x))[1]

    apply_three_times(x := tf.constant(1.0))
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = apply_three_times(x)
    assert tape.gradient(y, x) == 8


@pytest.mark.slow
def test_repeated_command_keeps_no_graphs(apm, tmp_path):
    build_tiny_detector().save(tmp_path / "tiny/detector.npz")
    flags = f"--detector={tmp_path}/tiny", "--limit=1", "--attack=pgd:1", "--nopatch_local"
    graph_counts = []
    for index in range(2):
        apm("attack", *flags, f"--out={tmp_path}/{index}")
        while gc.collect():  # a function's finalizer releases its graph
            pass
        graph_counts.append(sum(issubclass(type(item), tf.Graph) for item in gc.get_objects()))
    assert graph_counts[1] <= graph_counts[0]
