"""Validation of stored records against their `TypedDict`, so that rendering can trust them."""

import json
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints, is_typeddict

from advdet.errors import UserError
from advdet.runs.results_io import RESULTS_FILE

REQUIRED_FIELDS = ("attack", "ap50", "ap", "images")

_TYPE_DESCRIPTIONS = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    list: "a list",
    tuple: "a list",
    dict: "an object",
}


def check_record(
    record: Mapping[str, Any], record_type: type, required_fields: Iterable[str] = ()
) -> None:
    """Check the fields of one record. Fields that `record_type` does not declare are ignored.

    Args:
        record: A record of `results.json`.
        record_type: Its `TypedDict`.
        required_fields: Fields that must be present, in addition to `REQUIRED_FIELDS`.

    Raises:
        UserError: A required field is missing, or a value does not have its declared type.
    """
    check_required_fields(record, (*REQUIRED_FIELDS, *required_fields))
    check_field_type(record, record_type, "")
    if "ap50_interval" in record:
        check_field_type(record["ap50_interval"], tuple[float, float], "ap50_interval")


def check_required_fields(fields: Mapping[str, Any], names: Iterable[str], path: str = "") -> None:
    """Raise `UserError` unless `fields`, the value at `path` in a record, has all of `names`."""
    for name in names:
        if name not in fields:
            _raise_invalid_record(f"has no field {_join_path(path, name)!r}")


def check_field_type(value: Any, annotation: Any, path: str) -> None:
    """Raise `UserError` unless `value`, the value at `path` in a record, matches `annotation`."""
    if annotation is Any:
        return
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:  # records use only `X | None`
        if value is not None:
            check_field_type(value, arguments[0], path)
        return
    if origin is Literal and value not in arguments:
        raise_invalid_field(path, value, f"one of {', '.join(map(json.dumps, arguments))}")
    json_type = dict if is_typeddict(annotation) else origin or annotation
    if json_type in _TYPE_DESCRIPTIONS and not _has_json_type(value, json_type):
        raise_invalid_field(path, value, _TYPE_DESCRIPTIONS[json_type])

    if is_typeddict(annotation):
        check_required_fields(value, sorted(annotation.__required_keys__), path)
        for name, field_type in get_type_hints(annotation).items():
            if name in value:
                check_field_type(value[name], field_type, _join_path(path, name))
    elif origin is dict:
        for name, item in value.items():
            check_field_type(item, arguments[1], _join_path(path, name))
    elif origin in (list, tuple):
        item_types = arguments if origin is tuple else arguments * len(value)
        if len(value) != len(item_types):
            raise_invalid_field(path, value, f"a list of length {len(item_types)}")
        for index, (item, item_type) in enumerate(zip(value, item_types, strict=True)):
            check_field_type(item, item_type, f"{path}[{index}]")


def raise_invalid_field(path: str, value: object, expected: str) -> NoReturn:
    """Raise the `UserError` for a field at `path` whose `value` is not `expected`."""
    received = textwrap.shorten(json.dumps(value), 60, placeholder=" ...")
    _raise_invalid_record(f"has {path!r} = {received}; expected {expected}")


def _raise_invalid_record(problem: str) -> NoReturn:
    raise UserError(f"A record in {RESULTS_FILE} {problem}. Restore the file or repeat the run.")


def _has_json_type(value: object, json_type: type) -> bool:
    if json_type in (int, float):
        is_number = isinstance(value, int | float) and abs(value) <= sys.float_info.max
        return is_number and type(value) is not bool and isinstance(value, (int, json_type))
    return isinstance(value, (list, tuple) if json_type in (list, tuple) else json_type)


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
