"""The exception for invalid user input, and the translation of parser errors into it."""

import dis
import json
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

_PARSE_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    ValueError,
    TypeError,
    IndexError,
    EOFError,
    OverflowError,
    RecursionError,
    MemoryError,
)
# Python's messages that identify a cause, and that cause in the user's terms.
_CAUSES_BY_MESSAGE = {
    r"invalid literal for int\(\) with base \d+: (.*)": r"\1 is not an integer",
    r"could not convert string to float: (?:np\.str_\()?('.*'|\".*\")": r"\1 is not a number",
    r"not enough values to unpack": "it has too few values",
    r"too many values to unpack": "it has too many values",
}
_CAUSES_BY_TYPE: dict[type[Exception] | tuple[type[Exception], ...], str] = {
    UnicodeError: "it contains bytes or characters that are not valid UTF-8",
    (EOFError, struct.error): "it is truncated",
    (TypeError, AttributeError): "a value has the wrong type",
    LookupError: "a value is missing",
    ArithmeticError: "a number is out of range",
    RecursionError: "it is nested too deeply",
    MemoryError: "it does not fit in memory",
    (OSError, SyntaxError): "it is truncated or corrupt",
}


class UserError(ValueError):
    """Invalid input. The message is one line that names the file or flag, and the remedy."""


@contextmanager
def wrap_parse_errors(source: object, expected: str, *faults: type[Exception]) -> Iterator[None]:
    """Convert the errors of parsing `source` to "`source` is not `expected`: CAUSE."

    CAUSE is the error's message if advdet or the caller's package wrote it in a `raise` statement.
    The interpreter's messages describe our code instead of the input, so they are replaced.

    Args:
        source: Identifies the input, such as a path or a flag.
        expected: What the input must be, such as "a COCO annotation file".
        *faults: More exception types that indicate malformed input.

    Raises:
        UserError: The body raised a parse error or one of `faults`.
    """
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename or source} does not exist; check the path.") from error
    except IsADirectoryError as error:
        raise UserError(f"{error.filename or source} is a directory; expected a file.") from error
    except PermissionError as error:
        raise UserError(
            f"Permission to access {error.filename or source} is denied; change its permissions."
        ) from error
    except KeyError as error:
        raise UserError(f"{source} is not {expected}: it lacks {error}.") from error
    except _PARSE_ERRORS + faults as error:
        raise UserError(f"{source} is not {expected}: {_describe_cause(error, faults)}.") from error


def _describe_cause(error: Exception, faults: tuple[type[Exception], ...]) -> str:
    """Return a clause that says what is wrong with the input."""
    message = " ".join(str(error).split()).rstrip(".")
    if _is_raised_by_project(error):
        return message
    if isinstance(error, json.JSONDecodeError):
        return f"it is invalid JSON at line {error.lineno}, column {error.colno}"
    if system_message := getattr(error, "strerror", None):
        return system_message[0].lower() + system_message[1:]
    for pattern, cause in _CAUSES_BY_MESSAGE.items():
        if match := re.match(pattern, message):
            return match.expand(cause)
    # A format library's own exception describes the input, often with a line and a column.
    if type(error).__module__ not in ("builtins", "struct", "numpy._core._exceptions") and message:
        return message
    for error_types, cause in _CAUSES_BY_TYPE.items():
        if isinstance(error, error_types):
            return cause
    return message if isinstance(error, faults) and message else "a value is invalid"


def _is_raised_by_project(error: Exception) -> bool:
    """Return whether `error` comes from a `raise` statement in advdet or the caller's package."""
    packages, is_raise_statement = [], False
    traceback = error.__traceback__
    while traceback is not None:
        frame = traceback.tb_frame
        packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
        is_raise_statement = dis.opname[frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
        traceback = traceback.tb_next
    # The first frame is `wrap_parse_errors`, and the second has the `with` statement.
    return is_raise_statement and packages[-1] in packages[:2]
