import os
import subprocess
import sys

import pytest
import tensorflow as tf

from advdet.nn.graph_hashing import compute_graph_digest

SPEC = tf.TensorSpec([None, 64, 64, 3])
# Each wrapper nests a function one level deeper in the graph.
WRAPPERS = {
    "top_level": lambda f: f,
    "function": lambda f: tf.function(f, autograph=False),
    "cond": lambda f: lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: f(x), lambda: x),
    "case": lambda f: lambda x: tf.switch_case(tf.shape(x)[0], [lambda: x, lambda: f(x)]),
    "while": lambda f: (
        lambda x: tf.while_loop(lambda y: tf.reduce_sum(y) > 0, lambda y: [f(y)], [x])
    ),
}
# Prints a digest, after the number of unrelated traces in argv[1] has advanced every name counter.
DIGEST_SCRIPT = """
import sys
import keras
import tensorflow as tf
from advdet.nn.graph_hashing import compute_graph_digest

for _ in range(int(sys.argv[1])):
    layer, counters = keras.layers.Conv2D(3, 3), [tf.Variable(0.0) for _ in range(4)]
    layer.build((None, 8, 8, 3))
    negate = tf.custom_gradient(lambda x: (-x, lambda upstream: upstream))

    @tf.function(autograph=False)
    def compute_outputs(x):
        for counter in counters:
            counter.assign_add(1.0)
        y = tf.map_fn(tf.sin, negate(layer(x)))
        y = tf.cond(tf.reduce_sum(y) > 0, lambda: y, lambda: 2 * y)
        return tf.numpy_function(abs, [y], tf.float32), tf.py_function(abs, [y], tf.float32)

    function = tf.function(lambda x: compute_outputs(x), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([None, 8, 8, 3]))
print(compute_graph_digest(traced))
"""


def compute_digest(function):
    return compute_graph_digest(tf.function(function, autograph=False).get_concrete_function(SPEC))


def build_pool(size):
    return lambda x: tf.nn.avg_pool2d(x, size, 1, "SAME")


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_digest_changes_with_op_attribute(wrap):
    first, repeated, changed = (compute_digest(wrap(build_pool(size))) for size in (3, 3, 41))
    assert first == repeated != changed


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_digest_changes_with_input_order(wrap):
    assert compute_digest(wrap(lambda x: x - tf.sin(x))) != compute_digest(
        wrap(lambda x: tf.sin(x) - x)
    )


def test_digest_changes_with_output_order():
    assert compute_digest(lambda x: (x, -x)) != compute_digest(lambda x: (-x, x))


@pytest.mark.slow
def test_digest_is_identical_across_processes():
    first, second = (
        subprocess.run(
            [sys.executable, "-c", DIGEST_SCRIPT, count],
            env={**os.environ, "PYTHONHASHSEED": count},
            capture_output=True,
            text=True,
            check=True,
        ).stdout.strip()
        for count in ("1", "3")
    )
    assert len(first) == 64
    assert first == second
