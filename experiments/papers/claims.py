"""Claims, and the rule that decides whether a measured one holds."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from hamtorch.plots.figures import save_figure
from hamtorch.support.files import write_json
from hamtorch.support.intervals import Share, wilson_interval
from hamtorch.support.tables import format_share


class Claim(NamedTuple):
    """A checkable statement of a paper, beside what we measure. `holds` is always computed."""

    source: str
    statement: str
    paper: str
    ours: str
    holds: bool | None  # None if the sample cannot tell


def sampled(source: str, statement: str, paper: float, trials: int, ours: Share) -> Claim:
    """A share that the paper measured on `trials`. It holds if the two 95% intervals overlap."""
    low, high = wilson_interval(paper, trials)
    overlap = low <= ours.interval[1] and ours.interval[0] <= high
    return Claim(source, statement, f"{100 * paper:g}%", format_share(*ours), overlap)


def at_least(
    source: str, statement: str, least: float, ours: Share, trials: int | None = None
) -> Claim:
    """A lower bound. It holds unless our whole interval is below it.

    If the paper met it on a known number of `trials`, the bound has an interval of its own.
    """
    lowest = least if trials is None else wilson_interval(least, trials)[0]
    paper = f"{100 * least:g}% or more"
    return Claim(source, statement, paper, format_share(*ours), ours.interval[1] >= lowest)


def above(source: str, statement: str, higher: Share, lower: Share) -> Claim:
    """An ordering. It is decided only if the two intervals are apart."""
    ours = f"{format_share(*higher)} against {format_share(*lower)}"
    apart = higher.interval[0] > lower.interval[1] or higher.interval[1] < lower.interval[0]
    return Claim(source, statement, "yes", ours, higher.mean > lower.mean if apart else None)


def near(source: str, statement: str, paper: float, ours: float, within: float = 0.05) -> Claim:
    """A computed number. It holds within the share `within` of the paper's."""
    shown = (f"{value:,.0f}" if value >= 100 else f"{value:.4g}" for value in (paper, ours))
    return Claim(source, statement, *shown, abs(ours - paper) <= within * paper)


def keep(folder: Path, name: str, figure: Figure, numbers: object) -> None:
    """Write a figure, and the numbers behind it."""
    save_figure(figure, folder / f"{name}.png")
    write_json(folder / f"{name}.json", numbers)
