"""Steps in floating point, for any weights and levels, at any temperature.

`terms` holds each neuron's scale and bias. An `order` with no entries means every neuron at once;
otherwise `out` starts as a copy of `codes`. A `free` mask with no rows clamps nothing.
"""

import math
from functools import partial

import numpy as np

from hamtorch.sparse.kernels.threads import aligned_bytes, job, share, share_of_tile, shared
from hamtorch.sparse.kernels.tiles import row_sum
from hamtorch.sparse.kernels.vectors import sum_neuron
from hamtorch.sparse.products import TILE_BYTES

_inline = partial(job, inline="always")
# The rows of a table. The first is read by code, and the next four by level.
_OF_CODE, _VALUE, _CODE, _THRESHOLD, _COST, _COUNT = range(6)
_LANES = TILE_BYTES // 8


def table(
    values: np.ndarray, codes: np.ndarray, edges: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """The levels in one array: each code's value, and each level's code, threshold and cost."""
    rows = np.zeros((6, len(values)))
    for row, entries in zip(
        rows, (values, values[codes], codes, edges, costs, [len(codes)]), strict=True
    ):
        row[: len(entries)] = entries
    return rows


@_inline
def _level(field: float, levels: np.ndarray, count: int) -> int:
    """The number of thresholds below `field`."""
    low, size = np.uint64(0), np.uint64(count - 1)
    while size > 1:
        half = size >> np.uint64(1)
        low += half * np.uint64(levels[_THRESHOLD, low + half - np.uint64(1)] < field)
        size -= half
    return np.int64(low) + (levels[_THRESHOLD, low] < field)


@job
def _sampled_level(field: float, levels: np.ndarray, count: int, cold: float, draw: float) -> int:
    if count == 2:
        lead = cold * (levels[_VALUE, 1] - levels[_VALUE, 0]) * (field - levels[_THRESHOLD, 0])
        return int(draw * (1 + math.exp(min(lead, 700.0))) >= 1)
    best = _level(field, levels, count)
    top, total = field * levels[_VALUE, best] - levels[_COST, best], 0.0
    for level in range(count):
        total += math.exp(cold * (field * levels[_VALUE, level] - levels[_COST, level] - top))
    rest = draw * total
    for level in range(count - 1):
        rest -= math.exp(cold * (field * levels[_VALUE, level] - levels[_COST, level] - top))
        if rest < 0:
            return level
    return count - 1


@job
def _load_tile(codes: np.ndarray, top: int, levels: np.ndarray, tile: np.ndarray) -> None:
    for j in range(len(tile)):
        for lane in range(min(tile.shape[1], len(codes) - top)):
            tile[j, lane] = levels[_OF_CODE, codes[top + lane, j]]


@job
def _new_tile(size: int, like: np.ndarray) -> np.ndarray:
    memory = aligned_bytes(size * TILE_BYTES)
    memory[:] = 0
    return memory.view(like.dtype).reshape(size, TILE_BYTES // like.itemsize)


@shared
def update_rows(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    cold: float,
    draws: np.ndarray,
    out: np.ndarray,
) -> None:
    """One probe after another."""
    in_turn, count, inputs = len(order) > 0, int(levels[_COUNT, 0]), np.empty(codes.shape[1])
    units = 1 if in_turn else len(terms)
    for row in range(len(codes)):
        first, last = share_of_tile(len(codes), units, part, parts, row)
        if first >= last:
            continue
        for j in range(len(inputs)):
            inputs[j] = levels[_OF_CODE, codes[row, j]]
        for turn in range(first, len(order) if in_turn else last):
            neuron = np.uint64(order[turn] if in_turn else turn)
            if len(free) and not free[row, neuron]:
                out[row, neuron] = codes[row, neuron]
                continue
            start, stop = offsets[neuron], offsets[neuron + np.uint64(1)]
            field = (
                row_sum(inputs, sources, weights, start, stop) * terms[neuron, 0] + terms[neuron, 1]
            )
            if cold:
                level = _sampled_level(field, levels, count, cold, draws[row, neuron])
            else:
                level = _level(field, levels, count)
            out[row, neuron] = levels[_CODE, level]
            if in_turn:
                inputs[neuron] = levels[_VALUE, level]


@shared
def update_tiles(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    cold: float,
    draws: np.ndarray,
    out: np.ndarray,
) -> None:
    """Probes side by side."""
    in_turn, count, tiles = len(order) > 0, int(levels[_COUNT, 0]), -(-len(codes) // _LANES)
    tile, sums = _new_tile(codes.shape[1], levels), _new_tile(1, levels)
    for number in range(tiles):
        first, last = share_of_tile(tiles, 1 if in_turn else len(terms), part, parts, number)
        if first >= last:
            continue
        top = number * _LANES
        _load_tile(codes, top, levels, tile)
        for turn in range(first, len(order) if in_turn else last):
            neuron = order[turn] if in_turn else turn
            sum_neuron(tile, sources, weights, offsets[neuron], offsets[neuron + 1], sums, 0)
            scale, bias, at = terms[neuron, 0], terms[neuron, 1], np.uint64(neuron)
            for lane in range(np.uint64(min(_LANES, len(codes) - top))):
                row, field = np.uint64(top) + lane, sums[0, lane] * scale + bias
                if len(free) and not free[row, at]:
                    out[row, at] = codes[row, at]
                    continue
                if cold:
                    level = _sampled_level(field, levels, count, cold, draws[row, at])
                else:
                    level = _level(field, levels, count)
                out[row, at] = levels[_CODE, level]
                if in_turn:
                    tile[at, lane] = levels[_VALUE, level]


@_inline
def _eased(distance: float) -> float:
    ramp = distance if distance > -1.0 else -1.0
    ramp = ramp if ramp < 1.0 else 1.0
    return (1 + ramp * (2 - abs(ramp))) * 0.5


@job
def _eased_level(field: float, slope: float, levels: np.ndarray, count: int) -> float:
    level = _level(field, levels, count)
    output = value = levels[_VALUE, level]
    if level < count - 1:
        rise = _eased((field - levels[_THRESHOLD, level]) * slope)
        output += (levels[_VALUE, level + 1] - value) * rise
    if level > 0:
        fall = _eased((levels[_THRESHOLD, level - 1] - field) * slope)
        output -= (value - levels[_VALUE, level - 1]) * fall
    return output


@shared
def complete(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    start: np.ndarray,
    slopes: np.ndarray,
    gains: np.ndarray,
    grid: float,
    free: np.ndarray,
    codes: np.ndarray,
) -> None:
    """`anneal` and one hard step on the `free` positions, in place, summing in `start`'s dtype."""
    size, count, sums = len(terms), int(levels[_COUNT, 0]), _new_tile(1, start)
    tile, other, lanes = _new_tile(size, start), _new_tile(size, start), sums.shape[1]
    moves, any_moves = np.zeros((size, lanes), np.uint8), np.empty(size, np.bool_)
    low, gap, edge = levels[_VALUE, 0], levels[_VALUE, 1] - levels[_VALUE, 0], levels[_THRESHOLD, 0]
    per_unit = 1 / (2 * grid)
    for number in range(*share(-(-len(codes) // lanes), part, parts)):
        top = number * lanes
        used = np.uint64(min(lanes, len(codes) - top))
        for j in range(np.uint64(size)):
            any_moves[j] = False
            for lane in range(used):
                row = np.uint64(top) + lane
                moves[j, lane] = moving = free[row, j]
                value = levels[_OF_CODE, codes[row, j]]
                tile[j, lane] = other[j, lane] = start[j] if moving else value
                any_moves[j] |= moving > 0
        moving_neurons = np.flatnonzero(any_moves)
        for gain in gains:
            for neuron in moving_neurons:
                sum_neuron(tile, sources, weights, offsets[neuron], offsets[neuron + 1], sums, 0)
                scale, bias, slope = terms[neuron, 0], terms[neuron, 1], slopes[neuron] * gain
                at = np.uint64(neuron)
                if count == 2:
                    for lane in range(used):
                        old, field = tile[at, lane], sums[0, lane] * scale + bias
                        new = np.rint(
                            (old + (low + gap * _eased((field - edge) * slope))) * per_unit
                        )
                        other[at, lane] = new * grid if moves[at, lane] else old
                    continue
                for lane in range(used):
                    if moves[at, lane]:
                        output = _eased_level(sums[0, lane] * scale + bias, slope, levels, count)
                        other[at, lane] = np.rint((tile[at, lane] + output) * per_unit) * grid
            tile, other = other, tile
        for neuron in moving_neurons:
            sum_neuron(tile, sources, weights, offsets[neuron], offsets[neuron + 1], sums, 0)
            scale, bias, at = terms[neuron, 0], terms[neuron, 1], np.uint64(neuron)
            for lane in range(used):
                row = np.uint64(top) + lane
                code = levels[_CODE, _level(sums[0, lane] * scale + bias, levels, count)]
                codes[row, at] = code if moves[at, lane] else codes[row, at]
