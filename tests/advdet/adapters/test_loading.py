import sys
from fractions import Fraction

import pytest
import tensorflow as tf

from advdet.adapters.loading import calls_python, import_adapter
from advdet.errors import UserError


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (tf.abs, False),
        (lambda x: tf.numpy_function(abs, [x], tf.float32), True),
        (lambda x: tf.numpy_function(abs, [x], tf.float32, stateful=False), True),
        (lambda x: tf.py_function(abs, [x], tf.float32), True),
    ],
)
def test_calls_python_searches_nested_functions_and_control_flow(function, expected):
    nested = tf.function(lambda x: tf.cond(x > 0, lambda: function(x), lambda: x), autograph=False)
    traced = tf.function(lambda x: tf.map_fn(nested, x), autograph=False)
    assert calls_python(traced.get_concrete_function(tf.TensorSpec([None]))) is expected


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "custom.py"
    path.write_text(
        "from fractions import Fraction\n"
        "instance = Fraction(0)\n"
        "build_instance = lambda: instance\n"
        "class Subclass(Fraction): pass\n"
        "text = 'zero'\n"
    )
    return path


@pytest.mark.parametrize("name", ["instance", "build_instance", "Subclass"])
def test_import_adapter_accepts_instance_factory_or_subclass(name, module_path):
    assert import_adapter(f"{module_path}:{name}", Fraction) == 0


def test_import_adapter_error_names_base_class(module_path):
    with pytest.raises(UserError, match="gave str; return a Fraction"):
        import_adapter(f"{module_path}:text", Fraction)
