"""Runs a training command, and exits after its first update.

Usage: python -m benchmarks.first_update PACKAGE COMMAND [FLAG ...]
"""

import os
import runpy
import sys
from typing import Any, NoReturn

from advdet.training.train_step import TrainStep


def main() -> None:
    run_update = TrainStep.run_update

    def run_update_and_exit(*arguments: Any) -> NoReturn:
        run_update(*arguments)
        os._exit(0)

    TrainStep.run_update = run_update_and_exit  # type: ignore[assignment]
    runpy.run_module(sys.argv.pop(1), run_name="__main__")


if __name__ == "__main__":
    main()
