"""Gives the values of a file the shape (count, *shape), where that can be done in one way only."""

import math
from dataclasses import replace

from hamtorch.io.arrays import MATLAB
from hamtorch.io.options import DoubtError, Options
from hamtorch.io.source import PatternFile


def in_shape(found: PatternFile, options: Options) -> PatternFile:
    """`found` with one pattern along its first axis."""
    given, shape = tuple(found.values.shape), options.pattern_shape
    if found.values.numel() == 0 or not given:
        raise ValueError(f"it is empty of patterns: its shape is {given}")
    matlab = found.form.startswith(MATLAB)
    # A table of one row is a list of values, but an array of one row was saved as one pattern.
    listed = len(given) == 1 or (len(given) == 2 and given[1] == 1)
    listed |= len(given) == 2 and given[0] == 1 and found.text is not None
    if shape is None:
        _doubt_without_shape(
            given, listed, matlab and len(found.values) != options.count, found.names
        )
        return _shaped(found, given[1:])
    if _agree(given[1:], shape) or _agree(given, shape):
        return _shaped(found, shape)
    asked, total = options.shape is not None, math.prod(given)
    if len(_sides(given)) == 1 and asked and total % math.prod(shape) == 0:
        return _shaped(found, shape, f"cut into patterns of {math.prod(shape)} values")
    by_columns = _agree(given[:-1], shape) and (asked or matlab)
    stacked = len(given) == len(shape) == 2 and given[1] == shape[1] and given[0] % shape[0] == 0
    if stacked and not (by_columns and matlab):
        return _shaped(found, shape, f"cut into grids of {shape[0]} rows")
    if by_columns:
        turned = replace(found, values=found.values.movedim(-1, 0).contiguous(), headings=None)
        turned = replace(turned, names=found.column_names) if not matlab else turned
        return _shaped(turned, shape, "read along the last axis, one pattern a column")
    wanted = f"shape={shape} was given" if asked else f"the memory takes patterns of shape {shape}"
    raise ValueError(f"{wanted}, but it holds {given[0]:,} of shape {given[1:] or (1,)}")


class ListDoubtError(DoubtError):
    """A plain list of values, which could be one pattern, several, or a label for each."""


def _doubt_without_shape(
    given: tuple[int, ...], listed: bool, matlab: bool, names: tuple[str, ...] | None
) -> None:
    if listed:
        total = math.prod(given)
        raise ListDoubtError(
            f"it is one list of {total:,} values, which could be one pattern or several",
            f"give the shape= of a pattern, such as shape={total} for one",
        )
    # MATLAB's users often keep one pattern a column, or one picture a page.
    columns = len(given) == 2 and given[0] > given[1] and math.isqrt(given[1]) ** 2 != given[1]
    pages = len(given) == 3 and given[0] == given[1] != given[2]
    # A label for each shows which axis counts them.
    if names and given[0] != given[-1]:
        columns, pages = len(names) == given[-1], False
    if matlab and (columns or pages):
        raise DoubtError(
            f"its shape is {given}, so the patterns could lie along the first axis or the last",
            f"give shape={given[1:]} or shape={given[:-1]}",
        )


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _agree(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether these are one shape, but for sides of 1, or one is the other made flat."""
    sides = _sides(given), _sides(shape)
    flat = min(map(len, sides)) <= 1
    return math.prod(given) == math.prod(shape) and (flat or sides[0] == sides[1])


def _shaped(found: PatternFile, shape: tuple[int, ...], change: str = "") -> PatternFile:
    values = found.values.reshape(-1, *shape)
    given = tuple(found.values.shape)
    layout = given[1:] if len(values) == given[0] else given if len(values) == 1 else shape
    names, left_out, origins = found.names, found.left_out, found.origins
    if names is not None and len(names) != len(values):
        names, left_out = None, tuple(note.removesuffix(", kept as names") for note in left_out)
    return replace(
        found,
        values=values,
        layout=found.layout or layout,
        names=names,
        left_out=left_out,
        changes=(*found.changes, *filter(None, [change])),
        origins=origins if origins is None or len(origins) == len(values) else None,
    )
