"""Validation of the stored records that `apm-tf report` presents."""

from typing import NotRequired, TypedDict

from advdet.reporting.validation import check_field_type, check_record, check_required_fields
from apm_tf.records import DefenseRecord
from apm_tf.reporting.sections import get_layout

_AUDIT_CONTROLS = ("clean", "half", "noise", "oracle")


class _FailureFields(TypedDict):
    picture: str
    found: int
    hidden: int
    added: int
    figures: NotRequired[list[str]]
    masked_share_of_patch: NotRequired[float]
    masked_share_of_rest: NotRequired[float]


def check_defense_record(record: DefenseRecord) -> None:
    """Check every field of `record` that a report reads.

    Raises:
        UserError: A required field is missing, or a value has the wrong type.
    """
    check_record(record, DefenseRecord, [get_layout(record).column_field])
    check_field_type(record.get("failures", []), list[_FailureFields], "failures")
    if "audit" in record:
        check_required_fields(record, ("missed_share", "invented_per_image"))
        check_required_fields(record["audit"]["controls"], _AUDIT_CONTROLS, "audit.controls")
