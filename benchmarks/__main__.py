"""Prints every figure of docs/performance.md: `./run_experiments.sh benchmark [SECTION ...]`."""

import argparse
import os
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.baseline import DEFAULT_TIME_LIMIT_SECONDS, benchmark_baseline

# In running order, and imported on demand. Whole commands precede the import of TensorFlow, since
# a child's peak memory includes what its parent held when it started.
SECTIONS = {
    "startup": "benchmarks.startup:benchmark_startup",
    "commands": "benchmarks.commands:benchmark_commands",
    "art": "benchmarks.art_comparison:benchmark_art",
    "api": "benchmarks.python_api:benchmark_python_api",
    "locality": "benchmarks.attacks:benchmark_locality",
    "inference": "benchmarks.inference:benchmark_inference",
    "rendering": "benchmarks.rendering:benchmark_rendering",
    "views": "benchmarks.views:benchmark_views",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "sections", nargs="*", choices=[*SECTIONS, "baseline"], help="by default all but baseline"
    )
    parser.add_argument("--checkout", type=Path, help="baseline: the checkout to compare with")
    parser.add_argument(
        "--time_limit",
        type=float,
        default=DEFAULT_TIME_LIMIT_SECONDS,
        help="baseline: repeat the measurements for up to this many seconds in all",
    )
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "baseline" in arguments.sections:
        checkout = arguments.checkout and arguments.checkout.expanduser().resolve()
        if not (checkout and (checkout / "apm_tf" / "__main__.py").is_file()):
            parser.error(
                f"baseline requires --checkout=DIR with apm_tf/ in DIR, received {checkout}"
            )
        benchmark_baseline(checkout, arguments.time_limit)
    for name, function_name in SECTIONS.items():
        if name in (arguments.sections or SECTIONS):
            resolve_name(function_name)()


if __name__ == "__main__":
    main()
