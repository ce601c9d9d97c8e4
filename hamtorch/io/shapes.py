"""Gives the values of a file the shape (count, *shape), where that can be done in one way only."""

import math
from dataclasses import replace

from hamtorch.io.arrays import MATLAB
from hamtorch.io.options import AmbiguityError, Options
from hamtorch.io.source import PatternFile


def in_shape(source: PatternFile, options: Options) -> PatternFile:
    """`source` with one pattern along its first axis."""
    file_shape, shape = tuple(source.values.shape), options.pattern_shape
    if source.values.numel() == 0 or not file_shape:
        raise ValueError(f"it is empty of patterns: its shape is {file_shape}")
    matlab = source.form.startswith(MATLAB)
    # A table of one row is a list of values, but an array of one row was saved as one pattern.
    listed = len(file_shape) == 1 or (len(file_shape) == 2 and file_shape[1] == 1)
    listed |= len(file_shape) == 2 and file_shape[0] == 1 and source.text is not None
    if shape is None:
        _refuse_ambiguous_shape(
            file_shape, listed, matlab and len(source.values) != options.count, source.names
        )
        return _shaped(source, file_shape[1:])
    if _agree(file_shape[1:], shape) or _agree(file_shape, shape):
        return _shaped(source, shape)
    asked, total = options.shape is not None, math.prod(file_shape)
    if len(_sides(file_shape)) == 1 and asked and total % math.prod(shape) == 0:
        return _shaped(source, shape, f"cut into patterns of {math.prod(shape)} values")
    by_columns = _agree(file_shape[:-1], shape) and (asked or matlab)
    stacked = (
        len(file_shape) == len(shape) == 2
        and file_shape[1] == shape[1]
        and file_shape[0] % shape[0] == 0
    )
    if stacked and not (by_columns and matlab):
        return _shaped(source, shape, f"cut into grids of {shape[0]} rows")
    if by_columns:
        turned = replace(source, values=source.values.movedim(-1, 0).contiguous(), headings=None)
        turned = replace(turned, names=source.column_names) if not matlab else turned
        return _shaped(turned, shape, "read along the last axis, one pattern a column")
    wanted = f"shape={shape} was given" if asked else f"the memory takes patterns of shape {shape}"
    raise ValueError(f"{wanted}, but it holds {file_shape[0]:,} of shape {file_shape[1:] or (1,)}")


class FlatListError(AmbiguityError):
    """A plain list of values, which could be one pattern, several, or a label for each."""


def _refuse_ambiguous_shape(
    file_shape: tuple[int, ...], listed: bool, matlab: bool, names: tuple[str, ...] | None
) -> None:
    if listed:
        total = math.prod(file_shape)
        raise FlatListError(
            f"it is one list of {total:,} values, which could be one pattern or several",
            f"give the shape= of a pattern, such as shape={total} for one",
        )
    # MATLAB's users often keep one pattern a column, or one picture a page.
    columns = (
        len(file_shape) == 2
        and file_shape[0] > file_shape[1]
        and math.isqrt(file_shape[1]) ** 2 != file_shape[1]
    )
    pages = len(file_shape) == 3 and file_shape[0] == file_shape[1] != file_shape[2]
    # A label for each shows which axis counts them.
    if names and file_shape[0] != file_shape[-1]:
        columns, pages = len(names) == file_shape[-1], False
    if matlab and (columns or pages):
        raise AmbiguityError(
            f"its shape is {file_shape}, so the patterns could lie along the first axis "
            "or the last",
            f"give shape={file_shape[1:]} or shape={file_shape[:-1]}",
        )


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _agree(file_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether these are one shape, but for sides of 1, or one is the other made flat."""
    sides = _sides(file_shape), _sides(shape)
    flat = min(map(len, sides)) <= 1
    return math.prod(file_shape) == math.prod(shape) and (flat or sides[0] == sides[1])


def _shaped(source: PatternFile, shape: tuple[int, ...], change: str = "") -> PatternFile:
    values = source.values.reshape(-1, *shape)
    file_shape = tuple(source.values.shape)
    if len(values) == file_shape[0]:
        layout = file_shape[1:]
    elif len(values) == 1:
        layout = file_shape
    else:
        layout = shape
    names, left_out, origins = source.names, source.left_out, source.origins
    if names is not None and len(names) != len(values):
        names, left_out = None, tuple(note.removesuffix(", kept as names") for note in left_out)
    return replace(
        source,
        values=values,
        layout=source.layout or layout,
        names=names,
        left_out=left_out,
        changes=(*source.changes, *filter(None, [change])),
        origins=origins if origins is None or len(origins) == len(values) else None,
    )
