"""Dataclass fields that carry their own help text and validation.

A field's name is its flag's name and its keyword in Python, so each default, range and help text
is written once. Nothing in this package imports TensorFlow or absl.
"""

import csv
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from advdet.errors import UserError

OPTION_KEY = "option"  # in a field's metadata


@dataclass(frozen=True, eq=False)
class NamedObject[T]:
    """A Python object given in place of a name. `label` stands for it in files and tables."""

    label: str
    value: T

    def __str__(self) -> str:
        return self.label


type Source[T] = str | NamedObject[T]


@dataclass(frozen=True)
class Option:
    """How one field is described, parsed and recorded.

    Attributes:
        help: The text of `--help`.
        parse: Converts text or a Python value to the field's type. It raises `ValueError` with
            a description of the expected value.
        syntax: How the flag is written on a command line.
        is_recorded: False if the value cannot change a result, so that a resume may change it.
        accepts_objects: Values other than text are wrapped in a `NamedObject`.
    """

    help: str
    parse: Callable[[Any], Any]
    syntax: Literal["text", "boolean", "list"] = "text"
    is_recorded: bool = True
    accepts_objects: bool = False

    def validate(self, name: str, value: Any) -> Any:
        """Return `value` in the field's type, or raise `UserError`."""
        try:
            return None if value is None else self.parse(value)
        except ValueError as error:
            raise UserError(f"--{name} must be {error}, received '{value}'.") from None


def _create_field(default: Any, option: Option) -> Any:
    return field(default=default, metadata={OPTION_KEY: option})


def _parse_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike | Real):
        raise ValueError("text or a path")
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if "\n" in text or "\r" in text:  # run.flags holds one flag per line
        raise ValueError("a single line")
    return text


def _parse_source(value: Any) -> Any:
    return _parse_text(value) if isinstance(value, str | os.PathLike) else value


def define_text(default: str | None, help: str, *, is_recorded: bool = True) -> Any:
    return _create_field(default, Option(help, _parse_text, is_recorded=is_recorded))


def define_source(default: str | None, help: str) -> Any:
    """A name or path or, from Python, an object."""
    return _create_field(default, Option(help, _parse_source, accepts_objects=True))


def define_integer(
    default: int | None,
    help: str,
    minimum: int,
    maximum: float = math.inf,
    *,
    is_recorded: bool = True,
) -> Any:
    def parse_integer(value: Any) -> int:
        is_digits = isinstance(value, str) and value.strip().isdecimal() and len(value) < 20
        if not (is_digits or isinstance(value, Integral)) or not minimum <= int(value) <= maximum:
            raise ValueError(f"an integer {_describe_range(minimum, maximum)}")
        return int(value)

    return _create_field(default, Option(help, parse_integer, is_recorded=is_recorded))


def define_float(
    default: float | None,
    help: str,
    minimum: float,
    maximum: float = math.inf,
    *,
    is_recorded: bool = True,
) -> Any:
    def parse_float(value: Any) -> float:
        try:
            number = float(str(value))  # through text, so that np.float32(0.1) stays 0.1
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and minimum <= number <= maximum):
            raise ValueError(f"a number {_describe_range(minimum, maximum)}")
        return number

    return _create_field(default, Option(help, parse_float, is_recorded=is_recorded))


def define_threshold(help: str) -> Any:
    """An optional, unrecorded fraction, which may be typed as a percentage: 0.8, 80 or 80%."""

    def parse_threshold(value: Any) -> float:
        text = str(value).strip()
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            number = math.nan
        if not 0 <= number <= 100:
            raise ValueError("a fraction in [0, 1] or a percentage, such as 0.8 or 80%")
        # Up to 1, the fraction is the stricter reading, so the ambiguity cannot pass a gate.
        return number / 100 if number > 1 or text.endswith("%") else number

    return _create_field(None, Option(help, parse_threshold, is_recorded=False))


def _describe_range(minimum: float, maximum: float) -> str:
    return f"of at least {minimum:,}" if maximum == math.inf else f"in [{minimum:,}, {maximum:,}]"


def define_choice(default: str | None, help: str, choices: Sequence[str]) -> Any:
    def parse_choice(value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choice

    return _create_field(default, Option(f"One of {', '.join(choices)}. {help}", parse_choice))


def define_boolean(default: bool | None, help: str) -> Any:
    def parse_boolean(value: Any) -> bool:
        if (text := str(value).lower()) not in ("true", "1", "false", "0"):
            raise ValueError("true or false")
        return text in ("true", "1")

    return _create_field(default, Option(help, parse_boolean, "boolean"))


def define_list(
    default: Sequence[str], help: str, *, is_recorded: bool = True, accepts_objects: bool = False
) -> Any:
    """A tuple, from comma-separated text, an iterable or a single value."""

    def parse_list(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = map(str.strip, next(csv.reader([_parse_text(value)]), []))
        items = value if isinstance(value, Iterable) else [value]
        return tuple(map(_parse_source if accepts_objects else _parse_text, items))

    option = Option(help, parse_list, "list", is_recorded, accepts_objects)
    return _create_field(tuple(default), option)
