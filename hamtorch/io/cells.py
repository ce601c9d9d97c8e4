"""The cells of a table, and the numbers that they spell."""

import math
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from hamtorch.io.options import GapError, Options, ReadError, check_value_count

# Such as #N/A or #DIV/0!, in a spreadsheet of any language.
ERROR_CELL = r"#(?:N/A|NV|[^\W\da-z_][^\sa-z,;]*[!?])"
# Such as $5, (5), <5, 5% or 5-: values, but no plain numbers.
_FORMATTED = r"[-+]?[$€£¥(<>][-$€£¥ ]*\d[\d.,' ]*\)?|[-+]?\d[\d.,' ]*[$€£¥%-]"
_FAULT = re.compile(rf"(?i:[-+]?inf(?:inity)?)|{ERROR_CELL}|{_FORMATTED}")
_GAPS = {"?", "na", "n/a", "nan", "<na>", "none", "null"}
_TRUTHS = {"true": "1", "false": "0"}
_GROUPERS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    name: re.compile(
        rf"[-+]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{group}{_GROUPERS}]\d{{3}})+(?:[{mark}]\d*)?)"
    )
    for name, (mark, group) in {"point": (".", ","), "comma": (",", ".")}.items()
}
_AS_PYTHON = {
    "point": str.maketrans("", "", "," + _GROUPERS),
    "comma": str.maketrans(",", ".", "." + _GROUPERS),
}


def is_number(cell: str) -> bool:
    """Whether `cell` is a number under either decimal mark, or is true or false."""
    return cell.isdecimal() or bool(_readings(cell))


def is_value(cell: str) -> bool:
    """Whether `cell` is a number or stands in for one, as NaN, #DIV/0! and 5% do."""
    return is_number(cell) or cell.lower() in _GAPS or bool(_FAULT.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Whether `cell` is neither blank nor a value."""
    return bool(cell) and not is_value(cell)


def counts_from(start: int, cells: Sequence[str]) -> bool:
    """Whether `cells` are exactly `start`, `start + 1` and so on, written as integers."""
    return all(cell.isdecimal() and float(cell) == at for at, cell in enumerate(cells, start))


@dataclass(frozen=True)
class Table:
    """Lines of cells, none of which is quoted or holds the `delimiter`.

    Attributes:
        line_numbers: The place of each line in the file, from 1.
        delimiter: What separates the cells in `lines`; a tab if they had to be rewritten.
        separator: What separated them in the file, if it was text.
        notation: What it was rewritten from, if not from a table, such as "digit strings".
    """

    lines: list[str]
    line_numbers: Sequence[int]
    delimiter: str = "\t"
    separator: str = ""
    notation: str = ""

    def cells(self, row: int) -> list[str]:
        """The cells of a line."""
        return list(map(str.strip, self.lines[row].split(self.delimiter)))

    def filled(self, row: int) -> list[str]:
        """Those cells of a line that are not blank."""
        return list(filter(None, self.cells(row)))

    def select(self, rows: Sequence[int]) -> "Table":
        """The table of those `rows` alone."""
        lines = [self.lines[row] for row in rows]
        return replace(self, lines=lines, line_numbers=[self.line_numbers[row] for row in rows])

    def lengths(self) -> np.ndarray:
        """The number of cells in each line."""
        lengths = np.array([line.count(self.delimiter) for line in self.lines]) + 1
        count, width = len(lengths), int(lengths.max())
        check_value_count(count * width, f"a table of {count:,} x {width:,}")
        return lengths

    def columns(self, columns: Sequence[int]) -> dict[int, list[str]]:
        """The cells of those `columns`. They are blank where a line is too short."""
        texts: dict[int, list[str]] = {column: [] for column in columns}
        reach = max(columns, default=0) + 1
        for line in self.lines if columns else ():
            cells = line.split(self.delimiter, reach)
            for column, text in texts.items():
                text.append(cells[column].strip() if column < len(cells) else "")
        return texts

    def numbers(self, columns: list[int], options: Options) -> np.ndarray:
        """The values (lines, columns), in a dtype that holds them exactly.

        The quickest parser that can is used: of digits, integers, floats, and then of any cell.
        """
        if (digits := self._single_digits()) is not None:
            return digits[:, columns]
        load = partial(
            np.loadtxt, delimiter=self.delimiter, comments=None, usecols=columns, ndmin=2
        )
        try:
            # Before 2.3, NumPy only warned as it cut the fraction off an integer.
            with warnings.catch_warnings(action="error", category=DeprecationWarning):
                return load(self.lines, np.int64, max_rows=len(self.lines))
        except (ValueError, DeprecationWarning):
            decimal = options.decimal or self._decimal_mark(columns)
        try:
            # A point among decimal commas groups thousands, which NumPy must fail on.
            swap = str.maketrans(",.", ".,")
            lines = self.lines if decimal == "point" else [x.translate(swap) for x in self.lines]
            values = load(lines, max_rows=len(lines))
            if max(values.max(), -values.min()) < 2**53:
                return values
        except ValueError:
            pass
        values = load(self.lines, converters=lru_cache(2**16)(partial(_parse, decimal=decimal)))
        if (wrong := np.isinf(values) if options.gaps else ~np.isfinite(values)).any():
            row, index = divmod(int(wrong.argmax()), len(columns))
            raise self._fault(row, columns[index], index in (0, len(columns) - 1), decimal)
        return values

    def _single_digits(self) -> np.ndarray | None:
        """All the cells, if each is one digit. Tables of bits are common, and need no parser."""
        length = 2 * self.lines[0].count(self.delimiter) + 1
        if any(len(line) != length for line in self.lines):
            return None
        text = np.frombuffer("".join(self.lines).encode("ascii", "replace"), np.uint8)
        text = text.reshape(-1, length)
        digits = text[:, ::2] - ord("0")
        return (
            digits if digits.max() <= 9 and (text[:, 1::2] == ord(self.delimiter)).all() else None
        )

    def _decimal_mark(self, columns: list[int]) -> str:
        """The mark that the first number with only one reading has."""
        if self.delimiter == "," or self.notation:
            return "point"
        doubtful, all_have_points = None, True
        for row in range(len(self.lines)):
            cells = self.cells(row)
            for cell in dict.fromkeys(cells[column] for column in columns):
                readings = _readings(cell)
                if len(readings) == 1:
                    return next(iter(readings))
                if doubtful is None and len(set(readings.values())) > 1:
                    doubtful = self.line_numbers[row], cell
                all_have_points &= "." in cell or not readings
        if doubtful is None:
            return "point"
        line, cell = doubtful
        # No spreadsheet groups thousands by points between commas, or writes spaces as programs do.
        if (self.separator == "," and "." in cell) or (self.separator == " " and all_have_points):
            return "point"
        raise ReadError(
            f"line {line}: {cell!r} could be {_parse(cell, 'point'):.12g} or "
            f"{_parse(cell, 'comma'):.12g}",
            'say which mark starts the decimals, with decimal="point" or decimal="comma"',
        )

    def _fault(self, row: int, column: int, at_an_end: bool, decimal: str) -> ReadError:
        cell = self.cells(row)[column]
        where = f"line {self.line_numbers[row]}, column {column + 1}"
        if math.isnan(_parse(cell, decimal)):
            what = f"{cell!r} is NaN, not a number" if cell else "an empty cell is not a number"
            return GapError(f"{where}: {what}", "probes may have unknown values, with gaps=True")
        if decimal in _readings(cell):
            return ReadError(f"{where}: {cell[:24]} is too large to keep exactly in this table")
        if is_number(cell):
            return ReadError(f"{where}: {cell[:24]!r} is not a number with a decimal {decimal}")
        may_be_label = at_an_end and is_word(cell)
        remedy = f"if that column holds labels, give label_column={column + 1}"
        return ReadError(f"{where}: {cell[:24]!r} is not a number", remedy if may_be_label else "")


def _readings(cell: str) -> dict[str, str]:
    """`cell` as Python would write it, under each decimal mark that makes it a number."""
    # Normalising would make 102 of 10².
    if not cell.isascii() and any(char.isdigit() and not char.isdecimal() for char in cell):
        return {}
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").lower()
    text = _TRUTHS.get(text, text)
    return {
        mark: text.translate(_AS_PYTHON[mark])
        for mark, number in _NUMBER.items()
        if number.fullmatch(text)
    }


def _parse(cell: str, decimal: str) -> float:
    """The number in `cell`; NaN if it is unknown, and infinity if no float holds it."""
    cell = cell.strip()
    if (text := _readings(cell).get(decimal)) is None:
        return math.nan if not cell or cell.lower() in _GAPS else math.inf
    value = float(text)
    is_large_integer = 2**53 <= abs(value) < math.inf and text.lstrip("+-").isdecimal()
    return math.inf if is_large_integer and value != int(text) else value
