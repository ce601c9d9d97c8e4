"""Steps in integers: int8 weights on byte codes, in tiles of 64 probes side by side.

A neuron's `integer_thresholds` apply to its sum of weight × code. Its new code adds up the
`code_steps` of the thresholds that this sum exceeds. The number of rows is a multiple of `BLOCK`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hamtorch.sparse.kernels.codes import CODE, THRESHOLD, VALUE
from hamtorch.sparse.kernels.lists import BIAS, SCALE
from hamtorch.sparse.kernels.threads import (
    CACHE_LINE,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.tiles import load_tile, new_tile, store_tile
from hamtorch.sparse.kernels.vectors import (
    BLOCK,
    BYTE_LANES,
    INT8,
    INT32,
    INT64,
    Emitter,
)

# An int32 holds the sum of so many int8 weights. A neuron with more is said to have no bound.
_MAX_FAN_IN = 2**23
# Which probes each of four vectors of sums holds. This is the order in which x86 interleaves bytes.
_LANE_GROUPS = [
    [*range(first, first + 8), *range(first + 16, first + 24)] for first in (0, 8, 32, 40)
]


def padded_width(count: int) -> int:
    """An odd number of cache lines. Rows a power of two apart would evict one another."""
    lines = (count + CACHE_LINE - 1) // CACHE_LINE
    return (lines | 1) * CACHE_LINE


@parallel_kernel
def find_integer_thresholds(
    part: int,
    parts: int,
    offsets: np.ndarray,
    weights: np.ndarray,
    scale_and_bias: np.ndarray,
    level_table: np.ndarray,
    spacing: int,
    integer_thresholds: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Fill `integer_thresholds` (out, thresholds) with the largest sum at or below each one.

    Bisecting on the very arithmetic of the field makes every tie fall as it does there. `bounds`
    (out,) gets the largest magnitude of each neuron's sum.
    """
    for neuron in range(*thread_range(len(integer_thresholds), part, parts)):
        start, stop = np.uint64(offsets[neuron]), np.uint64(offsets[neuron + 1])
        if stop - start > _MAX_FAN_IN:
            bounds[neuron] = np.iinfo(np.int64).max
            continue
        total = np.int32(0)
        magnitude = np.int32(0)
        for k in range(start, stop):
            total = np.int32(total + weights[k])
            magnitude = np.int32(magnitude + abs(np.int32(weights[k])))
        bound = np.int64(level_table[CODE, -1]) * ((magnitude + abs(total)) // 2)
        bounds[neuron] = bound
        base = level_table[VALUE, 0] * total
        scale = scale_and_bias[SCALE, neuron]
        bias = scale_and_bias[BIAS, neuron]
        for level in range(integer_thresholds.shape[1]):
            threshold = level_table[THRESHOLD, level]
            estimate = ((threshold - bias) / scale - base) / spacing
            # The first two trials are the estimate and its neighbour, which nearly always suffice.
            trial = np.int64(np.floor(min(max(estimate, -bound), bound)))
            below, above = -bound - 1, bound + 1
            is_first = True
            while above - below > 1:
                if (base + spacing * trial) * scale + bias <= threshold:
                    below = trial
                    neighbour = trial + 1
                else:
                    above = trial
                    neighbour = trial - 1
                trial = neighbour if is_first else (below + above) // 2
                is_first = False
            integer_thresholds[neuron, level] = below


def _pair_products(code: Emitter, inputs: Any, factors: Any, sum_type: Any) -> Any:
    """Unsigned bytes times signed bytes, with each two neighbouring products added."""
    builder = code.builder
    features = code.context.codegen().magic_tuple()[2].split(",")
    if "+avx2" in features and sum_type.element.width == 16:
        # This instruction saturates, but sums are 16 bits wide only if none can get that far.
        return code.call("llvm.x86.avx2.pmadd.ub.sw", sum_type, inputs, factors)

    def products(first_lane: int) -> Any:
        lanes = list(range(first_lane, 2 * sum_type.count, 2))
        wide_inputs = builder.zext(code.shuffle(inputs, inputs, lanes), sum_type)
        wide_factors = builder.sext(code.shuffle(factors, factors, lanes), sum_type)
        return builder.mul(wide_inputs, wide_factors)

    return builder.add(products(0), products(1))


@intrinsic
def _update_neuron(
    _: Any,
    tile: Any,
    offsets: Any,
    sources: Any,
    weights: Any,
    integer_thresholds: Any,
    code_steps: Any,
    neuron: Any,
    out: Any,
    row: Any,
) -> Any:
    """Write one neuron's codes for a tile to that `row` of `out`.

    The sums take the integer type of `integer_thresholds`, which the caller has made wide enough.
    """
    sum_type = ir.VectorType(ir.IntType(integer_thresholds.dtype.bitwidth), BLOCK)
    row_type = ir.VectorType(INT8, BYTE_LANES)
    pair_type = ir.VectorType(INT8, 2)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = Emitter(context, builder, signature, arguments)
        tile, offsets, sources, weights, integer_thresholds, code_steps, neuron, out, row = (
            code.arguments
        )
        start = code.item(offsets, neuron)
        stop = code.item(offsets, builder.add(neuron, INT64(1)))

        def add_two(sums: list[Any], first: Any, second: Any, weight_pair: Any) -> list[Any]:
            first_row = code.tile_row(tile, sources, first, row_type)
            second_row = code.tile_row(tile, sources, second, row_type)
            factors = code.shuffle(weight_pair, weight_pair, [0, 1] * BLOCK)
            new_sums = []
            for total, lanes in zip(sums, _LANE_GROUPS, strict=True):
                interleaved = [lane + side for lane in lanes for side in (0, BYTE_LANES)]
                inputs = code.shuffle(first_row, second_row, interleaved)
                new_sums.append(builder.add(total, _pair_products(code, inputs, factors, sum_type)))
            return new_sums

        def add_pair(sums: list[Any], pair: Any) -> list[Any]:
            first = builder.add(start, builder.shl(pair, INT64(1)))
            weight_pair = code.load(code.vector_at(weights, first, pair_type))
            return add_two(sums, first, builder.add(first, INT64(1)), weight_pair)

        def add_unpaired(sums: list[Any], last: Any) -> list[Any]:
            weight = code.item(weights, last)
            weight_pair = builder.insert_element(pair_type(None), weight, INT32(0))
            return add_two(sums, last, last, weight_pair)

        fan_in = builder.sub(stop, start)
        sums = [sum_type(None)] * len(_LANE_GROUPS)
        sums = code.fold(INT64(0), builder.lshr(fan_in, INT64(1)), sums, add_pair)
        after_pairs = builder.sub(stop, builder.and_(fan_in, INT64(1)))
        sums = code.fold(after_pairs, stop, sums, add_unpaired)

        threshold_count = context.make_array(signature.args[5])(
            context, builder, arguments[5]
        ).nitems
        lane_order = [lane for lanes in _LANE_GROUPS for lane in lanes]
        to_probe_order = [lane_order.index(lane) for lane in range(BYTE_LANES)]

        def add_step(outputs: list[Any], index: Any) -> list[Any]:
            threshold = code.item(
                integer_thresholds, builder.add(builder.mul(neuron, threshold_count), index)
            )
            above = [
                builder.icmp_signed(">", total, code.splat(threshold, BLOCK)) for total in sums
            ]
            low = code.shuffle(above[0], above[1], list(range(2 * BLOCK)))
            high = code.shuffle(above[2], above[3], list(range(2 * BLOCK)))
            exceeds = code.shuffle(low, high, to_probe_order)
            code_step = code.splat(code.item(code_steps, index), BYTE_LANES)
            return [builder.add(outputs[0], builder.select(exceeds, code_step, row_type(None)))]

        (output,) = code.fold(INT64(0), threshold_count, [row_type(None)], add_step)
        code.store(output, code.row_at(out, row, row_type))

    arguments = tile, offsets, sources, weights, integer_thresholds, code_steps, neuron, out, row
    return types.void(*arguments), emit


@parallel_kernel
def step(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    integer_thresholds: np.ndarray,
    code_steps: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Update every neuron at once."""
    tiles = (len(codes) + BYTE_LANES - 1) // BYTE_LANES
    width = out.shape[1]
    tile = new_tile(codes, codes.shape[1], BYTE_LANES)
    outputs = new_tile(codes, width, BYTE_LANES)
    outputs[len(integer_thresholds) :] = 0
    network = offsets, sources, weights, integer_thresholds, code_steps
    for number in range(tiles):
        first_block, last_block = tile_range(tiles, width // BLOCK, part, parts, number)
        if first_block >= last_block:
            continue
        first, last = first_block * BLOCK, last_block * BLOCK
        load_tile(codes, number * BYTE_LANES, 0, len(tile), tile)
        for neuron in range(first, min(last, len(integer_thresholds))):
            _update_neuron(tile, *network, neuron, outputs, neuron)
        store_tile(out, number * BYTE_LANES, first, last, outputs[first:])


@parallel_kernel
def sweep(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    integer_thresholds: np.ndarray,
    code_steps: np.ndarray,
    order: np.ndarray,
    free: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Update neurons in `order`, in place. `free` is 255 where one may change, or has no rows."""
    tiles = (len(codes) + BYTE_LANES - 1) // BYTE_LANES
    width = codes.shape[1]
    has_clamps = len(free) > 0
    tile = new_tile(codes, width, BYTE_LANES)
    mask = new_tile(codes, free.shape[1], BYTE_LANES)
    output = new_tile(codes, 1, BYTE_LANES)
    network = offsets, sources, weights, integer_thresholds, code_steps
    for number in range(*thread_range(tiles, part, parts)):
        load_tile(codes, number * BYTE_LANES, 0, width, tile)
        load_tile(free, number * BYTE_LANES, 0, len(mask), mask)
        for index in order:
            neuron = np.uint64(index)
            if not has_clamps:
                _update_neuron(tile, *network, neuron, tile, neuron)
                continue
            _update_neuron(tile, *network, neuron, output, 0)
            for lane in range(BYTE_LANES):
                tile[neuron, lane] ^= (tile[neuron, lane] ^ output[0, lane]) & mask[neuron, lane]
        store_tile(codes, number * BYTE_LANES, 0, width, tile)
