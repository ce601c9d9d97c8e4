"""The loops of `sparse.products`: a sparse matrix W times many rows, and the two gradients.

A tile (size, lanes) is `lanes` rows of a batch, transposed. One connection then reads its input
for all those rows as one contiguous vector, and a neuron's sums stay in registers. Neuron i owns
the connections offsets[i] to offsets[i + 1], and `sources` is unsigned.

The order of every sum is fixed by the sizes alone, so results do not depend on the thread count.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hamtorch.sparse.kernels import TILE_BYTES
from hamtorch.sparse.kernels.lists import check_offsets, check_sources
from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit,
    jit_inline,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.vectors import (
    BLOCK,
    INT32,
    Emitter,
    NeuronEmitter,
    add_neuron,
    neuron_intrinsic,
    sum_neuron,
    transpose_block,
)

# Neurons that pass through a buffer together on their way to or from rows. As a tile they take
# 16 KiB, half of the smallest first-level cache in use.
_GROUP = 64
# The input gradient cannot split a tile among threads, since neurons share inputs. Tiles of half
# the width divide more evenly.
_NARROW_TILE_BYTES = TILE_BYTES // 2
# A pass over the neurons aims to read this much of a tile, which stays in the first-level cache.
_PASS_BYTES = 24 * 2**10
# With fewer connections for each neuron, a pass costs more to start than the cache saves.
_MIN_PASS_CONNECTIONS = 32


def _emit_scatter(code: NeuronEmitter) -> None:
    """tile[sources[k]] += values[k] × rows[row]."""
    gradients = code.load(code.neuron_pointer)
    with cgutils.for_range(code.builder, code.stop, start=code.start) as loop:
        pointer = code.input_pointer(loop.index)
        sums = code.multiply_add(gradients, code.weight(loop.index), code.load(pointer))
        code.store(sums, pointer)


def _emit_dot_products(code: NeuronEmitter) -> None:
    """values[k] += tile[sources[k]] · rows[row]."""
    builder = code.builder
    gradients = code.load(code.neuron_pointer)
    with cgutils.for_range(builder, code.stop, start=code.start) as loop:
        inputs = code.load(code.input_pointer(loop.index))
        terms = builder.fmul(inputs, gradients, flags=("contract",))
        while terms.type.count > 1:
            half = terms.type.count // 2
            low = code.shuffle(terms, terms, list(range(half)))
            high = code.shuffle(terms, terms, list(range(half, 2 * half)))
            terms = builder.fadd(low, high, flags=("contract",))
        pointer = builder.gep(code.values, [loop.index])
        total = builder.fadd(builder.load(pointer), builder.extract_element(terms, INT32(0)))
        builder.store(total, pointer)


_scatter_neuron = neuron_intrinsic(_emit_scatter, TILE_BYTES)
_scatter_neuron_narrow = neuron_intrinsic(_emit_scatter, _NARROW_TILE_BYTES)
_dot_neuron = neuron_intrinsic(_emit_dot_products, TILE_BYTES)


@jit
def check_connections(
    offsets: np.ndarray, sources: np.ndarray, size: int, first: int, last: int
) -> None:
    """Raise unless neurons `first` to `last` have connections that read from `size` inputs."""
    check_offsets(offsets, len(sources))
    check_sources(sources, offsets[first], offsets[last], size)


@jit
def _transpose(
    source: np.ndarray,
    start: int,
    stride: int,
    out: np.ndarray,
    out_start: int,
    out_stride: int,
    rows: int,
    columns: int,
) -> None:
    """out[out_start + j × out_stride + i] = source[start + i × stride + j], in flat arrays."""
    block_rows = rows - rows % BLOCK
    block_columns = columns - columns % BLOCK
    # Go along the rows that are further apart. Across them, accesses crowd into few cache sets.
    is_along_out = out_stride > stride
    outer_stop = block_columns if is_along_out else block_rows
    inner_stop = block_rows if is_along_out else block_columns
    for outer in range(0, outer_stop, BLOCK):
        for inner in range(0, inner_stop, BLOCK):
            i = inner if is_along_out else outer
            j = outer if is_along_out else inner
            read = start + i * stride + j
            transpose_block(source, read, stride, out, out_start + j * out_stride + i, out_stride)
    for i in range(rows):
        for j in range(block_columns if i < block_rows else 0, columns):
            out[out_start + j * out_stride + i] = source[start + i * stride + j]


@jit
def new_tile(like: np.ndarray, size: int, lanes: int) -> np.ndarray:
    """An uninitialised tile (size, lanes) in the dtype of `like`."""
    return aligned_bytes(size * lanes * like.itemsize).view(like.dtype).reshape(size, lanes)


@jit
def load_tile(rows: np.ndarray, top: int, first: int, last: int, tile: np.ndarray) -> None:
    """Fill `tile` from rows[top : top + lanes, first:last], and with zeros past the last row."""
    batch, size = rows.shape
    lanes = tile.shape[1]
    used = min(lanes, batch - top)
    flat = tile.reshape(-1)
    if used < lanes:
        flat[:] = 0
    _transpose(rows.reshape(-1), top * size + first, size, flat, 0, lanes, used, last - first)


@jit
def store_tile(rows: np.ndarray, top: int, first: int, last: int, tile: np.ndarray) -> None:
    """The reverse of `load_tile`."""
    batch, size = rows.shape
    lanes = tile.shape[1]
    used = min(lanes, batch - top)
    flat = tile.reshape(-1)
    _transpose(flat, 0, lanes, rows.reshape(-1), top * size + first, size, last - first, used)


@jit
def _scale_tile(tile: np.ndarray, scale: np.ndarray) -> None:
    """Multiply each of the first rows of `tile` by its `scale`."""
    for row in range(len(scale)):
        factor = scale[row]
        if factor != 1:
            for lane in range(tile.shape[1]):
                tile[row, lane] *= factor


@jit_without_allocation
def count_passes(offsets: np.ndarray, tile_bytes: int) -> int:
    """The passes in which to go through these neurons, if they read so many bytes of a tile."""
    passes = max(-(-tile_bytes // _PASS_BYTES), 1)
    return passes if offsets[-1] >= _MIN_PASS_CONNECTIONS * passes * len(offsets) else 1


@jit_inline
def _pass_range(offsets: np.ndarray, neuron: int, low: float, high: float) -> tuple[int, int]:
    """A neuron's connections from the fraction `low` of them to `high`.

    Sources are usually in order, so the same fraction of each neuron reads about the same inputs.
    """
    start = offsets[neuron]
    count = offsets[neuron + 1] - start
    if high - low == 1:
        return start, start + count
    return start + int(low * count), start + int(high * count)


@jit_inline
def sum_neurons(
    tile: np.ndarray,
    connections: tuple[np.ndarray, np.ndarray, np.ndarray],
    scale: np.ndarray,
    bias: np.ndarray,
    first: int,
    last: int,
    passes: int,
    sums: np.ndarray,
    first_row: int,
    row_step: int,
) -> None:
    """Put scale × (W tile) + bias for neurons `first` to `last` in evenly spaced rows of `sums`.

    `connections` are the offsets, sources and weights. `passes` does not change the result.
    """
    offsets, sources, weights = connections
    for number in range(passes):
        low, high = number / passes, (number + 1) / passes
        for neuron in range(first, last):
            row = first_row + (neuron - first) * row_step
            start, stop = _pass_range(offsets, neuron, low, high)
            if number == 0:
                sum_neuron(tile, sources, weights, start, stop, sums, row)
            else:
                add_neuron(tile, sources, weights, start, stop, sums, row)
            if number == passes - 1:
                _scale_and_shift(sums, row, scale[neuron], bias[neuron])


@jit_inline
def dot_neurons(
    tile: np.ndarray,
    connections: tuple[np.ndarray, np.ndarray, np.ndarray],
    first: int,
    last: int,
    passes: int,
    gradients: np.ndarray,
    first_row: int,
    row_step: int,
) -> None:
    """The weight gradient of `sum_neurons`, unscaled. It is added to the last of `connections`."""
    offsets, sources, out = connections
    for number in range(passes):
        low, high = number / passes, (number + 1) / passes
        for neuron in range(first, last):
            row = first_row + (neuron - first) * row_step
            start, stop = _pass_range(offsets, neuron, low, high)
            _dot_neuron(tile, sources, out, start, stop, gradients, row)


@parallel_kernel
def linear(
    part: int,
    parts: int,
    rows: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """out (batch, neurons) = scale × (rows Wᵀ) + bias.

    Each thread makes the tiles that it reads, so they start in its own cache.
    """
    batch, size = rows.shape
    neurons = out.shape[1]
    check_connections(offsets, sources, size, 0, neurons)
    lanes = TILE_BYTES // rows.itemsize
    tiles = -(-batch // lanes)
    groups = -(-neurons // _GROUP)
    inputs = new_tile(rows, size, lanes)
    sums = new_tile(rows, _GROUP, lanes)
    connections = offsets, sources, weights
    passes = count_passes(offsets, inputs.nbytes)
    for tile in range(tiles):
        first_group, last_group = tile_range(tiles, groups, part, parts, tile)
        if first_group < last_group:
            load_tile(rows, tile * lanes, 0, size, inputs)
        for group in range(first_group, last_group):
            first = group * _GROUP
            last = min(first + _GROUP, neurons)
            sum_neurons(inputs, connections, scale, bias, first, last, passes, sums, 0, 1)
            store_tile(out, tile * lanes, first, last, sums)


@intrinsic
def _scale_and_shift(_: Any, tile: Any, row: Any, scale: Any, bias: Any) -> Any:
    """tile[row] = tile[row] × scale + bias, rounded twice as torch's two operations would."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code = Emitter(context, builder, signature, arguments)
        data, number, factor, shift = code.arguments
        lanes = 8 * TILE_BYTES // tile.dtype.bitwidth
        row_type = ir.VectorType(factor.type, lanes)
        pointer = code.row_at(data, number, row_type)
        scaled = builder.fmul(code.load(pointer), code.splat(factor, lanes))
        code.store(builder.fadd(scaled, code.splat(shift, lanes)), pointer)

    return types.void(tile, row, tile.dtype, tile.dtype), emit


@partial(jit, inline="always")
def row_sum(
    row: np.ndarray, sources: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> float:
    """One neuron's sum for one row. Four running totals keep each addition from waiting."""
    a = b = c = d = row.dtype.type(0)
    # Unsigned indices spare numba the test for negative ones.
    k = np.uint64(start)
    end = np.uint64(stop)
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    while k + three < end:
        a += row.dtype.type(weights[k]) * row[sources[k]]
        b += row.dtype.type(weights[k + one]) * row[sources[k + one]]
        c += row.dtype.type(weights[k + two]) * row[sources[k + two]]
        d += row.dtype.type(weights[k + three]) * row[sources[k + three]]
        k += four
    while k < end:
        a += row.dtype.type(weights[k]) * row[sources[k]]
        k += one
    return (a + b) + (c + d)


@parallel_kernel
def linear_by_rows(
    part: int,
    parts: int,
    rows: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """`linear` without tiles, for a few rows."""
    first, last = thread_range(out.shape[1], part, parts)
    check_connections(offsets, sources, rows.shape[1], first, last)
    for number in range(len(rows)):
        row = rows[number]
        for neuron in range(first, last):
            total = row_sum(row, sources, weights, offsets[neuron], offsets[neuron + 1])
            out[number, neuron] = total * scale[neuron] + bias[neuron]


@parallel_kernel
def linear_backward(
    part: int,
    parts: int,
    gradient: np.ndarray,
    rows: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    input_gradient: np.ndarray,
    weight_gradient: np.ndarray,
    bias_gradient: np.ndarray,
) -> None:
    """Fill those of `linear`'s gradients that are not empty."""
    batch, size = rows.shape
    neurons = gradient.shape[1]
    check_connections(offsets, sources, size, 0, neurons)

    lanes = _NARROW_TILE_BYTES // rows.itemsize
    first_tile, last_tile = thread_range(-(-len(input_gradient) // lanes), part, parts)
    sums = new_tile(rows, size, lanes)
    gradients = new_tile(rows, _GROUP, lanes)
    for tile in range(first_tile, last_tile):
        sums.reshape(-1)[:] = 0
        for first in range(0, neurons, _GROUP):
            last = min(first + _GROUP, neurons)
            load_tile(gradient, tile * lanes, first, last, gradients)
            _scale_tile(gradients, scale[first:last])
            for neuron in range(first, last):
                row = neuron - first
                start, stop = offsets[neuron], offsets[neuron + 1]
                _scatter_neuron_narrow(sums, sources, weights, start, stop, gradients, row)
        store_tile(input_gradient, tile * lanes, 0, size, sums)

    first_neuron, last_neuron = thread_range(neurons, part, parts)
    if len(bias_gradient):
        totals = bias_gradient[first_neuron:last_neuron]
        totals[:] = 0
        for number in range(batch):
            terms = gradient[number, first_neuron:last_neuron]
            for neuron in range(len(totals)):
                totals[neuron] += terms[neuron]
    if len(weight_gradient) == 0:
        return
    weight_gradient[offsets[first_neuron] : offsets[last_neuron]] = 0
    lanes = TILE_BYTES // rows.itemsize
    inputs = new_tile(rows, size, lanes)
    gradients = new_tile(rows, _GROUP, lanes)
    connections = offsets, sources, weight_gradient
    passes = count_passes(offsets, inputs.nbytes)
    for top in range(0, batch, lanes):
        load_tile(rows, top, 0, size, inputs)
        for first in range(first_neuron, last_neuron, _GROUP):
            last = min(first + _GROUP, last_neuron)
            load_tile(gradient, top, first, last, gradients)
            _scale_tile(gradients, scale[first:last])
            dot_neurons(inputs, connections, first, last, passes, gradients, 0, 1)


@parallel_kernel
def product(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    tiles: np.ndarray,
    out: np.ndarray,
) -> None:
    """out (tiles, neurons, lanes) = W tiles. The caller has checked the connections."""
    for number in range(len(tiles)):
        inputs = tiles[number]
        sums = out[number]
        for neuron in range(*tile_range(len(tiles), len(sums), part, parts, number)):
            sum_neuron(inputs, sources, weights, offsets[neuron], offsets[neuron + 1], sums, neuron)


@parallel_kernel
def transposed_product(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    tiles: np.ndarray,
    out: np.ndarray,
) -> None:
    """out (tiles, size, lanes) = Wᵀ tiles. The caller has checked the connections."""
    for number in range(*thread_range(len(tiles), part, parts)):
        gradients = tiles[number]
        sums = out[number]
        sums[:] = 0
        for neuron in range(len(gradients)):
            start, stop = offsets[neuron], offsets[neuron + 1]
            _scatter_neuron(sums, sources, weights, start, stop, gradients, neuron)


@parallel_kernel
def weight_gradient(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    input_tiles: np.ndarray,
    gradient_tiles: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each connection's input · its neuron's gradient to `out`. The caller has checked them."""
    for number in range(len(input_tiles)):
        inputs = input_tiles[number]
        gradients = gradient_tiles[number]
        for neuron in range(*thread_range(len(gradients), part, parts)):
            start, stop = offsets[neuron], offsets[neuron + 1]
            _dot_neuron(inputs, sources, out, start, stop, gradients, neuron)


@parallel_kernel
def scatter_weights(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """out (neurons, size) = W."""
    first, last = thread_range(len(out), part, parts)
    check_connections(offsets, sources, out.shape[1], first, last)
    for neuron in range(first, last):
        row = out[neuron]
        row[:] = 0
        for k in range(np.uint64(offsets[neuron]), np.uint64(offsets[neuron + 1])):
            row[sources[k]] += weights[k]


@parallel_kernel
def gather_weights(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    matrix: np.ndarray,
    out: np.ndarray,
) -> None:
    """out[k] = connection k's entry of `matrix` (neurons, size)."""
    first, last = thread_range(len(matrix), part, parts)
    check_connections(offsets, sources, matrix.shape[1], first, last)
    for neuron in range(first, last):
        row = matrix[neuron]
        for k in range(np.uint64(offsets[neuron]), np.uint64(offsets[neuron + 1])):
            out[k] = row[sources[k]]
