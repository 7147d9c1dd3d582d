"""Plots of AP against the attack's epsilon, as in the fusion paper's figures."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from advdet.reporting.plots import create_figure, encode_png, style_axes
from fusion_tf.reporting.result_index import PAPER_ATTACKS, PLAIN, FusionResultIndex, ModelResults

MODEL_COLORS = {
    "rgb": "C3",
    "depth": "C4",
    "early": "C1",
    "late": "C0",
    "redundant": "C5",
    "avod": "C2",
}
X_LABELS = {"image": "ε, 8-bit levels", "lidar": "γ, meters"}  # noqa: RUF001
LINE_STYLES = ("s--", "^:", "v-.", "D--", "*:")
# By plot title: the training variant with an unrestricted attack, and with an attack on cars.
TRAINING_PLOTS = {
    "Trained against the image (the paper's Figures 3 and 5; 8 for AVOD)": ("image", "car"),
    "Trained against the LiDAR (its Figures 4 and 6; 9 for AVOD)": ("lidar", "lidar_car"),
    "Trained against both (its Figure 7; 10 for AVOD)": ("joint", "joint_car"),
}


class PlotSeries(NamedTuple):
    """One legend entry, which has a line in the subplot of each attack."""

    label: str
    style: str  # a Matplotlib format string
    model: ModelResults
    source_label: str | None = None
    is_noise: bool = False

    def list_points(self, attack: str) -> list[tuple[float, float]]:
        """Return (epsilon, AP in percent) pairs, or none if only the clean AP was measured."""
        curve = self.model.build_epsilon_curve(attack, self.source_label, is_noise=self.is_noise)
        points = [
            (epsilon, 100 * record["ap"])
            for epsilon, record in curve.items()
            if record["ap"] is not None
        ]
        return points if any(epsilon for epsilon, _ in points) else []


def render_plots(index: FusionResultIndex) -> Iterator[tuple[str, bytes]]:
    """Yield the title and the PNG of each plot that `index` has records for."""
    for title, series_list in _group_series(index):
        attacks = [
            attack
            for attack in PAPER_ATTACKS
            if any(series.list_points(attack) for series in series_list)
        ]
        if attacks:
            yield title, _render_plot(series_list, attacks)


def _group_series(index: FusionResultIndex) -> Iterator[tuple[str, list[PlotSeries]]]:
    plain = [
        PlotSeries(model.label, "o-", model) for model in index.models if model.variant == PLAIN
    ]
    noise = [
        PlotSeries(f"{series.label}, noise", ".:", series.model, is_noise=True) for series in plain
    ]
    yield "Plain models (the paper's Figure 2)", plain + noise

    for title, variants in TRAINING_PLOTS.items():
        trained = [
            PlotSeries(model.label, LINE_STYLES[variants.index(model.variant)], model)
            for model in index.models
            if model.variant in variants
        ]
        model_types = {series.model.model_type for series in trained}
        baselines = [series for series in plain if series.model.model_type in model_types]
        yield title, baselines + trained

    transfers = [
        PlotSeries(f"{source} → {model.label}", style, model, source)
        for (source, model), style in zip(index.list_transfers(), cycle(LINE_STYLES))
    ]
    target_labels = {series.model.label for series in transfers}
    white_box = [series for series in plain if series.label in target_labels]
    yield "Black-box attacks (its Figures 17 and 18)", white_box + transfers


def _render_plot(series_list: Sequence[PlotSeries], attacks: Sequence[str]) -> bytes:
    figure = create_figure(2.5 * len(attacks) + 2.2, 3)
    subplots = figure.subplots(1, len(attacks), sharey=True, squeeze=False)[0]
    legend_handles = {}
    for axes, attack in zip(subplots, attacks, strict=True):
        for series in series_list:
            if points := series.list_points(attack):
                color = MODEL_COLORS.get(series.model.model_type)
                x, y = zip(*points, strict=True)
                (line,) = axes.plot(x, y, series.style, color=color, markersize=4)
                legend_handles[series.label] = line
        style_axes(axes, title=attack, xlabel=X_LABELS[attack.removesuffix("_car")])
    subplots[0].set(ylabel="AP, %", ylim=(0, None))
    labels = [label.replace("$", r"\$") for label in legend_handles]  # `$` would start mathtext
    figure.legend(
        legend_handles.values(), labels, loc="outside right center", frameon=False, fontsize=8
    )
    return encode_png(figure)
