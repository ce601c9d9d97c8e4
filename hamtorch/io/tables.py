"""Reads the patterns in a table, by the rules in docs/files.md."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from hamtorch.io.cells import Table, counts_from
from hamtorch.io.columns import find_columns, series_numbers
from hamtorch.io.numbering import has_row_numbers, is_numbered_header
from hamtorch.io.options import Options, ReadError
from hamtorch.io.rows import Rows, find_rows
from hamtorch.io.source import PatternFile
from hamtorch.patterns.frames import column_order
from hamtorch.patterns.precision import survives

DIGIT_STRINGS = "digit strings"


def read_table(table: Table, options: Options, drawn: bool = False) -> PatternFile:
    """The values of `table`: a list, rows or grids. A `drawn` table has nothing but bits."""
    rows = find_rows(table, options)
    body, lengths = rows.body, rows.body.lengths()
    kept, headings, names, left_out = find_columns(body, rows.header, int(lengths.max()), options)
    # Notes may follow the values, so only a row that ends early is ragged.
    _refuse_ragged(body, lengths, lengths > kept[-1])
    digits = _digit_strings(rows, kept, options)
    values = body.numbers(kept, options) if digits is None else digits
    height = _grid_height(rows, values.shape[1], options, drawn, labelled=all(names or [""]))
    if height > 1:
        values = values.reshape(-1, height, values.shape[1])
        names = names and [max(names[top : top + height], key=len) for top in rows.tops]
    elif digits is None:
        is_named = bool(headings or names)
        if not headings and is_numbered_header(body, kept, values, options):
            values, names, is_named = values[1:], names[1:], True
            left_out.insert(0, f"header on line {body.line_numbers[0]} (0 to {len(kept) - 1})")
        elif has_row_numbers(body, kept, values, options, is_headed=bool(headings)):
            values, headings = values[:, 1:], headings[1:]
            left_out.append(f"row numbers in column {kept[0] + 1}")
        # Only a heading or a name shows that one line is one pattern.
        if values.shape[1] == 1 or (len(values) == 1 and not is_named):
            values = values.ravel()
    form = "a table" if digits is None else DIGIT_STRINGS
    source = PatternFile(_narrowed(values), form, tuple(names), (*rows.left_out, *left_out))
    if 2 * names.count("") >= len(names):
        source = replace(source.unnamed(), names=tuple(rows.titles) or None)
    # pandas heads unnamed columns with their numbers.
    if (
        digits is None
        and height == 1
        and len({*headings}) == len(headings)
        and not counts_from(0, headings)
    ):
        return _in_order(source, headings, options.headings)
    return source


def _refuse_ragged(body: Table, lengths: np.ndarray, is_whole: np.ndarray) -> None:
    if not is_whole.all():
        other = int(np.argmax(is_whole != is_whole[0]))
        raise ReadError(
            f"the rows are ragged: line {body.line_numbers[other]} has {lengths[other]} values, "
            f"but line {body.line_numbers[0]} has {lengths[0]}",
            "mend it, or choose the lines to read with rows=",
        )


def _narrowed(values: np.ndarray) -> torch.Tensor:
    """`values` in the first of float32, float64 and their own dtype that holds them all."""
    exact = torch.from_numpy(np.ascontiguousarray(values))
    if values.dtype.kind == "f":
        narrow = values.astype(np.float32, order="C")
        return torch.from_numpy(narrow) if ((narrow == values) | np.isnan(narrow)).all() else exact
    if max(int(values.max()), -int(values.min())) <= 2**24:
        return exact.float()
    return exact.double() if survives(exact, torch.float64) else exact


def _digit_strings(rows: Rows, kept: list[int], options: Options) -> np.ndarray | None:
    """The digits of cells such as 0110, if their form shows that those are not numbers."""
    first = rows.body.cells(0)
    column = max(kept[:2], key=lambda at: len(first[at]))
    cell = first[column]
    if options.widths[-1:] == (1,) or len(cell) < 2 or (len(kept) > 1 and cell.strip("01")):
        return None
    strings = rows.body.columns([column])[column]
    digits, lengths = "".join(strings), np.array(list(map(len, strings)))
    if not (digits.isascii() and digits.isdecimal()):
        return None
    are_bits, are_alike = not digits.strip("01"), 2 * (lengths == len(cell)).sum() > len(lengths)
    is_padded = are_bits and any(text[0] == "0" for text in strings if len(text) > 2)
    is_too_long = are_alike and len(cell) > (7 if are_bits else 18)
    # A column that is as long as a pattern is one pattern of numbers.
    fits_shape = len(cell) in options.widths and (are_bits or len(strings) not in options.widths)
    in_grids = 1 < len(rows.tops) < len(strings) and options.count is None
    if not (
        is_padded or is_too_long or (len(kept) == 1 and are_alike and (fits_shape or in_grids))
    ):
        return None
    if len(kept) > 1:
        raise ReadError(
            f"column {column + 1} has strings of digits, beside other numbers",
            'give label_column="first" or "last" if those are labels',
        )
    _refuse_ragged(rows.body, lengths, lengths == len(cell))
    return (np.frombuffer(digits.encode(), np.uint8) - ord("0")).reshape(len(strings), -1)


def _grid_height(rows: Rows, width: int, options: Options, drawn: bool, labelled: bool) -> int:
    """The lines that each pattern takes: those of a block, if the blocks are grids, or else 1."""
    heights = np.diff([*rows.tops, len(rows.body.lines)])
    height, count = Counter(heights.tolist()).most_common(1)[0]
    if len(heights) == 1 or heights.max() == 1 or options.widths[-1:] == (width,):
        return 1
    is_told = options.widths[:1] == (width,) or bool(rows.titles)
    if (labelled and not options.widths) or (rows.header and not is_told):
        return 1
    # Wide blocks may well be rows of patterns with blank lines among them.
    is_wide = width > height * (1.5 if len(heights) == 2 else 3)
    if count == len(heights) and (is_told or not is_wide or (drawn and count > 2)):
        return height
    if count == len(heights):
        raise ReadError(
            f"blank lines divide it into {count} blocks of {height}",
            f"give shape=({height}, {width}) if each block is a pattern, "
            f"or shape={width} if each line is",
        )
    if is_told or drawn or (height > 2 and width <= 2 * height):
        odd = int(np.argmax(heights != height))
        raise ReadError(
            f"the block at line {rows.body.line_numbers[rows.tops[odd]]} has {heights[odd]} lines, "
            f"but another has {height}",
            f"mend it, or give shape={width} if each line is a pattern",
        )
    return 1


def _in_order(
    source: PatternFile, headings: list[str], wanted: tuple[str, ...] | None
) -> PatternFile:
    """The columns in the order of the `wanted` headings, or of a series such as pixel0, pixel1."""
    order = column_order(headings, wanted) if wanted else None
    if wanted and order is None:
        known = {heading.strip().lower() for heading in wanted}
        unknown = [heading for heading in headings if heading.lower() not in known]
        if 0 < len(unknown) < len(headings):
            raise ReadError(
                f"its heading {unknown[0]!r} is not among those expected, though others are",
                "rename it, or give by_position=True to take the columns as they stand",
            )
    if order is None and (numbers := series_numbers(headings)):
        order = sorted(range(len(numbers)), key=numbers.__getitem__)
    if order is None or order == sorted(order):
        return replace(source, headings=tuple(headings))
    return replace(
        source,
        values=source.values[:, order],
        headings=tuple(headings[column] for column in order),
        order=tuple(order),
        changes=("columns put in the order of their headings",),
    )
