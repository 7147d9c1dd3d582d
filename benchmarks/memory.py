"""The device memory of each paper-size training: `python -m benchmarks.memory [CASE ...]`.

Each command runs with its own config, random weights and simulated frames, on the accelerator path
in float32. Every XLA function of one pass is compiled for the CPU and not run, and its buffer
assignment gives its memory. A GPU's compiler fuses and schedules differently, so this is an
estimate. Arguments that start with -- go to the commands, such as --micro_batch_size=8.
"""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pkgutil import resolve_name
from typing import Any, NoReturn
from unittest.mock import patch

GPU_BYTES = 24e9
RESERVED_BYTES = 3e9  # assumed, for CUDA's context and cuDNN's workspaces
XLA_FLAGS = (
    "--xla_cpu_enable_concurrency_optimized_scheduler=false "  # schedule for memory, as on a GPU
    "--xla_backend_optimization_level=0"  # the machine code is not run
)
_YOLO = "--model=late --width=1 --depth=1 --image_size=640"  # the largest model, on Waymo
_AVOD = "--model=avod --width=1 --area=80x70 --cell=0.1 --image_size=1200x360"
# The command, its configs and its further flags. Table 2 has every phase that Table 1 has.
CASES = {
    "finetune": "apm_tf finetune apm-paper/table2 apm-paper/finetune",
    "apm": "apm_tf train apm-paper/table2 apm-paper/apm",
    "adv": "apm_tf train apm-paper/table2 apm-paper/adv",
    "roc": "apm_tf train apm-paper/table2 apm-paper/roc",
    "retinanet": "apm_tf train apm-paper/table2 apm-paper/retinanet apm-paper/apm",
    "fusion": f"fusion_tf train fusion-paper/plain {_YOLO}",
    "fusion-adversarial": f"fusion_tf train fusion-paper/adversarial {_YOLO} --adversary=joint",
    "avod": f"fusion_tf train avod-paper/adversarial {_AVOD} --adversary=joint",
}


def benchmark_memory(names: Iterable[str] = CASES, flags: Sequence[str] = ()) -> bool:
    """Print each case from a process of its own, and return whether all fit."""
    print(f"Estimated GB on one GPU, of {(GPU_BYTES - RESERVED_BYTES) / 1e9:.0f} GB", flush=True)
    code = "import sys, benchmarks.memory as m; m.measure_case(sys.argv[1], sys.argv[2:])"
    environment = os.environ | {"XLA_FLAGS": XLA_FLAGS, "TF_CPP_MIN_LOG_LEVEL": "3"}
    statuses = [
        subprocess.call([sys.executable, "-c", code, name, *flags], env=environment)
        for name in names
    ]
    return not any(statuses)


def measure_case(name: str, flags: Sequence[str]) -> NoReturn:
    """Run a case's command up to its training loop. Exit with 0 only if every phase fits."""
    import tensorflow as tf

    from advdet.runtime.distribute import DistributedContext

    package, command, *words = CASES[name].split()
    arguments = [word if word.startswith("--") else f"--flagfile=bundled:{word}" for word in words]
    arguments += ["--data=simulated", "--limit=4", "--precision=float32", *flags]
    arguments += ["--weights=random"] if package == "apm_tf" else []
    context = DistributedContext(tf.distribute.get_strategy(), ("/CPU:0",))
    recorder = XlaMemoryRecorder(tf.function)

    def measure_phases(phases: Any, loader: Any, config: Any, *_: Any) -> NoReturn:
        sizes = [measure_phase(name, phase, loader, config, context, recorder) for phase in phases]
        sys.exit(max(sizes) > GPU_BYTES - RESERVED_BYTES)

    with (
        patch("tensorflow.function", recorder.wrap_function),
        patch("advdet.runs.context.create_distributed_context", lambda _: context),
        patch("advdet.workflows.training.run_training_loop", measure_phases),
        tempfile.TemporaryDirectory() as directory,
    ):
        program = resolve_name(f"{package}.cli:PROGRAM")
        sys.exit(program.run([command, *arguments, f"--out={directory}"]))


def measure_phase(
    name: str, phase: Any, loader: Any, config: Any, context: Any, recorder: XlaMemoryRecorder
) -> float:
    """Print and return the bytes that one update of `phase` needs."""
    from dataclasses import replace

    import tensorflow as tf

    from advdet.runtime.compilation import bind_trace_options
    from advdet.training.train_step import TrainStep

    def count_bytes(variables: Iterable[Any]) -> int:
        return sum(variable.numpy().nbytes for variable in variables)

    options = replace(config.trace_options, on_accelerator=True)
    step = TrainStep(
        phase,
        loader,
        context,
        batch_size=config.batch_size,
        weight_decay=config.weight_decay,
        trace_options=options,
        micro_batch_size=config.micro_batch_size,
    )
    (shard,) = step.load_shards(0)
    arguments = step._build_inputs(shard), shard.example_weights
    first_pass = tf.nest.map_structure(lambda x: tf.constant(x[: step._pass_size]), arguments)
    recorder.sizes.clear()
    bind_trace_options(step._compute_replica_result, options)(*first_pass)
    if not phase.allow_xla:  # then the pass has run, eagerly, which frees less than a graph does
        peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        recorder.sizes["whole process, without XLA"] = 1024 * peak_kilobytes
    # Besides the largest function: the batch, the optimizer's state, its copy of the weights, and
    # the accumulated, concatenated and clipped gradients.
    resident = sum(array.nbytes for array in tf.nest.flatten(arguments))
    resident += count_bytes(step.state) + 4 * count_bytes(phase.variables)
    total = max(recorder.sizes.values()) + resident
    details = ", ".join(f"{key} {size / 1e9:.2f}" for key, size in recorder.sizes.items())
    print(
        f"  {name}, phase '{phase.name}', {step._pass_size} of {config.batch_size} images at once: "
        f"{total / 1e9:.1f} ({details}, resident {resident / 1e9:.2f})",
        flush=True,
    )
    return total


class XlaMemoryRecorder:
    """Stands in for `tf.function`. An XLA function records its memory, and returns zeros.

    Attributes:
        sizes: By function name, the bytes of its arguments, results and temporary buffers.
    """

    def __init__(self, create_function: Callable[..., Any]) -> None:
        self._create_function = create_function
        self.sizes: dict[str, int] = {}

    def wrap_function(self, function: Any = None, *args: Any, **options: Any) -> Any:
        import tensorflow as tf
        from tensorflow.compiler.xla.service.hlo_pb2 import HloProto

        if function is None:
            return lambda function: self.wrap_function(function, *args, **options)
        compiled = self._create_function(function, *args, **options)

        def record_memory(*arguments: Any) -> Any:
            if not tf.executing_eagerly():
                return compiled(*arguments)
            get_ir = compiled.experimental_get_compiler_ir(*arguments)
            assignment = HloProto.FromString(
                get_ir("optimized_hlo_proto_serialized")
            ).buffer_assignment
            size = sum(allocation.size for allocation in assignment.buffer_allocations)
            self.sizes[function.__name__] = max(size, self.sizes.get(function.__name__, 0))
            outputs = compiled.get_concrete_function(*arguments).structured_outputs
            return tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), outputs)

        return record_memory if options.get("jit_compile") else compiled


if __name__ == "__main__":
    case_names = [word for word in sys.argv[1:] if not word.startswith("--")]
    if unknown := set(case_names) - set(CASES):
        sys.exit(f"Unknown case {', '.join(sorted(unknown))}; expected {', '.join(CASES)}.")
    further_flags = [word for word in sys.argv[1:] if word.startswith("--")]
    sys.exit(not benchmark_memory(case_names or CASES, further_flags))
