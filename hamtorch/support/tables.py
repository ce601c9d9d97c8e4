"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align `rows` under `header`, with the first column to the left and the rest to the right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in lines
    )


def format_share(share: float, interval: tuple[float, float] | None = None) -> str:
    """Write a fraction as a percentage, such as `91.5% (90.2-92.7)`."""
    if interval is None:
        return f"{share:.1%}"
    return f"{share:.1%} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"


def describe(values: Any) -> str:
    """A short list of the numbers in a sequence, array or tensor."""
    shown = values if len(values) <= 8 else [*values[:3], None, *values[-2:]]
    return ", ".join("..." if value is None else f"{float(value):.8g}" for value in shown)
