"""The passes of Grappler, which optimizes each traced graph before its first call."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2
from tensorflow.python.eager import context

from advdet.runtime import distribute

_Rewriter = rewriter_config_pb2.RewriterConfig

# On a CPU, the layout, memory and MLIR (TFG) passes and the second iteration leave an attack's
# kernels unchanged. `tf.config.optimizer` has no option for most of these.
_CPU_OPTIONS = _Rewriter(
    layout_optimizer=_Rewriter.OFF,
    memory_optimization=_Rewriter.NO_MEM_OPT,
    disable_tfg_optimizer=True,
    meta_optimizer_iterations=_Rewriter.ONE,
)


@contextmanager
def limit_optimizer_passes() -> Iterator[None]:
    """Skip the passes that only cost time on a CPU, for this thread's traces and calls."""
    eager_context = context.context()
    options = eager_context.function_call_options
    if not distribute.has_accelerator():
        config = config_pb2.ConfigProto.FromString(options.config_proto_serialized)
        config.graph_options.rewrite_options.MergeFrom(_CPU_OPTIONS)
        eager_context.function_call_options = context.FunctionCallOptions(
            options.executor_type, config
        )
    try:
        yield
    finally:
        eager_context.function_call_options = options
