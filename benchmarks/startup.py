"""Times a first result and a first update, as multiples of importing TensorFlow and Keras."""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import SlicedProcess

_PHOTOS = "--detector=yolo-fastest-xl --data=pennfudan"
COMMANDS = (
    f"apm_tf attack {_PHOTOS} --attack=pgd:30 --limit=2",
    f"benchmarks.first_update apm_tf train {_PHOTOS}",
    f"benchmarks.first_update apm_tf finetune {_PHOTOS}",
    "benchmarks.first_update fusion_tf train --limit=32",
)


def benchmark_startup() -> None:
    print("Start-up; seconds, with the commands and repeated imports in alternating time slices")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        directory, import_seconds = Path(name), []
        (directory / "imports.py").write_text("import tensorflow, keras")
        processes = [
            stack.enter_context(SlicedProcess(f"{command} --out={index}", directory))
            for index, command in enumerate(COMMANDS)
        ]
        while any(process.returncode is None for process in processes):
            with SlicedProcess("imports", directory) as imports:
                while imports.run_slice():
                    for process in processes:
                        process.run_slice()
                import_seconds.append(imports.get_running_seconds())
    reference = statistics.mean(import_seconds)
    print(
        f"  imports: {reference:.1f}, from {min(import_seconds):.1f} to {max(import_seconds):.1f}"
    )
    for command, process in zip(COMMANDS, processes, strict=True):
        seconds = process.get_running_seconds()
        print(f"  {command}: {seconds:.1f} ({seconds / reference:.2f}x)", flush=True)
