"""Gives the values of a file the shape (count, *shape), where that can be done in one way only."""

import math
from dataclasses import replace

from hamtorch.io.arrays import MATLAB
from hamtorch.io.options import Options, ReadError
from hamtorch.io.source import PatternFile


def in_shape(source: PatternFile, options: Options) -> PatternFile:
    """`source` with one pattern along its first axis."""
    file_shape, shape = tuple(source.values.shape), options.pattern_shape
    total = math.prod(file_shape)
    if total == 0 or not file_shape:
        raise ReadError(f"it is empty of patterns: its shape is {file_shape}")
    if shape is None:
        # A list has a number for each of several patterns, whichever way it runs.
        if options.count is not None and len(_sides(file_shape)) <= 1:
            return _shaped(source, (total,) if options.count == 1 and total > 1 else ())
        if len(file_shape) == 1:
            raise ReadError(
                f"it is one list of {total:,} values, which could be one pattern or several",
                f"give the shape= of a pattern, such as shape={total} for one",
            )
        return _shaped(source, file_shape[1:])
    if _agree(file_shape[1:], shape) or _agree(file_shape, shape):
        return _shaped(source, shape)
    asked, size = options.shape is not None, math.prod(shape)
    if len(_sides(file_shape)) == 1 and asked and total % size == 0:
        return _shaped(source, shape, f"cut into patterns of {size} values")
    # MATLAB's users often keep one pattern a column, or one picture a page.
    matlab = source.form.startswith(MATLAB)
    by_columns = _agree(file_shape[:-1], shape) and (asked or matlab)
    stacked = len(file_shape) == len(shape) == 2 and file_shape[1] == shape[1] and total % size == 0
    if stacked and not (by_columns and matlab):
        return _shaped(source, shape, f"cut into grids of {shape[0]} rows")
    if by_columns:
        values, names = source.values.movedim(-1, 0).contiguous(), source.headings or source.names
        turned = replace(source, values=values, names=names, headings=None, order=None)
        return _shaped(turned, shape, "read along the last axis, one pattern a column")
    wanted = f"shape={shape} was given" if asked else f"the memory takes patterns of shape {shape}"
    raise ReadError(
        f"{wanted}, but it holds {file_shape[0]:,} of shape {file_shape[1:] or (1,)}",
        'if one column holds labels, give label_column="first" or label_column="last"'
        if file_shape[1:] == (size + 1,)
        else "",
    )


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _agree(file_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether these are one shape, but for sides of 1, or one is the other made flat."""
    sides = _sides(file_shape), _sides(shape)
    flat = min(map(len, sides)) <= 1
    return math.prod(file_shape) == math.prod(shape) and (flat or sides[0] == sides[1])


def _shaped(source: PatternFile, shape: tuple[int, ...], change: str = "") -> PatternFile:
    values, file_shape = source.values.reshape(-1, *shape), tuple(source.values.shape)
    count = len(values)
    layout = file_shape[1:] if count == file_shape[0] else file_shape if count == 1 else shape
    if source.names is not None and len(source.names) != count:
        source = source.unnamed()
    return replace(
        source,
        values=values,
        layout=source.layout or layout,
        changes=(*source.changes, *filter(None, [change])),
        headings=source.headings if len(source.headings or ()) == math.prod(shape) else None,
        origins=source.origins if len(source.origins or ()) == count else None,
    )
