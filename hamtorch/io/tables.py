"""Finds the patterns among a table's cells, by the rules in docs/files.md."""

import math
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from hamtorch.io import signs
from hamtorch.io.cells import EMPTY, FAULT, GAP, NUMBER, WORD, Cells
from hamtorch.io.columns import Columns, value_columns
from hamtorch.io.options import AmbiguityError, Options
from hamtorch.io.rows import SUMMARY_LABEL, RowLayout, pattern_rows
from hamtorch.io.source import PatternFile
from hamtorch.patterns.frames import column_order

_SHAPE_REMEDY = "give shape=({}, {}) if each block is a pattern, or shape={} if each line is"
_PATTERN_NAME = re.compile(r"(?i)(pat(tern)?|sample|image|img|memory|example)[\W_]?\d+")
_POSITION_NAME = re.compile(r"(?i)(pixel|px|bit|neuron|unit|feature|dim|pos(ition)?)[\W_]?\d+")


def patterns_in(cells: Cells, options: Options, drawn: bool = False) -> PatternFile:
    """The values in `cells`, as rows or as grids, with their names and what was left out."""
    if drawn:
        options = replace(options, label_column="none", rows=options.rows or (1, None))
    rows = pattern_rows(cells, options)
    columns = value_columns(cells, rows, options)
    numbers = _digit_strings(cells, rows, columns) if columns.digit_strings else None
    if numbers is None:
        numbers = _numbers(cells, rows, columns, options.gaps)
    names = None
    if columns.names is not None:
        names = tuple(_name(cells, row, columns.names) for row in rows.body)
        if options.rows is None:
            _refuse_totals(rows, names)
    order = None if columns.digit_strings else _order(columns.headings, options.headings)
    numbers = numbers if order is None else numbers[:, order]
    distinct = len(set(columns.headings)) == numbers.shape[1]
    headings = columns.headings if order is None else [columns.headings[index] for index in order]
    # pandas heads unnamed columns with their numbers.
    named = distinct and headings != [str(index) for index in range(len(headings))]
    height = _grid_height(cells, rows, numbers.shape[1], options, drawn, labelled=bool(names))
    if height > 1:
        numbers = numbers.reshape(-1, height, numbers.shape[1])
        names = names and tuple(max(names[top : top + height], key=len) for top in rows.tops)
    elif options.pattern_shape is None and len(numbers) != options.count:
        _refuse_ambiguous_layout(numbers, names, columns.headings)
    titles = [title for title in rows.titles if title is not None]
    if names is None and len(titles) == len(numbers) > 1:
        names, unused = tuple(map(rows.text, titles)), []
    else:
        unused = [rows.note("heading", title) for title in titles]
    return PatternFile(
        torch.from_numpy(np.ascontiguousarray(numbers)),
        "digit strings" if columns.digit_strings else "a table",
        names,
        (*unused[:1], *rows.left_out, *unused[1:], *columns.left_out),
        () if order is None else ("columns put in the order of their headings",),
        headings=tuple(headings) if named else None,
        column_names=tuple(columns.headings) if distinct else None,
    )


def _name(cells: Cells, row: int, column: int) -> str:
    """A label as it was written, but with 7.0 as 7."""
    text = cells.text(row, column)
    integer_match = "." in text and re.fullmatch(r"-?\d+\.0+(e\+\d\d)?", text)
    return f"{float(text):.0f}" if integer_match else text


def _refuse_totals(rows: RowLayout, names: tuple[str, ...]) -> None:
    for row, name in zip(rows.body, names, strict=True):
        if SUMMARY_LABEL.fullmatch(name):
            raise AmbiguityError(
                f"line {rows.cells.lines[row]} is called {name!r}, so it may not be a pattern",
                "choose the lines to read with rows=",
            )


def _refuse_ambiguous_layout(
    numbers: np.ndarray, names: tuple[str, ...] | None, headings: list[str]
) -> None:
    """Ask where the rows may be something else than whole patterns."""
    count, width = numbers.shape
    if count > width > 1 and (
        (headings and all(map(_PATTERN_NAME.fullmatch, headings[:8])))
        or (names and all(map(_POSITION_NAME.fullmatch, names[:8])))
    ):
        raise signs.orientation_error(count, width, "are named as if each column were a pattern")
    if width in (3, 4) and count > 11 and _lists_coordinates(numbers[:, :-1]):
        raise AmbiguityError(
            "its first columns list every place in a grid, so each row may be just one value",
            f"save one pattern a row, or give shape={width} if each row is one",
        )
    sample = numbers[:200]
    # Short lines that often repeat are seldom whole patterns.
    if 1 < width <= min(32, count // 2) and len(np.unique(sample, axis=0)) <= 0.9 * len(sample):
        raise AmbiguityError(
            f"its {count:,} lines of {width} often repeat, so they may be parts of patterns",
            f"give shape={width} if each line is a pattern, shape={count} if each column is, "
            f"or such as shape=({width}, {width}) if they are grids",
        )
    plain = not headings or headings[0].isdecimal()
    if not (names or (headings and _POSITION_NAME.fullmatch(headings[0]))):
        signs.refuse_transposed(numbers, by_shape=not _series(headings) or plain, named=not plain)
    elif names and _series(list(names[:8])):
        signs.refuse_transposed(numbers, by_shape=True, named=True)


def _lists_coordinates(coordinates: np.ndarray) -> bool:
    sides = [len(np.unique(column)) for column in coordinates.T]
    is_full_grid = (
        min(sides) > 1
        and math.prod(sides) == len(coordinates)
        and (coordinates == coordinates.round()).all()
    )
    return bool(is_full_grid and len(np.unique(coordinates, axis=0)) == len(coordinates))


def _series(headings: list[str]) -> list[int] | None:
    """The numbers in headings such as pixel0, pixel1; None if they are no such series."""
    parts = [re.split(r"(\d{1,9})", heading.lower()) for heading in headings]
    if {len(part) for part in parts} != {3} or len({(part[0], part[2]) for part in parts}) > 1:
        return None
    return [int(part[1]) for part in parts]


def _order(headings: list[str], expected: tuple[str, ...] | None) -> list[int] | None:
    """The columns in the order of the `expected` headings, or of a series; None if they are so."""
    order = column_order(headings, expected) if expected else None
    if order is None and (numbers := _series(headings)) and len(set(numbers)) == len(numbers):
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
    return None if order is None or order == sorted(order) else order


def _numbers(cells: Cells, rows: RowLayout, columns: Columns, gaps: bool) -> np.ndarray:
    """The cells of those rows and columns, which must all be numbers."""
    kept, lengths = columns.kept, cells.lengths[rows.body]
    if (lengths <= kept[-1]).any() and (lengths != lengths[0]).any():
        other = int(np.argmax((lengths > kept[-1]) != (lengths[0] > kept[-1])))
        raise _ragged(cells, rows, lengths, other)
    even = kept[-1] - kept[0] + 1 == len(kept)
    selection = (rows.body_index, slice(kept[0], kept[-1] + 1) if even else slice(None))
    kinds, numbers = cells.kinds[selection], cells.numbers[selection]
    if not even:
        kinds, numbers = kinds[:, kept], numbers[:, kept]
    if kinds.min() >= NUMBER and kinds.max() < GAP:
        return numbers
    wrong = (kinds == WORD) | (kinds == FAULT) if gaps else ~np.isfinite(numbers)
    if wrong.any():
        index, kept_index = divmod(int(wrong.argmax()), len(kept))
        row, column, kind = rows.body[index], kept[kept_index], kinds[index, kept_index]
        where = f"line {cells.lines[row]}, column {column + 1}"
        cell_text = cells.text(row, column)[:20]
        if kind in (EMPTY, GAP):
            what = (
                f"{cell_text!r} is NaN, not a number"
                if cell_text
                else "an empty cell is not a number"
            )
            raise AmbiguityError(
                f"{where}: {what}", "probes may have unknown values, with gaps=True"
            )
        edge = kind == WORD and kept_index in (0, len(kept) - 1)
        remedy = f"if that column holds labels, give label_column={column + 1}" if edge else ""
        raise AmbiguityError(f"{where}: {cell_text!r} is not a number", remedy)
    return numbers


def _digit_strings(cells: Cells, rows: RowLayout, columns: Columns) -> np.ndarray:
    strings = ["".join(cells.text(row, column) for column in columns.kept) for row in rows.body]
    lengths = np.array([len(string) for string in strings])
    if (lengths != lengths[0]).any():
        raise _ragged(cells, rows, lengths, int(np.argmax(lengths != lengths[0])))
    for row, string in zip(rows.body, strings, strict=True):
        if not re.fullmatch("[0-9]+", string):
            raise ValueError(f"line {cells.lines[row]}: {string[:20]!r} is not a string of digits")
    digits = np.frombuffer("".join(strings).encode(), np.uint8) - ord("0")
    return digits.reshape(len(strings), -1).astype(np.float32)


def _ragged(cells: Cells, rows: RowLayout, lengths: np.ndarray, other: int) -> AmbiguityError:
    lines = [cells.lines[rows.body[index]] for index in (0, other, -1)]
    return AmbiguityError(
        f"the rows are ragged: line {lines[1]} has {lengths[other]} values, "
        f"but line {lines[0]} has {lengths[0]}",
        "mend it, or choose the lines to read with rows=",
    )


def _grid_height(
    cells: Cells, rows: RowLayout, width: int, options: Options, drawn: bool, labelled: bool
) -> int:
    """The lines that each pattern takes: those of a block, if the blocks are grids, or else 1."""
    heights = np.diff([*rows.tops, len(rows.body)])
    height, blocks = Counter(heights.tolist()).most_common(1)[0]
    size, remedy = options.pattern_size, _SHAPE_REMEDY.format(height, width, width)
    if width == size or (height == 1 and not drawn):
        return 1
    if len(heights) == 1:
        if drawn and size is None and height > 1:
            raise AmbiguityError(f"its {height} lines could be one picture, or {height}", remedy)
        return 1
    if size is None and not drawn and (labelled or rows.header is not None):
        return 1
    if blocks == len(heights):
        # Two wide blocks may well be a list of patterns with a blank line in it.
        if size is None and not drawn and width > height * (1.5 if blocks == 2 else 3):
            raise AmbiguityError(f"blank lines divide it into {blocks} blocks of {height}", remedy)
        return height
    if size is not None or drawn or (height > 2 and width <= 2 * heights.max()):
        odd = int(np.argmax(heights != height))
        raise AmbiguityError(
            f"the block at line {cells.lines[rows.body[rows.tops[odd]]]} has {heights[odd]} lines, "
            f"but another has {height}",
            f"mend it, or give shape={width} if each line is a pattern",
        )
    return 1
