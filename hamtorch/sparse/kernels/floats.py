"""Steps with floating-point fields, for any weights and levels, at any temperature.

The kernels share their first arguments: a list of connections, the `scale_and_bias` that `lists`
fills, the `level_table` that `codes` fills, and the `values` that codes stand for. An `order` with
no entries means every neuron at once; otherwise `out` starts as a copy of `codes`. A `free` mask
with no rows clamps nothing. An `inverse_temperature` of 0 means no noise. The kernels for single
rows check the sources as they go; those for tiles need them checked beforehand.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from hamtorch.sparse.kernels import TILE_BYTES
from hamtorch.sparse.kernels.codes import (
    CODE,
    COST,
    THRESHOLD,
    VALUE,
    decode,
    encode,
    fill_code_values,
    fill_level_table,
    level_index,
)
from hamtorch.sparse.kernels.lists import BIAS, SCALE, check_sources, fill_scale_and_bias
from hamtorch.sparse.kernels.threads import (
    jit,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.tiles import load_tile, new_tile, row_sum, store_tile
from hamtorch.sparse.kernels.vectors import INT8, INT32, INT64, Emitter, sum_neuron

_inline = partial(jit, inline="always")
# The probes in a tile of float64.
_LANES = TILE_BYTES // 8
# Up to this many levels, comparing a whole tile's row with every threshold beats searching.
_MAX_SCANNED_LEVELS = 16
# So many products of an int8 and an int16 cannot overflow an int32.
_MAX_INT32_TERMS = 256
# One row's sums go in blocks of so many connections. The last block has half as many, or fewer.
_BLOCK = 16
_HALF_BLOCK = _BLOCK // 2
# A single row checks the sources of so many neurons, and then sums them while they are in the
# cache. Meanwhile it fetches those that lie so many connections ahead.
_CHECKED_NEURONS = 16
_PREFETCH_DISTANCE = 4096
# exp(17) > 2²⁴, so past these odds no float32 draw but 0 can change the outcome.
_CERTAIN_LOG_ODDS = 17.0

_INT16 = ir.IntType(16)


def _emit_products(code: Emitter, first: Any, lanes: int, stop: Any = None) -> Any:
    """Emit the int32 products of `lanes` connections from `first` on, with neighbours added.

    Weights from `stop` on count as zero. Filling a vector lane by lane beats AVX2's gather.
    """
    builder = code.builder
    inputs, sources, weights = code.arguments[:3]
    narrow_type = ir.VectorType(_INT16, lanes)
    values = narrow_type(None)
    for lane in range(0, lanes, 2):
        # Loads are the limit, so each brings two sources, of which the first is the low half.
        pair = code.load(code.vector_at(sources, builder.add(first, INT64(lane)), INT64))
        low, high = builder.and_(pair, INT64(2**32 - 1)), builder.lshr(pair, INT64(32))
        values = builder.insert_element(values, code.item(inputs, low), INT32(lane))
        values = builder.insert_element(values, code.item(inputs, high), INT32(lane + 1))
    factors = code.load(code.vector_at(weights, first, ir.VectorType(INT8, lanes)))
    factors = builder.sext(factors, narrow_type)
    if stop is not None:
        remaining = code.splat(builder.trunc(builder.sub(stop, first), _INT16), lanes)
        in_range = builder.icmp_signed("<", narrow_type(list(range(lanes))), remaining)
        factors = builder.select(in_range, factors, narrow_type(None))
    return code.dot_pairs(values, factors)


@intrinsic
def _sum_in_blocks(_: Any, inputs: Any, sources: Any, weights: Any, start: Any, stop: Any) -> Any:
    """The int32 sum of weights[k] × inputs[sources[k]], for k from `start` to `stop`.

    Weights are int8, inputs int16 and sources uint32. It reads up to `_HALF_BLOCK` past `stop`.
    """

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        builder = code.builder
        _, sources, _, start, stop = code.arguments

        def add_block(sums: list[Any], block: Any) -> list[Any]:
            first = builder.add(start, builder.mul(block, INT64(_BLOCK)))
            # A prefetch never faults. Its arguments say: read, keep in every cache, data.
            ahead = code.vector_at(sources, builder.add(first, INT64(_PREFETCH_DISTANCE)), INT8)
            code.call("llvm.prefetch.p0", ir.VoidType(), ahead, INT32(0), INT32(3), INT32(1))
            return [builder.add(sums[0], _emit_products(code, first, _BLOCK))]

        count = builder.sub(stop, start)
        blocks = builder.udiv(count, INT64(_BLOCK))
        (sums,) = code.fold(INT64(0), blocks, [ir.VectorType(INT32, _HALF_BLOCK)(None)], add_block)
        low = code.shuffle(sums, sums, list(range(_HALF_BLOCK // 2)))
        high = code.shuffle(sums, sums, list(range(_HALF_BLOCK // 2, _HALF_BLOCK)))

        def add_half_block(sums: list[Any], half: Any) -> list[Any]:
            first = builder.add(start, builder.mul(half, INT64(_HALF_BLOCK)))
            return [builder.add(sums[0], _emit_products(code, first, _HALF_BLOCK, stop))]

        halves = builder.udiv(builder.add(count, INT64(_HALF_BLOCK - 1)), INT64(_HALF_BLOCK))
        done = builder.mul(blocks, INT64(2))
        (sums,) = code.fold(done, halves, [builder.add(low, high)], add_half_block)
        return code.call(f"llvm.vector.reduce.add.v{sums.type.count}i32", INT32, sums)

    return types.int32(inputs, sources, weights, start, stop), emit


def _neuron_sum(
    inputs: np.ndarray, sources: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> float:
    """One neuron's sum for one row: in float64, or in integers if the `inputs` are int16."""
    raise NotImplementedError("only compiled code can call this")


@overload(_neuron_sum, jit_options={"_nrt": False, "forceinline": True}, strict=False)
def _choose_neuron_sum(inputs: Any, sources: Any, weights: Any, start: Any, stop: Any) -> Any:
    def in_floats(inputs: Any, sources: Any, weights: Any, start: Any, stop: Any) -> Any:
        return row_sum(inputs, sources, weights, start, stop)

    def in_integers(inputs: Any, sources: Any, weights: Any, start: Any, stop: Any) -> Any:
        if stop - start <= _MAX_INT32_TERMS and stop + _HALF_BLOCK <= len(sources):
            return np.float64(_sum_in_blocks(inputs, sources, weights, start, stop))
        total = 0
        while start < stop and start + _MAX_INT32_TERMS <= len(sources):
            end = min(start + _MAX_INT32_TERMS, stop)
            total += _sum_in_blocks(inputs, sources, weights, start, end)
            start = end
        # Near the end of the list, a block would read past it.
        for k in range(np.uint64(start), np.uint64(stop)):
            total += weights[k] * inputs[sources[k]]
        return np.float64(total)

    return in_integers if inputs.dtype == types.int16 else in_floats


@jit_without_allocation
def _sampled_level(
    field: float, level_table: np.ndarray, inverse_temperature: float, draw: float
) -> int:
    """The index of the level that `maths.staircase.sampled_staircase` draws."""
    count = level_table.shape[1]
    if count == 2:
        gap = level_table[VALUE, 1] - level_table[VALUE, 0]
        log_odds = inverse_temperature * gap * (field - level_table[THRESHOLD, 0])
        if abs(log_odds) > _CERTAIN_LOG_ODDS:
            return int(log_odds > 0 and draw > 0)
        return int(draw * (1 + math.exp(log_odds)) >= 1)
    likeliest = level_index(field, level_table)
    lowest_energy = level_table[COST, likeliest] - field * level_table[VALUE, likeliest]
    total = 0.0
    for level in range(count):
        energy = level_table[COST, level] - field * level_table[VALUE, level]
        total += math.exp(inverse_temperature * (lowest_energy - energy))
    remaining = draw * total
    for level in range(count - 1):
        energy = level_table[COST, level] - field * level_table[VALUE, level]
        remaining -= math.exp(inverse_temperature * (lowest_energy - energy))
        if remaining < 0:
            return level
    return count - 1


@jit_without_allocation
def _decode(codes: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """out[j] = the value of codes[j]."""
    if len(values) == 2:
        # Unlike a look-up, this is vectorised.
        low, high = values[0], values[1]
        for j in range(len(out)):
            out[j] = high if codes[j] else low
    else:
        for j in range(len(out)):
            out[j] = values[codes[j]]


@jit_without_allocation
def _update_row(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    inverse_temperature: float,
    draws: np.ndarray,
    first: int,
    last: int,
    inputs: np.ndarray,
    out: np.ndarray,
) -> None:
    """Update one probe's neurons `first` to `last`, or those turns of an `order`.

    `codes`, `free`, `draws` and `out` are that probe's rows, and `inputs` the values of its codes.
    """
    in_turn = len(order) > 0
    count = level_table.shape[1]
    first_threshold = level_table[THRESHOLD, 0]
    codes_are_indices = len(values) == count
    if count == 2 and not (in_turn or len(free) or inverse_temperature):
        # The usual case. Testing for the others at every neuron costs as much as a short sum.
        for turn in range(np.uint64(first), np.uint64(last)):
            neuron = np.uint64(turn)
            start, stop = offsets[neuron], offsets[neuron + np.uint64(1)]
            total = _neuron_sum(inputs, sources, weights, start, stop)
            out[neuron] = (
                total * scale_and_bias[SCALE, neuron] + scale_and_bias[BIAS, neuron]
                > first_threshold
            )
        return
    for turn in range(np.uint64(first), np.uint64(last)):
        neuron = np.uint64(order[turn] if in_turn else np.int64(turn))
        if len(free) and not free[neuron]:
            out[neuron] = codes[neuron]
            continue
        start, stop = offsets[neuron], offsets[neuron + np.uint64(1)]
        total = _neuron_sum(inputs, sources, weights, start, stop)
        field = total * scale_and_bias[SCALE, neuron] + scale_and_bias[BIAS, neuron]
        if inverse_temperature:
            level = _sampled_level(field, level_table, inverse_temperature, draws[neuron])
        elif count == 2:
            level = int(field > first_threshold)
        else:
            level = level_index(field, level_table)
        out[neuron] = level if codes_are_indices else int(level_table[CODE, level])
        if in_turn:
            inputs[neuron] = values[out[neuron]]


@parallel_kernel
def update_rows(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    inverse_temperature: float,
    draws: np.ndarray,
    out: np.ndarray,
    size: int,
) -> None:
    """One step, for one probe after another. Threads share the neurons unless they go in turn.

    Raises a ValueError unless the sources are below `size`.
    """
    in_turn = len(order) > 0
    inputs = np.empty(size, values.dtype)
    # Turns come in any order, so all of their sources are checked at once.
    chunk = scale_and_bias.shape[1] if in_turn else _CHECKED_NEURONS
    for row in range(len(codes)):
        first, last = tile_range(
            len(codes), 1 if in_turn else scale_and_bias.shape[1], part, parts, row
        )
        if first >= last:
            continue
        if in_turn:
            last = scale_and_bias.shape[1]
        row_codes = codes[row]
        row_free = free[row : row + 1].reshape(-1)
        row_draws = draws[row : row + 1].reshape(-1)
        row_out = out[row]
        _decode(row_codes, values, inputs)
        for start in range(first, last, chunk):
            stop = min(start + chunk, last)
            last_read = min(offsets[stop] + _HALF_BLOCK, len(sources))
            check_sources(sources, offsets[start], last_read, size)
            _update_row(
                offsets,
                sources,
                weights,
                scale_and_bias,
                level_table,
                values,
                row_codes,
                row_free,
                order,
                inverse_temperature,
                row_draws,
                start,
                stop,
                inputs,
                row_out,
            )


@_inline
def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    differ = False
    for j in range(len(first)):
        differ |= first[j] != second[j]
    return not differ


@jit
def settle_rows(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    max_steps: int,
    final: np.ndarray,
    steps: np.ndarray,
    converged: np.ndarray,
) -> None:
    """`maths.dynamics.settle` over `update_rows`, for steps that take less time than its Python."""
    size = scale_and_bias.shape[1]
    check_sources(sources, np.int64(0), len(sources), size)
    inputs = np.empty(size, values.dtype)
    no_draws = np.empty(0, np.float32)
    for row in range(len(codes)):
        earlier = codes[row].copy()
        state = codes[row].copy()
        following = codes[row].copy()
        steps[row] = max_steps
        converged[row] = False
        for step in range(max_steps + 1):
            _decode(state, values, inputs)
            _update_row(
                offsets,
                sources,
                weights,
                scale_and_bias,
                level_table,
                values,
                state,
                free[row : row + 1].reshape(-1),
                order,
                0.0,
                no_draws,
                np.int64(0),
                size,
                inputs,
                following,
            )
            if _are_equal(following, state):
                steps[row] = step
                converged[row] = True
                break
            if step == max_steps or _are_equal(following, earlier):
                if (max_steps - step) % 2:
                    state = following
                break
            earlier, state, following = state, following, earlier
        for j in range(len(state)):
            final[row, j] = state[j]


@jit
def recall_rows(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    levels: np.ndarray,
    thresholds: np.ndarray,
    rows: np.ndarray,
    max_steps: int,
    level_table: np.ndarray,
    start: np.ndarray,
    final: np.ndarray,
    steps: np.ndarray,
    converged: np.ndarray,
    out: np.ndarray,
) -> int:
    """Check, encode, `settle_rows` and decode in one call, for int8 weights on int16 levels.

    Returns the spacing of the levels. It is 0, and nothing is recalled, unless they are evenly
    spaced and `rows` hold nothing else.
    """
    spacing, is_regular = fill_level_table(levels, thresholds, level_table)
    has_gaps = level_table[CODE, -1] != len(levels) - 1
    if not is_regular or spacing == 0 or has_gaps or max(-levels[0], levels[-1]) >= 2**15:
        return 0
    scale_and_bias = np.empty((2, rows.shape[1]))
    if not fill_scale_and_bias(offsets, len(sources), len(weights), scale, bias, scale_and_bias):
        return 0
    # No work is claimed, so these kernels keep to one thread.
    work = np.int64(0)
    no_mask = np.empty((0, 0), np.uint8)
    off_grid = np.empty(1, np.bool_)
    off_grid[0] = False
    encode(work, rows, no_mask, level_table, spacing, start, off_grid)
    if off_grid[0]:
        return 0
    values = np.empty(len(levels), np.int16)
    fill_code_values(level_table, spacing, values)
    network = offsets, sources, weights, scale_and_bias, level_table, values
    no_order = np.empty(0, np.int64)
    settle_rows(*network, start, no_mask, no_order, max_steps, final, steps, converged)
    decode(work, final, level_table, spacing, out)
    return spacing


@_inline
def _threshold_lanes(
    sums: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    neuron: int,
    output: np.ndarray,
) -> None:
    """output[0] = the codes for one neuron's `sums`."""
    scale = scale_and_bias[SCALE, neuron]
    bias = scale_and_bias[BIAS, neuron]
    if level_table.shape[1] > _MAX_SCANNED_LEVELS:
        for lane in range(sums.shape[1]):
            output[0, lane] = level_table[
                CODE, level_index(sums[0, lane] * scale + bias, level_table)
            ]
        return
    for level in range(1, level_table.shape[1]):
        threshold = level_table[THRESHOLD, level - 1]
        code = output.dtype.type(level_table[CODE, level])
        # The first pass also clears what the last neuron left.
        keep = output.dtype.type(0 if level == 1 else 255)
        for lane in range(sums.shape[1]):
            below = output.dtype.type(output[0, lane] & keep)
            output[0, lane] = code if sums[0, lane] * scale + bias > threshold else below


@parallel_kernel
def update_tiles(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    values: np.ndarray,
    codes: np.ndarray,
    free: np.ndarray,
    order: np.ndarray,
    inverse_temperature: float,
    draws: np.ndarray,
    out: np.ndarray,
) -> None:
    """One step, for tiles of probes side by side."""
    in_turn = len(order) > 0
    neurons = scale_and_bias.shape[1]
    tiles = (len(codes) + _LANES - 1) // _LANES
    tile = new_tile(level_table, codes.shape[1], _LANES)
    sums = new_tile(level_table, 1, _LANES)
    output = np.zeros((1, _LANES), out.dtype)
    code_tile = np.zeros((max(codes.shape[1], out.shape[1]), _LANES), out.dtype)
    free_tile = np.ones(code_tile.shape, np.uint8)
    for number in range(tiles):
        first, last = tile_range(tiles, 1 if in_turn else neurons, part, parts, number)
        if first >= last:
            continue
        if in_turn:
            last = neurons
        top = number * _LANES
        used = min(_LANES, len(codes) - top)
        load_tile(codes, top, 0, codes.shape[1], code_tile)
        if len(free):
            load_tile(free, top, 0, free.shape[1], free_tile)
        _decode(code_tile.reshape(-1), values, tile.reshape(-1))
        for turn in range(first, last):
            neuron = np.uint64(order[turn] if in_turn else turn)
            start, stop = offsets[neuron], offsets[neuron + np.uint64(1)]
            sum_neuron(tile, sources, weights, start, stop, sums, 0)
            if inverse_temperature:
                for lane in range(used):
                    field = (
                        sums[0, lane] * scale_and_bias[SCALE, neuron] + scale_and_bias[BIAS, neuron]
                    )
                    draw = draws[top + lane, neuron]
                    level = _sampled_level(field, level_table, inverse_temperature, draw)
                    output[0, lane] = level_table[CODE, level]
            else:
                _threshold_lanes(sums, scale_and_bias, level_table, neuron, output)
            for lane in range(_LANES):
                new, old = output[0, lane], code_tile[neuron, lane]
                code_tile[neuron, lane] = new if free_tile[neuron, lane] else old
            if in_turn:
                for lane in range(used):
                    tile[neuron, lane] = values[code_tile[neuron, lane]]
        store_tile(out, top, first, last, code_tile[first:])


@_inline
def _parabolic_step(distance: float) -> float:
    ramp = distance if distance > -1.0 else -1.0
    ramp = ramp if ramp < 1.0 else 1.0
    return (1 + ramp * (2 - abs(ramp))) * 0.5


@_inline
def _parabolic_level(field: float, level: int, slope: float, level_table: np.ndarray) -> float:
    # At either end the missing neighbour is the level itself, whose step has no height.
    above = np.uint64(min(level + 1, level_table.shape[1] - 1))
    below = np.uint64(max(level - 1, 0))
    value = level_table[VALUE, np.uint64(level)]
    rise = _parabolic_step((field - level_table[THRESHOLD, np.uint64(level)]) * slope)
    fall = _parabolic_step((level_table[THRESHOLD, below] - field) * slope)
    return (
        value
        + (level_table[VALUE, above] - value) * rise
        - (value - level_table[VALUE, below]) * fall
    )


@jit
def _soft_sweep(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    neurons: np.ndarray,
    slopes: np.ndarray,
    grid: float,
    free_tile: np.ndarray,
    used: int,
    tile: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """One sweep of `maths.dynamics.anneal` over these `neurons`, for the `used` lanes of a tile."""
    count = level_table.shape[1]
    first_threshold = level_table[THRESHOLD, 0]
    low = level_table[VALUE, 0]
    gap = level_table[VALUE, 1] - low
    inverse_grid = 1 / grid
    levels = np.empty(used, np.uint64)
    for index in neurons:
        sum_neuron(tile, sources, weights, offsets[index], offsets[index + 1], sums, 0)
        # An unsigned index spares the inner loops numba's test for a negative one.
        neuron = np.uint64(index)
        scale = scale_and_bias[SCALE, neuron]
        bias = scale_and_bias[BIAS, neuron]
        slope = slopes[neuron]
        if count == 2:
            for lane in range(sums.shape[1]):
                distance = sums[0, lane] * scale + bias - first_threshold
                output = low + gap * _parabolic_step(distance * slope)
                new = tile.dtype.type(np.rint(output * inverse_grid) * grid)
                old = tile[neuron, lane]
                out[neuron, lane] = new if free_tile[neuron, lane] else old
            continue
        # A binary search in which the lanes go together, so that none waits for a look-up.
        levels[:] = 0
        size = count - 1
        while size:
            half = np.uint64(max(size >> 1, 1))
            for lane in range(used):
                threshold = level_table[THRESHOLD, levels[lane] + half - np.uint64(1)]
                levels[lane] += half * np.uint64(threshold < sums[0, lane] * scale + bias)
            size -= np.int64(half)
        for lane in range(used):
            old = tile[neuron, lane]
            field = sums[0, lane] * scale + bias
            output = _parabolic_level(field, np.int64(levels[lane]), slope, level_table)
            new = tile.dtype.type(np.rint((old + output) / 2 * inverse_grid) * grid)
            out[neuron, lane] = new if free_tile[neuron, lane] else old


@parallel_kernel
def complete(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    slopes: np.ndarray,
    gains: np.ndarray,
    grid: float,
    free: np.ndarray,
    codes: np.ndarray,
) -> None:
    """`anneal` and one hard step on the `free` positions, in place, summing in `start`'s dtype."""
    size = scale_and_bias.shape[1]
    width = codes.shape[1]
    lanes = TILE_BYTES // start.itemsize
    sums = new_tile(start, 1, lanes)
    tile = new_tile(start, width, lanes)
    next_tile = new_tile(start, width, lanes)
    code_tile = np.zeros((width, lanes), codes.dtype)
    free_tile = np.zeros((width, lanes), np.uint8)
    output = np.zeros((1, lanes), codes.dtype)
    free_neurons = np.empty(size, np.int64)
    for number in range(*thread_range((len(codes) + lanes - 1) // lanes, part, parts)):
        top = number * lanes
        used = min(lanes, len(codes) - top)
        load_tile(codes, top, 0, width, code_tile)
        load_tile(free, top, 0, width, free_tile)
        _decode(code_tile.reshape(-1), values, tile.reshape(-1))
        free_count = 0
        for neuron in range(size):
            neutral = start[neuron]
            any_free = np.uint8(0)
            for lane in range(lanes):
                value = tile[neuron, lane]
                is_free = free_tile[neuron, lane]
                tile[neuron, lane] = next_tile[neuron, lane] = neutral if is_free else value
                any_free = np.uint8(any_free | is_free)
            if any_free:
                free_neurons[free_count] = neuron
                free_count += 1
        neurons = free_neurons[:free_count]
        network = offsets, sources, weights, scale_and_bias, level_table
        for gain in gains:
            _soft_sweep(
                *network, neurons, slopes * gain, grid, free_tile, used, tile, sums, next_tile
            )
            tile, next_tile = next_tile, tile
        for neuron in neurons:
            sum_neuron(tile, sources, weights, offsets[neuron], offsets[neuron + 1], sums, 0)
            _threshold_lanes(sums, scale_and_bias, level_table, neuron, output)
            for lane in range(lanes):
                new, old = output[0, lane], code_tile[neuron, lane]
                code_tile[neuron, lane] = new if free_tile[neuron, lane] else old
        store_tile(codes, top, 0, size, code_tile)
