"""Excel workbooks."""

import io
import warnings
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import openpyxl

from hamtorch.io.cells import NUMBER, Cell, Cells, Word, decimal_mark, parser
from hamtorch.io.options import AmbiguityError, Options, check_value_count
from hamtorch.io.source import PatternFile
from hamtorch.io.tables import patterns_in


def read_workbook(data: bytes, options: Options) -> PatternFile:
    """The patterns on the one sheet that is a table of numbers, or on that named by `array`."""
    sheets = _sheets(data)
    if options.array is not None and options.array not in sheets:
        raise ValueError(f"it has no sheet {options.array!r}, only {', '.join(map(repr, sheets))}")
    tables = {
        name: _cells(rows, options.decimal)
        for name, rows in sheets.items()
        if rows and options.array in (None, name)
    }
    # A sheet of notes may hold a number or two, but no row of them.
    widest = {name: (cells.kinds >= NUMBER).sum(1).max() for name, cells in tables.items()}
    candidates = [name for name in tables if widest[name] >= min(3, max(1, *widest.values()))]
    if not candidates:
        raise ValueError("the workbook has no rows of numbers")
    if len(candidates) > 1:
        raise AmbiguityError(
            f"the sheets {', '.join(map(repr, candidates))} all hold numbers",
            f'choose one, as with array="{candidates[0]}"',
        )
    table = patterns_in(tables[candidates[0]], options)
    others = [f"sheet {name!r}" for name, rows in sheets.items() if rows and name != candidates[0]]
    return replace(table, form=f"sheet {candidates[0]!r}", left_out=(*table.left_out, *others))


def _sheets(data: bytes) -> dict[str, dict[int, list[Cell]]]:
    """The rows of each sheet that are not blank, by their numbers."""
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        check_value_count(size // 8, f"a workbook of {size:,} bytes, unpacked,")
        # Its warnings are about styles and drawings.
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            return {sheet.title: _rows(sheet) for sheet in book.worksheets}
    except AmbiguityError:
        raise
    except Exception as error:
        raise ValueError(f"it is not a whole .xlsx workbook ({error})") from None


def _rows(sheet: Any) -> dict[int, list[Cell]]:
    # Some programs record a wrong extent, which would cut the table short.
    sheet.reset_dimensions()
    rows = {}
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [cell if isinstance(cell, int | float) else _text(cell) for cell in row]
        while cells and cells[-1] == "":
            cells.pop()
        if cells:
            rows[number] = cells
    return rows


def _text(cell: object) -> str:
    return "" if cell is None else cell.strip() if isinstance(cell, str) else Word(cell)


def _cells(numbered: dict[int, list[Cell]], decimal: str | None) -> Cells:
    lines, rows = list(numbered), list(numbered.values())

    def texts(row: int, count: int) -> list[str]:
        return list(map(str, rows[row][:count]))

    width = max(map(len, rows))
    cells = Cells.empty(width, lines, (np.diff(lines, prepend=0) > 1).tolist(), texts)
    parse = parser(decimal or decimal_mark(rows[:100], ";"))
    for index, row in enumerate(rows):
        cells.fill(index, row, parse)
    # A sheet does not record the blanks that end a row.
    cells.lengths[:] = width
    return cells
