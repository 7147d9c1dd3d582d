"""Flagfiles: a user's, a run's `run.flags`, and those bundled with the package."""

from collections.abc import Collection, Mapping
from pathlib import Path

from advdet.config.options import Option
from advdet.errors import UserError
from advdet.utils.file_io import read_text

BUNDLED_PREFIX = "bundled:"
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
MAX_NESTING = 16
FORMAT_1_RESIZE_FLAG = "--resize=letterbox"  # format 1 has no --resize, and always letterboxed


def read_flagfile(source: str, option_names: Collection[str], depth: int = 0) -> list[str]:
    """Return the arguments in a flagfile, with nested flagfiles expanded.

    absl's own reader does not accept a byte-order mark.

    Args:
        source: A path, or `bundled:NAME`.
        option_names: The command's flags. A bundled file serves several commands, so its other
            flags are dropped.
        depth: The number of enclosing flagfiles.

    Raises:
        UserError: The file is missing, is not text, or includes itself.
    """
    if depth > MAX_NESTING:
        raise UserError(f"--flagfile={source} is nested over {MAX_NESTING} levels deep.")
    is_bundled = source.startswith(BUNDLED_PREFIX)
    path = _find_bundled_file(source) if is_bundled else Path(source).expanduser()
    lines = [line.strip() for line in read_text(path).splitlines()]
    arguments = []
    if _is_format_1_run(lines) and "resize" in option_names:
        arguments.append(FORMAT_1_RESIZE_FLAG)
    for line in lines:
        name, _, value = line.lstrip("-").partition("=")
        if not line or line.startswith(("#", "//")):
            continue
        if name == "flagfile":
            arguments += read_flagfile(value, option_names, depth + 1)
        elif not is_bundled or name in option_names or name.removeprefix("no") in option_names:
            arguments.append(line)
    return arguments


def _is_format_1_run(lines: list[str]) -> bool:
    formats = [line for line in lines if line.startswith("# format: ")]
    has_command = any(line.startswith("# command: ") for line in lines[:2])
    return has_command and formats in ([], ["# format: 1"])


def _find_bundled_file(source: str) -> Path:
    paths = {
        path.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix(): path
        for path in CONFIG_DIRECTORY.rglob("*.flags")
    }
    if not (path := paths.get(source.removeprefix(BUNDLED_PREFIX))):
        raise UserError(f"{source} is unknown; expected one of {', '.join(sorted(paths))}.")
    return path


def read_flagfile_options(source: str, options: Mapping[str, Option]) -> dict[str, str]:
    """Return a flagfile's values by name, without the unknown flags that it lists in --undefok."""
    values = {}
    for argument in read_flagfile(source, options):
        name, has_value, value = argument.lstrip("-").partition("=")
        if not has_value:  # --name or --noname
            is_negated = name not in options and name.startswith("no")
            name, value = (name.removeprefix("no"), "false") if is_negated else (name, "true")
        values[name] = value
    ignored = set(values.pop("undefok", "").split(",")) - options.keys()
    return {name: value for name, value in values.items() if name not in ignored}
