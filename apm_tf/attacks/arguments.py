"""The text of an attack: TYPE[:STEPS][:OPTION=VALUE...][@SOURCE], or TYPE:FILE."""

import math
from collections.abc import Sequence

from advdet.errors import UserError
from apm_tf.config import MAX_LOSS_WEIGHT

MAX_STEPS = 1_000_000


class AttackArguments:
    """Hands out an attack's arguments, and refuses those that are left over.

    Attributes:
        text: As typed.
        type_name: The first word, in lower case.
        path: Everything after the first colon, for the types that take a file.
    """

    def __init__(self, text: str) -> None:
        self.text, self.path = text, text.strip().partition(":")[2]
        body, self._source_marker, self._source = text.strip().partition("@")
        self.type_name, *self._parts = body.lower().split(":")
        self._option_names: list[str] = []

    def build_error(self, cause: str) -> UserError:
        return UserError(f"Invalid attack '{self.text}': {cause}.")

    def take_path(self) -> str:
        self._parts, self._source_marker = [], ""
        if not self.path:
            raise self.build_error(f"expected {self.type_name}:FILE")
        return self.path

    def take_source(self) -> str | None:
        """Return the defense or detector after `@`."""
        if self._source_marker and not self._source:
            raise self.build_error("@ needs the name of a defense or a detector")
        self._source_marker = ""
        return self._source or None

    def take_steps(self, default: int, minimum: int = 1) -> int:
        if not self._parts or "=" in self._parts[0]:
            return default
        return self._parse_integer("STEPS", self._parts.pop(0), minimum, MAX_STEPS)

    def take_integer(self, name: str, default: int, minimum: int, maximum: int) -> int:
        text = self.take_text(name)
        return default if text is None else self._parse_integer(name, text, minimum, maximum)

    def _parse_integer(self, name: str, text: str, minimum: int, maximum: int) -> int:
        text = text.strip()
        if not (text.isdecimal() and len(text) < 20 and minimum <= int(text) <= maximum):
            raise self.build_error(
                f"{name} must be an integer in [{minimum}, {maximum:,}], received '{text}'"
            )
        return int(text)

    def take_text(self, name: str) -> str | None:
        """Return the last value of an option, or `None` if it is absent."""
        self._option_names.append(name)
        options = [part.partition("=") for part in self._parts]
        self._parts = ["".join(option) for option in options if option[0] != name]
        return {key: value for key, _, value in options}.get(name)

    def take_number(
        self, name: str, default: float, minimum: float = 0, maximum: float = MAX_LOSS_WEIGHT
    ) -> float:
        if (text := self.take_text(name)) is None:
            return float(default)
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            raise self.build_error(
                f"{name} must be a number in [{minimum:.2g}, {maximum:,.0f}], received '{text}'"
            )
        return value

    def take_choice(self, name: str, choices: Sequence[str]) -> str:
        """The first of `choices` is the default."""
        if (value := self.take_text(name)) is None:
            return choices[0]
        if value not in choices:
            raise self.build_error(
                f"{name} must be one of {', '.join(choices)}, received '{value}'"
            )
        return value

    def check_exhausted(self) -> None:
        """Raise `UserError` if an argument was not taken."""
        if self._source_marker:
            raise self.build_error(f"{self.type_name} takes no @SOURCE")
        if self._parts and not self._option_names:
            raise self.build_error(f"{self.type_name} takes no argument '{self._parts[0]}'")
        if self._parts:
            name, expected = self._parts[0].partition("=")[0], ", ".join(self._option_names)
            raise self.build_error(f"'{name}' is not one of the options {expected}")
