"""The content of an `apm-tf` report: one section for each setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, cast

from advdet.reporting.formatting import (
    format_interval,
    format_percent,
    get_ap50_interval,
    has_enough_images,
)
from advdet.reporting.remarks import list_setting_remarks, list_warnings
from advdet.reporting.result_matrix import MatrixLayout, ResultMatrix, group_records
from advdet.reporting.table_formats import build_metric_table
from advdet.reporting.text_table import TextTable, print_table
from advdet.structures.records import ClassScores, get_recall
from advdet.utils import console
from apm_tf.records import DefenseRecord
from apm_tf.reporting.descriptions import parse_threat
from apm_tf.reporting.provenance import list_provenance
from apm_tf.reporting.verdict import DefenseVerdict, get_check_status

DEFENSE_LAYOUT = MatrixLayout(
    column_field="defense",
    weights_fields=("defense_weights",),
    setting_fields=("threat", "detector", "weights"),
)
# `apm-tf report` also merges runs of `fusion-tf`, in which the detector is the column.
FUSION_MODEL_LAYOUT = MatrixLayout(column_field="model")

_AP50_RESOLUTION = 0.0005  # half of the last displayed digit


@dataclass(frozen=True)
class DefenseSection:
    """The tables and text of one result matrix.

    Attributes:
        certificates: The `certify` record of each column that has one.
    """

    matrix: ResultMatrix[DefenseRecord]
    certificates: Mapping[str, DefenseRecord]

    @staticmethod
    def from_matrix(matrix: ResultMatrix[DefenseRecord]) -> DefenseSection:
        """Take `certify` out of `matrix`. Its recall and AP50 are those of the clean images."""
        cells: dict[tuple[str, str], DefenseRecord] = {}
        certificates = {}
        for (attack, column), record in matrix.cells.items():
            if attack == "certify":
                certificates[column] = record
                cells.setdefault(
                    ("clean", column), cast("DefenseRecord", record | {"attack": "clean"})
                )
            else:
                cells[attack, column] = record
        matrix.cells = cells
        return DefenseSection(matrix, certificates)

    @property
    def has_fusion_models(self) -> bool:
        return self.matrix.layout == FUSION_MODEL_LAYOUT

    @property
    def heading(self) -> str:
        """The detector and the data."""
        return self._prefix_detector(self.matrix.describe_data(with_resize_mode=False))

    @property
    def threat(self) -> str | None:
        return self.matrix.records[0].get("threat")

    @property
    def title(self) -> str:
        """The heading, with the resize mode and the threat model's string."""
        title = self._prefix_detector(self.matrix.describe_data())
        return f"{title}, {self.threat}" if self.threat else title

    @property
    def threat_description(self) -> str:
        """The threat model in words, or the empty string if the records have none."""
        return str(parse_threat(self.threat) or f"{self.threat}.") if self.threat else ""

    @cached_property
    def verdicts(self) -> list[DefenseVerdict]:
        """One for each column."""
        matrix = self.matrix
        return [
            DefenseVerdict(name, matrix.get_column_records(name), self.certificates.get(name))
            for name in matrix.columns
        ]

    def get_verdict(self, column: str) -> DefenseVerdict:
        return self.verdicts[self.matrix.columns.index(column)]

    @property
    def has_attacks(self) -> bool:
        return any(verdict.attacked_records for verdict in self.verdicts)

    @property
    def provenance(self) -> list[tuple[str, str]]:
        return list_provenance(self.matrix)

    @property
    def data_caveats(self) -> list[str]:
        """What a reader of the verdict must know about the images and their ground truth."""
        record, caveats = self.matrix.records[0], list_setting_remarks(self.matrix)
        if record.get("truth") == "simulated":
            caveats[0] += " The scores do not predict performance on photographs."
        if record.get("truth") == "detector":
            caveats[0] += (
                " Clean scores are therefore high by construction, and objects that the detector "
                "always misses are not counted."
            )
        if record.get("split") == "validation" and any(
            "training" in other for other in self.matrix.records
        ):
            caveats.append(
                "These scores are from validation images. Evaluate the trained defense on test "
                "images before relying on it."
            )
        if record["ap50"] is not None and not has_enough_images(record):
            noun = "image was" if record["images"] == 1 else "images were"
            caveats.append(f"Only {record['images']} {noun} scored: too few to generalize from.")
        return caveats

    @property
    def remarks(self) -> list[str]:
        return list_setting_remarks(self.matrix) + self.attack_remarks

    @property
    def attack_remarks(self) -> list[str]:
        remarks = list_warnings(self.matrix)
        if surrogate := self.matrix.records[0].get("surrogate"):
            remarks.append(
                "The detector is a black box, so each score is only an upper bound on its "
                f"robustness: gradients came from {surrogate} or an attack's @source."
            )
        return remarks

    @property
    def audited_records(self) -> list[tuple[str, DefenseRecord]]:
        """The (column name, record) pairs that have an audit."""
        cells = self.matrix.cells.items()
        return [(column, record) for (_, column), record in cells if "audit" in record]

    @property
    def headlines(self) -> list[str]:
        """One sentence for each audit, and for each certificate."""
        audits = [self._format_headline(column, record) for column, record in self.audited_records]
        return audits + [
            _format_certificate(column, record)
            for column, record in self.certificates.items()
            if "certified_recall" in record
        ]

    @property
    def metric_table(self) -> TextTable:
        """The table of `tables.md` and `tables.tex`."""
        metric: Literal["ap", "ap50"] = "ap" if self.has_fusion_models else "ap50"
        return build_metric_table(self.matrix, metric, self.title, self.remarks + self.headlines)

    @property
    def class_table(self) -> TextTable:
        """Each class's scores with each defense, the most frequent class first."""
        rows: list[tuple[int, str, str, list[str]]] = []
        for verdict in self.verdicts:
            clean, worst = verdict.clean_class_scores, verdict.worst_class_scores
            states = [clean, worst] if self.has_attacks else [clean]
            for name, scores in (clean | worst).items():
                cells = _format_class_scores([state.get(name) for state in states])
                rows.append((scores["objects"], name, verdict.name, cells))
        rows.sort(key=lambda row: (-row[0], row[1]))
        conditions = ["clean", "attacked"] if self.has_attacks else ["clean"]
        note = (
            "Each attacked score is that class's lowest under any attack; an audit counts as one."
        )
        return TextTable(
            title="Results by class",
            header=[
                *("Class", self.matrix.layout.column_field.capitalize(), "Objects"),
                *(f"{metric}, {state}" for metric in ("Recall", "AP50") for state in conditions),
            ],
            rows=[[name, column, str(count), *cells] for count, name, column, cells in rows],
            note=note if self.has_attacks else "",
            label_column_count=2,
        )

    @property
    def terminal_table(self) -> TextTable:
        """A row for each record, so that the width does not grow with the number of defenses."""
        header = [self.matrix.layout.column_field.capitalize(), "Attack", "Recall", "AP50"]
        if self.matrix.has_intervals:
            header[-1] += " [95% interval]"
        rows = [
            [column, record["attack"], _format_recall(record), _format_ap50(record)]
            for column in self.matrix.columns
            for record in self.matrix.get_column_records(column)
        ]
        return TextTable(header=header, rows=rows, label_column_count=2)

    @property
    def detail_table(self) -> TextTable:
        """The secondary metrics of each record that has ground-truth objects."""
        rows = [
            [
                column,
                attack,
                *map(format_percent, (record["ap50"], record.get("ap50_pooled"), record["ap"])),
                format_percent(record.get("missed_share")),
                f"{record['invented_per_image']:.2f}" if "invented_per_image" in record else "",
                _format_success_rates(record),
            ]
            for (attack, column), record in self.matrix.cells.items()
            if record.get("objects")
        ]
        return TextTable(
            title="Detailed metrics",
            header=[
                *(self.matrix.layout.column_field.capitalize(), "Attack"),
                *("AP50", "AP50, classes pooled", "AP"),
                *("Objects missed, %", "False positives per image", "Success, %"),
            ],
            rows=rows,
            note="Missed objects and false positives are counted at a score threshold of 0.25 and "
            "an IoU of 0.5. Success is the fraction of the objects detected on the clean images "
            "that were hidden or relabeled, or of the images that gained a false positive.",
            label_column_count=2,
        )

    @property
    def analysis_tables(self) -> list[TextTable]:
        """The tables of `--analyses` that have a row."""
        tables = (
            self._build_analysis_table(
                "feature_distance",
                title="Feature distance",
                headings={"attacked": "Attacked", "defended": "Defended"},
                note="The root mean square change of the backbone's last feature map. Below each "
                "image's detections is the channel that the attack changed most: clean, attacked "
                "and defended.",
            ),
            self._build_analysis_table(
                "inference_ms",
                title="Latency",
                headings={"total": "Inference, ms", "before_nms": "Before NMS, ms"},
                note="The median for one clean image at a time, including the defense.",
            ),
        )
        return [table for table in tables if table.rows]

    def print_tables(self) -> None:
        """Print the section to standard output."""
        console.print_result(self.title)
        for table in (self.terminal_table, *self.analysis_tables):
            print_table(table)
        for (attack, column), record in self.matrix.cells.items():
            has_goal_options = any(option in attack.lower() for option in ("goal=", "classes="))
            if "success" in record and has_goal_options:
                rates = _format_success_rates(record)
                console.print_result(f"{column}, {attack}: success in %, {rates}")
        for line in self.remarks + self.headlines:
            console.print_result(line)

    def _prefix_detector(self, data_description: str) -> str:
        if self.has_fusion_models:
            return data_description
        return f"{self.matrix.records[0].get('detector')} on {data_description}"

    def _format_headline(self, column: str, record: DefenseRecord) -> str:
        """State an audit's AP50, and any lower AP50 of another attack in the same column."""
        audit = record["audit"]
        headline = f"{column}: AP50 {format_percent(record['ap50'])} under "
        headline += "a quick audit" if audit["quick"] else "an audit"
        headline += f" of {audit['steps']} steps per image"
        lowest = min(self.matrix.get_column_records(column), key=lambda other: other["ap50"] or 0)
        if (lowest["ap50"] or 0) < (record["ap50"] or 0) - _AP50_RESOLUTION:
            headline += f", but {format_percent(lowest['ap50'])} under {lowest['attack']}"
        statuses = [get_check_status(check) for check in audit["checks"]]
        inapplicable_count = statuses.count("not applicable")
        applicable_count = len(statuses) - inapplicable_count
        headline += f". {statuses.count('failed')} of {applicable_count} checks failed"
        return headline + (f"; {inapplicable_count} did not apply." if inapplicable_count else ".")

    def _build_analysis_table(
        self,
        field: Literal["feature_distance", "inference_ms"],
        *,
        title: str,
        headings: Mapping[str, str],
        note: str,
    ) -> TextTable:
        """Tabulate `record[field]`, with a column for each key of `headings`."""
        rows = [
            [column, attack, *(f"{values[key]:.4g}" if key in values else "" for key in headings)]
            for (attack, column), record in self.matrix.cells.items()
            if (values := record.get(field))
        ]
        header = ["Defense", "Attack", *headings.values()]
        return TextTable(title=title, header=header, rows=rows, note=note, label_column_count=2)


def get_layout(record: DefenseRecord) -> MatrixLayout:
    """Return the layout for the program that wrote `record`."""
    return FUSION_MODEL_LAYOUT if "model" in record else DEFENSE_LAYOUT


def build_sections(records: Sequence[DefenseRecord]) -> list[DefenseSection]:
    """Return one section for each setting of `records`, with fusion models last."""
    return [
        DefenseSection.from_matrix(matrix)
        for layout in (DEFENSE_LAYOUT, FUSION_MODEL_LAYOUT)
        for matrix in group_records(
            [record for record in records if get_layout(record) == layout], layout
        )
    ]


def _format_certificate(column: str, record: DefenseRecord) -> str:
    variants = {
        "certified_recall_iou50": "at IoU 0.5",
        "certified_recall_any_position": "for one patch at any position",
        "certified_recall_overlap": "for any overlap",
    }
    details = ", ".join(
        f"{format_percent(cast(float, record.get(field)))} {condition}"
        for field, condition in variants.items()
        if field in record
    )
    recall = format_percent(record["certified_recall"])
    return f"{column}: certified recall {recall} at IoU 0.25 ({details})."


def _format_recall(record: DefenseRecord) -> str:
    return f"{format_percent(get_recall(record)):>6}"


def _format_ap50(record: DefenseRecord) -> str:
    interval = format_interval(get_ap50_interval(record))
    return f"{format_percent(record['ap50']):>5} {interval}".rstrip()


def _format_class_scores(states: Sequence[ClassScores | None]) -> list[str]:
    """Return the recall in each state, and then the AP50 in each."""
    recalls = [scores["recall"] if scores else None for scores in states]
    ap50s = [scores["ap50"] if scores else None for scores in states]
    return ["n/a" if value is None else f"{format_percent(value)}%" for value in recalls + ap50s]


def _format_success_rates(record: DefenseRecord) -> str:
    return ", ".join(
        f"{goal} {format_percent(success['rate'])} of {success['of']}"
        for goal, success in record.get("success", {}).items()
    )
