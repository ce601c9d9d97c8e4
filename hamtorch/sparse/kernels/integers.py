"""Steps in whole numbers: int8 weights on byte codes, in tiles of 64 probes side by side.

A neuron's code is the sum of the `rises` whose `cuts` its sum exceeds. Rows come in whole blocks.
"""

import numpy as np

from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.vectors import BLOCK, BYTE_LANES, fire_neuron, transpose_block


def padded_width(count: int) -> int:
    """An odd number of cache lines. Rows a power of two apart would evict one another."""
    return (-(-count // 64) | 1) * 64


@jit
def load_tile(rows: np.ndarray, top: int, tile: np.ndarray) -> None:
    """Lay up to 64 rows of bytes, from `top` on, side by side in `tile`."""
    width = rows.shape[1]
    for lane in range(0, min(BYTE_LANES, len(rows) - top), BLOCK):
        for j in range(0, width, BLOCK):
            at = (top + lane) * width + j
            transpose_block(rows, at, width, tile, j * BYTE_LANES + lane, BYTE_LANES)


@jit
def _store_tile(tile: np.ndarray, top: int, first: int, last: int, rows: np.ndarray) -> None:
    width = rows.shape[1]
    for lane in range(0, min(BYTE_LANES, len(rows) - top), BLOCK):
        for j in range(first, last, BLOCK):
            at = (top + lane) * width + j
            transpose_block(tile, j * BYTE_LANES + lane, BYTE_LANES, rows, at, width)


@parallel_kernel
def step(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    cuts: np.ndarray,
    rises: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Every neuron at once."""
    tiles, width = -(-len(codes) // BYTE_LANES), out.shape[1]
    tile, fired = aligned_bytes(codes.shape[1] * BYTE_LANES), aligned_bytes(width * BYTE_LANES)
    fired[len(cuts) * BYTE_LANES :] = 0
    for number in range(tiles):
        first, last = tile_range(tiles, width // BLOCK, part, parts, number)
        if first < last:
            load_tile(codes, number * BYTE_LANES, tile)
            for neuron in range(first * BLOCK, min(last * BLOCK, len(cuts))):
                place = neuron * BYTE_LANES
                fire_neuron(tile, offsets, sources, weights, cuts, rises, neuron, fired, place)
            _store_tile(fired, number * BYTE_LANES, first * BLOCK, last * BLOCK, out)


@parallel_kernel
def sweep(
    part: int,
    parts: int,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    cuts: np.ndarray,
    rises: np.ndarray,
    order: np.ndarray,
    free: np.ndarray,
    codes: np.ndarray,
) -> None:
    """One neuron at a time, in place. `free` is 255 where a neuron may change, or has no rows."""
    width, clamps = codes.shape[1], len(free) > 0
    tile, mask = aligned_bytes(width * BYTE_LANES), aligned_bytes(clamps * width * BYTE_LANES)
    fired = aligned_bytes(BYTE_LANES)
    for number in range(*thread_range(-(-len(codes) // BYTE_LANES), part, parts)):
        load_tile(codes, number * BYTE_LANES, tile)
        load_tile(free, number * BYTE_LANES, mask)
        for neuron in order:
            place = neuron * BYTE_LANES
            if not clamps:
                fire_neuron(tile, offsets, sources, weights, cuts, rises, neuron, tile, place)
                continue
            fire_neuron(tile, offsets, sources, weights, cuts, rises, neuron, fired, 0)
            for lane in range(BYTE_LANES):
                at = np.uint64(place + lane)
                tile[at] ^= (tile[at] ^ fired[lane]) & mask[at]
        _store_tile(tile, number * BYTE_LANES, 0, width, codes)
