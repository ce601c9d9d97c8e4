"""The greedy search for the positions that a hidden neuron reads.

A neuron's margin over a rival pattern is its score on that pattern. Each step adds the position
that most raises the margins over the nearest rivals, the nearest counting most.
"""

from functools import partial

import numpy as np

from hamtorch.sparse.kernels.matching import insert
from hamtorch.sparse.kernels.threads import jit, jit_without_allocation

RIVALS = 24
# A rival that is one cap further off counts exp(-_FALL) times as much, but never less than _LEAST.
_FALL, _LEAST = 0.8, 0.002
# A region with this many of a neuron's inputs is a quarter as attractive.
_CROWD = 16
_OUT, _RUN = 2**30, 64


@jit
def _cost(first: np.uint8, second: np.uint8, cap: np.uint8) -> np.uint8:
    return min(np.uint8(max(first, second) - min(first, second)), cap)


@jit_without_allocation
def _nearest_rivals(margins: np.ndarray, near: np.ndarray, rivals: np.ndarray) -> None:
    """Refill `rivals` (1, few) with those of least margin, and `near` with their margins."""
    bar = np.int32(0)
    for place in range(rivals.shape[1]):
        bar = max(bar, margins[rivals[0, place]])
    # No rival further off than the furthest of the last ones can be among the nearest.
    bar = np.int32(bar + 1)
    near[:] = bar
    for first in range(0, len(margins), _RUN):
        least = np.int32(_OUT)
        for j in range(_RUN):
            least = min(least, margins[np.uint64(first + j)])
        if least < bar:
            for rival in range(first, first + _RUN):
                if margins[rival] < bar:
                    bar = insert(near, rivals, 0, margins[rival], rival)


@partial(jit, fastmath=True)
def choose(
    rows: np.ndarray,
    columns: np.ndarray,
    regions: np.ndarray,
    appeal: np.ndarray,
    most: int,
    neurons: np.ndarray,
    out: np.ndarray,
    twins: np.ndarray,
) -> None:
    """Fill `out` (neurons, fan_in) with columns of the distinct `rows` of codes.

    `columns` is `rows` transposed, and region r is the columns regions[r] to regions[r + 1].
    `appeal` is near 1, and settles ties. No cost is above `most`. A twin is a rival whose every
    difference is read: `twins` gets each neuron's lowest one, or itself, and its least margin over
    the other rivals.
    """
    (count, size), cap = rows.shape, np.uint8(most)
    few = min(RIVALS, count)
    margins = np.empty(-(-count // _RUN) * _RUN, np.int32)
    near, rivals = np.empty((1, few), np.int32), np.empty((1, few), np.int64)
    gains, free = np.empty(size, np.float32), np.empty(size, np.float32)
    taken = np.empty(len(regions) - 1, np.int64)
    for slot in range(len(neurons)):
        twin = neuron = neurons[slot]
        own = rows[neuron]
        margins[:count], margins[count:], margins[neuron], taken[:] = 0, _OUT, _OUT, 0
        for j in range(size):
            free[j] = appeal[j]
        for place in range(few):
            rivals[0, place] = (neuron + 1 + place * (count // few)) % count
            near[0, place] = margins[rivals[0, place]]
        for step in range(out.shape[1]):
            gains[:], closest = 1e-6, _OUT
            for place in range(few):
                rival, margin = rivals[0, place], near[0, place]
                if margin >= _OUT:
                    continue
                weight = np.float32(np.exp(_FALL * min(closest - margin, 0) / most) + _LEAST)
                other, whole = rows[rival], np.int32(0)
                for j in range(size):
                    cost = np.int32(_cost(own[j], other[j], cap))
                    gains[j] += weight * np.float32(cost)
                    whole = np.int32(whole + cost)
                if whole == margin:
                    margins[rival], twin = _OUT, min(twin, rival)
                else:
                    closest = min(closest, margin)
            for j in range(size):
                gains[j] *= free[j]
            # The bits of positive floats sort as the floats do, and their maximum vectorises.
            bits, top, best = gains.view(np.int32), np.int32(0), 0
            for j in range(size):
                top = max(top, bits[j])
            while bits[best] != top:
                best += 1
            out[slot, step], free[best], region = best, 0, 0
            while regions[region + 1] <= best:
                region += 1
            taken[region] += 1
            fade, crowded = 1 - 1 / (_CROWD + taken[region]), free[regions[region] :]
            for j in range(regions[region + 1] - regions[region]):
                crowded[j] *= np.float32(fade * fade)
            column, value = columns[best], own[best]
            for j in range(count):
                margins[j] += _cost(value, column[j], cap)
            _nearest_rivals(margins, near, rivals)
        twins[slot, 0], twins[slot, 1] = twin, near[0, 0]
