"""Steps in floating point, for any weights and levels, at any temperature.

`terms` holds each neuron's scale and bias, and `values` what each code stands for: whole numbers,
if the sums may be. An `order` with no entries means every neuron at once; otherwise `out` starts
as a copy of `codes`. A `free` mask with no rows clamps nothing.
"""

import math
from functools import partial

import numpy as np

from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.tiles import row_sum, transpose
from hamtorch.sparse.kernels.vectors import sum_neuron
from hamtorch.sparse.products import TILE_BYTES

_inline = partial(jit, inline="always")
# The rows of `levels`, which has a column for each.
_VALUE, _CODE, _THRESHOLD, _COST = range(4)
_LANES, _FEW_LEVELS = TILE_BYTES // 8, 16


@_inline
def _level(field: float, levels: np.ndarray, count: int) -> int:
    """The number of thresholds below `field`."""
    low, size = np.uint64(0), np.uint64(count - 1)
    while size > 1:
        half = size >> np.uint64(1)
        low += half * np.uint64(levels[_THRESHOLD, low + half - np.uint64(1)] < field)
        size -= half
    return np.int64(low) + (levels[_THRESHOLD, low] < field)


@jit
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


@jit
def _turned(rows: np.ndarray, top: int, out: np.ndarray) -> None:
    """Lay the rows from `top` on side by side in `out`, (width, lanes)."""
    transpose(
        rows[top:], out, max(0, min(out.shape[1], len(rows) - top)), rows.shape[1], out.shape[1]
    )


@jit
def _values_of(codes: np.ndarray, values: np.ndarray, tile: np.ndarray) -> None:
    given, wanted = codes.reshape(-1), tile.reshape(-1)
    low, high = values[0], values[1]
    for at in range(len(wanted)):
        wanted[at] = (high if given[at] else low) if len(values) == 2 else values[given[at]]


@_inline
def _fire_lanes(
    sums: np.ndarray, terms: np.ndarray, levels: np.ndarray, neuron: int, fired: np.ndarray
) -> None:
    """fired[0] = the codes for one neuron's `sums`. With few levels the lanes go together."""
    scale, bias, count = terms[neuron, 0], terms[neuron, 1], levels.shape[1]
    if count > _FEW_LEVELS:
        for lane in range(sums.shape[1]):
            fired[0, lane] = levels[_CODE, _level(sums[0, lane] * scale + bias, levels, count)]
        return
    for level in range(1, count):
        edge, code = levels[_THRESHOLD, level - 1], fired.dtype.type(levels[_CODE, level])
        kept = fired.dtype.type(0 if level == 1 else 255)
        for lane in range(sums.shape[1]):
            below = fired.dtype.type(fired[0, lane] & kept)
            fired[0, lane] = code if sums[0, lane] * scale + bias > edge else below


@jit
def _new_tile(size: int, like: np.ndarray) -> np.ndarray:
    memory = aligned_bytes(size * TILE_BYTES)
    memory[:] = 0
    return memory.view(like.dtype).reshape(size, TILE_BYTES // like.itemsize)


@parallel_kernel
def update_rows(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    cold: float,
    draws: np.ndarray,
    out: np.ndarray,
) -> None:
    """One probe after another."""
    in_turn, count, inputs = len(order) > 0, levels.shape[1], np.empty(codes.shape[1], values.dtype)
    edge, gapless = levels[_THRESHOLD, 0], len(values) == count
    units = 1 if in_turn else len(terms)
    for row in range(len(codes)):
        first, last = tile_range(len(codes), units, part, parts, row)
        if first >= last:
            continue
        for j in range(len(inputs)):
            inputs[j] = values[codes[row, j]]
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
                level = int(field > edge) if count == 2 else _level(field, levels, count)
            out[row, neuron] = level if gapless else int(levels[_CODE, level])
            if in_turn:
                inputs[neuron] = values[out[row, neuron]]


@parallel_kernel
def update_tiles(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    cold: float,
    draws: np.ndarray,
    out: np.ndarray,
) -> None:
    """Probes side by side."""
    in_turn, count, tiles = len(order) > 0, levels.shape[1], -(-len(codes) // _LANES)
    width, neurons = codes.shape[1], len(terms)
    tile, sums, fired = (
        _new_tile(width, levels),
        _new_tile(1, levels),
        np.zeros((1, _LANES), out.dtype),
    )
    held = np.zeros((max(width, out.shape[1]), _LANES), out.dtype)
    moves = np.ones(held.shape, np.uint8)
    for number in range(tiles):
        first, last = tile_range(tiles, 1 if in_turn else neurons, part, parts, number)
        if first >= last:
            continue
        top, last = number * _LANES, neurons if in_turn else last
        used = min(_LANES, len(codes) - top)
        _turned(codes, top, held)
        _turned(free, top, moves)
        _values_of(held, values, tile)
        for turn in range(first, last):
            neuron = np.uint64(order[turn] if in_turn else turn)
            start, stop = offsets[neuron], offsets[neuron + np.uint64(1)]
            sum_neuron(tile, sources, weights, start, stop, sums, 0)
            if cold:
                for lane in range(used):
                    field = sums[0, lane] * terms[neuron, 0] + terms[neuron, 1]
                    level = _sampled_level(field, levels, count, cold, draws[top + lane, neuron])
                    fired[0, lane] = levels[_CODE, level]
            else:
                _fire_lanes(sums, terms, levels, neuron, fired)
            for lane in range(_LANES):
                new, old = fired[0, lane], held[neuron, lane]
                held[neuron, lane] = new if moves[neuron, lane] else old
            for lane in range(_LANES * in_turn):
                tile[neuron, lane] = values[held[neuron, lane]]
        transpose(held[first:], out[top:].reshape(-1)[first:], last - first, used, out.shape[1])


@_inline
def _eased(distance: float) -> float:
    ramp = distance if distance > -1.0 else -1.0
    ramp = ramp if ramp < 1.0 else 1.0
    return (1 + ramp * (2 - abs(ramp))) * 0.5


@_inline
def _eased_level(field: float, level: int, slope: float, levels: np.ndarray) -> float:
    # At either end the missing neighbour is the level itself, whose step has no height.
    above, below = np.uint64(min(level + 1, levels.shape[1] - 1)), np.uint64(max(level - 1, 0))
    value = levels[_VALUE, np.uint64(level)]
    rise = _eased((field - levels[_THRESHOLD, np.uint64(level)]) * slope)
    fall = _eased((levels[_THRESHOLD, below] - field) * slope)
    return value + (levels[_VALUE, above] - value) * rise - (value - levels[_VALUE, below]) * fall


@jit
def _soft_sweep(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    neurons: np.ndarray,
    slopes: np.ndarray,
    grid: float,
    moves: np.ndarray,
    used: int,
    tile: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    count, edge, per_unit = levels.shape[1], levels[_THRESHOLD, 0], 1 / grid
    low, gap = levels[_VALUE, 0], levels[_VALUE, 1] - levels[_VALUE, 0]
    places = np.empty(used, np.uint64)
    for each in neurons:
        sum_neuron(tile, sources, weights, offsets[each], offsets[each + 1], sums, 0)
        neuron, scale, bias, slope = np.uint64(each), terms[each, 0], terms[each, 1], slopes[each]
        if count == 2:
            for lane in range(sums.shape[1]):
                output = low + gap * _eased((sums[0, lane] * scale + bias - edge) * slope)
                new, old = tile.dtype.type(np.rint(output * per_unit) * grid), tile[neuron, lane]
                out[neuron, lane] = new if moves[neuron, lane] else old
            continue
        # A binary search in which the lanes go together, so that none waits for a lookup.
        places[:] = 0
        size = count - 1
        while size:
            half = np.uint64(max(size >> 1, 1))
            for lane in range(used):
                upper = levels[_THRESHOLD, places[lane] + half - np.uint64(1)]
                places[lane] += half * np.uint64(upper < sums[0, lane] * scale + bias)
            size -= np.int64(half)
        for lane in range(used):
            old, field = tile[neuron, lane], sums[0, lane] * scale + bias
            output = _eased_level(field, np.int64(places[lane]), slope, levels)
            new = tile.dtype.type(np.rint((old + output) / 2 * per_unit) * grid)
            out[neuron, lane] = new if moves[neuron, lane] else old


@parallel_kernel
def complete(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    terms: np.ndarray,
    levels: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    slopes: np.ndarray,
    gains: np.ndarray,
    grid: float,
    free: np.ndarray,
    codes: np.ndarray,
) -> None:
    """`anneal` and one hard step on the `free` positions, in place, summing in `start`'s dtype."""
    size, width = len(terms), codes.shape[1]
    sums, tile, other = _new_tile(1, start), _new_tile(width, start), _new_tile(width, start)
    lanes = sums.shape[1]
    held, fired = np.zeros((width, lanes), codes.dtype), np.zeros((1, lanes), codes.dtype)
    moves = np.zeros((width, lanes), np.uint8)
    for number in range(*thread_range(-(-len(codes) // lanes), part, parts)):
        top = number * lanes
        moves[:] = 0
        _turned(codes, top, held)
        _turned(free, top, moves)
        _values_of(held, values, tile)
        moving = np.zeros(size, np.uint8)
        for neuron in range(size):
            seen, neutral = np.uint8(0), start[neuron]
            for lane in range(lanes):
                value, moved = tile[neuron, lane], moves[neuron, lane]
                tile[neuron, lane] = other[neuron, lane] = neutral if moved else value
                seen = np.uint8(seen | moved)
            moving[neuron] = seen
        neurons, used = np.flatnonzero(moving), min(lanes, len(codes) - top)
        for gain in gains:
            lists = offsets, sources, weights, terms, levels
            _soft_sweep(*lists, neurons, slopes * gain, grid, moves, used, tile, sums, other)
            tile, other = other, tile
        for each in neurons:
            sum_neuron(tile, sources, weights, offsets[each], offsets[each + 1], sums, 0)
            _fire_lanes(sums, terms, levels, each, fired)
            for lane in range(lanes):
                new, old = fired[0, lane], held[each, lane]
                held[each, lane] = new if moves[each, lane] else old
        transpose(held, codes[top:], size, used, width)
