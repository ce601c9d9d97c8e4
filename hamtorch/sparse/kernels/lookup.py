"""The loops behind `sparse/lookup.py`: an exact search by filter and refinement, as in a VA-file.

A vector is first embedded: its unknown positions become 0, and an angular metric centres it or
scales it to length 1. Embedded values are rounded to 16-bit codes on one grid. Rounding moves a
difference by at most one step, and clipping only shrinks it, so the distance between codes gives a
lower bound. A pair is measured in float64 unless that bound rules it out of the probe's best k. The
grid thus decides the time, and never the answer.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from torch import Tensor

from hamtorch.maths.metrics import ANGULAR, METRICS, TIE_STEPS
from hamtorch.sparse.dispatch import as_array
from hamtorch.sparse.kernels.threads import (
    jit,
    jit_inline,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
)
from hamtorch.sparse.kernels.values import as_bytes, read_values
from hamtorch.sparse.kernels.vectors import INT32, INT64, Emitter

_METRIC_IDS = {name: number for number, name in enumerate(METRICS)}
_EUCLIDEAN = _METRIC_IDS["euclidean"]
_MANHATTAN = _METRIC_IDS["manhattan"]
_CORRELATION = _METRIC_IDS["correlation"]
_MISMATCH = _METRIC_IDS["mismatch"]
_ANGULAR = tuple(_METRIC_IDS[name] for name in ANGULAR)

# A tile of probes meets a group of patterns at once. Their sums take 8 of AVX2's 16 registers.
_TILE = 16
_GROUP = 4
# Patterns are coded this many values at a time, so that they stay in cache for all the tiles.
_BLOCK_VALUES = 2**16
# Coding a pattern and scoring a tile cost about as much as measuring it against this many probes.
_MIN_FILTERED_ROWS = 4
# The grid is fitted to about this many patterns.
_SAMPLE = 32
_MAX_SCORE = 2**31 - 1
# Vectors whose sums of squares leave this range are scaled, as in `maths.metrics`.
_MAX_SQUARES = 2.0**768
_SCALE = 2.0**640
# The fields of a result. They sort by the first three.
_KEY, _TIE_BREAK, _INDEX, _DISTANCE = range(4)

_NO_MASK = np.empty((0, 0), np.bool_)
_NO_TILES = np.empty((0, 0, _TILE, 2), np.int16)
_NO_FILTER = (_NO_TILES, _NO_TILES, np.empty(0), 0.0, 0.0, 1)

_reduction = partial(jit_inline, fastmath={"reassoc", "contract"})


def lookup(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int
) -> tuple[Tensor, Tensor]:
    """What `maths.metrics.nearest` gives, for checked arguments with at least one probe."""
    rows, size = probes.shape
    metric_id = _METRIC_IDS[metric]
    mask = _NO_MASK if known is None else as_array(known)
    probe_rows = as_bytes(probes)
    pattern_rows = as_bytes(patterns)
    embedded = _embed_rows(probe_rows, mask, metric_id, size)
    code_filter = _NO_FILTER
    if rows >= _MIN_FILTERED_ROWS:
        code_filter = _build_filter(embedded, mask, pattern_rows, metric_id)

    # Each thread keeps the best of its own patterns.
    best = np.full((torch.get_num_threads(), rows, k, 4), np.inf)
    work = rows * patterns.numel()
    _search(work, probe_rows, embedded, mask, pattern_rows, metric_id, code_filter, best)
    fields = best.transpose(3, 1, 0, 2).reshape(4, rows, -1)
    order = np.lexsort(fields[_INDEX::-1])[:, :k]
    indices, distances = fields[_INDEX:, np.arange(rows)[:, None], order]
    if metric_id == _MISMATCH:
        distances /= size if known is None else mask.sum(1, keepdims=True).clip(1)
    return torch.from_numpy(indices.astype(np.int64, "C")), torch.from_numpy(distances.copy())


def _build_filter(probes: np.ndarray, known: np.ndarray, patterns: tuple, metric: int) -> tuple:
    """Tiles of the embedded `probes`' codes and of `known`, the grid, and the patterns' stride."""
    # With a mask for each probe, a pattern has no one direction to code.
    if metric in _ANGULAR and not (known == known[:1]).all():
        return _NO_FILTER
    rows, size = probes.shape
    pattern_bytes, dtype_id = patterns
    count = len(pattern_bytes)
    sample = pattern_bytes[:: max(1, count // _SAMPLE)].copy()
    sample_known = known[:1] if metric in _ANGULAR else _NO_MASK
    sample = _embed_rows((sample, dtype_id), sample_known.repeat(len(sample), 0), metric, size)
    # A median and a quantile, so that a few outliers do not coarsen the grid.
    centre = np.sort(sample, 0)[len(sample) // 2]
    with np.errstate(over="ignore", invalid="ignore"):
        reach = np.sort(np.abs(sample - centre).max(1))[len(sample) * 7 // 8]
    # The largest code, such that differences fit in 16 bits and their scores in 32.
    max_cost = _MAX_SCORE // size
    max_gap = max_cost if metric in (_MANHATTAN, _MISMATCH) else math.isqrt(max_cost)
    top = float(min(max_gap, 2**15 - 1) // 2)
    gain = top / reach if 1e-300 < reach < 1e300 else top

    shape = (-(-rows // _TILE) * _TILE, size + size % 2)
    codes = np.zeros(shape, np.int16)
    _encode(probes, centre, gain, top, codes)
    weights = np.zeros(shape, np.int16)
    weights[:rows, :size] = known if len(known) else 1
    # Sorted patterns would each beat the last. A golden-ratio stride visits them evenly.
    stride = 1 if metric == _MISMATCH else round(0.618 * count)
    while math.gcd(stride, count) > 1:
        stride += 1
    return _as_tiles(codes), _as_tiles(weights), centre, gain, top, stride


def _as_tiles(codes: np.ndarray) -> np.ndarray:
    """Padded rows of int16 as (tiles, pairs of positions, _TILE, 2)."""
    pairs = codes.view(np.int32).reshape(len(codes) // _TILE, _TILE, -1)
    return pairs.transpose(0, 2, 1).copy()[..., None].view(np.int16)


def _filter_intrinsic(metric: int, weighted: bool) -> Any:
    """Builds (tile, weights, codes, pairs, limits), which scores the first `_GROUP` rows of codes.

    Bit `_TILE` × row + lane of its result says that the pair's score is within limits[lane].
    """
    # One register of AVX2, in which LLVM finds its multiply-add of pairs.
    lanes = 8
    sums_type = ir.VectorType(INT32, lanes)
    codes_type = ir.VectorType(ir.IntType(16), 2 * lanes)
    zeros = codes_type(None)
    slots = [(row, lane) for row in range(_GROUP) for lane in range(0, _TILE, lanes)]

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        builder = code.builder
        tile, weights, codes, pairs, limits = code.arguments
        pattern_pairs = builder.bitcast(codes, INT32.as_pointer())

        def costs(pair: Any, row: int, lane: int) -> Any:
            start = builder.add(builder.mul(pair, INT64(2 * _TILE)), INT64(2 * lane))
            expected = code.item(pattern_pairs, builder.add(builder.mul(pairs, INT64(row)), pair))
            expected = builder.bitcast(code.splat(expected, lanes), codes_type)
            gaps = builder.sub(code.load(code.vector_at(tile, start, codes_type)), expected)
            weight = code.load(code.vector_at(weights, start, codes_type))
            if metric == _MANHATTAN:
                is_negative = builder.icmp_signed("<", gaps, zeros)
                factors = [builder.select(is_negative, builder.neg(gaps), gaps), weight]
            elif metric == _MISMATCH:
                is_small = builder.icmp_unsigned("<", gaps, weight)
                factors = [builder.select(is_small, gaps, weight), weight]
            else:
                factors = [gaps, builder.mul(gaps, weight) if weighted else gaps]
            return code.dot_pairs(*factors)

        def add_pair(sums: list[Any], pair: Any) -> list[Any]:
            return [builder.add(sums[i], costs(pair, *slot)) for i, slot in enumerate(slots)]

        sums = code.fold(INT64(0), pairs, [sums_type(None)] * len(slots), add_pair)
        bits = INT64(0)
        for total, (row, lane) in zip(sums, slots, strict=True):
            limit = code.load(code.vector_at(limits, INT64(lane), sums_type))
            passes = builder.bitcast(builder.icmp_signed("<=", total, limit), ir.IntType(lanes))
            shifted = builder.shl(builder.zext(passes, INT64), INT64(_TILE * row + lane))
            bits = builder.or_(bits, shifted)
        return bits

    @intrinsic
    def filter_group(_: Any, tile: Any, weights: Any, codes: Any, pairs: Any, limits: Any) -> Any:
        return types.int64(tile, weights, codes, pairs, limits), emit

    return filter_group


_filter_squares = _filter_intrinsic(_EUCLIDEAN, weighted=False)
_filter_known_squares = _filter_intrinsic(_EUCLIDEAN, weighted=True)
_filter_gaps = _filter_intrinsic(_MANHATTAN, weighted=True)
_filter_mismatches = _filter_intrinsic(_MISMATCH, weighted=True)


@_reduction
def _sum_costs(first: np.ndarray, second: np.ndarray, metric: int) -> float:
    """The sum of the gaps for Manhattan, the count of them for mismatch, or else their squares."""
    total = 0.0
    if metric == _MANHATTAN:
        for j in range(len(first)):
            total += abs(first[j] - second[j])
    elif metric == _MISMATCH:
        for j in range(len(first)):
            total += 1.0 if first[j] != second[j] else 0.0
    else:
        for j in range(len(first)):
            gap = first[j] - second[j]
            total += gap * gap
    return total


@_reduction
def _moments(values: np.ndarray) -> tuple[float, float]:
    total = 0.0
    squares = 0.0
    for j in range(len(values)):
        total += values[j]
        squares += values[j] * values[j]
    return total, squares


@jit_without_allocation
def _rescale(values: np.ndarray) -> tuple[float, float]:
    """Scale `values` if their squares overflow or underflow. Give their sum and the scale."""
    squares = _moments(values)[1]
    if 1 / _MAX_SQUARES < squares < _MAX_SQUARES:
        return squares, 1.0
    scale = _SCALE if squares < 1 else 1 / _SCALE
    for j in range(len(values)):
        values[j] *= scale
    return _moments(values)[1], scale


@jit_inline
def _shift(values: np.ndarray, known: np.ndarray, row: int, offset: float) -> None:
    """Take `offset` from the values that known[row] marks, or from all, and zero the others."""
    if len(known):
        for j in range(len(values)):
            values[j] = (values[j] if known[row, j] else offset) - offset
    elif offset != 0:
        for j in range(len(values)):
            values[j] -= offset


@jit_inline
def _embed(
    vectors: tuple, index: int, known: np.ndarray, row: int, metric: int, out: np.ndarray
) -> bool:
    """Embed vectors[index] under the mask known[row], if any. Say whether it has no direction."""
    read_values(vectors[0][index], vectors[1], 0, out)
    _shift(out, known, row, 0.0)
    if metric not in _ANGULAR:
        return False
    squares = _rescale(out)[0]
    if metric == _CORRELATION:
        first = 0
        known_count = len(out)
        if len(known):
            while first < len(out) - 1 and not known[row, first]:
                first += 1
            for j in range(len(out)):
                known_count -= not known[row, j]
        _shift(out, known, row, out[first])
        _shift(out, known, row, _moments(out)[0] / max(known_count, 1))
        squares = _moments(out)[1]
    if squares == 0:
        return True
    factor = 1 / math.sqrt(squares)
    for j in range(len(out)):
        out[j] *= factor
    return False


@jit
def _embed_rows(vectors: tuple, known: np.ndarray, metric: int, size: int) -> np.ndarray:
    out = np.empty((len(vectors[0]), size))
    for row in range(len(out)):
        _embed(vectors, row, known, row, metric, out[row])
    return out


@jit_without_allocation
def _encode(rows: np.ndarray, centre: np.ndarray, gain: float, top: float, out: np.ndarray) -> None:
    for row in range(len(rows)):
        for j in range(len(centre)):
            code = np.rint((rows[row, j] - centre[j]) * gain)
            code = code if code > -top else -top
            out[row, j] = np.int32(code if code < top else top)


@jit_inline
def _euclidean(probe: np.ndarray, pattern: np.ndarray) -> float:
    """Their distance, at any magnitude. It may overwrite `pattern`."""
    squares = _sum_costs(probe, pattern, np.int64(_EUCLIDEAN))
    if 1 / _MAX_SQUARES < squares < _MAX_SQUARES:
        return math.sqrt(squares)
    for j in range(len(probe)):
        pattern[j] -= probe[j]
    squares, scale = _rescale(pattern)
    return math.sqrt(squares) / scale


@jit_without_allocation
def _score_limit(key: float, metric: int, size: int, gain: float) -> int:
    """The highest score at which a pattern could still match `key`, with room for rounding."""
    if metric == _MISMATCH:
        # Patterns come in order, so a later one cannot win a tie.
        limit = key - 1
    elif metric == _MANHATTAN:
        limit = key * gain + size + 1
    else:
        length = key if metric == _EUCLIDEAN else math.sqrt(2) * (key + 1) / TIE_STEPS
        limit = (length * gain + math.sqrt(size) + 1) ** 2
    return int(limit) if limit < _MAX_SCORE else _MAX_SCORE


@jit_without_allocation
def _rank(heap: np.ndarray, slot: int) -> tuple[float, float, float]:
    return heap[slot, _KEY], heap[slot, _TIE_BREAK], heap[slot, _INDEX]


@jit_without_allocation
def _push(heap: np.ndarray, result: tuple[float, float, float, float]) -> None:
    """Put `result` in a max-heap (k, 4) in place of the worst, if it is better."""
    rank = result[:_DISTANCE]
    if not rank < _rank(heap, 0):
        return
    slot = 0
    while 2 * slot + 1 < len(heap):
        child = 2 * slot + 1
        if child + 1 < len(heap) and _rank(heap, child) < _rank(heap, child + 1):
            child += 1
        if not rank < _rank(heap, child):
            break
        for field in range(4):
            heap[slot, field] = heap[child, field]
        slot = child
    for field in range(4):
        heap[slot, field] = result[field]


@jit_inline
def _measure(
    probes: tuple,
    embedded: np.ndarray,
    known: np.ndarray,
    row: int,
    patterns: tuple,
    index: int,
    metric: int,
    heap: np.ndarray,
    buffers: np.ndarray,
) -> None:
    """Offer one pattern to one probe's `heap`, at its exact distance."""
    probe = embedded[row]
    pattern = buffers[0]
    is_zero = _embed(patterns, index, known, row, metric, pattern)
    if metric == _EUCLIDEAN:
        distance = _euclidean(probe, pattern)
    else:
        distance = _sum_costs(probe, pattern, metric)
    key = distance
    if metric in _ANGULAR:
        distance /= 2
        # Only a distance near 1/2 can be that of a zero vector from a unit one.
        if abs(distance - 0.5) < 1e-6 and (is_zero or _moments(probe)[1] == 0):
            distance = 1.0
        key = np.rint(math.sqrt(distance) * TIE_STEPS)
    if key > heap[0, _KEY]:
        return
    tie_break = 0.0
    if metric in _ANGULAR:
        _embed(probes, row, known, row, np.int64(_EUCLIDEAN), buffers[1])
        _embed(patterns, index, known, row, np.int64(_EUCLIDEAN), pattern)
        tie_break = _euclidean(buffers[1], pattern)
    # Even values that break the contract must leave valid indices.
    if math.isnan(key + tie_break):
        key = tie_break = np.inf
    _push(heap, (key, tie_break, float(index), distance))


@parallel_kernel
def _search(
    part: int,
    parts: int,
    probes: tuple,
    embedded: np.ndarray,
    known: np.ndarray,
    patterns: tuple,
    metric: int,
    code_filter: tuple,
    best: np.ndarray,
) -> None:
    """Fill best[part] (rows, k, 4) with a heap for each probe, from this part of the patterns."""
    tiles, weights, centre, gain, top, stride = code_filter
    rows, size = embedded.shape
    count = len(patterns[0])
    start, stop = thread_range(count, part, parts)
    heaps = best[part]
    buffers = np.empty((2, size))
    if len(tiles) == 0:
        for index in range(start, stop):
            for row in range(rows):
                _measure(probes, embedded, known, row, patterns, index, metric, heaps[row], buffers)
        return

    pairs = tiles.shape[1]
    block_size = _GROUP * max(1, _BLOCK_VALUES // (_GROUP * size))
    codes = np.zeros((min(block_size, count + _GROUP), 2 * pairs), np.int16)
    limits = np.empty((len(tiles), _TILE), np.int32)
    # No score passes in the lanes that pad the last tile.
    for row in range(limits.size):
        limits[row // _TILE, row % _TILE] = _MAX_SCORE if row < rows else -1
    shared_known = known if metric in _ANGULAR else known[:0]
    for block_start in range(start, stop, block_size):
        length = min(block_size, stop - block_start)
        for slot in range(length):
            index = (block_start + slot) * stride % count
            _embed(patterns, index, shared_known, np.int64(0), metric, buffers[0])
            _encode(buffers[:1], centre, gain, top, codes[slot:])
        for tile in range(len(tiles)):
            for group in range(0, length, _GROUP):
                arguments = (tiles[tile], weights[tile], codes[group], pairs, limits[tile])
                if metric == _MANHATTAN:
                    bits = _filter_gaps(*arguments)
                elif metric == _MISMATCH:
                    bits = _filter_mismatches(*arguments)
                elif len(known) > len(shared_known):
                    bits = _filter_known_squares(*arguments)
                else:
                    bits = _filter_squares(*arguments)
                while bits:
                    member, lane = divmod(trailing_zeros(bits), _TILE)
                    bits &= bits - 1
                    if group + member >= length:
                        break
                    row = tile * _TILE + lane
                    index = (block_start + group + member) * stride % count
                    heap = heaps[row]
                    _measure(probes, embedded, known, row, patterns, index, metric, heap, buffers)
                    limits[tile, lane] = _score_limit(heap[0, _KEY], metric, size, gain)
