"""Reads the patterns in a table, by the rules in docs/files.md."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from hamtorch.io.cells import Table, counts_from
from hamtorch.io.columns import find_columns, series_numbers
from hamtorch.io.notations import DRAWING, with_digits_split
from hamtorch.io.numbering import has_numbered_header, has_row_numbers
from hamtorch.io.options import Options, ReadError
from hamtorch.io.rows import Rows, find_rows
from hamtorch.io.source import PatternFile
from hamtorch.patterns.frames import column_order, plain_heading
from hamtorch.patterns.precision import survives


def read_table(table: Table, form: str, options: Options) -> PatternFile:
    """The values of `table`: one list, rows or grids. Its `form` is for the summary."""
    table = with_digits_split(table, options)
    rows = find_rows(table, options)
    body, lengths = rows.body, rows.body.lengths()
    kept, headings, names, left_out = find_columns(body, rows.header, int(lengths.max()), options)
    # Notes may follow the values, so only a row that ends early is ragged.
    if (is_short := lengths <= kept[-1]).any():
        other = int(np.argmax(is_short != is_short[0]))
        raise ReadError(
            f"the rows are ragged: line {body.line_numbers[other]} has {lengths[other]} values, "
            f"but line {body.line_numbers[0]} has {lengths[0]}",
            "mend it, or choose the lines to read with rows=",
        )
    values, is_headed = body.numbers(kept, options), bool(headings)
    height = _grid_height(rows, len(kept), options, is_labelled=bool(names) and all(names))
    if height > 1:
        values, headings = values.reshape(-1, height, len(kept)), []
        names = names and [
            max(names[start : start + height], key=len) for start in rows.block_starts
        ]
    elif not is_headed and has_numbered_header(body, kept, values, options):
        values, names, is_headed = values[1:], names[1:], True
        left_out.insert(0, f"header on line {body.line_numbers[0]} (0 to {len(kept) - 1})")
    elif has_row_numbers(body, kept, values, options, is_headed):
        values, headings = values[:, 1:], headings[1:]
        left_out.append(f"row numbers in column {kept[0] + 1}")
    # Only a heading or a name shows that one line is one pattern.
    if values.shape[1:] == (1,) or (len(values) == 1 and not (is_headed or names)):
        values = values.ravel()
    notes = (*rows.left_out, *left_out)
    source = PatternFile(_narrowed(values), table.notation or form, tuple(names), notes)
    if 2 * names.count("") >= len(names):
        source = replace(source.unnamed(), names=tuple(rows.titles) or None)
    # pandas heads unnamed columns with their numbers.
    return source if counts_from(0, headings) else _in_order(source, headings, options)


def _narrowed(values: np.ndarray) -> torch.Tensor:
    """`values` in the first of float32, float64 and their own dtype that holds them all."""
    exact = torch.from_numpy(np.ascontiguousarray(values))
    if values.dtype.kind == "f":
        narrow = values.astype(np.float32, order="C")
        return torch.from_numpy(narrow) if ((narrow == values) | np.isnan(narrow)).all() else exact
    if max(int(values.max()), -int(values.min())) <= 2**24:
        return exact.float()
    return exact.double() if survives(exact, torch.float64) else exact


def _grid_height(rows: Rows, width: int, options: Options, is_labelled: bool) -> int:
    """The lines that each pattern takes: those of a block, if the blocks are grids, or else 1."""
    heights = np.diff([*rows.block_starts, len(rows.body.lines)])
    height, count = Counter(heights.tolist()).most_common(1)[0]
    if len(heights) == 1 or heights.max() == 1 or width == options.pattern_size:
        return 1
    are_grids = width in options.widths or bool(rows.titles) or rows.body.notation == DRAWING
    if (is_labelled and not options.widths) or (rows.header and not are_grids):
        return 1
    # Wide blocks may well be rows of patterns with blank lines among them.
    is_narrow = width <= height * (1.5 if len(heights) == 2 else 3)
    if count == len(heights):
        if are_grids or is_narrow:
            return height
        raise ReadError(
            f"blank lines divide it into {count} blocks of {height}",
            f"give shape=({height}, {width}) if each block is a pattern, "
            f"or shape={width} if each line is",
        )
    if are_grids or (is_narrow and height > 2):
        odd = int(np.argmax(heights != height))
        line = rows.body.line_numbers[rows.block_starts[odd]]
        raise ReadError(
            f"the block at line {line} has {heights[odd]} lines, but another has {height}",
            f"mend it, or give shape={width} if each line is a pattern",
        )
    return 1


def _in_order(source: PatternFile, headings: list[str], options: Options) -> PatternFile:
    """The columns in the order of the expected headings, or of a series such as pixel0, pixel1."""
    if options.by_position:
        return source
    order = column_order(headings, options.headings) if options.headings else None
    if options.headings and order is None:
        present = {*map(plain_heading, headings)}
        missing = [name for name in options.headings if plain_heading(name) not in present]
        if 0 < len(missing) < len(options.headings):
            raise ReadError(
                f"it has no heading {missing[0]!r}, though it has others that are expected",
                "rename that column, or give by_position=True to take the columns as they stand",
            )
        source = replace(
            source, hints=("its headings are not those expected, so they are ignored",)
        )
    if len({*headings}) < len(headings):
        return source
    # Bare numbers, such as wavelengths, may run either way.
    if order is None and not headings[0].isdecimal() and (numbers := series_numbers(headings)):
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
