"""The loops behind a compact layer.

Each job takes (part, parts, *arrays) and does that share of the work. `_run` spreads one over
torch's number of threads. Rows of bytes are padded with zeros.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import njit, prange

from hamtorch.sparse.kernels.vectors import (
    BLOCK,
    BYTE_LANES,
    fire_neuron,
    transpose_block,
)

_job = njit(cache=True, nogil=True)
_threaded = njit(cache=True, parallel=True)
# numba's fallback thread pool aborts if two Python threads enter it at once.
_POOL = threading.Lock()
# Below these many probes, a tile's empty lanes cost more than going through them one by one.
_FEW_BYTE_PROBES, _FEW_FLOAT_PROBES = 4, 3
_WORTH_THREADS = 2**16


@_job
def _share(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


@_job
def _aligned_bytes(count: int) -> np.ndarray:
    """Room that starts on a cache line, so that no row of a tile straddles two."""
    room = np.empty(count + 64, np.uint8)
    skip = -np.int64(room.ctypes.data) % 64
    return room[skip : skip + count]


@_job
def _tile_work(tiles: int, units: int, part: int, parts: int, tile: int) -> tuple[int, int]:
    """This part's run of the `units` of neurons in `tile`. Whole tiles stay with one thread."""
    first, last = _share(tiles * units, part, parts)
    return max(first - tile * units, 0), min(last - tile * units, units)


@_job
def _encode(
    part: int,
    parts: int,
    states: np.ndarray,
    grid: np.ndarray,
    codes: np.ndarray,
    strays: np.ndarray,
) -> None:
    low, step, top, inverse = grid[0], grid[1], grid[2], grid[3]
    zero, half = grid[4], grid[5]
    for row in range(*_share(len(states), part, parts)):
        values, out, stray = states[row], codes[row], False
        for j in range(len(values)):
            place = (values[j] - low) * inverse + half
            place = np.floor(place if place > zero else zero)
            place = place if place < top else top
            stray |= place * step + low != values[j]
            out[j] = np.uint8(np.int32(place))
        out[len(values) :] = 0
        strays[row] = stray


@_job
def _decode(part: int, parts: int, codes: np.ndarray, grid: np.ndarray, states: np.ndarray) -> None:
    low, step = grid[0], grid[1]
    for row in range(*_share(len(states), part, parts)):
        values, out = codes[row], states[row]
        for j in range(len(out)):
            out[j] = np.float32(values[j]) * step + low


@_job
def _step_each(
    part: int,
    parts: int,
    codes: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    cuts: np.ndarray,
    rises: np.ndarray,
    out: np.ndarray,
) -> None:
    for neuron in range(*_share(len(cuts), part, parts)):
        for row in range(len(codes)):
            inputs, total = codes[row], np.int64(0)
            for k in range(np.uint64(offsets[neuron]), np.uint64(offsets[neuron + 1])):
                total += np.int64(weights[k]) * np.int64(inputs[sources[k]])
            code = np.int64(0)
            for cut in range(len(rises)):
                code += np.int64(rises[cut]) * (total > cuts[neuron, cut])
            out[row, neuron] = code


@_job
def _step_tiles(
    part: int,
    parts: int,
    codes: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    cuts: np.ndarray,
    rises: np.ndarray,
    out: np.ndarray,
) -> None:
    rows, width = codes.shape
    tiles, out_width = -(-rows // BYTE_LANES), out.shape[1]
    tile, fired = _aligned_bytes(width * BYTE_LANES), _aligned_bytes(BLOCK * BYTE_LANES)
    for number in range(tiles):
        first, last = _tile_work(tiles, out_width // BLOCK, part, parts, number)
        top = number * BYTE_LANES
        lanes = range(0, min(BYTE_LANES, rows - top) * (first < last), BLOCK)
        for lane in lanes:
            for j in range(0, width, BLOCK):
                transpose_block(
                    codes, (top + lane) * width + j, width, tile, j * BYTE_LANES + lane, BYTE_LANES
                )
        for start in range(first * BLOCK, last * BLOCK, BLOCK):
            if start + BLOCK > len(cuts):
                fired[:] = 0
            for neuron in range(start, min(start + BLOCK, len(cuts))):
                place = (neuron - start) * BYTE_LANES
                fire_neuron(tile, offsets, sources, weights, cuts, rises, neuron, fired, place)
            for lane in lanes:
                transpose_block(
                    fired, lane, BYTE_LANES, out, (top + lane) * out_width + start, out_width
                )


# numba caches only named functions, so each job has its own threaded form.
@_threaded
def _encode_all(parts: int, arrays: tuple) -> None:
    for part in prange(parts):
        _encode(np.int64(part), parts, *arrays)


@_threaded
def _decode_all(parts: int, arrays: tuple) -> None:
    for part in prange(parts):
        _decode(np.int64(part), parts, *arrays)


@_threaded
def _step_each_all(parts: int, arrays: tuple) -> None:
    for part in prange(parts):
        _step_each(np.int64(part), parts, *arrays)


@_threaded
def _step_tiles_all(parts: int, arrays: tuple) -> None:
    for part in prange(parts):
        _step_tiles(np.int64(part), parts, *arrays)


def _run(alone: Callable, together: Callable, work: int, *arrays: Any) -> None:
    threads = torch.get_num_threads()
    # One thread avoids numba's pool altogether, which a forked DataLoader worker must.
    if threads == 1 or work < _WORTH_THREADS:
        alone(0, 1, *arrays)
    else:
        with _POOL:
            together(threads, arrays)


def _grid(low: float, step: float, top: int, dtype: np.dtype) -> np.ndarray:
    """The constants of a conversion, in the states' dtype so that it vectorises at that width."""
    return np.array([low, step, top, 1 / step, 0, 0.5], dtype)


def _padded(count: int) -> int:
    """An odd number of cache lines. Rows a power of two apart would evict one another."""
    return (-(-count // 64) | 1) * 64


def encode(states: np.ndarray, low: float, step: float, top: int) -> np.ndarray | None:
    """The bytes c, 0 to `top`, for which states = low + step × c; None if there are none."""
    codes, strays = (
        np.empty((len(states), _padded(states.shape[1])), np.uint8),
        np.empty(len(states), bool),
    )
    _run(
        _encode,
        _encode_all,
        states.size,
        states,
        _grid(low, step, top, states.dtype),
        codes,
        strays,
    )
    return None if strays.any() else codes


def decode(codes: np.ndarray, low: float, step: float, states: np.ndarray) -> None:
    """Fill `states` with low + step × codes."""
    _run(_decode, _decode_all, states.size, codes, _grid(low, step, 0, states.dtype), states)


def step(codes: np.ndarray, *layer: np.ndarray) -> np.ndarray:
    """One step on rows of bytes. `layer` is (offsets, sources, weights, cuts, rises)."""
    rows, work, width = len(codes), len(codes) * len(layer[1]), _padded(len(layer[3]))
    if rows < _FEW_BYTE_PROBES:
        out = np.zeros((rows, width), np.uint8)
        _run(_step_each, _step_each_all, work, codes, *layer, out)
        return out
    if rows % BLOCK:
        codes = np.pad(codes, ((0, -rows % BLOCK), (0, 0)))
    out = np.empty((len(codes), width), np.uint8)
    _run(_step_tiles, _step_tiles_all, work, codes, *layer, out)
    return out[:rows]
