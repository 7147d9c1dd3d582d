import math
import re

import pytest

from advdet.errors import UserError
from advdet.reporting.validation import check_record
from advdet.structures.records import EvaluationRecord

RECORD = {"attack": "clean", "ap50": None, "ap": 1, "images": 3}


def test_check_record_accepts_undeclared_fields():
    check_record(RECORD | {"future_field": [None]}, EvaluationRecord)


def test_check_record_names_missing_field():
    with pytest.raises(UserError, match=r"results\.json has no field 'seed'"):
        check_record(RECORD, EvaluationRecord, ["seed"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ap50": "high"}, "'ap50' = \"high\"; expected a finite number"),
        ({"ap50": math.nan}, "'ap50' = NaN; expected a finite number"),
        ({"ap50": 10**400}, "expected a finite number"),
        ({"images": 2.5}, "'images' = 2.5; expected an integer"),
        ({"images": True}, "'images' = true; expected an integer"),
        ({"attack": None}, "'attack' = null; expected a string"),
        ({"warnings": "a\nb"}, "'warnings' = \"a\\nb\"; expected a list"),
        ({"notes": ["a", 1]}, "'notes[1]' = 1; expected a string"),
        ({"training": {"updates": []}}, "'training.updates' = []; expected an integer"),
        ({"ap50_interval": [0.5]}, "'ap50_interval' = [0.5]; expected a list of length 2"),
    ],
)
def test_check_record_names_invalid_value(fields, expected):
    with pytest.raises(UserError, match=re.escape(expected)):
        check_record(RECORD | fields, EvaluationRecord)
