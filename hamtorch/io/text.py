"""Cuts text into cells. Which of them are patterns is for `tables` to say."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

import chardet

from hamtorch.io import notations
from hamtorch.io.cells import Table, is_value
from hamtorch.io.options import NoNumbersError, Options, ReadError, chunks_of
from hamtorch.io.rows import COMMENT
from hamtorch.io.source import PatternFile, TextStyle
from hamtorch.io.tables import DIGIT_STRINGS, read_table

MAX_TEXT_BYTES, MAX_LINES = 2**28, 2**23
_SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_REMARK = re.compile(r"(?<=[\d,;]) +#[ a-z].*")
# MATLAB's screen scales a matrix by one factor, and it and R wrap wide ones.
_FOR_SCREEN = re.compile(r"(?m)^ *(?:\d\.\d+e[-+]\d+ \*|Columns \d+ through \d+|\[,\d+\] .*) *$")


def read_text(file: BinaryIO, options: Options) -> PatternFile:
    """The patterns in delimited text, bracketed lists or character grids."""
    text, hints = _decoded(file, options.encoding)
    if shown := _FOR_SCREEN.search(text, 0, 2**12):
        raise ReadError(
            f"{shown[0].strip()[:24]!r} shows that it was printed for a screen, perhaps scaled or "
            "wrapped; save it as CSV, as writematrix and write.csv do"
        )
    table, symbols = notations.unbracketed(text), ""
    if table is None:
        lines = text.split("\n")
        table, symbols = notations.undrawn(lines, options.pattern_shape)
    if table is None:
        table = _delimited(lines, options)
        form = f"{_SEPARATORS[table.separator]}-separated text"
    else:
        # Neither notation is pandas', so neither has its numbering.
        options = replace(
            options,
            rows=options.rows or (1, None),
            label_column=options.label_column or "none",
            decimal="point",
        )
        form = "character grids" if symbols else "bracketed lists"
    source = read_table(table, options, drawn=bool(symbols))
    joined = bool(symbols) or source.form == DIGIT_STRINGS
    grids = source.values.ndim == 3 or bool(symbols)
    return replace(
        source,
        form=DIGIT_STRINGS if source.form == DIGIT_STRINGS else form,
        hints=hints,
        text=TextStyle("" if joined else table.separator or " ", symbols, grids),
    )


def _decoded(file: BinaryIO, encoding: str | None) -> tuple[str, tuple[str, ...]]:
    """The text, with lines that end in \\n, and a hint if its encoding was a guess."""
    chunks, lines = [], 0
    for chunk in chunks_of(file, MAX_TEXT_BYTES):
        chunks.append(chunk)
        if (lines := lines + (chunk.count(b"\n") or chunk.count(b"\r"))) > MAX_LINES:
            raise ReadError(f"it is past the limit of {MAX_LINES:,} lines; use .npy")
    # DOS programs end a file with Ctrl-Z.
    if not (data := b"".join(chunks).removesuffix(b"\x1a")):
        raise NoNumbersError("the file is empty")
    era = chardet.EncodingEra.MODERN_WEB
    used = encoding or chardet.detect(data, max_bytes=len(data) + 1, encoding_era=era)["encoding"]
    if used is None:
        raise NoNumbersError(
            "it is not text, a picture, or a .npy, .npz, .pt, .mat, .xlsx or idx file; "
            "save it as one of those"
        )
    try:
        text = data.decode(used).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise ReadError(f"it is not {used} text ({error})", "give its encoding=") from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if encoding or codecs.lookup(used).name.startswith(("ascii", "utf")):
        return text, ()
    return text, (f"its encoding was guessed to be {used}; if a name looks wrong, give encoding=",)


def _delimited(lines: list[str], options: Options) -> Table:
    lines = [_REMARK.sub("", line) if "#" in line else line for line in lines]
    filled = [line for line in lines if line and ("#" not in line or not COMMENT.match(line))]
    filled = filled or [line for line in lines if line]
    sample = [line[:400] for line in filled[len(filled) // 2 :][:4] + filled[:2] + filled[-2:]]
    separator = _separator(sample, options.decimal)
    rows = [line for line in sample if line.strip()[-1:].isdecimal()]
    if separator == " " and rows and all(line.count(",") == 1 < line.count(" ") for line in rows):
        # One comma in each line sets off a label, unless it is a decimal mark.
        if re.search(r"\d,\d", rows[0]) and not (options.decimal or options.label_column):
            raise ReadError(
                "the one comma in each line could end a label or start decimals",
                'give label_column="first" or "last", or decimal="comma"',
            )
        lines = lines if options.decimal == "comma" else [x.replace(",", " ") for x in lines]
    if separator == " ":
        lines = [line.strip() for line in lines]
    # Quotes, and white space that lines cells up, take more than a split.
    marks = ('"', "  ", "\t") if separator == " " else ('"',)
    if not any(mark in line for mark in marks for line in lines):
        return Table(lines, range(1, len(lines) + 1), separator, separator)
    numbers, tabbed, numbered = [], [], enumerate([*lines, None], 1)
    for number, line in numbered:
        if line is not None:
            numbers.append(number)
            tabbed.append(_tabbed(line, separator, number, numbered))
    return Table(tabbed, numbers, "\t", separator)


def _separator(sample: list[str], decimal: str | None) -> str:
    """The mark that cuts the lines into the most values and the fewest words."""

    def score(mark: str) -> int:
        rows = (next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for line in sample)
        cells = Counter(cell.strip() for row in rows for cell in row if cell.strip())
        return sum(count if is_value(cell) else -count for cell, count in cells.items())

    present = [mark for mark in _SEPARATORS if any(mark in line.strip() for line in sample)]
    if decimal == "comma" and not any('"' in line for line in sample):
        present = [mark for mark in present if mark != ","]
    best = max(present, key=score) if len(present) > 1 else next(iter(present), " ")
    # Tabs that only line values up are white space, and not empty cells.
    rows = [line for line in sample if line[:1].isdecimal() and len(line) < 400]
    is_uneven = len({line.count("\t") for line in rows}) > 1 == len({len(x.split()) for x in rows})
    return " " if best == "\t" and is_uneven else best


def _tabbed(line: str, separator: str, number: int, rest: Iterator[tuple[int, str | None]]) -> str:
    """`line` with tabs between its cells. One that is quoted may take some of the `rest`."""
    if '"' not in line or COMMENT.match(line):
        if separator == " ":
            return "\t".join(line.split())
        return line if separator == "\t" else line.replace("\t", " ").replace(separator, "\t")
    line = " ".join(line.split()) if separator == " " else line
    source = chain([line], (later if later is None else f" {later}" for _, later in rest))
    try:
        cells = next(csv.reader(source, delimiter=separator, skipinitialspace=True))  # type: ignore[arg-type]
    except csv.Error:
        raise ReadError(f"line {number} opens a quotation that never ends") from None
    return "\t".join(cell.replace("\t", " ") for cell in cells)
