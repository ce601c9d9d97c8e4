"""Cuts text into cells. Which of them are patterns is for `tables` to say."""

import codecs
import csv
import re
from collections import Counter
from dataclasses import replace
from typing import BinaryIO

import chardet

from hamtorch.io import notations
from hamtorch.io.cells import Table, is_value
from hamtorch.io.options import NoNumbersError, Options, ReadError, chunks_of
from hamtorch.io.rows import COMMENT
from hamtorch.io.source import PatternFile, TextStyle
from hamtorch.io.tables import read_table

MAX_TEXT_BYTES, MAX_LINES = 2**28, 2**23
_SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_REMARK = re.compile(r"(?<=[\d,;]) +#(?: .*|[a-z]\D*$)")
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
    table, symbols = notations.from_brackets(text), ""
    if table is None:
        lines = text.split("\n")
        table, symbols = notations.from_drawing(lines, options.pattern_shape)
        table = table or _delimited(lines, options)
    source = read_table(table, f"{_SEPARATORS.get(table.separator)}-separated text", options)
    is_joined = source.form in (notations.DRAWING, notations.DIGIT_STRINGS)
    in_grids = source.values.ndim == 3 or bool(symbols)
    style = TextStyle("" if is_joined else table.separator or " ", symbols, in_grids)
    return replace(source, hints=(*hints, *source.hints), text=style)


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
    if separator == " ":
        if _commas_end_labels(sample, options):
            lines = [line.replace(",", " ") for line in lines]
        lines = [line.strip() for line in lines]
    if any('"' in line for line in lines):
        return _unquoted(lines, separator)
    if separator == " " and any("  " in line or "\t" in line for line in lines):
        lines = [" ".join(line.split()) for line in lines]
    return Table(lines, range(1, len(lines) + 1), separator, separator)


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
    tab_counts, lengths = {row.count("\t") for row in rows}, {len(row.split()) for row in rows}
    return " " if best == "\t" and len(tab_counts) > 1 and len(lengths) == 1 else best


def _commas_end_labels(sample: list[str], options: Options) -> bool:
    """Whether spaced values share their lines with labels, as in `7,255 0 255`."""
    rows = [line for line in sample if re.search(r"\d +-?\d", line)]
    if options.decimal == "comma" or not rows:
        return False
    if not all("," in row and row.count(",") < min(row.count(" "), 3) for row in rows):
        return False
    if re.search(r"\d,\d", rows[0]) and not (options.decimal or options.label_column):
        raise ReadError(
            "the comma in each line could end a label or start decimals",
            'give label_column="first" or "last", or decimal="comma"',
        )
    return True


def _unquoted(lines: list[str], separator: str) -> Table:
    """The table of `lines` with quoted cells, which may hold separators and line breaks."""

    def cleaned(line: str) -> str:
        # A quote that nothing closes is a word of its own between spaces, as in word vectors.
        if COMMENT.match(line) or (separator == " " and line.count('"') % 2):
            line = line.replace('"', "'")
        if separator != " ":
            return f"{line} "
        # A comment stays one cell, as # alone in a cell would be a heading.
        return f'"{line}"' if re.match(r"# +[^-\d]", line) else " ".join(line.split())

    reader = csv.reader([*map(cleaned, lines), "end"], delimiter=separator, skipinitialspace=True)
    rows, numbers = [], [1]
    try:
        for cells in reader:
            rows.append("\t".join([cell.replace("\t", " ") for cell in cells]))
            numbers.append(reader.line_num + 1)
    except csv.Error as error:
        raise ReadError(f"line {numbers[-1]} is not delimited text ({error})") from None
    if rows.pop() != "end":
        raise ReadError(f"line {numbers[-2]} opens a quotation that never ends")
    return Table(rows, numbers[:-2], "\t", separator)
