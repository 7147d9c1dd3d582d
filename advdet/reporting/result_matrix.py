"""Groups records by setting, into matrices with a row per attack and a column per scored model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from advdet.reporting.formatting import get_ap50_interval
from advdet.structures.records import EvaluationRecord

DEFAULT_RESIZE = "letterbox"  # of a record without a `resize` field

# Records that differ in any of these fields are not comparable.
_SETTING_FIELDS = ("image_size", "data", "seed", "precision", "unscored")


@dataclass(frozen=True, kw_only=True)
class MatrixLayout:
    """How a package arranges its records.

    Attributes:
        column_field: The record field whose value names a column.
        weights_fields: Checksum fields. Records with one column name but different checksums
            get separate columns.
        setting_fields: Fields that must be equal within a matrix, in addition to the dataset,
            image size, resize mode, seed and precision.
    """

    column_field: str
    weights_fields: tuple[str, ...] = ("weights",)
    setting_fields: tuple[str, ...] = ()


class ResultMatrix[RecordT: EvaluationRecord]:
    """The records of one setting.

    Attributes:
        layout: The layout that the records were grouped by.
        cells: The records by (attack, column name). Of two with one key, the later is kept.
    """

    def __init__(self, records: Iterable[RecordT], layout: MatrixLayout) -> None:
        self.layout = layout
        self.cells: dict[tuple[str, str], RecordT] = {}
        column_names: dict[tuple[object, ...], str] = {}
        name_counts = Counter[str]()
        for record in records:
            name = str(record.get(layout.column_field))
            identity = (name, *map(record.get, layout.weights_fields))
            if identity not in column_names:
                name_counts[name] += 1
                count = name_counts[name]
                column_names[identity] = name if count == 1 else f"{name} ({count})"
            self.cells[record["attack"], column_names[identity]] = record

    @property
    def records(self) -> list[RecordT]:
        return list(self.cells.values())

    @property
    def attacks(self) -> list[str]:
        return list(dict.fromkeys(attack for attack, _ in self.cells))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, column in self.cells))

    @property
    def has_intervals(self) -> bool:
        """Whether any record has a usable interval of AP50."""
        return any(map(get_ap50_interval, self.records))

    def get_column_records(self, column: str) -> list[RecordT]:
        """Return the records of one of `columns`."""
        return [record for (_, name), record in self.cells.items() if name == column]

    def format_rows(self, format_cell: Callable[[RecordT], str]) -> list[list[str]]:
        """Return for each attack its name and one cell per column, empty without a record."""
        cells = {key: format_cell(record) for key, record in self.cells.items()}
        columns = self.columns
        return [
            [attack, *(cells.get((attack, column), "") for column in columns)]
            for attack in self.attacks
        ]

    def describe_data(self, *, with_resize_mode: bool = True) -> str:
        """Return the dataset, split and image count, such as `coco (val), 40 images`."""
        record = self.records[0]
        splits = dict.fromkeys(str(other["split"]) for other in self.records if other.get("split"))
        description = str(record.get("data"))
        if splits:
            description += f" ({', '.join(splits)})"
        description += f", {record['images']} image{'' if record['images'] == 1 else 's'}"
        if with_resize_mode and (resize := get_resize_mode(record)) != DEFAULT_RESIZE:
            description += f", resize={resize}"
        return description


def get_resize_mode(record: EvaluationRecord) -> str:
    """Return how the images of `record` were fitted to the input size."""
    return record.get("resize", DEFAULT_RESIZE)


def resolve_data_fingerprints(records: Sequence[EvaluationRecord]) -> list[str]:
    """Return one fingerprint per record, equal for records that scored the same images.

    A stored fingerprint is `STRUCTURE.CONTENT` or only `STRUCTURE`. The short form resolves to
    the long form with the same prefix, unless `records` have several such long forms.
    """
    fingerprints = [record.get("data_fingerprint", "") for record in records]
    long_forms = defaultdict[str, list[str]](list)
    for fingerprint in set(fingerprints):
        structure, _, content = fingerprint.partition(".")
        if content:
            long_forms[structure].append(fingerprint)
    return [
        long_forms[fingerprint][0] if len(long_forms[fingerprint]) == 1 else fingerprint
        for fingerprint in fingerprints
    ]


def group_records[RecordT: EvaluationRecord](
    records: Sequence[RecordT], layout: MatrixLayout
) -> list[ResultMatrix[RecordT]]:
    """Return one matrix per setting, in the order of each setting's first record."""
    groups = defaultdict[str, list[RecordT]](list)
    for record, fingerprint in zip(records, resolve_data_fingerprints(records), strict=True):
        # A fingerprint identifies the images, whichever split name selected them.
        setting: list[object] = [fingerprint or record.get("split"), get_resize_mode(record)]
        setting += [record.get(name) or None for name in _SETTING_FIELDS + layout.setting_fields]
        groups[repr(setting)].append(record)
    return [ResultMatrix(group, layout) for group in groups.values()]
