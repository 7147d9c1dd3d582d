"""The command line that `run_experiments.sh` calls."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from advdet.errors import UserError
from experiments.flag_routing import route_flags
from experiments.registry import EXPERIMENTS, LISTING, build_plan
from experiments.scheduler import run_commands
from experiments.validation import check_commands

USER_ERROR_STATUS, INTERRUPT_STATUS = 2, 130
SCRIPT_DIRECTORY = Path(__file__).parents[1] / ".venv" / "bin"


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def run_cli(argv: Sequence[str]) -> int:
    """Run the experiment in `argv`, which excludes the program name. Return the exit status."""
    try:
        return _run_experiment(argv)
    except (UserError, OSError) as error:
        message = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) else error
        print(f"run_experiments.sh: {' '.join(str(message).split())}", file=sys.stderr)
        return USER_ERROR_STATUS
    except KeyboardInterrupt:
        print("run_experiments.sh: interrupted; the same command resumes.", file=sys.stderr)
        return INTERRUPT_STATUS


def _run_experiment(argv: Sequence[str]) -> int:
    name, *arguments = argv if argv and not argv[0].startswith("-") else ["default", *argv]
    if name == "list" or {"-h", "--help"} & set(arguments):
        print(LISTING)
        return 0
    options, user_flags = _build_parser().parse_known_args(arguments)
    if options.jobs is not None and not (options.jobs.isdecimal() and int(options.jobs) > 0):
        raise UserError(f"--jobs must be an integer of at least 1, received '{options.jobs}'.")
    plan = build_plan(name, options.out)
    commands = route_flags(plan, user_flags)
    if options.dry_run:
        for command in commands:
            print(shlex.join([str(SCRIPT_DIRECTORY / command.program_name), *command.arguments]))
        return 0
    check_commands(commands, plan.data_writers)
    if options.check:
        print(f"The flags and data of {name} are valid.")
        return 0
    return run_commands(commands, int(options.jobs or EXPERIMENTS[name].job_count))


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--dry_run", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--jobs")
    parser.add_argument("--out")
    return parser
