"""Data frames as arrays, and columns matched by their headings.

Frames are known by their attributes, so that neither pandas nor polars is imported.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

# The entries of `Memory.settings` that name the columns of its patterns and targets, in order.
HEADINGS = "headings"
TARGET_HEADINGS = "target_headings"
# float64 holds every integer below this.
_FLOAT64_INTEGERS = 2**53
# A message names this many columns at most.
_MAX_NAMED = 8


def is_frame(values: object) -> bool:
    """Whether `values` is a data frame, or a series such as one row of a frame."""
    return hasattr(values, "to_numpy") and any(
        hasattr(values, labels) for labels in ("columns", "index")
    )


def is_table(values: object) -> bool:
    """Whether `values` is a data frame, and not a series."""
    # A frame's attributes include its columns, and a series' its labels, so ask the class.
    return is_frame(values) and hasattr(type(values), "columns")


def heading_settings(patterns: Any, targets: Any) -> dict[str, list[str]]:
    """The entries of `Memory.settings` for those of a batch's arguments that have headings."""
    settings = {HEADINGS: headings_of(patterns, "patterns")}
    # The labels of a series of targets are those of rows, and one column has no order to keep.
    if is_table(targets) and len(targets.columns) > 1:
        settings[TARGET_HEADINGS] = headings_of(targets, "targets")
    return {name: headings for name, headings in settings.items() if headings}


def headings_of(values: Any, name: str) -> list[str] | None:
    """The distinct labels of a frame's columns, or of a series; None for any other `values`.

    pandas' default labels, the integers from 0, are no headings.
    """
    if not is_frame(values):
        return None
    labels = _labels(values)
    are_integers = all(isinstance(label, Integral) for label in labels)
    if are_integers and sorted(labels) == list(range(len(labels))):
        return None
    headings = list(map(str, labels))
    if repeated := [heading for heading, count in Counter(headings).items() if count > 1]:
        raise ValueError(f"{name} must have distinct headings, got repeats of {_listed(repeated)}")
    return headings


def column_order(headings: Sequence[str], expected: Sequence[str]) -> list[int] | None:
    """The index in `headings` of each of `expected`; None unless they pair up one to one.

    Case and surrounding spaces count only where they tell two headings apart.
    """
    for key in (str, plain_heading):
        indices = {key(heading): index for index, heading in enumerate(headings)}
        order = [indices.get(key(heading), -1) for heading in expected]
        if sorted(order) == list(range(len(headings))):
            return order
    return None


def frame_order(values: Any, name: str, expected: Sequence[str] | None) -> list[int] | None:
    """The column of `values` that has each `expected` heading; None if either has no headings."""
    if not expected or not (headings := headings_of(values, name)):
        return None
    order = column_order(headings, expected)
    if order is None:
        raise _mismatch(headings, expected, name)
    return order


def frame_values(frame: Any, name: str, expected: Sequence[str] | None = None) -> np.ndarray:
    """The numbers in a frame or series, unrounded, and with NaN for missing ones.

    If it has headings, they must be the `expected` ones, and its columns come in that order.
    """
    order = frame_order(frame, name, expected)
    if is_table(frame):
        values = _table_values(frame, name)
    else:
        values = _numbers(frame, name, _labels(frame))
    return values if order is None else values[..., order]


def _labels(frame: Any) -> list[Any]:
    return list(frame.columns if is_table(frame) else frame.index)


def _table_values(frame: Any, name: str) -> np.ndarray:
    labels = _labels(frame)
    if not labels:
        return np.empty((len(frame), 0))
    if hasattr(type(frame), "items"):
        columns = [column for _, column in frame.items()]
    else:
        columns = [frame[label] for label in labels]
    arrays = [
        _numbers(column, f"column {label!r} of {name}")
        for label, column in zip(labels, columns, strict=True)
    ]
    values = np.stack(arrays, axis=1)
    if values.dtype == np.float64:
        for index in np.flatnonzero((np.abs(values) >= _FLOAT64_INTEGERS).any(0)):
            cells = zip(columns[index].to_list(), values[:, index].tolist(), strict=True)
            if any(isinstance(cell, int) and cell != number for cell, number in cells):
                raise ValueError(
                    f"column {labels[index]!r} of {name} has integers too large for float64, "
                    "which the frame needs; drop it, or scale it"
                )
    return values


def _numbers(series: Any, name: str, labels: Sequence[Any] | None = None) -> np.ndarray:
    """The values of a column; or of a series, whose `labels` then say where a fault is."""
    values = np.asarray(series)
    if values.dtype.kind in "biuf":
        return values
    return cell_values(series.to_list(), name, labels)


def cell_values(cells: list[Any], name: str, labels: Sequence[Any] | None = None) -> np.ndarray:
    """Python objects as an array of numbers, unrounded, and with NaN for missing ones."""
    for index, cell in enumerate(cells):
        if cell is None or type(cell).__name__ == "NAType":
            cells[index] = np.nan
        elif not isinstance(cell, Real | np.bool_):
            where = "" if labels is None else f" at {labels[index]!r}"
            raise ValueError(
                f"{name} must be real numbers, got {cell!r}{where}; encode it as numbers, or "
                "leave it out. store takes text labels as names="
            )
    values = np.array(cells)
    for cell, number in zip(cells, values.tolist(), strict=True):
        if isinstance(cell, int) and cell != number:
            raise ValueError(f"{name} has {cell}, which float64 would round; drop it, or scale it")
    return values


def _mismatch(headings: Sequence[str], expected: Sequence[str], name: str) -> ValueError:
    faults = {
        "missing": _unmatched(expected, headings),
        "extra": _unmatched(headings, expected),
    }
    causes = [f"{fault}: {_listed(columns)}" for fault, columns in faults.items() if columns]
    return ValueError(
        f"{name} must have the memory's headings ({'; '.join(causes) or 'in their own case'}); "
        "or pass an array, whose columns go by position"
    )


def _unmatched(headings: Sequence[str], others: Iterable[str]) -> list[str]:
    """Those of `headings` that are left once each of `others` has taken one."""
    spare = Counter(map(plain_heading, headings)) - Counter(map(plain_heading, others))
    return [heading for heading in headings if plain_heading(heading) in spare]


def plain_heading(heading: str) -> str:
    """`heading` without the case and surrounding spaces that matching ignores."""
    return heading.strip().lower()


def _listed(headings: Sequence[str]) -> str:
    shown = ", ".join(map(repr, headings[:_MAX_NAMED]))
    more = len(headings) - _MAX_NAMED
    return f"{shown} and {more:,} more" if more > 0 else shown
