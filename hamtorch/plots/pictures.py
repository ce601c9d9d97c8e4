"""Patterns, probes and what they recall, drawn as pictures."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from hamtorch.nn.base import Memory
from hamtorch.nn.probes import flatten, known_rows
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.plots.figures import AS_TEXT, Plot, shortened
from hamtorch.plots.sheets import GUTTER, as_pictures
from hamtorch.support.checks import check_integer

# A row of eight pictures is then about as wide as the other figures.
_TILE_INCHES = 1.25


class Painter(NamedTuple):
    """Draws states of one `shape`, from black at `low` to white at `high`."""

    shape: tuple[int, ...]
    low: float
    high: float

    @classmethod
    def of(cls, values: Tensor, shape: Sequence[int]) -> Self:
        """A painter for the range of `values`."""
        finite = values[values.isfinite()]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        return cls(tuple(shape), low if low < high else low - 1, high)

    @classmethod
    def for_memory(cls, memory: Memory) -> Self:
        """A painter for the patterns of `memory`."""
        return cls.of(
            memory.patterns if memory.levels is None else memory.levels.values, memory.shape
        )

    def pixels(self, state: Tensor) -> Any:
        """One state as an array (height, width, 3). NaN is blue."""
        values = as_pictures(state.detach().cpu().double().reshape(1, *self.shape))[0]
        shades = ((values - self.low) / (self.high - self.low)).clamp(0, 1).float()
        gaps = shades.isnan().any(-1, keepdim=True)
        return torch.where(gaps, shades.new_tensor(GUTTER), shades).numpy()

    def draw(self, panel: Axes, state: Tensor, title: object = "") -> AxesImage:
        """Fill `panel` with one state."""
        panel.set(xticks=[], yticks=[])
        panel.set_title(shortened(title), fontsize="small", **AS_TEXT)
        return panel.imshow(self.pixels(state), interpolation="nearest")


def rows_of(memory: Memory, states: Values, name: str) -> Tensor:
    """`states` of `memory` as rows (states, size), of which there is at least one."""
    rows = flatten(memory._as_tensor(states, name).detach(), memory.shape, name)
    rows = rows.reshape(-1, memory.size)
    if len(rows) == 0:
        raise ValueError(f"{name} is empty")
    return rows


def pattern_name(memory: Memory, index: int) -> str:
    """What to call one of a memory's patterns."""
    return f"pattern {index}" if memory.names is None else memory.names[index]


def patterns(
    patterns: Memory | Values,
    names: Sequence[object] | None = None,
    *,
    shape: Sequence[int] | None = None,
    columns: int = 8,
    limit: int = 64,
) -> Figure:
    """Draw patterns side by side, in grey or colour.

    Args:
        patterns: Shape (count, ...), or a memory that knows its patterns.
        names: A title for each; by default a memory's own names, or the indices.
        shape: The shape to draw flat patterns in; by default, as near to a square as they go.
        columns: The pictures in a row.
        limit: The most pictures. The figure says if it leaves any out.

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> figure = ham.plots.patterns(ham.random_patterns(2, 25), names=["a", "b"])
        >>> [panel.get_title() for panel in figure.axes]
        ['a', 'b']
    """
    if isinstance(patterns, Memory):
        rows = patterns.pattern_rows()
        painter = Painter.for_memory(patterns)
        names = patterns.names if names is None else names
    else:
        rows = as_patterns(patterns, finite=False)
        painter = Painter.of(rows, rows.shape[1:])
    if shape is not None:
        if math.prod(shape) != rows[0].numel():
            raise ValueError(f"shape {tuple(shape)} does not have {rows[0].numel()} positions")
        painter = painter._replace(shape=tuple(shape))
    titles = list(range(len(rows)) if names is None else names)
    if len(titles) != len(rows):
        raise ValueError(f"names must have one name for each of {len(rows)}, got {len(titles)}")

    shown = min(len(rows), check_integer("limit", limit, 1))
    across = min(shown, check_integer("columns", columns, 1))
    figure, panels = _tiles(math.ceil(shown / across), across, shown, len(rows))
    for panel, row, title in zip(panels.flat, rows[:shown], titles, strict=False):
        painter.draw(panel, row, title)
    for panel in panels.flat[shown:]:
        panel.remove()
    return figure


def before_and_after(
    memory: Memory,
    probes: Values,
    originals: Values | None = None,
    *,
    known: Values | None = None,
    limit: int = 8,
    **options: Any,
) -> Figure:
    """Recall `probes`, and draw each above its result and the name of the pattern reached.

    Args:
        memory: Any memory.
        probes: Shape (*, *shape).
        originals: The undamaged patterns, for a first row.
        known: As for `recall`. Unknown positions are blue.
        limit: The most probes. The figure says if it leaves any out.
        **options: The other arguments of `recall`.

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> figure = ham.plots.before_and_after(memory, ham.corrupt(patterns, flips=1))
        >>> [panel.get_xlabel() for panel in figure.axes[2:]]
        ['pattern 0', 'pattern 1']
    """
    rows = rows_of(memory, probes, "probes")
    painter = Painter.for_memory(memory)
    total = len(rows)
    rows = rows[: check_integer("limit", limit, 1)]
    flat = flatten(memory._as_tensor(probes, "probes"), memory.shape, "probes")
    mask = known_rows(memory._as_mask(known, probes), flat, memory.shape)
    visible = rows
    if mask is not None:
        mask = mask[: len(rows)]
        visible = rows.cpu().double().masked_fill(~mask.cpu(), torch.nan)
    result = memory.recall(rows, known=mask, **options)

    lines = {"probe": visible, "recalled": result.state.reshape(len(rows), -1)}
    if originals is not None:
        clean = rows_of(memory, originals, "originals")
        if len(clean) != total:
            raise ValueError(
                f"originals must have one for each of {total} probes, got {len(clean)}"
            )
        lines = {"original": clean, **lines}
    figure, panels = _tiles(len(lines), len(rows), len(rows), total)
    for line, (label, states) in zip(panels, lines.items(), strict=True):
        line[0].set_ylabel(label)
        for panel, state in zip(line, states, strict=False):
            if label == "recalled" and not memory.autoassociative:
                _draw_value(panel, memory, state, result.state)
            else:
                painter.draw(panel, state)
    reached = result.pattern.tolist() if memory.count else []
    for panel, index in zip(panels[-1], reached, strict=False):
        name = shortened(pattern_name(memory, index)) if index >= 0 else "no pattern"
        panel.set_xlabel(name, fontsize="small", color="black" if index >= 0 else "C3", **AS_TEXT)
    return figure


def _draw_value(panel: Axes, memory: Memory, value: Tensor, values: Tensor) -> None:
    """A key's value, which may be a single number such as a label."""
    if value.numel() == 1:
        panel.set(xticks=[], yticks=[], aspect="equal")
        panel.text(0.5, 0.5, f"{value.item():g}", ha="center", va="center", fontsize="xx-large")
    else:
        all_values = values if memory.targets is None else memory.targets
        Painter.of(all_values, memory.output_shape).draw(panel, value)


def _tiles(rows: int, columns: int, shown: int, total: int) -> tuple[Figure, Any]:
    figure = Plot(max(2, _TILE_INCHES * columns + 0.3), _TILE_INCHES * 1.1 * rows + 0.4)
    if shown < total:
        figure.suptitle(f"the first {shown:,} of {total:,}", fontsize="medium")
    return figure, figure.subplots(rows, columns, squeeze=False)
