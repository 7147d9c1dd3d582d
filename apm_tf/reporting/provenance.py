"""What was measured, on which data, when and with which version."""

from collections.abc import Callable

from advdet.reporting.result_matrix import ResultMatrix, get_resize_mode
from apm_tf.records import DefenseRecord

_GROUND_TRUTH_SOURCES = {
    "labels": "the dataset's labels",
    "simulated": "simulated scenes",
    "detector": "the detector's own output on the clean images",
    "none": "none",
}
_RESIZE_MODES = {
    "letterbox": "letterbox (the aspect ratio is kept, with padding)",
    "stretch": "stretch (the aspect ratio is not kept)",
}


def list_provenance(matrix: ResultMatrix[DefenseRecord]) -> list[tuple[str, str]]:
    """Return (label, value) pairs, without those that no record of `matrix` has."""

    def join_values(get_value: Callable[[DefenseRecord], object]) -> str:
        values = (get_value(record) for record in matrix.records)
        return ", ".join(dict.fromkeys(str(value) for value in values if value is not None))

    def join_field(name: str) -> str:
        return join_values(lambda record: record.get(name))

    is_defense_matrix = matrix.layout.column_field == "defense"
    rows = [("advdet version", join_field("version")), ("Date (UTC)", join_field("date"))]
    rows.append(("Seed", join_field("seed")))
    if is_defense_matrix:
        rows += [("Detector", join_field("detector")), ("Detector hash", join_field("weights"))]
        rows.append(("Surrogate for gradients", join_field("surrogate")))
    for column in matrix.columns:
        record = matrix.get_column_records(column)[0]
        weights_hash = record.get("defense_weights") if is_defense_matrix else record.get("weights")
        rows.append((f"Hash of {column}", weights_hash or ""))
    truth, resize_mode = join_field("truth"), get_resize_mode(matrix.records[0])
    rows += [
        ("Data", matrix.describe_data(with_resize_mode=False)),
        ("Data hash", join_field("data_fingerprint")),
        ("Objects", join_field("objects")),
        ("Ground truth", _GROUND_TRUTH_SOURCES.get(truth, truth)),
        ("Input size", join_values(_format_input_size)),
        ("Resize mode", _RESIZE_MODES.get(resize_mode, resize_mode)),
        ("Precision", join_field("precision")),
    ]
    return [(label, value) for label, value in rows if value]


def _format_input_size(record: DefenseRecord) -> str | None:
    match record.get("image_size"):
        case [height, width]:
            return f"{width} pixels wide, {height} high"
    return None
