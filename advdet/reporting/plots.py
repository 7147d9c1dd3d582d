"""Line charts for reports."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_score_curves(
    curves: Mapping[str, Sequence[tuple[float, float]]], x_label: str, marked_x: float | None = None
) -> bytes:
    """Plot scores in percent, and return the chart as a PNG.

    Args:
        curves: The (x, score in [0, 1]) points by metric name. The first curve is emphasized.
        x_label: The title of the x axis.
        marked_x: Gets a dotted vertical line.
    """
    figure = create_figure(4.6, 2.8)
    axes = figure.subplots()
    for index, (name, points) in enumerate(curves.items()):
        xs, percentages = [x for x, _ in points], [100 * score for _, score in points]
        style, width = ("s--", 1.2) if index else ("o-", 2.4)
        axes.plot(xs, percentages, style, label=name, linewidth=width, clip_on=False)
    if marked_x is not None:
        axes.axvline(marked_x, color="gray", linestyle=":")
    if len(curves) > 1:
        axes.legend()
    style_axes(axes, xlabel=x_label, ylabel=f"{' and '.join(curves)}, %", ylim=(0, 100))
    return encode_png(figure)


def create_figure(width: float, height: float) -> Figure:
    """Create an empty figure of `width` by `height` inches."""
    from matplotlib.figure import Figure  # slow to import, and few reports have a plot

    return Figure((width, height), dpi=130, layout="constrained")


def style_axes(axes: Axes, **properties: Any) -> None:
    """Apply the reports' style to `axes`, and pass `properties` to `Axes.set`."""
    axes.set(**properties)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def encode_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
