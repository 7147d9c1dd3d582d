"""Validation of the stored records that `fusion-tf report` presents."""

from collections.abc import Sequence

from advdet.errors import UserError
from advdet.reporting.validation import (
    check_field_type,
    check_record,
    check_required_fields,
    raise_invalid_field,
)
from fusion_tf.model_types import ALL_MODEL_TYPES
from fusion_tf.records import FusionRecord

_MODEL_FIELDS = ("detector", "adversary", "adversary_budgets")


def check_fusion_records(records: Sequence[FusionRecord]) -> None:
    """Check every field of `records` that a report reads.

    Raises:
        UserError: A record is from `apm-tf`, lacks a required field, or has an invalid value.
    """
    for record in records:
        _check_fusion_record(record)
    # Bootstrap samples are paired across records by index.
    sample_counts = [len(record["ap_draws"]) for record in records if record.get("ap_draws")]
    for record in records:
        if (samples := record.get("ap_draws")) and len(samples) != sample_counts[0]:
            expected = f"{sample_counts[0]} values, as in the first record, not {len(samples)}"
            raise_invalid_field("ap_draws", samples, expected)


def _check_fusion_record(record: FusionRecord) -> None:
    if "defense" in record:
        raise UserError(
            "--runs includes a run of apm-tf; expected only runs of fusion-tf. "
            "Merge those with `apm-tf report`."
        )
    check_record(record, FusionRecord, ("model", *_MODEL_FIELDS))
    if record["detector"] not in ALL_MODEL_TYPES:
        raise_invalid_field("detector", record["detector"], f"one of {', '.join(ALL_MODEL_TYPES)}")
    if "made_on" in record:
        check_required_fields(record["made_on"], _MODEL_FIELDS, "made_on")
    if "fault" not in record:
        check_required_fields(
            record, ["budgets", "steps"] if record.get("budgets") else ["budgets"]
        )
    if record.get("ap_draws"):
        check_field_type(record["ap"], float, "ap")
