"""The text of scores and of their confidence intervals."""

from collections.abc import Sequence

from advdet.structures.records import MIN_BOOTSTRAP_IMAGES, EvaluationRecord

# A bootstrap over fewer images has too few distinct samples to give a confidence interval.


def has_enough_images(record: EvaluationRecord) -> bool:
    """Return whether bootstrap fields that `record` stores may be displayed and used."""
    return record["images"] >= MIN_BOOTSTRAP_IMAGES


def get_ap50_interval(record: EvaluationRecord) -> list[float] | None:
    """Return the bounds of the 95% interval of AP50, or None if `record` has no usable one."""
    return record.get("ap50_interval") if has_enough_images(record) else None


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage with one decimal and no unit, and None as `n/a`."""
    return "n/a" if fraction is None else f"{100 * fraction:.1f}"


def format_interval(interval: Sequence[float] | None) -> str:
    """Format two fractions as `[low, high]` in percent, and None as the empty string."""
    return f"[{format_percent(interval[0])}, {format_percent(interval[1])}]" if interval else ""


def format_score(fraction: float | None, interval: Sequence[float] | None) -> str:
    """Format a fraction in percent, followed by its interval if it has one."""
    return f"{format_percent(fraction)} {format_interval(interval)}".rstrip()
