"""Delimited text, one pattern a row, as people and spreadsheets save it."""

import csv
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

_WORDS = {"true": 1.0, "false": 0.0}
# What spreadsheets and scripts write for a missing number, such as #N/A, #WERT! or NA. A row with
# these is a faulty pattern, not a comment or a header.
_MISSING = r"#[^a-z\d\s#,;.+-][^a-z\s,;]+|(?i:n/?a|null|none)"
_FAULTY_ROW = re.compile(rf'(?:{_MISSING})[,;\s"]+[-+\d#]')
_LABEL_HEADINGS = {"", "#", "class", "id", "index", "label", "name", "row", "target", "unnamed: 0"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: Path, gaps: bool = False) -> tuple[np.ndarray, str]:
    """The numbers in `path`, (count, size), and the delimiter between them.

    Blank rows, comments, titles, a header and a column of row labels are left out. With `gaps`,
    a value may be NaN.
    """
    # Only titles can hold anything but ASCII, so a wrong guess at their encoding does no harm.
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("−", "-")
    if "\0" in text:
        raise ValueError("it is neither a .npy file nor UTF-8 text; save it as one of those")
    lines = [
        (number, line) for number, line in enumerate(text.split("\n"), 1) if _has_content(line)
    ]
    if not lines:
        raise ValueError("the file is empty")
    longest = max((line for _, line in lines[-2:]), key=len).strip()
    delimiter = next((mark for mark in "\t;," if mark in longest), " ")
    rows = [_Row(number, _split(line, delimiter)) for number, line in lines]

    header = None
    while rows and _is_heading(rows[0].cells, rows[-1].cells):
        header = rows.pop(0)
    if not rows:
        raise ValueError("the file has no rows of numbers")
    for row in rows:
        if len(row.cells) != len(rows[0].cells):
            raise ValueError(
                f"the rows are ragged: line {row.line} has {len(row.cells)} values, "
                f"but line {rows[0].line} has {len(rows[0].cells)}"
            )
    columns = _value_columns(rows, header)
    table = np.array([_numbers(row, columns, gaps) for row in rows])
    return _without_numbering(table, rows[0].line, has_header=header is not None), delimiter


def write_table(path: Path, table: np.ndarray, delimiter: str) -> None:
    """Write `table`, (count, size), one pattern a row."""
    whole = np.array_equal(table, np.round(table))
    np.savetxt(path, table, fmt="%d" if whole else "%s", delimiter=delimiter)


def _has_content(line: str) -> bool:
    bare = line.strip().strip(",;\t \"'\x1a")
    return bool(bare) and (not bare.startswith(("#", "```")) or bool(_FAULTY_ROW.match(bare)))


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [cell.strip('"') for cell in line.split()]
    try:
        cells = [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error as error:
        raise ValueError(f"it is not delimited text ({error})") from None
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _number(cell: str) -> float | None:
    # A comma left in a cell is a decimal comma, unless it could separate thousands.
    if len(cell.partition(",")[2]) != 3 or cell.startswith(("0,", "-0,")):
        cell = cell.replace(",", ".")
    try:
        return float(cell)
    except ValueError:
        return _WORDS.get(cell.lower())


def _is_heading(cells: list[str], last: list[str]) -> bool:
    """Whether a leading row is a title or a header, rather than a pattern with a fault in it."""
    numbers = sum(_number(cell) is not None or bool(re.fullmatch(_MISSING, cell)) for cell in cells)
    words = sum(map(bool, cells)) - numbers
    # pandas numbers the columns, and leaves a blank above its index.
    numbered = cells == ["", *map(str, range(len(cells) - 1))] and last[:1] != [""]
    return numbered or (words > 0 and (numbers < words or abs(len(cells) - len(last)) > 1))


def _value_columns(rows: list[_Row], header: _Row | None) -> list[int]:
    """The columns that hold patterns: all but an empty margin, and labels at either end."""
    columns = list(range(len(rows[0].cells)))
    while not any(row.cells[columns[0]] for row in rows):
        columns.pop(0)
    headed = header is not None and len(header.cells) == len(rows[0].cells)
    for column in {columns[0], columns[-1]} if len(columns) > 2 else ():
        named = headed and header is not None and header.cells[column].lower() in _LABEL_HEADINGS
        if named or all(row.cells[column] and _number(row.cells[column]) is None for row in rows):
            columns.remove(column)
    return columns


def _numbers(row: _Row, columns: list[int], gaps: bool) -> np.ndarray:
    values = [_number(row.cells[column]) for column in columns]
    for column, value in zip(columns, values, strict=True):
        if value is None or not (gaps or math.isfinite(value)):
            found = repr(row.cells[column][:20]) if row.cells[column] else "an empty cell"
            fault = "not a number" if value is None else "NaN or infinite"
            raise ValueError(f"line {row.line}, column {column + 1}: {found} is {fault}")
    return np.array(values)


def _without_numbering(table: np.ndarray, first_line: int, has_header: bool) -> np.ndarray:
    """Drop a first row or column that only counts 0, 1, 2 or 1, 2, 3."""
    if not has_header and len(table) > 1 and _counts(table[0]):
        if table[0].max() <= table[1:].max():
            raise ValueError(
                f"line {first_line} counts upwards, so it could be a header or a pattern; "
                "remove it, or put a line of column names above it"
            )
        table = table[1:]
    if table.shape[1] > 1 and _counts(table[:, 0]) and table[:, 0].max() > table[:, 1:].max():
        table = table[:, 1:]
    return table


def _counts(values: np.ndarray) -> bool:
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
