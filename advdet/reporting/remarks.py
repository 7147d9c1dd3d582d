"""The sentences that qualify a result matrix: its ground truth, notes and warnings."""

from collections.abc import Mapping, Sequence

from advdet.reporting.result_matrix import ResultMatrix
from advdet.structures.records import EvaluationRecord

# Records whose attack stalled on at most this fraction of the images share one remark.
MAX_RARE_STALL_FRACTION = 0.1

_GROUND_TRUTH_REMARKS = {
    "simulated": "The images are simulated.",
    "detector": "The images are unlabeled: the detector's own clean output serves as truth.",
    "none": "The images are unlabeled, so there is no AP.",
}


def list_remarks[RecordT: EvaluationRecord](matrix: ResultMatrix[RecordT]) -> list[str]:
    """Return the remarks on the setting of `matrix`, each once, and then its records' warnings."""
    return list_setting_remarks(matrix) + list_warnings(matrix)


def list_setting_remarks[RecordT: EvaluationRecord](matrix: ResultMatrix[RecordT]) -> list[str]:
    """Return the remarks on the ground truth and the selection of images, each once."""
    records: Sequence[EvaluationRecord] = matrix.records
    remarks = []
    if remark := _GROUND_TRUTH_REMARKS.get(records[0].get("truth", "")):
        remarks.append(remark)
    if unscored_count := records[0].get("unscored"):
        remarks.append(f"Images that a scored model was trained on are excluded: {unscored_count}.")
    remarks += dict.fromkeys(note for record in records for note in record.get("notes", ()))
    return remarks


def list_warnings[RecordT: EvaluationRecord](matrix: ResultMatrix[RecordT]) -> list[str]:
    """Return the records' warnings, each after its column and attack."""
    records: Sequence[EvaluationRecord] = matrix.records
    cells: Mapping[tuple[str, str], EvaluationRecord] = matrix.cells
    remarks = [
        f"{column}, {attack}: {warning}"
        for (attack, column), record in cells.items()
        if not _has_only_rare_stalls(record)
        for warning in record.get("warnings", ())
    ]
    stall_counts = [record["stalled"] for record in records if _has_only_rare_stalls(record)]
    if stall_counts:
        remarks.append(
            f"In {len(stall_counts)} of the results, no attack step lowered the loss on up to "
            f"{max(stall_counts)} of the images; results.json has each count."
        )
    return remarks


def _has_only_rare_stalls(record: EvaluationRecord) -> bool:
    """Return whether the only warning of `record` is a stall on few images."""
    is_rare = 0 < record.get("stalled", 0) <= MAX_RARE_STALL_FRACTION * record["images"]
    return is_rare and len(record.get("warnings", ())) == 1
