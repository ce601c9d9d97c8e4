"""What else a file might mean. A hint names an option, and never changes or refuses anything."""

import math

import numpy as np

from hamtorch.io.columns import TOTAL
from hamtorch.io.options import Options
from hamtorch.io.source import PatternFile


def hints_for(source: PatternFile, options: Options) -> list[str]:
    """The hints for a table or an array that was read as one pattern a row."""
    shape, hints = tuple(source.values.shape), []
    is_table = len(shape) == 2 and min(shape) > 1
    if is_table and source.text and not (source.headings or options.rows) and shape[1] > 3:
        first, second = source.values[:2].diff().gt(0).all(1)
        if first and not second:
            hints.append(
                "the first row rises, so it may be a header; rows= chooses the lines to read"
            )
    if options.pattern_shape is not None:
        return hints
    if len(shape) == 3 and shape[0] == shape[1] != shape[2]:
        hints.append(f"the patterns may lie along the last axis; if so, give shape={shape[:2]}")
    if not is_table:
        return hints
    count, width = shape
    if not (source.names or source.headings) and min(shape) > 2 and max(shape) <= 2 * min(shape):
        hints.append(f"it may be one picture; if so, give shape={shape}")
    if count > 2 * width and (_is_square(count) or len(source.names or ()) == width):
        hints.append(f"each column may be a pattern; if so, give shape={count}")
    if options.rows is None and (total := next(filter(TOTAL.fullmatch, source.names or ()), None)):
        hints.append(f"the row {total!r} is read as a pattern; rows= chooses the lines to read")
    if options.label_column is None and width > 2:
        sample = source.values.numpy()[:: count // 64 + 1].astype(np.float64)
        inner = sample[:, 1 : -1 : width // 128 + 1]
        columns = {"first": sample[:, 0], "last": sample[:, -1]}
        ends = [end for end, column in columns.items() if _is_unlike(column, inner)]
        # One column more than a square picture shows labels, even if they look like its values.
        if not ends and source.text and _is_square(width - 1) and not source.names:
            ends = [end for end, column in columns.items() if not (column % 1).any()]
        if ends:
            choices = " or ".join(f'label_column="{end}"' for end in ends)
            hints.append(f"the {' or '.join(ends)} column may be labels; if so, give {choices}")
    return hints


def _is_square(size: int) -> bool:
    return size >= 16 and math.isqrt(size) ** 2 == size


def _is_unlike(column: np.ndarray, inner: np.ndarray) -> bool:
    """Whether `column` has integers, and of another kind or range than the `inner` values."""
    if (column % 1).any():
        return False
    levels = np.unique(inner)
    if 4 * len(levels) <= inner.size and np.isin(column, levels).mean() < 0.8:
        return True
    counts = len(column) > 2 and (np.diff(column) == 1).all()
    is_narrow = 8 * np.ptp(column) < np.ptp(levels)
    return bool(np.ptp(column) > 0 and (counts or is_narrow or (inner % 1).any()))
