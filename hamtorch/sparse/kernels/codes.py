"""Between rows of levels and rows of codes, which are padded with zeros.

`grid` holds low, spacing, the top code, 1 / spacing, 0 and ½, in the dtype to compute in, so
that the loops vectorise at that width.
"""

import numpy as np

from hamtorch.maths.dynamics import CYCLING, FIXED, MOVING
from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range


@parallel_kernel
def encode(
    part: int,
    parts: int,
    rows: np.ndarray,
    known: np.ndarray,
    grid: np.ndarray,
    codes: np.ndarray,
    strays: np.ndarray,
) -> None:
    low, spacing, top, inverse, zero, half = grid[0], grid[1], grid[2], grid[3], grid[4], grid[5]
    masked = len(known) > 0
    for row in range(*thread_range(len(rows), part, parts)):
        values, out, stray = rows[row], codes[row], False
        for j in range(len(values)):
            value = low if masked and not known[row, j] else grid.dtype.type(values[j])
            place = (value - low) * inverse + half
            place = np.floor(place if place > zero else zero)
            place = place if place < top else top
            stray |= place * spacing + low != value
            out[j] = np.uint8(np.int32(place))
        out[len(values) :] = 0
        if stray:
            strays[0] = True


@parallel_kernel
def decode(part: int, parts: int, codes: np.ndarray, grid: np.ndarray, rows: np.ndarray) -> None:
    low, spacing = np.int32(grid[0]), np.int32(grid[1])
    for row in range(*thread_range(len(rows), part, parts)):
        values, out = codes[row], rows[row]
        for j in range(len(out)):
            out[j] = np.int32(np.int32(values[j]) * spacing + low)


@jit
def compare(following: np.ndarray, state: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    verdicts = np.empty(len(state), np.int8)
    for row in range(len(state)):
        new, old, older = following[row], state[row], earlier[row]
        moved = returned = state.dtype.type(0)
        for j in range(len(new)):
            moved = state.dtype.type(moved | (new[j] ^ old[j]))
            returned = state.dtype.type(returned | (new[j] ^ older[j]))
        verdicts[row] = FIXED if moved == 0 else CYCLING if returned == 0 else MOVING
    return verdicts
