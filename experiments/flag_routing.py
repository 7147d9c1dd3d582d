"""Gives each of the user's flags to the commands that have it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from advdet.config.flagfiles import CONFIG_DIRECTORY, read_flagfile
from advdet.config.options import Option
from advdet.errors import UserError
from experiments.plan import ExperimentCommand, ExperimentPlan

# An experiment that fixes --method=certified for one training gives these flags to the others.
_MASK_TRAINING_FLAGS = frozenset(
    "method attack_steps fill_steps tune_steps bare_patches goals tv_weights".split()
)


def route_flags(plan: ExperimentPlan, arguments: Sequence[str]) -> list[ExperimentCommand]:
    """Return the commands of `plan`, each with those of `arguments` that it has.

    They override the experiment's own flags. A report takes none.

    Raises:
        UserError: No command has one of the flags in `arguments` or in the experiment's configs.
    """
    commands = list(plan.commands.values())
    recipients = [command for command in commands if command.name != "report"]
    options = {name: option for c in recipients for name, option in c.options.items()}
    for config_name in dict.fromkeys(name for c in commands for name in c.config_names):
        path = CONFIG_DIRECTORY.resolve() / f"{config_name}.flags"
        list(_parse_flags(read_flagfile(str(path), options), options, plan.name, f" in {path}"))
    flags = list(_parse_flags(arguments, options, plan.name))

    def add_flags(command: ExperimentCommand) -> ExperimentCommand:
        is_certified = "--method=certified" in command.flags
        names = command.options.keys() - (_MASK_TRAINING_FLAGS if is_certified else set())
        accepted = [argument for name, argument in flags if name in names]
        return replace(command, flags=(*command.flags, *accepted))

    return [add_flags(command) if command in recipients else command for command in commands]


def _parse_flags(
    arguments: Sequence[str], options: Mapping[str, Option], experiment: str, location: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield each flag's option name, and the flag as one argument. Flagfiles are expanded."""
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("-"):
            raise UserError(f"'{argument}'{location} is not a flag; write --name=value.")
        name, has_value, value = argument.lstrip("-").partition("=")
        positive_name = name if name in options else name.removeprefix("no")
        if positive_name in options and options[positive_name].syntax == "boolean":
            yield positive_name, argument
            continue
        if name not in (*options, "flagfile", "undefok"):
            hint = "".join(f" Did you mean --{x}?" for x in get_close_matches(name, options, 1))
            raise UserError(f"No command of {experiment} has the flag --{name}{location}.{hint}")
        if not has_value and not (value := next(remaining, "")):
            raise UserError(f"--{name}{location} requires a value; write --{name}=VALUE.")
        if name == "flagfile":
            yield from _parse_flags(
                read_flagfile(value, options), options, experiment, f" in {value}"
            )
        else:
            yield name, f"--{name}={value}"
