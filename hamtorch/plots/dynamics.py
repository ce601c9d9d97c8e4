"""The course of a recall, and where recalls end."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from hamtorch.diagnosis import Attractors
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values
from hamtorch.plots.connections import histogram
from hamtorch.plots.figures import Plot, as_chart, name_lines, shortened
from hamtorch.plots.pictures import Painter, pattern_name, rows_of
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.tables import format_share

# As many pictures, legend entries and grey lines as a figure shows legibly.
_STILLS = 7
_NAMED_LINES = 5
_FAINT_LINES = 30


class _Animation(FuncAnimation):
    """An animation that a notebook plays, and that saves as a GIF with no other program."""

    def save(self, filename: Any, writer: Any = None, *args: Any, **options: Any) -> None:
        """Write the animation, in the format that the suffix of `filename` names."""
        if writer is None and Path(filename).suffix.lower() in (".gif", ".webp", ".apng"):
            writer = "pillow"
        super().save(filename, writer, *args, **options)

    def _repr_html_(self) -> str:
        return self.to_jshtml()


def trajectory(memory: Memory, states: Values, patterns: Values | None = None) -> Figure:
    """Draw stills of a recall, over its overlap with each pattern and its energy.

    Args:
        memory: Any memory. A hidden one has no energy, so that panel is left out.
        states: What `memory.trajectory` returned, (moments, *shape).
        patterns: The patterns to take overlaps with; by default `memory.patterns`.

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> states = memory.trajectory([-1, 1, 1, 1, -1, -1, -1, -1])
        >>> figure = ham.plots.trajectory(memory, states)
        >>> [panel.get_ylabel() for panel in figure.axes[-2:]]
        ['overlap', 'energy']
    """
    rows = rows_of(memory, states, "states")
    painter = Painter.for_memory(memory)
    figure = Plot(9.2, 5)
    above, below = figure.subfigures(2, height_ratios=(1, 2.2))  # type: ignore[misc]
    moments = _even_indices(len(rows), _STILLS)
    for panel, moment in zip(
        above.subplots(1, len(moments), squeeze=False)[0], moments, strict=True
    ):
        painter.draw(panel, rows[moment], f"moment {moment}")
    draws = _charts(memory, patterns)
    for panel, draw in zip(below.subplots(1, len(draws), squeeze=False)[0], draws, strict=True):
        draw(as_chart(panel), rows)
    return figure


def animation(
    memory: Memory,
    states: Values,
    patterns: Values | None = None,
    *,
    frames: int = 40,
    seconds: float = 4,
) -> FuncAnimation:
    """Play a recall beside its overlaps and energy. Keep it with `.save("recall.gif")`.

    Args:
        memory: Any memory.
        states: What `memory.trajectory` returned, (moments, *shape).
        patterns: The patterns to take overlaps with; by default `memory.patterns`.
        frames: The most frames. A longer trajectory is sampled evenly, with both of its ends.
        seconds: How long it plays.

    Returns:
        A matplotlib animation, which a notebook plays.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> states = memory.trajectory([-1, 1, 1, 1, -1, -1, -1, -1])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ham.plots.animation(memory, states, frames=2).save(f"{folder}/recall.gif")
    """
    rows = rows_of(memory, states, "states")
    painter = Painter.for_memory(memory)
    moments = _even_indices(len(rows), check_integer("frames", frames, 2))
    interval = 1000 * check_number("seconds", seconds, strict=True) / len(moments)
    draws = _charts(memory, patterns)
    figure = Plot(3.1 * (1 + len(draws)), 3)
    picture, *charts = figure.subplots(1, 1 + len(draws), squeeze=False)[0]
    image = painter.draw(picture, rows[0], "moment 0")
    for panel, draw in zip(charts, draws, strict=True):
        draw(as_chart(panel), rows)
    cursors = [panel.axvline(0, color="grey", lw=1) for panel in charts]
    # Laying the figure out once halves the time of a frame, and keeps the panels still.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")

    def show(moment: int) -> list[Any]:
        image.set_data(painter.pixels(rows[moment]))
        picture.title.set_text(f"moment {moment}")
        for cursor in cursors:
            cursor.set_xdata([moment, moment])
        return [image, *cursors]

    return _Animation(figure, show, moments, interval=interval)


def attractors(found: Attractors) -> Figure:
    """Draw where recall ends: each kind's share and examples, and the basin radii.

    Args:
        found: What `hamtorch.attractors` returned.

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> figure = ham.plots.attractors(ham.attractors(memory, starts=4, flips=1))
        >>> figure.axes[0].get_ylabel()
        'of 4 starts'
    """
    examples = {kind: states for kind, states in found.examples.items() if len(states)}
    all_examples = torch.cat(list(examples.values()))
    painter = Painter.of(all_examples, all_examples.shape[1:])
    across = max(map(len, examples.values()))
    figure = Plot(9.2, 3.2 + 1.1 * len(examples))
    ratios = 3, 1.1 * len(examples)
    above, below = figure.subfigures(2, height_ratios=ratios)  # type: ignore[misc]

    radii = np.empty(0) if found.radii is None else found.radii[found.radii >= 0].cpu().numpy()
    charts = above.subplots(1, 2 if len(radii) else 1, squeeze=False)[0]
    shares = as_chart(charts[0])
    bars = shares.bar(list(found.shares), list(found.shares.values()))
    shares.bar_label(bars, [format_share(share) for share in found.shares.values()])
    shares.set(ylabel=f"of {found.starts:,} starts", ylim=(0, 1.1))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    if len(radii):
        panel = as_chart(charts[1])
        histogram(panel, radii, "basin radius, in changed positions", "patterns")
        panel.set_title(
            f"{len(radii)} of {len(found.pattern_shares)} are fixed points", size="medium"
        )

    tiles = below.subplots(len(examples), across, squeeze=False)
    for line, (kind, states) in zip(tiles, examples.items(), strict=True):
        line[0].set_ylabel(kind)
        for panel, state in zip(line, states, strict=False):
            painter.draw(panel, state)
        for panel in line[len(states) :]:
            panel.remove()
    return figure


def _even_indices(moments: int, limit: int) -> list[int]:
    return np.linspace(0, moments - 1, min(moments, limit)).round().astype(int).tolist()


def _charts(memory: Memory, patterns: Values | None) -> list[Any]:
    """A function (panel, rows) for each chart that this memory can give."""

    def overlaps(panel: Axes, rows: Tensor) -> None:
        values = memory.overlaps(rows, patterns).cpu()
        ranked = values[-1].abs().argsort(descending=True, stable=True).tolist()
        for index in ranked[_NAMED_LINES : _NAMED_LINES + _FAINT_LINES]:
            _line(panel, values[:, index], color="0.8", lw=0.7)
        named = ranked[:_NAMED_LINES]
        lines = [
            _line(panel, values[:, index], zorder=3 - rank / 10) for rank, index in enumerate(named)
        ]
        names = (f"pattern {i}" if patterns is not None else pattern_name(memory, i) for i in named)
        name_lines(panel, lines, list(map(shortened, names)))
        panel.set_ylabel("overlap")

    def energy(panel: Axes, rows: Tensor) -> None:
        _line(panel, memory.energy(rows).detach().cpu(), color="black")  # type: ignore[operator]
        panel.set_ylabel("energy")

    charts = []
    if patterns is not None or len(memory.patterns) > 0:
        charts.append(overlaps)
    if hasattr(memory, "energy") and memory.targets is None:
        charts.append(energy)
    return charts


def _line(panel: Axes, values: Tensor, **style: Any) -> Any:
    panel.set_xlabel("moment")
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return panel.plot(values.double().numpy(), marker="." if len(values) < 20 else "", **style)[0]
