"""What a reader is told, its limits, and how it asks for more."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

MAX_VALUES = 2**27
MAX_BYTES = 8 * MAX_VALUES + 2**16


class ReadError(ValueError):
    """A file that cannot be read as it is. Any `remedy` names the argument that settles it."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class GapError(ReadError):
    """An unknown value, where none is allowed."""


class NoNumbersError(ReadError):
    """A file that holds no patterns at all, such as the notes in a folder."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `read_patterns`, and what a memory or another file adds to them.

    Attributes:
        expected: The shape of a memory's patterns. Unlike `shape`, it never cuts a row in pieces.
        count: The number of patterns, where another file tells it, as keys do for their targets.
        headings: The names of the columns, in the order wanted.
        white: The value of white in files of 16 bits.
        colour: Whether pictures become colour or grey; by default they stay as they are.
        scale_to: The value that white pixels are given; by default they keep their own.
    """

    shape: tuple[int, ...] | None = None
    label_column: str | None = None
    rows: tuple[int, int | None] | None = None
    array: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    size: tuple[int, int] | None = None
    white: int | None = None
    background: int | None = None
    gaps: bool = False
    by_position: bool = False
    expected: tuple[int, ...] | None = None
    count: int | None = None
    headings: tuple[str, ...] | None = None
    colour: bool | None = None
    scale_to: int | None = None

    @property
    def pattern_shape(self) -> tuple[int, ...] | None:
        """The shape of one pattern, if it is known."""
        return self.expected if self.shape is None else self.shape

    @property
    def pattern_size(self) -> int | None:
        """The number of values in one pattern, if it is known."""
        return None if self.pattern_shape is None else math.prod(self.pattern_shape)

    @property
    def widths(self) -> tuple[int, ...]:
        """The lengths that a line can have, as one of a grid or as a pattern; none if unknown."""
        shape = self.pattern_shape
        return () if shape is None else (*shape[-1:], math.prod(shape))


def check_value_count(count: int, what: str, remedy: str = "") -> None:
    """Refuse `what`, which would be `count` values, before any room is made for it."""
    if count > MAX_VALUES:
        raise ReadError(f"{what} is past the limit of {MAX_VALUES:,} values", remedy)


def chunks_of(file: BinaryIO, limit: int) -> Iterator[bytes]:
    """The contents of `file`, which is refused as soon as they pass `limit` bytes."""
    size = 0
    while chunk := file.read(2**24):
        if (size := size + len(chunk)) > limit:
            raise ReadError(f"it is past the limit of {limit:,} bytes")
        yield chunk


def in_memory(file: BinaryIO, limit: int = MAX_BYTES) -> io.BytesIO:
    """A copy of `file` for a parser that seeks, which a pipe cannot and gzip does slowly."""
    return io.BytesIO(b"".join(chunks_of(file, limit)))


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Blame the file for a library's errors, which are of every class when it is damaged."""
    try:
        yield
    except (ReadError, MemoryError):
        raise
    except Exception as error:
        raise ReadError(f"it is not a whole {what} ({error})") from None
