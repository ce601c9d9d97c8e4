"""Excel workbooks."""

import io
import re
import warnings
import zipfile
from dataclasses import replace
from typing import Any, BinaryIO

from hamtorch.io.cells import Table, is_number
from hamtorch.io.options import NoNumbersError, Options, ReadError, in_memory, parsing
from hamtorch.io.source import PatternFile
from hamtorch.io.tables import read_table

MAX_CELLS, MAX_XML_BYTES = 2**24, 2**29


def read_workbook(file: BinaryIO, options: Options) -> PatternFile:
    """The patterns on the one sheet that is a table of numbers, or on that named by `array`."""
    # openpyxl's warnings are about styles and drawings.
    with parsing(".xlsx workbook"), warnings.catch_warnings(action="ignore"):
        sheets = _sheets(in_memory(file, MAX_XML_BYTES), options.array)
    # A sheet of notes may hold a number or two, but no rows of them.
    counts = {name: list(map(_count_numbers, rows[:100])) for name, rows in sheets.items()}
    candidates = [name for name in sheets if sum(count for count in counts[name] if count > 1) > 2]
    candidates = candidates or [name for name in sheets if any(counts[name])]
    if not candidates:
        raise NoNumbersError("the workbook has no rows of numbers")
    if len(candidates) > 1:
        raise ReadError(
            f"the sheets {', '.join(map(repr, candidates))} all hold numbers",
            f'choose one, as with array="{candidates[0]}"',
        )
    rows = sheets.pop(candidates[0])
    # A sheet does not record the blanks that end a row.
    width, mark = max(map(len, rows)), "," if options.decimal == "comma" else "."
    _check_cell_count(width * sum(map(bool, rows)))
    lines = [
        "\t".join(_text(cell, mark) for cell in row) + "\t" * (width - len(row)) if row else ""
        for row in rows
    ]
    has_fractions = any(isinstance(cell, float) for row in rows for cell in row)
    options = replace(options, decimal=options.decimal or ("point" if has_fractions else None))
    source = read_table(Table(lines, range(1, len(lines) + 1)), f"sheet {candidates[0]!r}", options)
    others = [f"sheet {name!r}" for name, rows in sheets.items() if rows]
    return replace(source, left_out=(*source.left_out, *others))


def _sheets(data: io.BytesIO, chosen: str | None) -> dict[str, list[list[Any]]]:
    """The rows of the `chosen` sheet or of all, with the saved results of their formulas."""
    import openpyxl

    archive = zipfile.ZipFile(data)
    if (size := sum(part.file_size for part in archive.infolist())) > MAX_XML_BYTES:
        raise ReadError(f"its {size:,} bytes, unpacked, are past the limit of {MAX_XML_BYTES:,}")
    book = openpyxl.load_workbook(data, read_only=True)
    if chosen not in (None, *book.sheetnames):
        raise ReadError(f"it has no sheet {chosen!r}, only {', '.join(map(repr, book.sheetnames))}")
    sheets: dict[str, list[list[Any]]] = {}
    cell_count, results = 0, None
    for sheet in [sheet for sheet in book.worksheets if chosen in (None, sheet.title)]:
        # Some programs record a wrong extent, which would cut the table short.
        sheet.reset_dimensions()
        rows = sheets[sheet.title] = []
        for row in sheet.iter_rows(values_only=True):
            _check_cell_count(cell_count := cell_count + max(len(row), 1))
            rows.append(list(row))
        if any(_is_formula(cell) for row in rows for cell in row if cell):
            results = results or openpyxl.load_workbook(data, read_only=True, data_only=True)
            is_stale = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
            _fill_in_results(rows, results[sheet.title], bool(is_stale))
    return sheets


def _fill_in_results(rows: list[list[Any]], results: Any, is_stale: bool) -> None:
    """Replace the formulas in `rows` by the cells of `results`, the same sheet as last calculated.

    A program that cannot calculate saves no result; or saves 0, and marks the book as stale.
    """
    results.reset_dimensions()
    for number, (row, cells) in enumerate(zip(rows, results.iter_rows(), strict=True), 1):
        for column, cell in enumerate(cells):
            if row[column] == cell.value or not _is_formula(row[column]):
                continue
            if (cell.value is None and cell.data_type != "str") or (is_stale and cell.value == 0):
                raise ReadError(
                    f"line {number}, column {column + 1} of sheet {results.title!r} is a "
                    "formula with no saved result; open it in a spreadsheet and save it"
                )
            row[column] = cell.value


def _is_formula(cell: object) -> bool:
    return cell.startswith("=") if isinstance(cell, str) else "Formula" in type(cell).__name__


def _count_numbers(row: list[Any]) -> int:
    return sum(is_number(str(cell)) for cell in row if cell is not None)


def _check_cell_count(count: int) -> None:
    if count > MAX_CELLS:
        raise ReadError(f"it is past the limit of {MAX_CELLS:,} cells, blank ones included")


def _text(cell: object, decimal_mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal_mark)
    return "" if cell is None else " ".join(str(cell).split())
