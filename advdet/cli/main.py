"""What both console scripts share: commands, help, and exit statuses.

TensorFlow is imported only after the flags are parsed, so help and flag errors are immediate.
"""

import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from advdet import __version__
from advdet.cli.flags import format_help, parse_flags
from advdet.config.base import Config, GateConfig, ReportConfig
from advdet.errors import UserError
from advdet.utils.allocator import retain_freed_memory
from advdet.utils.console import suppress_native_stderr

USER_ERROR_STATUS, GATE_FAILURE_STATUS, INTERRUPT_STATUS = 2, 3, 130

type Workflow = Callable[[Any], Any]  # takes a config


@dataclass(frozen=True)
class Program:
    """A console script.

    Attributes:
        name: As typed in a shell.
        commands: The config class of each command. The first line of its docstring is the summary.
        import_workflow: Imports and returns the function that runs a config.
    """

    name: str
    commands: Mapping[str, type[Config]]
    import_workflow: Callable[[Any], Workflow]

    def main(self) -> NoReturn:
        """Run the process's command line, and exit."""
        status = self.run(sys.argv[1:])
        gc.freeze()  # or the interpreter's last collection walks every graph, for up to a second
        sys.exit(status)

    def run(self, argv: Sequence[str]) -> int:
        """Run the command in `argv`, which excludes the program name. Return the exit status."""
        try:
            if text := self._get_help(argv):
                print(text)
                return 0
            return self._run_workflow(self.parse_command(argv))
        except (UserError, OSError) as error:
            print(f"{self.name}: {' '.join(_describe_error(error).split())}", file=sys.stderr)
            return USER_ERROR_STATUS
        except KeyboardInterrupt:
            print(f"{self.name}: interrupted; the same command resumes.", file=sys.stderr)
            return INTERRUPT_STATUS

    def parse_command(self, argv: Sequence[str]) -> Config:
        """Return the config of the command in `argv`, or raise `UserError`."""
        name, *arguments = argv
        if not (config_class := self.commands.get(name)):
            raise UserError(f"'{name}' is not a command; use one of {', '.join(self.commands)}.")
        positional_field = "runs" if issubclass(config_class, ReportConfig) else None
        return parse_flags(config_class, arguments, positional_field)

    def _get_help(self, argv: Sequence[str]) -> str | None:
        if list(argv) == ["--version"]:
            return f"{self.name} {__version__}"
        if argv and argv[0] != "help" and not {"--help", "-h"} & set(argv):
            return None
        summaries = {name: (c.__doc__ or "").splitlines()[0] for name, c in self.commands.items()}
        if name := next((word for word in argv[:2] if word in self.commands), None):
            return f"{self.name} {name}: {summaries[name]}\n\n{format_help(self.commands[name])}"
        listing = "\n".join(f"  {name:<9} {summary}" for name, summary in summaries.items())
        return (
            f"Usage: {self.name} COMMAND [--flag=value ...]\n\n{listing}\n\n"
            f"{self.name} COMMAND --help lists its flags."
        )

    def _run_workflow(self, config: Config) -> int:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ["KERAS_BACKEND"] = "tensorflow"
        retain_freed_memory()
        with suppress_native_stderr():
            workflow = self.import_workflow(config)
            if tensorflow := sys.modules.get("tensorflow"):
                tensorflow.get_logger().setLevel("ERROR")
                tensorflow.config.list_physical_devices()
        records = workflow(config)
        if isinstance(config, GateConfig) and config.has_gate:
            return 0 if all(r["gate"]["passed"] for r in records) else GATE_FAILURE_STATUS
        return 0


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error)
