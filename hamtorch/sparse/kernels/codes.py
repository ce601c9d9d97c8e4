"""Between rows of levels and rows of codes, which are padded with zeros.

Kernels take the levels as one `level_table`, because each argument adds to the cost of a call. For
the same reason they fill arrays that they are given: numba returns one through Python's pickle.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from hamtorch.maths.dynamics import CYCLING, FIXED, MOVING
from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range

# The rows of a level table, which has a column for each level. The last threshold is infinite,
# and the cost is `maths.staircase.level_cost` up to a constant.
VALUE, CODE, THRESHOLD, COST = range(4)
# `encode` computes in float32, where a grid of smaller integers still has exact halves.
_MAX_GRID_VALUE = 2**20


@jit
def fill_level_table(
    values: np.ndarray, thresholds: np.ndarray, level_table: np.ndarray
) -> tuple[int, bool]:
    """Fill `level_table` (4, levels). Return their spacing, and whether kernels can run them.

    The spacing is 0 unless the levels lie on an integer grid of at most 256 points. Kernels need
    finite, ascending levels and thresholds, and codes that fit 16 bits.
    """
    count = len(values)
    if count < 2 or len(thresholds) != count - 1:
        raise ValueError("there must be at least two levels, and one threshold fewer")
    regular = count <= 2**16
    on_grid = True
    for level in range(count):
        value = np.float64(values[level])
        level_table[VALUE, level] = value
        level_table[THRESHOLD, level] = thresholds[level] if level < count - 1 else np.inf
        regular &= math.isfinite(value)
        if abs(value) >= _MAX_GRID_VALUE or value != np.floor(value):
            on_grid = False

    spacing = 0
    level_table[COST, 0] = 0
    for level in range(1, count):
        gap = level_table[VALUE, level] - level_table[VALUE, level - 1]
        threshold = level_table[THRESHOLD, level - 1]
        regular &= (
            gap > 0 and math.isfinite(threshold) and threshold <= level_table[THRESHOLD, level]
        )
        level_table[COST, level] = level_table[COST, level - 1] + gap * threshold
        if on_grid:
            spacing = math.gcd(spacing, np.int64(gap))
    if level_table[VALUE, -1] - level_table[VALUE, 0] > 255 * spacing:
        spacing = 0
    for level in range(count):
        level_table[CODE, level] = (
            (level_table[VALUE, level] - level_table[VALUE, 0]) / spacing if spacing else level
        )
    return spacing, regular


@jit
def fill_code_values(level_table: np.ndarray, spacing: int, values: np.ndarray) -> None:
    """Fill in what each code stands for. A grid may have points between its levels."""
    for code in range(len(values)):
        values[code] = (
            level_table[VALUE, 0] + code * spacing if spacing else level_table[VALUE, code]
        )


@partial(jit, inline="always")
def level_index(field: float, level_table: np.ndarray) -> np.int64:
    """The number of thresholds below `field`, by a binary search without branches."""
    low = np.uint64(0)
    size = np.uint64(level_table.shape[1] - 1)
    while size > 1:
        half = size >> np.uint64(1)
        low += half * np.uint64(level_table[THRESHOLD, low + half - np.uint64(1)] < field)
        size -= half
    return np.int64(low) + np.int64(level_table[THRESHOLD, low] < field)


@intrinsic
def _as_float(_: Any, number: Any) -> Any:
    """A float64 as it is, and any narrower number as float32."""
    result_type = types.float64 if number == types.float64 else types.float32

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], number, result_type)

    return result_type(number), emit


@parallel_kernel
def encode(
    part: int,
    parts: int,
    rows: np.ndarray,
    known: np.ndarray,
    level_table: np.ndarray,
    grid_spacing: int,
    codes: np.ndarray,
    off_grid: np.ndarray,
) -> None:
    """Fill `codes`, and set off_grid[0] if a known value is not a point of the grid."""
    # With float32 constants the loop is float32, and twice as wide, unless the rows are float64.
    low = np.float32(level_table[VALUE, 0])
    top = np.float32(level_table[CODE, -1])
    spacing = np.float32(grid_spacing)
    inverse_spacing = np.float32(1) / spacing
    zero = np.float32(0)
    has_unknowns = len(known) > 0
    for row in range(*thread_range(len(rows), part, parts)):
        values = rows[row]
        out = codes[row]
        missed = False
        if top == 1 and not has_unknowns:
            # The usual case takes a third of the operations.
            high = low + spacing
            for j in range(len(values)):
                value = _as_float(values[j])
                missed |= (value != low) & (value != high)
                out[j] = value == high
        else:
            for j in range(len(values)):
                value = low if has_unknowns and not known[row, j] else _as_float(values[j])
                code = (value - low) * inverse_spacing + np.float32(0.5)
                code = np.floor(code if code > zero else zero)
                code = code if code < top else top
                missed |= code * spacing + low != value
                out[j] = np.uint8(np.int32(code))
        out[len(values) :] = 0
        if missed:
            off_grid[0] = True


@parallel_kernel
def decode(
    part: int,
    parts: int,
    codes: np.ndarray,
    level_table: np.ndarray,
    grid_spacing: int,
    rows: np.ndarray,
) -> None:
    """Fill `rows` with the points of the grid that `codes` stand for."""
    low = np.int32(level_table[VALUE, 0])
    spacing = np.int32(grid_spacing)
    for row in range(*thread_range(len(rows), part, parts)):
        row_codes = codes[row]
        out = rows[row]
        for j in range(len(out)):
            out[j] = np.int32(np.int32(row_codes[j]) * spacing + low)


@jit
def compare(following: np.ndarray, state: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """`maths.dynamics.compare_rows`, for rows of integers."""
    verdicts = np.empty(len(state), np.int8)
    for row in range(len(state)):
        new, old, older = following[row], state[row], earlier[row]
        changes = state.dtype.type(0)
        changes_in_two_steps = state.dtype.type(0)
        for j in range(len(new)):
            changes = state.dtype.type(changes | (new[j] ^ old[j]))
            changes_in_two_steps = state.dtype.type(changes_in_two_steps | (new[j] ^ older[j]))
        if changes == 0:
            verdicts[row] = FIXED
        elif changes_in_two_steps == 0:
            verdicts[row] = CYCLING
        else:
            verdicts[row] = MOVING
    return verdicts
