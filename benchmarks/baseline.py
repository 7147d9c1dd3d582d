"""Times the same command lines in this checkout and in another checkout of the project."""

import compileall
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path

from benchmarks.processes import ROOT, ProcessUsage, measure_command

DEFAULT_TIME_LIMIT_SECONDS = 330

_PHOTOS = "--detector=yolo-fastest-xl --data=pennfudan"
_TRAINING = "--data=simulated --limit=16 --validations=1 --batch_size=4"
# Each is written to NAME-REPETITION, where later commands read it.
COMMANDS = {
    "detect": f"apm_tf detect {_PHOTOS} --defense=pretrained --limit=48",
    "attack": f"apm_tf attack {_PHOTOS} --attack=pgd:30 --limit=8",
    "train": f"apm_tf train {_TRAINING} --method=paper --attack_steps=2 --steps=10",
    "fusion-train": f"fusion_tf train {_TRAINING} --model=early --steps=30",
    "fusion-evaluate": "fusion_tf evaluate --models=fusion-train-0 --limit=8 "
    "--attacks=clean,image:2+lidar:0.3 --nonoise",
}


def benchmark_baseline(other_checkout: Path, time_limit_seconds: float) -> None:
    """Print each command's least seconds in both checkouts, and their ratio.

    The checkouts alternate, so that a drift in the machine's speed affects both. Each command is
    measured once, and then again while the time limit allows.
    """
    deadline = time.monotonic() + time_limit_seconds
    checkouts = {"this": ROOT, "other": other_checkout}
    usages: dict[tuple[str, str], list[ProcessUsage]] = defaultdict(list)

    def has_time_for(name: str) -> bool:
        seconds = sum(
            usage.wall_seconds for label in checkouts for usage in usages[name, label][:1]
        )
        return not seconds or time.monotonic() + seconds < deadline

    print(f"This checkout against {other_checkout}; a ratio below 1 means that this one is faster")
    with tempfile.TemporaryDirectory() as directory:
        for label, checkout in checkouts.items():
            Path(directory, label).mkdir()
            for package in "advdet", "apm_tf", "fusion_tf":
                compileall.compile_dir(checkout / package, quiet=1)
        # Untimed, to read TensorFlow from disk.
        measure_command("fusion_tf render --limit=1 --out=warm-up", Path(directory))
        for repetition in count():
            if not any(map(has_time_for, COMMANDS)):
                break
            for index, name in enumerate(COMMANDS):
                order = list(checkouts)[:: -1 if (repetition + index) % 2 else 1]
                for label in order if has_time_for(name) else ():
                    command = f"{COMMANDS[name]} --out={name}-{repetition}"
                    if label == "this" and command.startswith("apm_tf"):
                        command += " --resize=letterbox"  # the only mode of version 0.5.0
                    usage = measure_command(command, Path(directory, label), checkouts[label])
                    usages[name, label].append(usage)
    for name, command in COMMANDS.items():
        print(f"  {command} (runs of each: {len(usages[name, 'this'])})")
        for field in "wall_seconds", "cpu_seconds":
            this, other = (min(getattr(u, field) for u in usages[name, x]) for x in checkouts)
            print(f"    {field}: this {this:.1f}, other {other:.1f}, ratio {this / other:.2f}")
