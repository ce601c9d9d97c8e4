"""The look that all plots share. Figures are made without pyplot, so no window or state is kept."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hamtorch.support.files import StrPath, bytes_of, write_files

# Makes a figure of two panels about 1,000 pixels, which suits a notebook or a web page.
_DPI = 110
# The characters that fit above a small picture.
_LONGEST_NAME = 18
# Without this, matplotlib would read a name such as "$5 or $6" as a formula.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class Plot(Figure):
    """A figure that a notebook displays and `show` opens, though pyplot does not hold it."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")
        self.get_layout_engine().set(h_pad=0.08, w_pad=0.05)  # type: ignore[call-arg, union-attr]

    def show(self, warn: bool = True) -> None:
        """Open the figure in a window, as `pyplot.show` does."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_DPI)
        return file.getvalue()


def new_figure(rows: int = 1, columns: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    """A figure and its panels, row by row."""
    figure = Plot(max(6.0, 4.6 * columns), 3.6 * rows + 0.4)
    panels = [as_chart(panel) for panel in figure.subplots(rows, columns, squeeze=False).flat]
    if title:
        figure.suptitle(title, **AS_TEXT)
    return figure, panels


def as_chart(panel: Axes) -> Axes:
    """Give `panel` a light grid and an open frame."""
    panel.grid(alpha=0.25)
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)
    return panel


def shortened(name: object) -> str:
    """A user's name on one line that fits above a small picture. Both of its ends are kept."""
    text = " ".join(str(name).split())
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def name_lines(panel: Axes, lines: Sequence[Artist], names: Sequence[str]) -> None:
    """A legend of users' names, which matplotlib would drop if they began with an underscore."""
    legend = panel.legend(lines, ["name"] * len(lines), fontsize="small")
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **AS_TEXT)


def save_figure(figure: Figure, path: StrPath) -> Path:
    """Write `figure` atomically, in the format that the suffix of `path` names."""
    form = Path(path).suffix[1:]
    write_files({Path(path): bytes_of(lambda file: figure.savefig(file, format=form, dpi=_DPI))})
    return Path(path)
