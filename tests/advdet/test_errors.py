import json
import struct
import zipfile

import numpy as np
import pytest

from advdet.errors import UserError, wrap_parse_errors


def unpack_pair(values):
    first, second = values
    return first, second


def reject_step_count():
    raise ValueError("STEPS must be positive")


@pytest.mark.parametrize(
    ("parse", "cause"),
    [
        (lambda: int("x"), "'x' is not an integer"),
        (lambda: float("n/a"), "'n/a' is not a number"),
        (lambda: np.array(["1", "n/a"], float), "'n/a' is not a number"),
        (lambda: unpack_pair([1]), "it has too few values"),
        (lambda: unpack_pair([1, 2, 3]), "it has too many values"),
        (lambda: float(None), "a value has the wrong type"),
        (lambda: [].pop(), "a value is missing"),
        (lambda: {}["size"], "it lacks 'size'"),
        (lambda: np.zeros(3).reshape(2, 2), "a value is invalid"),
        (lambda: struct.unpack("i", b""), "it is truncated"),
        (lambda: json.loads("[1,\n}"), "it is invalid JSON at line 2, column 1"),
        (lambda: b"\xff".decode(), "it contains bytes or characters that are not valid UTF-8"),
        (lambda: zipfile.ZipFile(__file__), "File is not a zip file"),
        (reject_step_count, "STEPS must be positive"),
    ],
)
def test_wrap_parse_errors_describes_cause(parse, cause):
    with (
        pytest.raises(UserError) as error,
        wrap_parse_errors("a.txt", "a list", struct.error, zipfile.BadZipFile),
    ):
        parse()
    assert str(error.value) == f"a.txt is not a list: {cause}."


def test_wrap_parse_errors_reports_directory(tmp_path):
    with (
        pytest.raises(UserError, match="is a directory; expected a file"),
        wrap_parse_errors(tmp_path, "text"),
    ):
        tmp_path.read_text()
