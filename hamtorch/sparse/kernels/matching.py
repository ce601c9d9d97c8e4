"""The loops behind a hidden memory. They give exactly what `maths/matching.py` gives.

Values of every dtype travel as raw bytes with a `kind`, so that each loop is compiled once.
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from hamtorch.maths.matching import DETAIL, FINE, RUN, Coding, Match
from hamtorch.sparse.kernels.integers import load_tile, padded_width
from hamtorch.sparse.kernels.matching_vectors import (
    SCORE_DIGITS,
    challenge,
    score_codes,
    score_known,
)
from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.vectors import BLOCK, BYTE_LANES

_KINDS = {
    torch.bool: 0,
    torch.uint8: 0,
    torch.int16: 1,
    torch.int32: 2,
    torch.int64: 3,
    torch.float32: 4,
    torch.float64: 5,
}
# Long patterns are widened this many values at a time, which stay in the fastest cache.
_PIECE = 1024
_BIT_LANES = 8 * BYTE_LANES
_NO_MASK = np.empty((0, 0), np.uint8)


@jit_without_allocation
def _copy(values: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        out[j] = values[j]


@jit_without_allocation
def _widen(raw: np.ndarray, kind: int, first: int, out: np.ndarray) -> None:
    """Fill `out` with a row's values from `first` on."""
    if kind == 0:
        _copy(raw[first:], out)
    elif kind == 1:
        _copy(raw.view(np.int16)[first:], out)
    elif kind == 2:
        _copy(raw.view(np.int32)[first:], out)
    elif kind == 3:
        _copy(raw.view(np.int64)[first:], out)
    elif kind == 4:
        _copy(raw.view(np.float32)[first:], out)
    else:
        _copy(raw.view(np.float64)[first:], out)


@parallel_kernel
def _encode(
    part: int,
    parts: int,
    probes: np.ndarray,
    kind: int,
    low: np.ndarray,
    gain: np.ndarray,
    top: float,
    codes: np.ndarray,
) -> None:
    piece = np.empty(_PIECE)
    for row in range(*thread_range(len(probes), part, parts)):
        for first in range(0, len(low), _PIECE):
            values = piece[: len(low) - first]
            _widen(probes[row], kind, first, values)
            lows, gains, out = low[first:], gain[first:], codes[row, first:]
            for j in range(len(values)):
                code = np.ceil((values[j] - lows[j]) * gains[j] - 0.5)
                code = code if code > 0.0 else 0.0
                out[j] = np.int32(code if code < top else top)


@jit
def _round_weights(weight: np.ndarray, sources: np.ndarray, top: int, out: np.ndarray) -> int:
    """Fill `out` with the weights' codes, and give the highest source."""
    one, half, most, zero = np.float32(1), np.float32(top / 2), np.float32(top), np.float32(0)
    highest = np.uint32(0)
    for k in range(len(out)):
        code = np.rint((weight[k] + one) * half)
        code = code if code > zero else zero
        out[k] = np.int32(code if code < most else most)
        highest = max(highest, sources[k])
    return highest  # type: ignore[return-value]


@jit_without_allocation
def insert(scores: np.ndarray, items: np.ndarray, row: int, score: float, item: int) -> float:
    """Put `item` in its place in an ascending row, after its equals; give the row's last score."""
    last = place = scores.shape[1] - 1
    while place > 0 and scores[row, place - 1] > score:
        scores[row, place], items[row, place] = scores[row, place - 1], items[row, place - 1]
        place -= 1
    scores[row, place], items[row, place] = score, item
    return scores[row, last]


@parallel_kernel
def _rank(
    part: int,
    parts: int,
    codes: np.ndarray,
    limits: np.ndarray,
    sources: np.ndarray,
    expected: np.ndarray,
    cap: int,
    scores: np.ndarray,
    neurons: np.ndarray,
) -> None:
    (count, fan_in), rows = sources.shape, scores.shape[1]
    tiles, best, listed = -(-rows // BYTE_LANES), scores[part], neurons[part]
    tile, mask = aligned_bytes(codes.shape[1] * BYTE_LANES), aligned_bytes(limits.shape[1] * 64)
    bars, found = np.empty(BYTE_LANES, np.float32), np.empty(BYTE_LANES, np.float32)
    for number in range(tiles):
        first, last = tile_range(tiles, count, part, parts, number)
        if first >= last:
            continue
        top = number * BYTE_LANES
        load_tile(codes, top, tile)
        load_tile(limits, top, mask)
        for lane in range(BYTE_LANES):
            bars[lane] = np.inf if top + lane < rows else -np.inf
        for neuron in range(first, last):
            start, stop = neuron * fan_in, (neuron + 1) * fan_in
            if len(limits):
                low = score_known(tile, mask, sources, expected, start, stop, cap, bars, found)
            else:
                low = score_codes(tile, mask, sources, expected, start, stop, cap, bars, found)
            while low:
                lane = np.int64(trailing_zeros(low))  # type: ignore[assignment]
                low &= low - np.uint64(1)
                bars[lane] = insert(best, listed, top + lane, found[lane], neuron)


@parallel_kernel
def _elect(
    part: int,
    parts: int,
    codes: np.ndarray,
    sources: np.ndarray,
    flips: np.ndarray,
    index_digits: int,
    scores: np.ndarray,
    neurons: np.ndarray,
) -> None:
    """`_rank` for two levels and one winner. Bit b of a tile's lane holds probe 64 × b + lane."""
    (count, fan_in), rows, width = sources.shape, scores.shape[1], codes.shape[1]
    tiles, tile = -(-rows // _BIT_LANES), aligned_bytes(width * BYTE_LANES)
    best = aligned_bytes((SCORE_DIGITS + index_digits) * BYTE_LANES)
    packed = np.empty((min(len(codes), BYTE_LANES), width), np.uint8)
    for number in range(tiles):
        first, last = tile_range(tiles, count, part, parts, number)
        if first >= last:
            continue
        top = number * _BIT_LANES
        probes = min(_BIT_LANES, rows - top)
        packed[:], best[:] = 0, 255
        for probe in range(probes):
            bit, lane = divmod(probe, BYTE_LANES)
            weight = np.uint8(1 << bit)
            for j in range(width):
                packed[lane, j] |= weight if codes[top + probe, j] else np.uint8(0)
        load_tile(packed, 0, tile)
        for neuron in range(first, last):
            challenge(tile, sources, flips, neuron * fan_in, (neuron + 1) * fan_in, neuron, best)
        for probe in range(probes):
            (bit, lane), both = divmod(probe, BYTE_LANES), 0
            for digit in range(SCORE_DIGITS + index_digits):
                both |= (int(best[digit * BYTE_LANES + lane]) >> bit & 1) << digit
            scores[part, top + probe, 0] = both % 2**SCORE_DIGITS
            neurons[part, top + probe, 0] = both >> SCORE_DIGITS


@jit
def _merge(scores: np.ndarray, neurons: np.ndarray) -> None:
    """Merge each part's lists into the first part's."""
    best, listed, (parts, rows, length) = scores[0], neurons[0], scores.shape
    for part in range(1, parts):
        for row in range(rows):
            for place in range(length):
                if scores[part, row, place] < best[row, length - 1]:
                    insert(best, listed, row, scores[part, row, place], neurons[part, row, place])


@parallel_kernel
def _compare(
    part: int,
    parts: int,
    probes: np.ndarray,
    probe_kind: int,
    known: np.ndarray,
    patterns: np.ndarray,
    pattern_kind: int,
    candidates: np.ndarray,
    gain: np.ndarray,
    cap: float,
    out: np.ndarray,
) -> None:
    few, runs = candidates.shape[1], len(known) == 0 and cap > 1
    # A piece comes after the last values of the one before, which its first runs need.
    lead, full = RUN - 1, np.int32(cap * FINE)
    values, others, weights = np.empty(lead + _PIECE), np.empty(_PIECE), np.empty(_PIECE, np.int32)
    errors, ranks = np.empty(few, np.int64), np.empty(few, np.int64)
    weights[:] = DETAIL
    for row in range(*thread_range(len(probes), part, parts)):
        listed = candidates[row % len(candidates)]
        errors[:], ranks[:], values[_PIECE:] = 0, 0, np.nan
        for first in range(0, len(gain), _PIECE):
            gains = gain[first : first + _PIECE]
            _copy(values[_PIECE:], values[:lead])
            mine, theirs = values[lead : lead + len(gains)], others[: len(gains)]
            _widen(probes[row], probe_kind, first, mine)
            for j in range(len(gains) if runs else 0):
                flat = True
                for back in range(RUN - 1):
                    flat &= mine[j] == values[j + back]
                weights[j] = 1 if flat else DETAIL
            for place in range(few):
                _widen(patterns[listed[place]], pattern_kind, first, theirs)
                if len(known):
                    mask = known[row, first:]
                    for j in range(len(gains)):
                        mine[j] = mine[j] if mask[j] else theirs[j]
                summed = weighted = np.int32(0)
                for j in range(len(gains)):
                    gap = abs(mine[j] - theirs[j]) * gains[j]
                    error = np.int32(np.ceil((gap if gap < 2 * cap else 2 * cap) * FINE))
                    summed = np.int32(summed + min(error, full))
                    weighted = np.int32(weighted + error * weights[j])
                errors[place] += summed
                ranks[place] += weighted
        best = 0
        for place in range(1, few):
            if (ranks[place], listed[place]) < (ranks[best], listed[best]):
                best = place
        out[0, row], out[1, row] = listed[best], errors[best]


def _raw(rows: Tensor) -> tuple[np.ndarray, int]:
    rows = rows.detach() if rows.dtype in _KINDS else rows.detach().float()
    array = np.ascontiguousarray(rows.numpy())
    return array.view(np.uint8), _KINDS[rows.dtype]


def _for_each_position(values: Tensor, size: int) -> np.ndarray:
    return np.full(size, values.numpy(), np.float64)


def _tile_shaped(rows: int, size: int) -> np.ndarray:
    """Whole blocks of padded rows, as `load_tile` takes them."""
    return np.empty((-(-rows // BLOCK) * BLOCK, padded_width(size)), np.uint8)


def encode(probes: Tensor, coding: Coding, threaded: bool = True) -> np.ndarray:
    """`coding.encode(probes)`, in the corner of an array that is padded with any bytes."""
    rows, size = probes.shape
    low, gain = _for_each_position(coding.low, size), _for_each_position(coding.gain, size)
    codes = _tile_shaped(rows, size)
    _encode(rows * size * threaded, *_raw(probes), low, gain, float(coding.top), codes)
    return codes


def shortlist(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    coding: Coding,
    length: int,
) -> Tensor:
    """The `length` neurons of lowest score for each probe, best first."""
    (rows, size), expected = probes.shape, np.empty(weight.shape, np.uint8)
    wired = np.ascontiguousarray(sources.numpy(), np.int32).view(np.uint32)
    weights = weight.detach().float().numpy().ravel()
    highest = _round_weights(weights, wired.ravel(), coding.top, expected.ravel())
    if highest >= size or wired.shape != expected.shape:
        raise ValueError(f"sources must be shaped as weight, and hold positions below {size}")
    codes, limits = encode(probes, coding), _NO_MASK
    if known is not None:
        limits = _tile_shaped(rows, size)
        np.multiply(known.numpy(), np.uint8(coding.cap), out=limits[:rows, :size])
    scores = np.full((torch.get_num_threads(), rows, length), np.inf, np.float32)
    neurons = np.zeros(scores.shape, np.int64)
    work, (count, fan_in) = rows * wired.size, wired.shape
    if coding.top == length == 1 and known is None and fan_in < 2**SCORE_DIGITS - 1:
        _elect(work, codes, wired, -expected, count.bit_length(), scores, neurons)
    else:
        _rank(work, codes, limits, wired, expected, coding.cap, scores, neurons)
    _merge(scores, neurons)
    return torch.from_numpy(neurons[0])


def nearest(
    probes: Tensor, known: Tensor | None, patterns: Tensor, candidates: Tensor, coding: Coding
) -> Match:
    """Of each probe's `candidates` (rows or 1, few), the pattern nearest to it."""
    rows, size = probes.shape
    out, gain = np.empty((2, rows), np.int64), _for_each_position(coding.gain, size)
    mask = _NO_MASK if known is None else _raw(known)[0]
    arguments = (*_raw(probes), mask, *_raw(patterns), candidates.numpy(), gain, float(coding.cap))
    _compare(rows * size * candidates.shape[1], *arguments, out)
    return Match(*map(torch.from_numpy, out))
