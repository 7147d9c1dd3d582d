"""The charts of an audit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from advdet.reporting.formatting import format_percent
from advdet.reporting.plots import plot_score_curves
from apm_tf.records import AuditSummary, DefenseRecord
from apm_tf.reporting.descriptions import parse_threat


class Chart(NamedTuple):
    png: bytes
    description: str  # every plotted value, as the image's alternative text


def plot_size_chart(record: DefenseRecord) -> Chart:
    """Plot an audited record's recall, if it has it, and AP50 against the patch's side."""
    audit, threat = record["audit"], parse_threat(record.get("threat") or "")
    clean_ap50 = audit.get("clean_ap50", audit["controls"]["clean"])
    curves = {
        "Recall": dict(audit.get("recall_by_size", ())),
        "AP50": {0: clean_ap50, **dict(audit["ap50_by_size"])},
    }
    # A stored audit's point at the threat's own size is from a shorter attack than its result.
    if record["ap50"] is not None:
        curves["AP50"][1] = record["ap50"]
    size, unit = (threat.displayed_size, threat.size_unit) if threat else (1, "relative")
    scaled_curves = {
        name: [(round(size * factor, 2), score) for factor, score in sorted(curve.items())]
        for name, curve in curves.items()
        if curve
    }
    return _plot_chart(scaled_curves, f"Patch side, {unit}", marked_x=size)


def plot_step_chart(audit: AuditSummary) -> Chart:
    """Plot AP50 against the steps spent on each image."""
    return _plot_chart({"AP50": audit["ap50_by_steps"]}, "Steps per image")


def _plot_chart(
    curves: Mapping[str, Sequence[tuple[float, float]]], x_label: str, marked_x: float | None = None
) -> Chart:
    sentences = [
        f"{name}: " + ", ".join(f"{format_percent(score)}% at {x:g}" for x, score in points)
        for name, points in curves.items()
    ]
    description = ". ".join([x_label, *sentences]) + "."
    return Chart(plot_score_curves(curves, x_label, marked_x), description)
