"""The records of the APM experiments, indexed by threat model, defense and attack."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from advdet.errors import UserError
from advdet.reporting.result_matrix import get_resize_mode, resolve_data_fingerprints
from apm_tf.records import DefenseRecord

# The threat models of the paper's COCO and INRIA settings.
OBJECTS, PEOPLE = "per_image", "per_object"
SETTING_NAMES = {OBJECTS: "objects", PEOPLE: "people"}


class DefenseTimings(NamedTuple):
    """The times of one defense. Each is None if it was not measured."""

    inference_ms: float | None
    training_seconds: float | None


def get_defense_name(record: DefenseRecord) -> str:
    """Return `none`, `lgs`, or the name of a training run's directory."""
    return re.sub(r"^lgs:\d+$", "lgs", PurePath(record["defense"]).name)


def get_base_threat(record: DefenseRecord) -> str:
    """Return the threat model of `record` without its options: `OBJECTS` or `PEOPLE`."""
    return (record.get("threat") or "").partition(":")[0]


class DefenseResultIndex:
    """Looks up records by threat model, defense name (see `get_defense_name`) and attack.

    Raises:
        UserError: Two records of one base threat model differ in their detector weights, images
            or resize mode.
    """

    def __init__(self, records: Sequence[DefenseRecord]) -> None:
        _check_settings_match(records)
        self._records: dict[tuple[str, str, str], DefenseRecord] = {}
        # The first record of a key takes precedence, so that Table 5 uses only its own runs.
        for record in sorted(records, key=lambda record: "inference_ms" not in record):
            key = record["threat"] or "", get_defense_name(record), record["attack"]
            self._records[key] = record | self._records.get(key, DefenseRecord())

    def get_record(self, threat: str, defense: str, attack: str) -> DefenseRecord | None:
        """Return the record of one defense under one attack, if it was measured."""
        return self._records.get((threat, defense, attack))

    def list_records(self, threat: str, defense: str) -> list[DefenseRecord]:
        """Return the records of one defense under every attack."""
        return [record for key, record in self._records.items() if key[:2] == (threat, defense)]

    def get_timings(self, threat: str, defense: str) -> DefenseTimings:
        """Return the times that the clean record of one defense stores."""
        record = self.get_record(threat, defense, "clean") or DefenseRecord()
        return DefenseTimings(
            record.get("inference_ms", {}).get("total"), record.get("training", {}).get("seconds")
        )

    def get_feature_distances(self, defense: str) -> dict[str, float]:
        """Return the `feature_distance` of section 4.6, or an empty dictionary."""
        record = self.get_record(OBJECTS, defense, "pgd:30") or DefenseRecord()
        return record.get("feature_distance", {})

    def find_worst_case(self, threat: str, defense: str) -> DefenseRecord | None:
        """Return the record with the lowest AP50 among the PGD attacks of Tables 1 and 2."""
        records = [
            record
            for record in self.list_records(threat, defense)
            if re.fullmatch(r"pgd:\d+(:open=1)?", record["attack"])
        ]
        return min(records, key=get_ap50, default=None)

    def list_attack_step_counts(self, threat: str, defense: str) -> list[int]:
        """Return the step count of each PGD attack without options, in ascending order."""
        records = self.list_records(threat, defense)
        matches = (re.fullmatch(r"pgd:(\d+)", record["attack"]) for record in records)
        return sorted(int(match[1]) for match in matches if match)

    def list_training_step_counts(self) -> list[int]:
        """Return each N of Table 6, the attack step count in training, in ascending order."""
        matches = (re.fullmatch(r"apm-n(\d+)", defense) for _, defense, _ in self._records)
        return sorted({int(match[1]) for match in matches if match})


def get_ap50(record: DefenseRecord) -> float:
    """Return the AP50 of a record that has ground-truth objects."""
    assert record["ap50"] is not None
    return record["ap50"]


def _check_settings_match(records: Sequence[DefenseRecord]) -> None:
    expected_settings: dict[str, dict[str, str]] = {}
    for record, fingerprint in zip(records, resolve_data_fingerprints(records), strict=True):
        threat = get_base_threat(record)
        setting = {
            "weights": record["weights"],
            "data_fingerprint": fingerprint,
            "resize": get_resize_mode(record),
        }
        for field, expected in expected_settings.setdefault(threat, setting).items():
            if setting[field] != expected:
                raise UserError(
                    f"--paper received {threat} runs with {field}={expected!r} and "
                    f"{field}={setting[field]!r}. Pass the scores/ directories of one size of "
                    "run_experiments.sh's tables."
                )
