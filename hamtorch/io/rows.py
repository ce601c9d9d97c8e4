"""Tells a table's rows of values from its titles, header, comments, totals and notes."""

import math
import re
from bisect import bisect, bisect_left
from collections.abc import Callable
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from hamtorch.io.cells import ERROR_CELL, Table, counts_from, is_number, is_value, is_word
from hamtorch.io.columns import EXTREME, INDEX_HEADING, LABEL_HEADING, TOTAL
from hamtorch.io.options import NoNumbersError, Options, ReadError

COMMENT = re.compile(rf" *(?!{ERROR_CELL})(?:#(?![,;\t])|%|//|```)")
# A blank line, or a rule such as ---, = or |:-:|:-:|.
_DIVIDER = re.compile(r"[-\s,;|=_~*+:]*")
_STATISTIC = re.compile(rf"{TOTAL.pattern}|(min|max)(imum)?|all|median|std|sd|stdev")
# This many cells are enough to tell what a line is.
_SAMPLE = 16


class Rows(NamedTuple):
    """The rows of values in a table, and what else it had.

    Attributes:
        tops: Where in `body` each block starts. Blank lines, rules and titles divide blocks.
        titles: The title of each block, if each has one.
    """

    body: Table
    header: list[str]
    tops: list[int]
    titles: list[str]
    left_out: list[str]


def find_rows(table: Table, options: Options) -> Rows:
    """The parts of `table`. Raises `ReadError` if a line's role is unclear."""
    model = _model_row(table)
    is_row = _row_test(table, model)
    rows = list(filter(is_row, range(len(table.lines))))
    first, last = options.rows or (1, None)
    line_of = table.line_numbers.__getitem__
    start, stop = bisect_left(rows, first, key=line_of), bisect(rows, last or math.inf, key=line_of)
    body, skipped = rows[start:stop], rows[:start] + rows[stop:]
    if not body:
        raise ReadError("the file has no rows of numbers in those rows=")
    while (header := _header(table, model, body[0], is_row)) is None:
        if not _is_title(table, body, model, options.gaps):
            break
        # A lone number over the first block shows that such numbers name the blocks.
        is_lone = len(table.filled(body.pop(0))) == 1
        body = [row for row in body if not is_lone or row == body[-1] or table.filled(row)[1:]]
    if header is None and len(body) > 1 and _has_corner(table, body, options):
        header = body.pop(0)
    totals = _totals(table, body) if options.rows is None else []
    body = [row for row in body if row not in totals] if totals else body
    tops, titles = _blocks(table, body, len(model))

    left_out = [f"{len(skipped):,} lines of numbers outside the chosen rows"] if skipped else []
    for row in sorted({*range(len(table.lines))}.difference(body, titles, skipped)):
        line = table.lines[row]
        what = "comment" if COMMENT.match(line) else "title" if row < body[0] else "note"
        what = "header" if row == header else "total" if row in totals else what
        if not _DIVIDER.fullmatch(line):
            left_out.append(f"{what} on line {table.line_numbers[row]} ({_excerpt(table, row)})")
    headings = [] if header is None else _headings(table, header)
    names = [" ".join(table.filled(row)) for row in titles]
    return Rows(table.select(body), headings, tops, names, left_out)


def header_question(table: Table, first: int, second: int) -> ReadError:
    """Whether row `first` is a header."""
    lines = table.line_numbers[first], table.line_numbers[second]
    return ReadError(
        f"line {lines[0]} could be a header or a pattern",
        f'give rows="{lines[1]}:" to leave it out, or rows="{lines[0]}:" to keep it',
    )


def _model_row(table: Table) -> list[str]:
    """The cells of a typical row of values: one with as many as most rows have, or more."""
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


def _row_test(table: Table, model: list[str]) -> Callable[[int], bool]:
    """Tells whether a line has values, and more of them than words where `model` has its own."""
    places = list(islice((at for at, cell in enumerate(model) if is_value(cell)), _SAMPLE))
    # Most lines are settled by their start: numbers stand where the model's first two do.
    mark, count = re.escape(table.delimiter), min(len(places), 2)
    decimal = "." if table.delimiter == "," else ".,"
    number = rf" *[-+]?\d[\d{decimal}eE+-]* *(?:{mark}|$)"
    is_plain = re.compile(rf"(?! *[#%/])(?:[^{mark}]*{mark}){{{places[0]}}}{number * count}").match

    def is_row(row: int) -> bool:
        if is_plain(table.lines[row]):
            return True
        cells = table.cells(row)
        is_name = is_word(model[0]) and len(cells) == len(model) and cells[0][1:2].strip()
        if COMMENT.match(table.lines[row]) and not is_name:
            return False
        placed = [cells[at] for at in places if at < len(cells)]
        words = sum(map(is_word, placed))
        return words < sum(map(is_value, placed)) if words else any(map(is_value, cells))

    return is_row


def _header(table: Table, model: list[str], top: int, is_row: Callable[[int], bool]) -> int | None:
    """Of the last lines of words above row `top`, the one that names the most columns."""
    reach = next(at for at in reversed(range(len(model))) if is_value(model[at])) + 1
    names = {}
    for row in range(max(top - 6, 0), top):
        line, cells = table.lines[row], _headings(table, row)
        if COMMENT.match(line):
            # `np.savetxt` writes its header as a comment. Between spaces, any sentence might fit.
            is_sentence = table.separator == " " and not re.fullmatch(r"\D+\d+", cells[-1])
            fits = len(cells) == len(model) > 1 and not (is_sentence or any(map(is_value, cells)))
        else:
            # R writes no heading over its row names.
            fits = reach <= len(cells) + 1 and reach <= 2 * len(table.filled(row)) + 1
        if fits and not (is_row(row) or _DIVIDER.fullmatch(line)):
            names[row] = len({*cells} - {""}), row
    return max(names, key=names.__getitem__, default=None)


def _headings(table: Table, row: int) -> list[str]:
    line = table.lines[row]
    line = line.lstrip("#%/ \t") if COMMENT.match(line) else line
    return [cell.strip() for cell in line.split(table.delimiter)]


def _is_title(table: Table, body: list[int], model: list[str], gaps: bool) -> bool:
    """Whether the first row is far shorter than the rest, or gives their sizes as `3 25` does."""
    cells, filled = table.cells(body[0]), table.filled(body[0])
    # A spreadsheet pads such as `Year, 2024` to its width.
    cells = filled if is_word(filled[0]) and not gaps else cells
    if len(cells) >= len(model) or len(body) == 1:
        return False
    sizes = len(body) - 1, (len(body) - 1) * sum(map(is_value, model))
    gives_sizes = all(map(str.isdecimal, cells)) and math.prod(map(int, cells[:4])) in sizes
    return len(cells) <= 3 and (gives_sizes or len(cells) == 1 or 2 * len(cells) < len(model))


def _has_corner(table: Table, body: list[int], options: Options) -> bool:
    """Whether a first row of numbers is a header, by a heading or a blank over the row names."""
    cells, below = table.cells(body[0]), table.cells(body[1])
    if len(cells) == len(below) - 1 > 1 and counts_from(0, cells):
        return True
    corner = next(column for column, cell in enumerate(below) if cell)
    has_corner = cells[corner : corner + 1] == [""] and not (
        options.gaps and len(cells) in options.widths
    )
    for cell, under in (
        *zip(cells[corner:][:1], below[corner:], strict=False),
        (cells[-1], below[-1]),
    ):
        is_heading = LABEL_HEADING.fullmatch(cell) or INDEX_HEADING.fullmatch(cell)
        has_corner |= bool(is_heading) or (is_word(cell) and is_number(under))
    numbers = list(filter(is_number, cells)) if has_corner else []
    if numbers and (counts_from(0, numbers) or counts_from(1, numbers)):
        return True
    if len({*numbers}) == len(numbers) > 2 and options.rows is None and not options.gaps:
        raise header_question(table, *body[:2])
    return False


def _totals(table: Table, body: list[int]) -> list[int]:
    """The rows at either end that are called a total or another statistic."""

    def is_called(row: int, name: re.Pattern[str]) -> bool:
        cells = table.filled(row)
        return any(name.fullmatch(cell.rstrip(":")) for cell in (*cells[:2], cells[-1]))

    rows = list(takewhile(lambda row: is_called(row, _STATISTIC), body[:1:-1]))
    # Max is also a name, but not beside Min.
    if len(extremes := [row for row in rows if is_called(row, EXTREME)]) == 1:
        rows.remove(*extremes)
    return rows + [row for row in body[:-2][:1] if is_called(row, TOTAL)]


def _blocks(table: Table, body: list[int], width: int) -> tuple[list[int], list[int]]:
    """Where in `body` each block starts, and the rows of their titles if each has one."""
    repeated = {*table.lines[: body[0]]}
    tops, titles, strays = [], [], []
    for index in [0, *(np.flatnonzero(np.diff(body) > 1) + 1).tolist()]:
        above = body[index - 1] + 1 if index else 0
        between = {row: table.lines[row] for row in range(above, body[index])}
        # A row that was commented out divides nothing.
        if index and all(
            COMMENT.match(x) and not any(map(str.isalpha, x)) for x in between.values()
        ):
            continue
        words = [at for at, x in between.items() if not (COMMENT.match(x) or _DIVIDER.fullmatch(x))]
        tops.append(index)
        titles += [at for at in words[-1:] if not 1 < len(table.filled(at)) == width]
        strays += [at for at in words if index and between[at] not in repeated]
    if strays and len(titles) < len(tops):
        raise ReadError(
            f"line {table.line_numbers[strays[0]]}: {_excerpt(table, strays[0])!r} is not a row "
            "of numbers",
            "mend it, or choose the lines to read with rows=",
        )
    return tops, titles if strays else []


def _excerpt(table: Table, row: int) -> str:
    text = " ".join(table.filled(row)[:_SAMPLE])
    return text if len(text) <= 24 else f"{text[:24]}..."
