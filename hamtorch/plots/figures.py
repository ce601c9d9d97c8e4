"""The look that all plots share. Figures are made without pyplot, so no window or state is kept."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hamtorch.support.files import StrPath, atomic_path


def new_figure(rows: int = 1, columns: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    """A figure and its panels, row by row."""
    figure = Figure(figsize=(max(6.0, 4.6 * columns), 3.6 * rows + 0.4), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    if title:
        figure.suptitle(title, parse_math=False)
    return figure, panels


def save_figure(figure: Figure, path: StrPath) -> Path:
    """Write `figure` whole, in the format that the suffix of `path` names."""
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110)
    return Path(path)
