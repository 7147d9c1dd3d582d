"""Importing, calling and fingerprinting user code: custom models, defenses and attacks."""

import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from advdet.data.datasets.simulated import read_simulated
from advdet.data.preprocessing import prepare_input_sample
from advdet.errors import UserError
from advdet.nn.graph_hashing import compute_graph_digest, list_graph_nodes
from advdet.nn.graph_model import compute_array_fingerprint

_ADAPTER_REFERENCE = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)")
_PYTHON_CALL_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def is_adapter_reference(name: str) -> bool:
    """Return whether `name` is `module:NAME` or `FILE.py:NAME`.

    An existing path of that name takes precedence, so a directory name never runs code.
    """
    return bool(_ADAPTER_REFERENCE.fullmatch(name)) and not Path(name).expanduser().exists()


def import_adapter[T](name: str, base_class: type[T]) -> T:
    """Import a user's object. This runs their code, so `name` must never come from a stored file.

    Args:
        name: `module:NAME` or `FILE.py:NAME`. NAME is an instance of `base_class`, or a function
            or class that returns one when called without arguments.
        base_class: The required type.

    Raises:
        UserError: The module or NAME does not exist, or NAME does not give a `base_class`.
    """
    module_path, _, attribute = name.rpartition(":")
    if attribute not in (namespace := _import_namespace(module_path)):
        raise UserError(f"{name}: {module_path} has no '{attribute}'; check the name.")
    adapter, expected = namespace[attribute], _describe_expected_type(base_class)
    if inspect.isclass(adapter) or (callable(adapter) and not isinstance(adapter, base_class)):
        try:
            inspect.signature(adapter).bind()
        except TypeError:
            raise UserError(f"{name} must take no arguments, and return a {expected}.") from None
        adapter = adapter()
    if not isinstance(adapter, base_class):
        package = base_class.__module__.partition(".")[0]
        raise UserError(f"{name} gave {type(adapter).__name__}; return a {expected} of {package}.")
    return adapter


def _describe_expected_type(base_class: type) -> str:
    """Name the subclasses that the module of `base_class` defines, or else `base_class`."""
    names = [
        name
        for name, cls in inspect.getmembers(sys.modules[base_class.__module__], inspect.isclass)
        if issubclass(cls, base_class) and cls is not base_class
    ]
    return " or ".join(names) or base_class.__name__


def _import_namespace(module_path: str) -> dict[str, Any]:
    """Import as a script would: with the file's directory, or the working one, on `sys.path`."""
    file = Path(module_path).expanduser() if module_path.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"{file} does not exist; check the path.")
    if (directory := str(file.absolute().parent if file else Path.cwd())) not in sys.path:
        sys.path.append(directory)
    try:
        return runpy.run_path(str(file)) if file else vars(importlib.import_module(module_path))
    except ModuleNotFoundError as error:
        raise UserError(
            f"{module_path} cannot be imported: the module '{error.name}' was not found; "
            "install it or check the name."
        ) from error


@lru_cache(2)
def get_probe_images(image_size: tuple[int, int]) -> np.ndarray:
    """Return two simulated street images [2, H, W, 3] in [0, 1], to validate a function on."""
    samples = (
        prepare_input_sample(entry.load(), image_size)
        for entry in read_simulated("val").entries[:2]
    )
    return np.stack([sample.image for sample in samples]) / np.float32(255)


def call_adapter_function(
    subject: str,
    function: Callable[[Any], Any],
    images: Any,
    output_names: Sequence[str],
    convert_fn: Callable[[Any], Any] = tf.convert_to_tensor,
) -> list[Any]:
    """Call a user's function and convert its outputs.

    Args:
        subject: Starts each error message, such as "The detector".
        function: Returns a tuple, a dictionary by name or, for one name, a single value.
        images: The argument of `function`.
        output_names: The expected outputs.
        convert_fn: Converts one output to a tensor or an array.

    Returns:
        The converted outputs, in the order of `output_names`.

    Raises:
        UserError: An output is missing or cannot be converted.
    """
    outputs = function(images)
    if isinstance(outputs, dict) and set(output_names) <= set(outputs):
        outputs = [outputs[name] for name in output_names]
    elif len(output_names) == 1 and not isinstance(outputs, tuple):
        outputs = [outputs]
    is_sequence = isinstance(outputs, tuple | list)
    if not is_sequence or len(outputs) != len(output_names):
        received = f"{len(outputs)} values" if is_sequence else type(outputs).__name__
        raise UserError(f"{subject} must return {', '.join(output_names)}, and gave {received}.")
    converted = []
    for name, output in zip(output_names, outputs, strict=True):
        try:
            converted.append(convert_fn(output))
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{subject}'s {name} cannot be converted to an array: {error}"
            ) from error
    return converted


def calls_python(concrete_function: tf.types.experimental.ConcreteFunction) -> bool:
    """Return whether the graph, at any depth, has a `tf.numpy_function` or `tf.py_function`."""
    nodes = list_graph_nodes(concrete_function.graph.as_graph_def())
    return any(node.op in _PYTHON_CALL_OPS for node in nodes)


def compute_function_fingerprint(
    function: Callable[..., Any], image_size: tuple[int, int], *further_specs: tf.TensorSpec
) -> str:
    """Fingerprint the graph that `function` traces. Python code that it calls is not covered.

    Args:
        function: Takes images [B, H, W, 3].
        image_size: (H, W).
        *further_specs: Of its other arguments.

    Returns:
        `VALUES.STRUCTURE`. VALUES is 16 hex digits over the op types, constants and variables,
        and is the entire fingerprint in run directories of format 1. STRUCTURE is 8 hex digits
        over the op attributes and the edges. Both are identical across processes.

    Raises:
        UserError: `function` cannot be traced with a dynamic batch size.
    """
    try:
        specs = [tf.TensorSpec([None, *image_size, 3]), *further_specs]
        traced = tf.function(function, specs, autograph=False).get_concrete_function()
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        raise UserError(
            f"The function cannot be traced for a dynamic batch size ({error}); use tf.shape for "
            "that size, and @tf.function on Python's control flow."
        ) from error
    op_records = sorted(
        node.op.encode() + node.attr["value"].SerializeToString(deterministic=True)
        for node in list_graph_nodes(traced.graph.as_graph_def())
    )
    captured = [tensor for tensor in traced.captured_inputs if tensor.dtype != tf.resource]
    arrays = [np.frombuffer(b"".join(op_records), np.uint8), *captured, *traced.variables]
    return f"{compute_array_fingerprint(arrays)}.{compute_graph_digest(traced)[:8]}"
