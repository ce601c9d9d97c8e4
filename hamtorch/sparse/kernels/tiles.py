"""The loops of `sparse.products`. A tile is (size, lanes): many rows of a batch, side by side."""

from functools import partial

import numpy as np

from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range, tile_range
from hamtorch.sparse.kernels.vectors import (
    BLOCK,
    correlate_neuron,
    spread_neuron,
    sum_neuron,
    transpose_block,
)


@jit
def fit(offsets: np.ndarray, sources: np.ndarray, size: int) -> bool:
    sound = offsets[0] == 0 and offsets[-1] == len(sources)
    for neuron in range(len(offsets) - 1):
        sound &= offsets[neuron] <= offsets[neuron + 1]
    largest = sources.dtype.type(0)
    for k in range(len(sources)):
        largest = max(largest, sources[k])
    return sound and largest < size


@jit
def transpose(
    source: np.ndarray, out: np.ndarray, rows: int, columns: int, out_stride: int
) -> None:
    """Turn the first `rows` and `columns` of `source` into rows that are `out_stride` apart."""
    whole_rows, whole_columns = rows - rows % BLOCK, columns - columns % BLOCK
    stride, flat = source.shape[1], out.reshape(-1)
    for i in range(0, whole_rows, BLOCK):
        for j in range(0, whole_columns, BLOCK):
            transpose_block(source, i * stride + j, stride, out, j * out_stride + i, out_stride)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            flat[j * out_stride + i] = source[i, j]


@parallel_kernel
def to_tiles(part: int, parts: int, rows: np.ndarray, tiles: np.ndarray) -> None:
    _, size, lanes = tiles.shape
    for number in range(*thread_range(len(tiles), part, parts)):
        used = min(lanes, len(rows) - number * lanes)
        if used < lanes:
            tiles[number] = 0
        transpose(rows[number * lanes :], tiles[number], used, size, lanes)


@parallel_kernel
def from_tiles(part: int, parts: int, tiles: np.ndarray, rows: np.ndarray) -> None:
    _, size, lanes = tiles.shape
    for number in range(*thread_range(len(tiles), part, parts)):
        used = max(0, min(lanes, len(rows) - number * lanes))
        transpose(tiles[number], rows[number * lanes :], size, used, size)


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
    for number in range(len(tiles)):
        tile, sums = tiles[number], out[number]
        for neuron in range(*tile_range(len(tiles), len(sums), part, parts, number)):
            sum_neuron(tile, sources, weights, offsets[neuron], offsets[neuron + 1], sums, neuron)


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
    # Neurons share inputs, so a tile cannot be split among threads.
    for number in range(*thread_range(len(tiles), part, parts)):
        tile, sums = tiles[number], out[number]
        sums[:] = 0
        for neuron in range(len(tile)):
            start, stop = offsets[neuron], offsets[neuron + 1]
            spread_neuron(sums, sources, weights, start, stop, tile, neuron)


@parallel_kernel
def weight_gradient(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    inputs: np.ndarray,
    gradients: np.ndarray,
    out: np.ndarray,
) -> None:
    for number in range(len(inputs)):
        tile, errors = inputs[number], gradients[number]
        for neuron in range(*thread_range(len(errors), part, parts)):
            start, stop = offsets[neuron], offsets[neuron + 1]
            correlate_neuron(tile, sources, out, start, stop, errors, neuron)


@partial(jit, inline="always")
def row_sum(
    row: np.ndarray, sources: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> float:
    """One neuron's sum for one row. Four running totals keep each addition from waiting."""
    a = b = c = d = row.dtype.type(0)
    one, k, end = np.uint64(1), np.uint64(start), np.uint64(stop)
    two, three = one + one, one + one + one
    while k + three < end:
        a += row.dtype.type(weights[k]) * row[sources[k]]
        b += row.dtype.type(weights[k + one]) * row[sources[k + one]]
        c += row.dtype.type(weights[k + two]) * row[sources[k + two]]
        d += row.dtype.type(weights[k + three]) * row[sources[k + three]]
        k += two + two
    while k < end:
        a += row.dtype.type(weights[k]) * row[sources[k]]
        k += one
    return (a + b) + (c + d)


@parallel_kernel
def product_of_rows(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    for number in range(len(rows)):
        row = rows[number]
        for neuron in range(*thread_range(out.shape[1], part, parts)):
            out[number, neuron] = row_sum(
                row, sources, weights, offsets[neuron], offsets[neuron + 1]
            )
