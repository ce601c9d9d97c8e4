"""Cuts text into cells. Which of them are patterns is for `tables` to say."""

import csv
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import chardet
import numpy as np

from hamtorch.io import notations
from hamtorch.io.cells import (
    ERROR_CELL,
    FAULT,
    GAP,
    NUMBER,
    WORD,
    Cell,
    Cells,
    Parser,
    Word,
    decimal_mark,
    parser,
)
from hamtorch.io.options import Options
from hamtorch.io.source import PatternFile, TextStyle
from hamtorch.io.tables import patterns_in

MAX_TEXT_BYTES = 2**28
_DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_BLANK = re.compile(r"""[\s,;|"']*|\s*[-=_*]{3,}\s*""")
_COMMENT = re.compile(r"\s*(?:#(?![,;\t])|%|//|```)")
_REMARK = re.compile(r"(?<=[\d,;\s])\s#\s.*|(?<=\d) #[ a-z].*")
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t]) *"(?:[^"]|"")*$')
# MATLAB's screen scales a matrix by one factor, and it and R wrap wide ones.
_FOR_SCREEN = re.compile(r"(?m)^ *(?:\d\.\d+e[-+]\d+ \*|Columns \d+ through \d+|\[,\d+\] .*)\s*$")
# Titles and totals lie within this many lines of either end. NumPy parses the lines between.
_MARGIN = 12


def read_text(data: bytes, options: Options) -> PatternFile:
    """The patterns in delimited text, bracketed lists or character grids."""
    text = _decoded(data)
    if shown := _FOR_SCREEN.search(text, 0, 2**12):
        raise ValueError(
            f"{shown[0].strip()[:24]!r} shows that it was printed for a screen, perhaps scaled or "
            "wrapped; save it as CSV, as writematrix and write.csv do"
        )
    numbered = notations.unbracketed(text) or list(enumerate(text.splitlines(), 1))
    numbered, symbols = notations.undrawn(numbered, options.pattern_shape)
    content = _content(numbered)
    if not content.lines:
        empty = "the file has no rows of numbers" if content.comments else "the file is empty"
        raise ValueError(empty)
    delimiter = _delimiter(content.lines)
    if delimiter == " ":
        _part_labels(content)
    _restore_header(content, delimiter)
    cells = _cells(content, delimiter, options.decimal)
    source = patterns_in(cells, options, drawn=bool(symbols))
    joined = bool(symbols) or source.form == "digit strings"
    form = source.form if joined else f"{_DELIMITERS[delimiter]}-separated text"
    return replace(
        source,
        form="character grids" if symbols else form,
        left_out=(*source.left_out, *(f"comment on line {line}" for line in content.comments)),
        text=TextStyle(
            "" if joined else delimiter, symbols, grids=source.values.ndim == 3 or bool(symbols)
        ),
    )


def _decoded(data: bytes) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"it is past the limit of {MAX_TEXT_BYTES:,} bytes of text; use .npy")
    # DOS programs end a file with Ctrl-Z.
    data = data.removesuffix(b"\x1a")
    detection = chardet.detect(
        data, max_bytes=len(data) + 1, encoding_era=chardet.EncodingEra.MODERN_WEB
    )
    if detection["encoding"] is None:
        raise ValueError(
            "it is not text, a picture, or a .npy, .npz, .pt, .mat, .xlsx or idx file; "
            "save it as one of those"
        )
    return data.decode(detection["encoding"], errors="replace").removeprefix("\ufeff")


class _Content(NamedTuple):
    """The `lines` that hold cells, their `numbers`, which follow `breaks`, and the `comments`."""

    lines: list[str]
    numbers: list[int]
    breaks: list[bool]
    comments: dict[int, str]


def _content(numbered: list[tuple[int, str]]) -> _Content:
    content, broken, rest = _Content([], [], [], {}), False, iter(numbered)
    for number, line in rest:
        # Most lines start with a digit, which spares them both patterns.
        is_row = line[:1].isdecimal()
        if not is_row and _BLANK.fullmatch(line):
            broken = True
            continue
        if not is_row and _COMMENT.match(line) and not ERROR_CELL.match(line.lstrip()):
            content.comments[number] = line
            # Words divide blocks, but a row that was commented out does not.
            broken = broken or any(map(str.isalpha, line))
            continue
        if '"' in line:
            line = _complete_row(line, number, rest)
        elif "#" in line and not isinstance(line, Word) and (remark := _REMARK.search(line)):
            line, content.comments[number] = line[: remark.start()], remark[0]
        content.lines.append(line)
        content.numbers.append(number)
        content.breaks.append(broken)
        broken = False
    return content


def _complete_row(line: str, number: int, rest: Iterator[tuple[int, str]]) -> str:
    """`line`, and as many of the `rest` as a quoted cell with line breaks in it takes."""
    if line.count('"') % 2 == 0 or not _OPEN_QUOTE.search(line):
        return line
    parts = [line]
    for _, following in rest:
        parts.append(following)
        if following.count('"') % 2:
            return " ".join(parts)
    raise ValueError(f"line {number} opens a quotation that never ends")


def _part_labels(content: _Content) -> None:
    """One comma in each line of spaced values sets off a label, and is no decimal mark."""
    for mark in ",;":
        if all(line.count(mark) == 1 and len(line.split()) > 3 for line in content.lines[-2:]):
            content.lines[:] = [line.replace(mark, " ") for line in content.lines]


def _restore_header(content: _Content, delimiter: str) -> None:
    """`np.savetxt` writes its header as a comment."""
    first = content.numbers[0]
    header = content.comments.get(first - 1, "").lstrip("#%/ ")
    names = _split(header, delimiter)
    fits = len(names) == len(_split(content.lines[0], delimiter)) > 2
    if fits and any(map(str.isalpha, header)) and (delimiter != " " or header[-1].isdecimal()):
        del content.comments[first - 1]
        content.lines.insert(0, header)
        content.numbers.insert(0, first - 1)
        content.breaks.insert(0, False)


def _delimiter(lines: list[str]) -> str:
    """The mark that cuts a sample of the lines into the most numbers and the fewest words."""
    sample = [line[:400] for line in lines[:: -(len(lines) // 8 + 1)]]
    parsers = parser("point"), parser("comma")

    def score(delimiter: str) -> int:
        cells = Counter(chain.from_iterable(_split(line, delimiter) for line in sample))
        kinds = ((max(parse(cell)[1] for parse in parsers), count) for cell, count in cells.items())
        return sum(count * ((kind >= NUMBER) - (kind == WORD)) for kind, count in kinds)

    present = [mark for mark in _DELIMITERS if any(mark in line.strip() for line in sample)]
    best = max(dict.fromkeys([*present, " "]), key=score)
    # Tabs that only line values up are white space, and not empty cells.
    uneven = len({line.rstrip().count("\t") for line in sample if line[:1].isdecimal()}) > 1
    return " " if best == "\t" and uneven and score(" ") == score("\t") else best


def _split(line: str, delimiter: str, max_splits: int = -1) -> list[str]:
    if isinstance(line, Word):
        return [line]
    if '"' not in line:
        cells = line.split(None if delimiter == " " else delimiter, max_splits)
    else:
        line = line.strip().replace("\t", " ") if delimiter == " " else line
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"it is not delimited text ({error})") from None
    return list(map(str.strip, cells))


def _cells(content: _Content, delimiter: str, decimal: str | None) -> Cells:
    lines, numbers, breaks, _ = content

    def texts(row: int, count: int) -> list[str]:
        return _split(lines[row], delimiter, count)

    def split(rows: range | list[int]) -> dict[int, list[str]]:
        return {row: _split(lines[row], delimiter) for row in rows}

    middle = range(_MARGIN, len(lines) - _MARGIN)
    rows = split([*range(len(lines))[:_MARGIN], *range(len(lines))[_MARGIN:][-_MARGIN:]])
    decimal = decimal or decimal_mark(rows.values(), delimiter)
    parse = parser(decimal)
    bulk = _bulk(lines[middle.start : middle.stop], delimiter, decimal, parse) if middle else None
    rest = range(0) if bulk else middle
    # Rows are cut twice rather than kept, as their cells take many times the room of the text.
    widths = [*map(len, rows.values()), *(len(_split(lines[row], delimiter)) for row in rest)]
    width = bulk.table.shape[1] if bulk else 1
    cells = Cells.empty(max(*widths, width), numbers, breaks, texts)
    for row in [*rows, *rest]:
        cells.fill(row, rows.get(row) or _split(lines[row], delimiter), parse)
    if bulk:
        middle_slice = slice(middle.start, middle.stop)
        cells.put((middle_slice, slice(width)), bulk.table, _kinds(bulk.table))
        for column, parsed in bulk.others.items():
            values, kinds = zip(*parsed, strict=True)
            cells.put((middle_slice, column), np.array(values), kinds)
        cells.numbers[middle_slice, width:], cells.lengths[middle_slice] = np.nan, width
    return cells


class _Bulk(NamedTuple):
    """A table of plain numbers, and the parsed cells of its `others` columns, such as labels."""

    table: np.ndarray
    others: dict[int, list[tuple[float, int]]]


def _bulk(lines: list[str], delimiter: str, decimal: str | None, parse: Parser) -> _Bulk | None:
    """`lines` through NumPy's parser, or None if they are not all like the first."""
    if decimal == "comma" or any(isinstance(line, Word) for line in lines):
        return None
    odd: dict[int, list[tuple[float, int]]] = defaultdict(list)

    def keep(column: int, cell: str) -> int:
        odd[column].append(parse(cell.strip()))
        return 0

    try:
        first: list[Cell] = [*_split(lines[0], delimiter)]
        with warnings.catch_warnings():
            # Before 2.3, NumPy only warned as it cut the fraction off an integer.
            warnings.simplefilter("error", DeprecationWarning)
            table = np.loadtxt(
                lines,
                dtype=np.float64 if decimal else np.int32,
                delimiter=None if delimiter == " " else delimiter,
                comments=None,
                quotechar='"',
                ndmin=2,
                converters={
                    column: partial(keep, column)
                    for column, cell in enumerate(first)
                    if parse(cell)[1] != NUMBER
                },
            )
    except (ValueError, DeprecationWarning):
        return None
    return _Bulk(table, odd) if len(table) == len(lines) else None


def _kinds(table: np.ndarray) -> np.ndarray | int:
    if table.dtype.kind == "i" or np.isfinite(table).all():
        return NUMBER
    return np.select([np.isnan(table), np.isinf(table)], [GAP, FAULT], NUMBER)
