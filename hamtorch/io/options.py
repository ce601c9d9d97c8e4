"""What a reader is told, and how it asks for more."""

import math
from dataclasses import dataclass

MAX_VALUES = 2**27


class AmbiguityError(ValueError):
    """A file that could mean two things. The message ends with the argument that settles it."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `read_patterns`, and what a memory adds to them.

    Attributes:
        expected: The shape of a memory's patterns. Unlike `shape`, it never cuts a row in pieces.
        count: The number of patterns, if another file tells it.
        headings: The names of its columns, in its order.
        colour: Whether pictures become colour or grey; by default they stay as they are.
        white: The value that white pixels are scaled to; by default none is scaled.
        background: The grey, from 0 to 255, behind transparent pixels; by default one is chosen.
    """

    shape: tuple[int, ...] | None = None
    label_column: str | None = None
    rows: tuple[int, int | None] | None = None
    array: str | None = None
    decimal: str | None = None
    size: tuple[int, int] | None = None
    gaps: bool = False
    expected: tuple[int, ...] | None = None
    count: int | None = None
    headings: tuple[str, ...] | None = None
    colour: bool | None = None
    white: int | None = None
    background: int | None = None

    @property
    def pattern_shape(self) -> tuple[int, ...] | None:
        """The shape of one pattern, if it is known."""
        return self.expected if self.shape is None else self.shape

    @property
    def pattern_size(self) -> int | None:
        """The number of values in one pattern, if it is known."""
        return None if self.pattern_shape is None else math.prod(self.pattern_shape)


def check_value_count(count: int, what: str, remedy: str = "") -> None:
    """Refuse `what`, which would be `count` values, before any room is made for it."""
    if count > MAX_VALUES:
        raise AmbiguityError(f"{what} is past the limit of {MAX_VALUES:,} values", remedy)
