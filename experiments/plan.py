"""An experiment's commands, and the dependencies between them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import apm_tf.config
import fusion_tf.config
from advdet.config.base import format_value
from advdet.config.flagfiles import BUNDLED_PREFIX
from advdet.config.options import Option
from advdet.errors import UserError

type FlagValue = str | float | ExperimentCommand | Sequence[str | ExperimentCommand]
type Flags = Mapping[str, FlagValue]

_COMMAND_CONFIGS = {
    "apm_tf": apm_tf.config.COMMAND_CONFIGS,
    "fusion_tf": fusion_tf.config.COMMAND_CONFIGS,
}


@dataclass(frozen=True, kw_only=True)
class ExperimentCommand:
    """One command line. As a flag's value it stands for its output directory.

    Attributes:
        package: "apm_tf" or "fusion_tf".
        name: The command, such as "train".
        config_names: Paths in configs/, without the suffix. Later ones override earlier ones.
        flags: Arguments that override the configs.
        output_directory: Its `--out`, which is unique in an experiment.
        dependencies: The output directories of the commands that must finish first.
        is_exclusive: No other command may run at the same time.
    """

    package: str
    name: str
    config_names: tuple[str, ...]
    flags: tuple[str, ...]
    output_directory: str
    dependencies: frozenset[str]
    is_exclusive: bool = False

    def __str__(self) -> str:
        return self.output_directory

    @property
    def program_name(self) -> str:
        return self.package.replace("_", "-")

    @property
    def options(self) -> dict[str, Option]:
        return _COMMAND_CONFIGS[self.package][self.name].get_options()

    @property
    def flagfiles(self) -> list[str]:
        """A command reads only its own flags from a bundled config."""
        return [f"{BUNDLED_PREFIX}{name}" for name in self.config_names]

    @property
    def arguments(self) -> list[str]:
        """The command line without the program's name."""
        flagfiles = [f"--flagfile={source}" for source in self.flagfiles]
        return [self.name, *flagfiles, *self.flags, f"--out={self.output_directory}"]


@dataclass
class ExperimentPlan:
    """Collects an experiment's commands, each after its dependencies.

    Attributes:
        name: The experiment's.
        package: The package whose commands it runs.
        output_directory: Contains every command's output.
        commands: By output directory.
        data_writers: For each `--data` value that the experiment derives, what writes its files.
    """

    name: str
    package: str
    output_directory: str
    commands: dict[str, ExperimentCommand] = field(default_factory=dict)
    data_writers: dict[str, Callable[[], None]] = field(default_factory=dict)

    def add_command(
        self,
        name: str,
        relative_directory: str,
        config_names: Sequence[str],
        flags: Flags | None = None,
        *,
        dependencies: Sequence[ExperimentCommand] = (),
        is_exclusive: bool = False,
    ) -> ExperimentCommand:
        """Add a command, unless an equal one exists, and return it.

        Args:
            name: The command, such as "train".
            relative_directory: Its output, in `output_directory`; "" for that directory itself.
            config_names: See `ExperimentCommand`.
            flags: Values by flag name. The command depends on each command among the values.
            dependencies: Further commands whose output it reads, as in `pgd:30@DIRECTORY`.
            is_exclusive: See `ExperimentCommand`.

        Raises:
            ValueError: A different command has the same output directory.
        """
        arguments, inputs = [], list(dependencies)
        for flag_name, value in (flags or {}).items():
            items = value if isinstance(value, list | tuple) else [value]
            inputs += [item for item in items if isinstance(item, ExperimentCommand)]
            text = format_value(tuple(value) if isinstance(value, list) else value)
            arguments.append(f"--{flag_name}={text}")
        command = ExperimentCommand(
            package=self.package,
            name=name,
            config_names=tuple(config_names),
            flags=tuple(arguments),
            output_directory=self.get_path(relative_directory),
            dependencies=frozenset(map(str, inputs)),
            is_exclusive=is_exclusive,
        )
        if self.commands.setdefault(command.output_directory, command) != command:
            raise ValueError(f"Two different commands write to {command.output_directory}.")
        return command

    def add_report(
        self, relative_directory: str, runs: Sequence[ExperimentCommand], flags: Flags | None = None
    ) -> None:
        """Add the command that merges the results of `runs`."""
        flags = {"runs": runs, **(flags or {})}
        self.add_command("report", relative_directory, [], flags, is_exclusive=True)

    def list_evaluations(self) -> list[ExperimentCommand]:
        return [command for command in self.commands.values() if command.name == "evaluate"]

    def get_path(self, relative_path: str) -> str:
        return "/".join(filter(None, [self.output_directory, relative_path]))

    def get_data_directory(self) -> Path:
        """Return $ADVDET_DATA, for data that is not downloaded, or raise `UserError`."""
        if not (directory := os.environ.get("ADVDET_DATA")):
            raise UserError(
                f"{self.name} requires ADVDET_DATA, the directory of its datasets; "
                "see docs/development.md."
            )
        return Path(directory).expanduser()
