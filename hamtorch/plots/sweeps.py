"""Measured shares over a grid of settings, beside a reference such as theory or a ceiling."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from hamtorch.plots.figures import new_figure, save_figure


class Point(NamedTuple):
    """One measurement of a sweep."""

    settings: Mapping[str, Any]
    share: float
    interval: tuple[float, float]
    reference: float | None


def draw_sweep(
    panel: Axes, points: Sequence[Point], measure: str, reference: str, along: str | None = None
) -> None:
    """Draw `points` against the setting `along`, with a line for each value of the others.

    By default, `along` is the setting that takes the most values.
    """
    value_counts = {
        name: len({point.settings[name] for point in points}) for name in points[0].settings
    }
    along = along or max(value_counts, key=value_counts.__getitem__)
    all_x = [point.settings[along] for point in points]
    numeric = all(isinstance(x, int | float) for x in all_x)
    lines: dict[str, list[Point]] = {}
    for point in points:
        others = (
            f"{name} {value}"
            for name, value in point.settings.items()
            if name != along and value_counts[name] > 1
        )
        lines.setdefault(", ".join(others) or "measured", []).append(point)

    for label, line in lines.items():
        if numeric:
            line.sort(key=lambda point: point.settings[along])
        xs = [point.settings[along] if numeric else str(point.settings[along]) for point in line]
        (curve,) = panel.plot(xs, [point.share for point in line], "o-", ms=3, label=label)
        low, high = zip(*(point.interval for point in line), strict=True)
        panel.fill_between(xs, low, high, color=curve.get_color(), alpha=0.15, lw=0)
        references = [math.nan if point.reference is None else point.reference for point in line]
        panel.plot(xs, references, "--", color=curve.get_color(), lw=1)
    if any(point.reference is not None for point in points):
        panel.plot([], [], "--", color="grey", lw=1, label=reference)
    # On a linear axis, values that span a factor of 50 would crowd at the left.
    if numeric and 0 < 50 * min(all_x) <= max(all_x):
        panel.set_xscale("log")
    elif numeric and isinstance(all_x[0], int):
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set(xlabel=along, ylabel=measure)
    panel.legend(fontsize="small")


def plot_sweep(path: Path, points: Sequence[Point], measure: str, reference: str) -> Path:
    """Write `draw_sweep`'s chart to `path`."""
    figure, (panel,) = new_figure()
    draw_sweep(panel, points, measure, reference)
    return save_figure(figure, path)
