"""Simulated recall against the load, or any other setting."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from hamtorch.plots.figures import new_figure
from hamtorch.plots.sweeps import Point, draw_sweep
from hamtorch.simulation import Simulation
from hamtorch.support.checks import check_choice

_SETTINGS = ("count", "size", "min_weight", "flips", "prior", "order")
# Each measure's attribute, that of its interval, and its label.
_MEASURES = (
    ("recall", "interval", "one-step recall"),
    ("settled", "settled_interval", "settled recall"),
    ("overlap", "overlap_interval", "final overlap"),
)
_LOAD = "load (count / size)"


def capacity(
    simulations: Sequence[Simulation],
    along: str | None = None,
    *,
    predicted: Sequence[float | None] | None = None,
) -> Figure:
    """Draw the results of `sweep`, with a panel for each measure that it took.

    Args:
        simulations: What `sweep` returned. Bands show the 95% intervals.
        along: The horizontal axis: "load" for count / size, or an argument of `sweep`. By
            default, the one that takes the most values. The others get a line for each value.
        predicted: A one-step recall for each simulation, drawn dashed.
    """
    if len(simulations) == 0:
        raise ValueError("simulations is empty; pass what sweep returned")
    if predicted is not None and len(predicted) != len(simulations):
        raise ValueError(f"predicted must have {len(simulations)} values, got {len(predicted)}")
    check_choice("along", along, (None, "load", *_SETTINGS))
    settings = [{name: getattr(found, name) for name in _SETTINGS} for found in simulations]
    if along == "load":
        along = _LOAD
        for each in settings:
            each[_LOAD] = each.pop("count") / each["size"]

    measures = (
        _MEASURES if all(found.settled is not None for found in simulations) else _MEASURES[:1]
    )
    figure, panels = new_figure(1, len(measures))
    for panel, (name, interval, label) in zip(panels, measures, strict=True):
        lines = [None] * len(settings) if predicted is None or name != "recall" else predicted
        points = [
            Point(each, getattr(found, name), getattr(found, interval), line)
            for each, found, line in zip(settings, simulations, lines, strict=True)
        ]
        draw_sweep(panel, points, label, "predicted", along)
    return figure
