"""The cells of a table, each a number or something else, wherever the table came from."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hamtorch.io.options import AmbiguityError, check_value_count

# GAP marks an unknown value, and FAULT one that went wrong, such as #DIV/0! or infinity.
EMPTY, WORD, NUMBER, TRUTH, GAP, FAULT = range(6)
ERROR_CELL = re.compile(r"#(?:N/A|NV|[^\W\da-z_][^\sa-z,;]*[!?])")
_GAPS = {"?", "na", "n/a", "nan", "<na>", "none", "null"}
_GROUPERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBERS = {
    name: re.compile(
        rf"[-+]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{group}{_GROUPERS}]\d{{3}})+(?:[{mark}]\d*)?)"
    )
    for name, (mark, group) in {"point": (".", ","), "comma": (",", ".")}.items()
}
_USUAL = re.compile(r"-?\d{1,99}\.?\d*")
_AS_PYTHON = {
    "point": str.maketrans("", "", "," + _GROUPERS),
    "comma": str.maketrans(",", ".", "." + _GROUPERS),
}

Cell = str | float
Parser = Callable[[Cell], tuple[float, int]]


class Word(str):
    """Text that is known not to be a value, even if it spells a number."""


@dataclass
class Cells:
    """A table without its blank rows, padded with empty cells to one width.

    Attributes:
        numbers: (rows, width), NaN where a cell is no number; float32 while that is exact.
        kinds: (rows, width), what each cell is.
        lengths: The cells that each row was written with.
        lines: Each row's line in the file, from 1.
        breaks: Whether a blank line comes before each row.
        texts: Gives at least so many of a row's first cells, as they were written.
    """

    numbers: np.ndarray
    kinds: np.ndarray
    lengths: np.ndarray
    lines: Sequence[int]
    breaks: Sequence[bool]
    texts: Callable[[int, int], list[str]]

    @classmethod
    def empty(
        cls,
        width: int,
        lines: Sequence[int],
        breaks: Sequence[bool],
        texts: Callable[[int, int], list[str]],
    ) -> "Cells":
        """A table to `fill`."""
        shape = (len(lines), width)
        check_value_count(math.prod(shape), f"a table of {shape[0]:,} x {width:,}")
        kinds, lengths = np.zeros(shape, np.uint8), np.full(len(lines), width)
        return cls(np.zeros(shape, np.float32), kinds, lengths, lines, breaks, texts)

    def text(self, row: int, column: int) -> str:
        """One cell, as it was written."""
        return "".join(self.texts(row, column + 1)[column : column + 1])

    def fill(self, row: int, cells: Sequence[Cell], parse: Parser) -> None:
        """Parse `cells` into `row`."""
        try:
            numbers, kinds = zip(*map(parse, cells), strict=True)
        except AmbiguityError as error:
            raise AmbiguityError(f"line {self.lines[row]}: {error.reason}", error.remedy) from None
        length = self.lengths[row] = len(cells)
        self.put((row, slice(length)), np.array(numbers), kinds)
        self.numbers[row, length:] = math.nan

    def put(self, index: tuple[int | slice, int | slice], numbers: np.ndarray, kinds: Any) -> None:
        """Set the cells at `index`."""
        if self.numbers.dtype == np.float32 and not _fit_float32(numbers):
            self.numbers = self.numbers.astype(np.float64)
        self.numbers[index], self.kinds[index] = numbers, kinds


def parser(decimal: str | None) -> Parser:
    """Gives a cell's number and kind. Raises `AmbiguityError` if that needs a `decimal`."""
    return lru_cache(2**16, typed=True)(partial(_parse, decimal=decimal))


def decimal_mark(rows: Iterable[Sequence[Cell]], delimiter: str) -> str | None:
    """Whether `rows` show a decimal "point" or "comma"; None if they leave it open."""
    votes: Counter[str] = Counter()
    inner: set[str] = set()
    for number, row in enumerate(rows):
        marked = (cell for cell in row if type(cell) is str and not cell.isdecimal())
        for cell in list(dict.fromkeys(marked))[-20:]:
            if len(marks := _readings(_plain(cell))) == 1:
                votes.update(marks.keys())
        inner.update(cell for cell in row[1:-1][:200] if number and type(cell) is str)
    if votes:
        return votes.most_common(1)[0][0]
    # A program that prints three decimals prints them for every value, as in 1.000 -1.000.
    fixed = all("." in cell for cell in inner if _readings(cell))
    return "point" if fixed and delimiter != ";" else None


def _fit_float32(numbers: np.ndarray) -> bool:
    if numbers.dtype.kind == "i":
        return numbers.min() >= -(2**24) and numbers.max() <= 2**24
    return np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True)


def _parse(cell: Cell, decimal: str | None) -> tuple[float, int]:
    if not isinstance(cell, str):
        return float(cell), TRUTH if isinstance(cell, bool) else NUMBER
    if isinstance(cell, Word):
        return math.nan, WORD
    if decimal == "point" and _USUAL.fullmatch(cell):
        return float(cell), NUMBER
    text = _plain(cell)
    readings = _readings(text, decimal)
    if len(set(readings.values())) > 1:
        raise AmbiguityError(
            f"{cell!r} could be {readings['point']:.12g} or {readings['comma']:.12g}",
            'say which mark starts the decimals, with decimal="point" or decimal="comma"',
        )
    for value in readings.values():
        return value, NUMBER if math.isfinite(value) else FAULT
    word = text.lower()
    if word in ("true", "false"):
        return float(word == "true"), TRUTH
    if word.lstrip("+-") in ("inf", "infinity") or ERROR_CELL.fullmatch(text):
        return math.nan, FAULT
    return math.nan, GAP if word in _GAPS else WORD if word else EMPTY


def _plain(cell: str) -> str:
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")


def _readings(text: str, decimal: str | None = None) -> dict[str, float]:
    return {
        name: float(text.translate(_AS_PYTHON[name]))
        for name in ([decimal] if decimal else _NUMBERS)
        if _NUMBERS[name].fullmatch(text)
    }
