"""The greedy search for the positions that a hidden neuron reads.

A neuron's margin over a rival pattern is its score on that pattern. This is greedy forward
selection: each step adds the position j with the largest sum, over the nearest rivals r, of

    (exp(-_DECAY × (margin_r - least margin) / cap) + _MIN_WEIGHT) × min(|code_j - code_rj|, cap),

times a factor that falls as the neuron takes more positions from the region of j.
"""

from functools import partial

import numpy as np

from hamtorch.sparse.kernels.best import insert_sorted
from hamtorch.sparse.kernels.matching import capped_cost
from hamtorch.sparse.kernels.threads import jit_without_allocation, parallel_kernel, thread_range

# A step looks at this many of the nearest rivals. Each costs a pass over all the positions.
RIVALS = 24
# A rival that is one cap further off counts exp(-_DECAY), or about half, as much.
_DECAY = 0.8
# Distant rivals still choose among the positions that serve the nearest ones equally well.
_MIN_WEIGHT = 0.002
# Every free position keeps a gain above that of a taken one, which is 0.
_MIN_GAIN = 1e-6
# A region with this many of a neuron's inputs is about a quarter as attractive.
_CROWDED_REGION = 16
# The margin of a pattern that is no rival. Costs can be added to it without overflow.
_EXCLUDED = 2**30
# Margins are scanned in blocks of this many, whose minimum vectorises and mostly rules them out.
_SCAN_BLOCK = 64


@jit_without_allocation
def _update_rivals(margins: np.ndarray, rival_margins: np.ndarray, rivals: np.ndarray) -> None:
    """Refill `rivals` (1, few) with the patterns of least margin, and `rival_margins` likewise."""
    # No pattern further off than the furthest of the last rivals can be among the nearest.
    bound = np.int32(0)
    for slot in range(rivals.shape[1]):
        bound = max(bound, margins[rivals[0, slot]])
    bound = np.int32(bound + 1)
    rival_margins[:] = bound
    for start in range(0, len(margins), _SCAN_BLOCK):
        least = np.int32(_EXCLUDED)
        for j in range(_SCAN_BLOCK):
            least = min(least, margins[np.uint64(start + j)])
        if least < bound:
            for rival in range(start, start + _SCAN_BLOCK):
                if margins[rival] < bound:
                    bound = insert_sorted(rival_margins, rivals, 0, margins[rival], rival)


@jit_without_allocation
def _argmax(gains: np.ndarray) -> int:
    """The first index of the largest of `gains`, which are float32 and not negative."""
    # The bits of such floats sort as the floats do, and the maximum of integers vectorises.
    bits = gains.view(np.int32)
    largest = np.int32(0)
    for j in range(len(bits)):
        largest = max(largest, bits[j])
    index = 0
    while bits[index] != largest:
        index += 1
    return index


@partial(parallel_kernel, fastmath=True)
def select_positions(
    part: int,
    parts: int,
    rows: np.ndarray,
    columns: np.ndarray,
    region_starts: np.ndarray,
    tie_breakers: np.ndarray,
    cap: int,
    neurons: np.ndarray,
    out: np.ndarray,
    twins: np.ndarray,
) -> None:
    """Fill `out` (neurons, fan_in) with the positions that each of `neurons` reads.

    Args:
        part: Which share of the neurons to do.
        parts: The number of shares.
        rows: The codes of the distinct patterns, (count, size).
        columns: The same, transposed.
        region_starts: Region r is the positions from entry r up to entry r + 1.
        tie_breakers: A factor near 1 for each position, (size,).
        cap: The most that one position adds to a margin.
        neurons: Indices of `rows`.
        out: Gets the positions, in the order in which they were chosen.
        twins: (neurons, 2). A twin is a rival whose every difference is read. This gets each
            neuron's lowest twin, or itself, and its least margin over the other rivals.
    """
    count, size = rows.shape
    byte_cap = np.uint8(cap)
    rival_count = min(RIVALS, count)
    margins = np.empty(-(-count // _SCAN_BLOCK) * _SCAN_BLOCK, np.int32)
    rivals = np.empty((1, rival_count), np.int64)
    rival_margins = np.empty((1, rival_count), np.int32)
    gains = np.empty(size, np.float32)
    factors = np.empty(size, np.float32)
    region_counts = np.empty(len(region_starts) - 1, np.int64)
    for index in range(*thread_range(len(neurons), part, parts)):
        neuron = neurons[index]
        pattern = rows[neuron]
        twin = neuron
        margins[:count] = 0
        margins[count:] = _EXCLUDED
        margins[neuron] = _EXCLUDED
        region_counts[:] = 0
        for j in range(size):
            factors[j] = tie_breakers[j]
        # All margins start equal, so the first rivals are spread evenly over the patterns.
        for slot in range(rival_count):
            rivals[0, slot] = (neuron + 1 + slot * (count // rival_count)) % count
            rival_margins[0, slot] = margins[rivals[0, slot]]

        for step in range(out.shape[1]):
            gains[:] = _MIN_GAIN
            least_margin = _EXCLUDED
            for slot in range(rival_count):
                rival = rivals[0, slot]
                margin = rival_margins[0, slot]
                if margin >= _EXCLUDED:
                    continue
                exponent = _DECAY * min(least_margin - margin, 0) / cap
                weight = np.float32(np.exp(exponent) + _MIN_WEIGHT)
                rival_pattern = rows[rival]
                distance = np.int32(0)
                for j in range(size):
                    cost = np.int32(capped_cost(pattern[j], rival_pattern[j], byte_cap))
                    gains[j] += weight * np.float32(cost)
                    distance = np.int32(distance + cost)
                if distance == margin:
                    margins[rival] = _EXCLUDED
                    twin = min(twin, rival)
                else:
                    least_margin = min(least_margin, margin)

            for j in range(size):
                gains[j] *= factors[j]
            position = _argmax(gains)
            out[index, step] = position
            factors[position] = 0

            region = 0
            while region_starts[region + 1] <= position:
                region += 1
            region_counts[region] += 1
            fade = 1 - 1 / (_CROWDED_REGION + region_counts[region])
            region_factors = factors[region_starts[region] : region_starts[region + 1]]
            for j in range(len(region_factors)):
                region_factors[j] *= np.float32(fade * fade)

            column = columns[position]
            code = pattern[position]
            for j in range(count):
                margins[j] += capped_cost(code, column[j], byte_cap)
            _update_rivals(margins, rival_margins, rivals)
        twins[index, 0] = twin
        twins[index, 1] = rival_margins[0, 0]
