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

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> figure = ham.plots.capacity(ham.sweep(size=30, count=[2, 4, 6], trials=10))
        >>> figure.axes[0].get_xlabel()
        'count'
    """
    if len(simulations) == 0:
        raise ValueError("simulations is empty; pass what sweep returned")
    if predicted is not None and len(predicted) != len(simulations):
        raise ValueError(f"predicted must have {len(simulations)} values, got {len(predicted)}")
    check_choice("along", along, (None, "load", *_SETTINGS))
    settings = [{name: getattr(result, name) for name in _SETTINGS} for result in simulations]
    if along == "load":
        along = _LOAD
        for case in settings:
            case[_LOAD] = case.pop("count") / case["size"]

    measures = (
        _MEASURES if all(result.settled is not None for result in simulations) else _MEASURES[:1]
    )
    figure, panels = new_figure(1, len(measures))
    for panel, (name, interval, label) in zip(panels, measures, strict=True):
        references = [None] * len(settings) if predicted is None or name != "recall" else predicted
        points = [
            Point(case, getattr(result, name), getattr(result, interval), reference)
            for case, result, reference in zip(settings, simulations, references, strict=True)
        ]
        draw_sweep(panel, points, label, "predicted", along)
    return figure
