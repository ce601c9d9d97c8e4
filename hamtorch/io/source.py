"""Patterns as a file gave them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hamtorch.maths.row_index import RowIndex
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.levels import Levels, distinct_values
from hamtorch.patterns.quantizing import first_merged


class TextStyle(NamedTuple):
    """How text was laid out: what separated values, the symbols for 0 and 1, and if in grids."""

    delimiter: str
    symbols: str = ""
    grids: bool = False


class PictureStyle(NamedTuple):
    """How pictures were read, so that probes can be read alike.

    Attributes:
        white: The value of white once they were read; None for floating-point pixels.
        background: Any grey that was given to lie behind transparency.
        deep_white: Any value that was given as white in files of 16 bits.
        folder: Whether they were a folder, a list or several pages.
    """

    white: int | None
    background: int | None
    deep_white: int | None
    folder: bool


@dataclass(frozen=True)
class PatternFile:
    """The patterns in a file or folder, and an account of how they were read.

    Attributes:
        values: (count, ...), in the file's own values.
        form: What the file was, such as "comma-separated text".
        names: A name for each pattern, from its label or file name; or None.
        left_out: Each thing in the file or folder that is not in `values`.
        changes: Each thing that was done to the values, such as resizing.
        files: The files that were read.
        hints: What else the file might mean, each with the argument that would read it so.
    """

    values: Tensor
    form: str
    names: tuple[str, ...] | None = None
    left_out: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    hints: tuple[str, ...] = ()
    # The names of the columns, if they are more than numbers.
    headings: tuple[str, ...] | None = None
    # The file's column for each of those, if they were put in another order.
    order: tuple[int, ...] | None = None
    text: TextStyle | None = None
    pictures: PictureStyle | None = None
    # The shape that one pattern has in the file, and so a result should have.
    layout: tuple[int, ...] = ()
    # A number for each pattern, the same only for those that were equal before any change.
    origins: tuple[int, ...] | None = None

    def summary(self) -> str:
        """A few lines that say what was read, left out and changed, and any hints."""
        count, shape = len(self.values), " x ".join(map(str, self.values.shape[1:])) or "1"
        lines = [f"Read {count:,} pattern{'s' * (count != 1)} of {shape} from {self.form}"]
        for heading, items in {"Left out": self.left_out, "Changed": self.changes}.items():
            more = [f"and {len(items) - 8:,} more"] if len(items) > 8 else []
            lines += [f"{heading}: {'; '.join([*items[:8], *more])}"] if items else []
        lines += [f"Hint: {hint}" for hint in self.hints]
        return "\n".join(map(printable, lines))

    def facts(self) -> dict[str, Any]:
        """The same account in full, as values that JSON can hold."""
        return {
            "form": self.form,
            "count": len(self.values),
            "shape": list(self.values.shape[1:]),
            "names": None if self.names is None else list(self.names),
            "left_out": list(self.left_out),
            "changes": list(self.changes),
            "hints": list(self.hints),
        }

    def name_of(self, index: int) -> str:
        """What messages call the pattern at `index`."""
        return f"pattern {index}" if self.names is None else repr(self.names[index])

    def unnamed(self) -> "PatternFile":
        """These patterns, whose labels turned out not to be one for each."""
        left_out = tuple(note.removesuffix(", kept as names") for note in self.left_out)
        return replace(self, names=None, left_out=left_out)

    def distinct_values(self) -> Tensor:
        """The values that occur in these patterns, in ascending order."""
        return distinct_values(self.values)

    def on_levels(self, levels: int | Values | Levels) -> "PatternFile":
        """These patterns rounded to `levels`, or to that many even ones.

        Raises:
            ValueError: If two different patterns would become the same, or one a blank.
        """
        grid = levels if isinstance(levels, Levels) else Levels.of(self.values, levels)
        values = nearest_levels(self.values, grid)
        if (values == self.values).all():
            return self
        rounded = self.changed(values, f"rounded to {len(grid)} levels")
        for index in (_blank(values) & ~_blank(self.values)).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"{self.name_of(index)} would be blank once rounded to {len(grid)} levels; "
                "give more levels=, or none"
            )
        return rounded.checked_distinct()

    def changed(self, values: Tensor, change: str) -> "PatternFile":
        """These patterns after a `change` that may lose some of their differences."""
        origins = self.origins or _groups(self.values)
        return replace(self, values=values, changes=(*self.changes, change), origins=origins)

    def checked_distinct(self) -> "PatternFile":
        """These patterns, unless the changes to them have merged two."""
        if self.origins and (merged := first_merged(self.origins, _groups(self.values))):
            raise ValueError(
                f"{' and '.join(map(self.name_of, merged))} differ, but would be the same pattern "
                f"once {' and '.join(self.changes)}; keep more of their detail, or remove one"
            )
        return self


def nearest_levels(values: Tensor, levels: Levels) -> Tensor:
    """`levels.nearest(values)`, but bytes stay bytes where they can, as pictures are large."""
    if values.dtype != torch.uint8:
        return levels.nearest(values)
    table = levels.nearest(torch.arange(256, device=values.device)).cpu()
    table = table.byte() if torch.equal(table.byte(), table) else table
    return torch.from_numpy(table.numpy()[values.cpu().numpy()]).to(values.device)


def printable(text: str) -> str:
    """`text` with line breaks and terminal codes spelled out, so that it stays one line of text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _blank(values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1)
    return rows.amin(1) == rows.amax(1)


def _groups(values: Tensor) -> tuple[int, ...]:
    """A number for each of `values` (count, ...), which is the same only for equal ones."""
    return tuple(RowIndex(values.reshape(len(values), -1)).groups.tolist())
