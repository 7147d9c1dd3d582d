"""absl flags and help texts, derived from a config's fields."""

import textwrap
from collections.abc import Sequence
from dataclasses import fields

from absl import flags

from advdet.config.base import Config, format_value
from advdet.config.flagfiles import BUNDLED_PREFIX, read_flagfile
from advdet.errors import UserError


def parse_flags[ConfigT: Config](
    config_class: type[ConfigT], arguments: Sequence[str], positional_field: str | None = None
) -> ConfigT:
    """Parse a command's arguments. absl reads the syntax, and the config validates the values.

    Args:
        config_class: Its fields are the flags.
        arguments: The arguments after the command's name. Later flags override earlier ones.
        positional_field: The list field that positional arguments extend.

    Raises:
        UserError: A flag is unknown or invalid, or `--out` is missing.
    """
    options, flag_values = config_class.get_options(), flags.FlagValues()
    for name, option in options.items():
        define_flag = flags.DEFINE_boolean if option.syntax == "boolean" else flags.DEFINE_string
        define_flag(name, None, option.help, flag_values)
    try:
        _, *positional = flag_values(["", *_expand_flagfiles(arguments, list(options))])
    except flags.Error as error:
        raise UserError(str(error)) from None
    values = {name: flag_values[name].value for name in options}
    if positional and not positional_field:
        raise UserError(f"'{positional[0]}' is not a flag; write --name=value.")
    if positional_field:
        listed = options[positional_field].validate(positional_field, values[positional_field])
        values[positional_field] = [*(listed or ()), *positional]
    if not values["out"]:
        raise UserError("--out is required: the directory to write to.")
    return config_class.from_keywords(values)


def _expand_flagfiles(arguments: Sequence[str], option_names: Sequence[str]) -> list[str]:
    expanded, remaining = [], iter(arguments)
    for argument in remaining:
        name, has_value, source = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
        elif source := source if has_value else next(remaining, ""):
            expanded += read_flagfile(source, option_names)
        else:
            raise UserError("--flagfile requires a path.")
    return expanded


def format_help(config_class: type[Config]) -> str:
    """Return each flag with its default and its help text."""

    def format_entry(name: str, default: object, text: str) -> str:
        heading = f"  --{name}" + ("" if default in (None, ()) else f"={format_value(default)}")
        return f"{heading}\n{textwrap.indent(textwrap.fill(text, 90), ' ' * 6)}"

    options = config_class.get_options()
    entries = [format_entry(f.name, f.default, options[f.name].help) for f in fields(config_class)]
    text = f"A file with one --flag=value per line, or {BUNDLED_PREFIX}NAME for a bundled config."
    return "\n".join([*entries, format_entry("flagfile", None, text)])
