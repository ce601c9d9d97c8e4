"""What else a file might mean. A hint names an option, and never changes or refuses anything."""

import math
from collections.abc import Iterator

import numpy as np

from hamtorch.io.options import Options
from hamtorch.io.rows import STATISTIC
from hamtorch.io.source import PatternFile


def hints_for(source: PatternFile, options: Options) -> Iterator[str]:
    """The hints for a table or an array that was read as one pattern a row."""
    shape = tuple(source.values.shape)
    if len(shape) == 3 and shape[0] == shape[1] != shape[2] and not (source.text or options.widths):
        yield f"the patterns may lie along the last axis; if so, give shape={shape[:2]}"
    if len(shape) != 2 or min(shape) < 2:
        return
    count, width = shape
    sample = source.values.numpy()[:: count // 64 + 1].astype(np.float64)
    if options.rows is None and source.text:
        if not source.headings and _is_axis(sample[0]) and not all(map(_is_axis, sample[1:4])):
            yield "the first row may be a header; if so, choose the other lines with rows="
        if total := next(filter(STATISTIC.fullmatch, source.names or ()), None):
            yield f"the row {total!r} may be a total; if so, choose the other lines with rows="
    if options.widths:
        return
    if count > 2 * width and (_is_square(count) or len(source.names or ()) == width):
        yield f"each column may be a pattern; if so, give shape={count}"
    if source.names or width < 3:
        return
    if not source.headings and count > 2 and max(shape) <= 2 * min(shape):
        yield f"it may be one picture; if so, give shape={shape}"
    columns = {"first": sample[:, 0], "last": sample[:, -1]}
    ends = [end for end, column in columns.items() if not (column % 1).any()]
    unlike = [end for end in ends if _is_unlike(columns[end], sample[:, 1 : -1 : width // 128 + 1])]
    # One column more than a square picture shows labels, even if they look like its values.
    ends = unlike or (ends if source.text and _is_square(width - 1) else [])
    if ends and options.label_column is None:
        choices = " or ".join(f'label_column="{end}"' for end in ends)
        yield f"the {' or '.join(ends)} column may be labels; if so, give {choices}"


def _is_square(size: int) -> bool:
    return size >= 16 and math.isqrt(size) ** 2 == size


def _is_axis(row: np.ndarray) -> bool:
    """Whether `row` rises or falls as years and wavelengths do: evenly, or for long."""
    steps = np.diff(row)
    is_monotonic = (steps > 0).all() or (steps < 0).all()
    return bool(is_monotonic and (len(row) > 5 or (len(row) > 2 and np.ptp(steps) == 0)))


def _is_unlike(integers: np.ndarray, others: np.ndarray) -> bool:
    """Whether a column of `integers` is of another kind or range than the `others`."""
    levels = np.unique(others)
    if 4 * len(levels) <= others.size and np.isin(integers, levels).mean() < 0.8:
        return True
    is_narrow = 8 * np.ptp(integers) < np.ptp(levels)
    return bool(np.ptp(integers) > 0 and (is_narrow or _is_axis(integers) or (others % 1).any()))
