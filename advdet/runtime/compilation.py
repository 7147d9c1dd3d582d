"""Graph tracing: `tf.function` wrappers and the options that decide what they trace."""

import functools
import re
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from advdet.errors import UserError
from advdet.runtime import distribute
from advdet.runtime.graph_optimizer import limit_optimizer_passes


@dataclass(frozen=True, kw_only=True)
class TraceOptions:
    """Everything besides its arguments that the graph of a function depends on.

    Attributes:
        compute_dtype: The dtype that networks compute in. Their outputs are always float32.
        on_accelerator: Trace the GPU path: batched attacks and XLA.
        allow_xla: False if the function calls user code, whose operations XLA may lack.
        embed_weights: Trace weights as plain constants, which other runtimes can convert.
    """

    compute_dtype: tf.DType = tf.float32
    on_accelerator: bool = field(default_factory=lambda: distribute.has_accelerator())
    allow_xla: bool = True
    embed_weights: bool = False


# Set only for the duration of a call to a function from `bind_trace_options`, in that thread.
_bound_options: ContextVar[TraceOptions] = ContextVar("trace_options")


def get_trace_options() -> TraceOptions:
    """Return the options bound to the function that is being traced, or the defaults."""
    return _bound_options.get(None) or TraceOptions()


def bind_trace_options(function: Callable[..., Any], options: TraceOptions) -> Callable[..., Any]:
    """Return `function`, run with `options` whichever thread or context calls it."""

    @functools.wraps(function)
    def call_with_options(*args: Any, **kwargs: Any) -> Any:
        with _bound_options.set(options):
            return function(*args, **kwargs)

    return call_with_options


def select_compute_dtype(precision: str) -> tf.DType:
    """Return the dtype for a `--precision` of `float32`, `mixed` or `auto`.

    `mixed` is bfloat16, whose range needs no loss scaling and keeps small input gradients nonzero.
    `auto` is `mixed` if every GPU has compute capability 8.0 or more.
    """
    if precision == "auto":
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        lowest = min((gpu.get("compute_capability", (0, 0)) for gpu in gpus), default=(0, 0))
        precision = "mixed" if lowest >= (8, 0) else "float32"
    return tf.bfloat16 if precision == "mixed" else tf.float32


class _TensorFloat32Guard:
    """Turns TensorFloat-32 off while any thread is inside, since the setting is process-wide."""

    def __init__(self) -> None:
        self._lock, self._depth, self._was_enabled = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
                tf.config.experimental.enable_tensor_float_32_execution(False)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                tf.config.experimental.enable_tensor_float_32_execution(self._was_enabled)


# By default, GPUs from Ampere on multiply float32 with a mantissa of 10 bits.
without_tf32 = _TensorFloat32Guard()


def get_current_device() -> str:
    """Return the full name of the device that eager operations of this thread run on."""
    return tf.identity(0.0).device


def jit_compile_on_accelerator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with XLA on a GPU. On a CPU, XLA is up to 15 times slower."""
    options = get_trace_options()
    if options.on_accelerator and options.allow_xla:
        return tf.function(function, jit_compile=True, autograph=False)
    return function


def compile_function(
    function: Callable[..., Any], *signature: Any, options: TraceOptions | None = None
) -> Callable[..., Any]:
    """Wrap `function` in one `tf.function` per device, each with its copy of frozen weights.

    This is for inference and attacks, so it runs `without_tf32`.

    Args:
        function: Traced on its first call on each device.
        *signature: The `tf.TensorSpec` structure of each argument.
        options: Defaults to `TraceOptions()`.

    Returns:
        A callable that re-raises a `UserError` from a `tf.numpy_function` as itself.
    """
    bound_function = bind_trace_options(function, options or TraceOptions())
    functions_by_device: dict[str, Any] = {}

    def call_on_current_device(*args: Any) -> Any:
        device = get_current_device()
        if device not in functions_by_device:
            traced = tf.function(bound_function, signature, autograph=False)
            functions_by_device.setdefault(device, traced)
        try:
            with without_tf32, limit_optimizer_passes():
                return functions_by_device[device](*args)
        except tf.errors.OpError as error:
            if match := re.search(r"UserError: (.+)", error.message):
                raise UserError(match[1]) from error
            raise

    return call_on_current_device


def trace_for_replicas(
    function: Callable[..., Any], *signature: Any, options: TraceOptions
) -> Callable[..., Any]:
    """Return `function` for replicas to call.

    CPU replicas share memory, so one graph serves them all. Each GPU replica traces its own, which
    reads that GPU's copy of the weights.
    """
    function = bind_trace_options(function, options)
    if options.on_accelerator:
        return function
    # Inlined, the graph would be copied for each replica and optimized on one thread.
    graph = tf.function(
        function, signature, autograph=False, experimental_attributes={"_noinline": True}
    ).get_concrete_function()

    def call_on_cpu(*args: Any) -> Any:
        with tf.device("/CPU:0"), limit_optimizer_passes():  # each replica has its own thread
            return graph(*args)

    return call_on_cpu
