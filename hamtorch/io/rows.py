"""Tells a table's rows of values from its titles, header, comments, totals and notes."""

import math
import re
from bisect import bisect, bisect_left
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from hamtorch.io.cells import ERROR_CELL, Table, counts_from, is_number, is_value, is_word
from hamtorch.io.columns import INDEX_HEADING, LABEL_HEADING, TOTAL
from hamtorch.io.options import NoNumbersError, Options, ReadError

COMMENT = re.compile(rf" *(?!{ERROR_CELL})(?:#(?![,;\t])|%|//|```)")
# A blank line, or a rule such as ---, = or |:-:|:-:|.
_DIVIDER = re.compile(r"[-\s,;|=_~*+:]*")
# These are also names, as Max is, so one alone is not taken for a statistic.
_NAME_OR_STATISTIC = re.compile(r"(?i)min|max|all|sd")
STATISTIC = re.compile(rf"{TOTAL.pattern}|min(imum)?|max(imum)?|all|sd|median|std|stdev")
# This many cells tell what a line is, and titles lie within this many lines of an end.
_SAMPLE = 16


class Rows(NamedTuple):
    """The parts of a table.

    Attributes:
        body: The rows of values.
        header: The cells of its header, if it has one.
        block_starts: Where in `body` each block starts. Blank lines, rules and titles divide them.
        titles: The title of each block, if each has one.
        left_out: A note on each line that is in none of those.
    """

    body: Table
    header: list[str]
    block_starts: list[int]
    titles: list[str]
    left_out: list[str]


def find_rows(table: Table, options: Options) -> Rows:
    """The parts of `table`. Raises `ReadError` if a line's role is unclear."""
    typical = _typical_row(table)
    rows = _rows_like(typical, table)
    first, last = options.rows or (1, None)
    line_of = table.line_numbers.__getitem__
    start, stop = bisect_left(rows, first, key=line_of), bisect(rows, last or math.inf, key=line_of)
    body, skipped = rows[start:stop], rows[:start] + rows[stop:]
    if not body:
        raise ReadError("the file has no rows of numbers in those rows=")
    header, body = _under_header(table, body, skipped, typical, options)
    totals = _totals(table, body) if options.rows is None else set()
    body = [row for row in body if row not in totals] if totals else body
    block_starts, titles = _blocks(table, body, len(typical))

    left_out = [f"lines of numbers outside the chosen rows ({len(skipped):,})"] if skipped else []
    for row in sorted({*range(len(table.lines))}.difference(body, titles, skipped)):
        line = table.lines[row]
        role = "comment" if COMMENT.match(line) else "title" if row < body[0] else "note"
        role = "header" if row == header else "total" if row in totals else role
        if not _DIVIDER.fullmatch(line):
            left_out.append(f"{role} on line {table.line_numbers[row]} ({_excerpt(table, row)})")
    headings = [] if header is None else _headings(table, header)
    names = [" ".join(table.filled(row)) for row in titles]
    return Rows(table.select(body), headings, block_starts, names, left_out)


def _typical_row(table: Table) -> list[str]:
    """The cells of a line that has as many values as most lines have, or more."""
    rows = [row for row, line in enumerate(table.lines) if line]
    sample = dict.fromkeys(rows[:4] + rows[len(rows) // 2 :][:4] + rows[-4:])
    plain = [row for row in sample if not COMMENT.match(table.lines[row])]
    # Names such as #ff0000 look like comments.
    named = [row for row in sample if re.match(r"[#%]\w", table.lines[row])]
    for candidates in (plain, named):
        counts = {row: sum(map(is_value, table.filled(row)[:_SAMPLE])) for row in candidates}
        if ranked := sorted(filter(counts.get, counts), key=counts.__getitem__):
            return table.cells(ranked[len(ranked) * 2 // 3])
    raise NoNumbersError("the file has no rows of numbers")


def _rows_like(typical: list[str], table: Table) -> list[int]:
    """The lines that have values, rather than words, where the `typical` row has its values."""
    places = list(islice((at for at, cell in enumerate(typical) if is_value(cell)), _SAMPLE))

    def is_row(row: int) -> bool:
        cells = table.cells(row)
        is_full = len(cells) == len(typical) and cells.count("") <= typical.count("")
        is_name = is_full and is_word(typical[0]) and cells[0][1:2] != " "
        if COMMENT.match(table.lines[row]) and not is_name:
            return False
        placed = [cells[at] for at in places if at < len(cells)]
        words, values = sum(map(is_word, placed)), sum(map(is_value, placed))
        if not words:
            return any(map(is_value, cells))
        return words < values or (is_full and words == values)

    # Away from the ends, a line is settled far more quickly by its first two numbers.
    mark, decimal = re.escape(table.delimiter), "." if table.delimiter == "," else ".,"
    numbers = rf" *[-+]?\d[\d{decimal}]*(?:[eE][-+]?\d+)? *(?:{mark}|$)" * min(len(places), 2)
    starts_as_row = re.compile(rf"(?! *[#%/])(?:[^{mark}]*{mark}){{{places[0]}}}{numbers}").match
    middle = range(_SAMPLE, len(table.lines) - _SAMPLE)
    lines = enumerate(table.lines)
    return [row for row, line in lines if (row in middle and starts_as_row(line)) or is_row(row)]


def _under_header(
    table: Table, body: list[int], skipped: list[int], typical: list[str], options: Options
) -> tuple[int | None, list[int]]:
    """The header, if there is one, and `body` without it or any titles that are numbers."""

    def length(row: int) -> int:
        # The blanks of a probe are values, and other blanks only pad a line.
        return len(table.cells(row) if options.gaps else table.filled(row))

    width = len(typical) if options.gaps else len(typical) - typical.count("")
    top = next((row for row in body[:_SAMPLE] if length(row) >= min(width, 4)), body[0])
    above = {*range(max(top - 6, 0), top)}.difference(body[:_SAMPLE], skipped)
    if (header := _header(table, above, typical)) is not None:
        return header, body[bisect(body, header) :]
    if body[0] < top and options.rows is None and _is_title(table, body, typical):
        # A lone number over the first block shows that such numbers name the blocks.
        is_lone = length(body[0]) == 1
        body = [row for row in body[1:-1] if not is_lone or length(row) > 1] + body[-1:]
    if len(body) > 1 and _has_corner(table.cells(body[0]), table.cells(body[1]), options):
        return body[0], body[1:]
    return None, body


def _header(table: Table, rows: set[int], typical: list[str]) -> int | None:
    """Of those `rows` of words, the one that names the most columns."""
    width = next(at for at in reversed(range(len(typical))) if is_value(typical[at])) + 1
    name_counts = {}
    for row in rows:
        line, cells = table.lines[row], _headings(table, row)
        if COMMENT.match(line):
            # `np.savetxt` writes its header as a comment. Between spaces, any sentence might fit.
            is_sentence = table.separator == " " and not re.fullmatch(r"\D+\d+", cells[-1])
            fits = len(cells) == len(typical) and not (is_sentence or any(map(is_value, cells)))
        else:
            # R writes no heading over its row names.
            fits = len(cells) >= width - 1 and len(table.filled(row)) >= width // 2
        if fits and not _DIVIDER.fullmatch(line):
            name_counts[row] = len({*cells} - {""}), row
    return max(name_counts, key=name_counts.__getitem__, default=None)


def _headings(table: Table, row: int) -> list[str]:
    line = table.lines[row]
    line = line.lstrip("#%/ \t") if COMMENT.match(line) else line
    return [cell.strip() for cell in line.split(table.delimiter)]


def _is_title(table: Table, body: list[int], typical: list[str]) -> bool:
    """Whether a short first row is one number, a fact such as `Year, 2024`, or the sizes."""
    cells, count = table.filled(body[0]), len(body) - 1
    if all(map(str.isdecimal, cells)) and len(cells) > 1:
        sizes = count, count * sum(map(is_value, typical))
        return cells == table.cells(body[0]) and math.prod(map(float, cells)) in sizes
    return len(cells) <= 2 and 2 * len(cells) <= len(typical)


def _has_corner(cells: list[str], below: list[str], options: Options) -> bool:
    """Whether a first row of numbers is a header, by what it has over the names of the rows."""
    if len(cells) == len(below) - 1:
        return len(cells) > 1 and counts_from(0, cells)
    corner = next(column for column, cell in enumerate(below) if cell)
    if len(cells) <= corner:
        return False
    is_blank = not cells[corner] and not (options.gaps and len(cells) in options.widths)
    ends = cells[corner], cells[-1]
    is_heading = any(LABEL_HEADING.fullmatch(end) or INDEX_HEADING.fullmatch(end) for end in ends)
    is_over_number = any(is_word(cells[at]) and is_number(below[at]) for at in (corner, -1))
    if not (is_blank or is_heading or is_over_number):
        return False
    numbers = list(filter(is_number, cells))
    if numbers and counts_from(0, numbers):
        return True
    # Headings, such as years or wavelengths, are distinct.
    is_labelled = (is_blank and is_word(below[corner])) or (
        is_heading and "".join(numbers).isdecimal()
    )
    return is_labelled and len(numbers) > 1 and len({*numbers}) == len(numbers)


def _totals(table: Table, body: list[int]) -> set[int]:
    """The last rows that are called a total or another statistic, and a total in the first."""

    def is_called(row: int, name: re.Pattern[str]) -> bool:
        cells = table.filled(row)
        return any(name.fullmatch(cell.rstrip(":")) for cell in (*cells[:2], cells[-1]))

    rows = {*takewhile(lambda row: is_called(row, STATISTIC), body[:1:-1])}
    names = {row for row in rows if is_called(row, _NAME_OR_STATISTIC)}
    rows -= names if len(names) == 1 else set()
    return rows | {body[0]} if len(body) > 2 and is_called(body[0], TOTAL) else rows


def _blocks(table: Table, body: list[int], width: int) -> tuple[list[int], list[int]]:
    """Where in `body` each block starts, and the rows of their titles if each has one."""
    top_lines = {*table.lines[: body[0]]}
    starts, titles, strays = [], [], []
    for index in [0, *(np.flatnonzero(np.diff(body) > 1) + 1).tolist()]:
        between = range(body[index - 1] + 1 if index else 0, body[index])
        lines = {row: table.lines[row] for row in between if not COMMENT.match(table.lines[row])}
        # A row that was commented out divides nothing.
        if index and not lines and not any(map(str.isalpha, table.lines[between[0]])):
            continue
        starts.append(index)
        words = [row for row, line in lines.items() if not _DIVIDER.fullmatch(line)]
        strays += [row for row in words if index and lines[row] not in top_lines]
        # A title may be such as +, but is not as long as a row.
        title = words or [row for row, line in lines.items() if len(line.strip()) == 1]
        if title and (width == 1 or len(table.filled(title[-1])) != width):
            titles.append(title[-1])
    if strays and len(titles) < len(starts):
        raise ReadError(
            f"line {table.line_numbers[strays[0]]}: {_excerpt(table, strays[0])!r} is not a row "
            "of numbers",
            "mend it, or choose the lines to read with rows=",
        )
    are_names = len(titles) == len(starts) and len({table.lines[row] for row in titles}) > 1
    return starts, titles if are_names else []


def _excerpt(table: Table, row: int) -> str:
    text = " ".join(table.filled(row)[:_SAMPLE])
    return text if len(text) <= 24 else f"{text[:24]}..."
