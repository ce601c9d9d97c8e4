"""The loops behind a hidden memory. They give exactly what `maths/matching.py` gives.

Values of every dtype travel as raw bytes with a `dtype_id`, so that each loop is compiled once.
The operators in `sparse/matching.py` check shapes, and the loops here check indices.
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from hamtorch.maths.matching import DETAIL_WEIGHT, FLAT_RUN, STEPS_PER_CODE, Coding
from hamtorch.sparse.dispatch import as_array
from hamtorch.sparse.kernels.integers import padded_width
from hamtorch.sparse.kernels.matching_vectors import (
    SCORE_BITS,
    score_masked_tile,
    score_tile,
    update_winners,
)
from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.tiles import load_tile, new_tile
from hamtorch.sparse.kernels.vectors import BLOCK, BYTE_LANES

# The branches of `_read_values`. Other dtypes fit in float32, and are converted to it.
_DTYPE_IDS = {
    torch.bool: 0,
    torch.uint8: 0,
    torch.int16: 1,
    torch.int32: 2,
    torch.int64: 3,
    torch.float32: 4,
    torch.float64: 5,
}
# Long patterns are read this many values at a time. They then stay in the fastest cache, and
# their weighted errors sum in 32 bits.
_CHUNK = 1024
# The probes in a tile, at one bit each.
_BIT_LANES = 8 * BYTE_LANES
_NO_MASK = np.empty((0, 0), np.uint8)


def encode(probes: Tensor, coding: Coding, threaded: bool = True) -> np.ndarray:
    """`coding.encode(probes)`, in the corner of an array that is padded with any bytes."""
    rows, size = probes.shape
    low = _per_position(coding.low, size)
    gain = _per_position(coding.gain, size)
    probe_bytes, dtype_id = _as_bytes(probes)
    codes = _empty_tiles(rows, size)
    work = rows * size if threaded else 0
    _encode(work, probe_bytes, dtype_id, low, gain, float(coding.top), codes)
    return codes


def shortlist(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    coding: Coding,
    length: int,
) -> Tensor:
    """The `length` neurons of lowest score for each probe, best first: (rows, length)."""
    rows, size = probes.shape
    count, fan_in = sources.shape
    # Read as unsigned, a negative source is too large, so that one comparison checks both ends.
    positions = np.ascontiguousarray(sources.numpy(), np.int32).view(np.uint32)
    expected = np.empty((count, fan_in), np.uint8)
    weights = as_array(weight.float()).ravel()
    if _round_weights(weights, positions.ravel(), coding.top, expected.ravel()) >= size:
        raise ValueError(f"sources must be positions below {size}")

    codes = encode(probes, coding)
    caps = _NO_MASK
    if known is not None:
        caps = _empty_tiles(rows, size)
        np.multiply(known.numpy(), np.uint8(coding.cap), out=caps[:rows, :size])
    # Each thread keeps the best of its own neurons.
    scores = np.full((torch.get_num_threads(), rows, length), np.inf, np.float32)
    neurons = np.zeros(scores.shape, np.int64)
    work = rows * count * fan_in
    if coding.top == 1 and length == 1 and known is None and fan_in < 2**SCORE_BITS - 1:
        _rank_bits(work, codes, positions, -expected, count.bit_length(), scores, neurons)
    else:
        _rank_bytes(work, codes, caps, positions, expected, coding.cap, scores, neurons)
    _merge_parts(scores, neurons)
    return torch.from_numpy(neurons[0])


def nearest(
    probes: Tensor, known: Tensor | None, patterns: Tensor, candidates: Tensor, coding: Coding
) -> tuple[Tensor, Tensor]:
    """Of each probe's `candidates` (rows or 1, length), the nearest (rows,), and its errors."""
    if patterns.dtype not in _DTYPE_IDS:
        # Convert only the candidates. They stay in order, so ties fall as before.
        neurons, candidates = candidates.unique(return_inverse=True)
        converted = patterns.index_select(0, neurons).float()
        winner, error_sums = nearest(probes, known, converted, candidates, coding)
        return neurons[winner], error_sums
    rows, size = probes.shape
    winners = np.empty(rows, np.int64)
    errors = np.empty(rows, np.int64)
    _compare(
        rows * size * candidates.shape[1],
        *_as_bytes(probes),
        _NO_MASK if known is None else as_array(known).view(np.uint8),
        *_as_bytes(patterns),
        as_array(candidates),
        _per_position(coding.gain, size),
        float(coding.cap),
        winners,
        errors,
    )
    return torch.from_numpy(winners), torch.from_numpy(errors)


def _as_bytes(rows: Tensor) -> tuple[np.ndarray, int]:
    """The bytes of each of `rows`, and the `dtype_id` with which to read them."""
    if rows.dtype not in _DTYPE_IDS:
        rows = rows.float()
    return as_array(rows).view(np.uint8), _DTYPE_IDS[rows.dtype]


def _per_position(values: Tensor, size: int) -> np.ndarray:
    """`values` (1,) or (size,) as float64 of shape (size,)."""
    if values.dtype != torch.float64:
        values = values.double()
    return np.full(size, as_array(values), np.float64)


def _empty_tiles(rows: int, size: int) -> np.ndarray:
    """Entire blocks of padded rows, which `load_tile` moves fastest."""
    return np.empty((-(-rows // BLOCK) * BLOCK, padded_width(size)), np.uint8)


@jit_without_allocation
def _copy(values: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        out[j] = values[j]


@jit_without_allocation
def _read_values(row_bytes: np.ndarray, dtype_id: int, start: int, out: np.ndarray) -> None:
    """Fill `out` with a row's values from `start` on."""
    if dtype_id == 0:
        _copy(row_bytes[start:], out)
    elif dtype_id == 1:
        _copy(row_bytes.view(np.int16)[start:], out)
    elif dtype_id == 2:
        _copy(row_bytes.view(np.int32)[start:], out)
    elif dtype_id == 3:
        _copy(row_bytes.view(np.int64)[start:], out)
    elif dtype_id == 4:
        _copy(row_bytes.view(np.float32)[start:], out)
    else:
        _copy(row_bytes.view(np.float64)[start:], out)


@parallel_kernel
def _encode(
    part: int,
    parts: int,
    probes: np.ndarray,
    dtype_id: int,
    low: np.ndarray,
    gain: np.ndarray,
    top: float,
    codes: np.ndarray,
) -> None:
    size = len(low)
    buffer = np.empty(_CHUNK)
    for row in range(*thread_range(len(probes), part, parts)):
        for start in range(0, size, _CHUNK):
            values = buffer[: size - start]
            _read_values(probes[row], dtype_id, start, values)
            lows = low[start:]
            gains = gain[start:]
            out = codes[row, start:]
            for j in range(len(values)):
                code = np.ceil((values[j] - lows[j]) * gains[j] - 0.5)
                code = code if code > 0.0 else 0.0
                out[j] = np.int32(code if code < top else top)


@jit
def _round_weights(weight: np.ndarray, sources: np.ndarray, top: int, out: np.ndarray) -> int:
    """Fill `out` with the weights' codes, as `Coding.rounded` does; return the highest source."""
    zero = np.float32(0)
    half_top = np.float32(top / 2)
    top_code = np.float32(top)
    highest_source = np.uint32(0)
    for k in range(len(out)):
        code = np.rint((weight[k] + np.float32(1)) * half_top)
        code = code if code > zero else zero
        out[k] = np.int32(code if code < top_code else top_code)
        highest_source = max(highest_source, sources[k])
    return highest_source  # type: ignore[return-value]


@jit_without_allocation
def insert_sorted(
    scores: np.ndarray, items: np.ndarray, row: int, score: float, item: int
) -> float:
    """One step of insertion sort: put `item` in an ascending row, after those of equal score.

    The row's last item drops out. Returns the score that is then last.
    """
    last = scores.shape[1] - 1
    slot = last
    while slot > 0 and scores[row, slot - 1] > score:
        scores[row, slot] = scores[row, slot - 1]
        items[row, slot] = items[row, slot - 1]
        slot -= 1
    scores[row, slot] = score
    items[row, slot] = item
    return scores[row, last]


@parallel_kernel
def _rank_bytes(
    part: int,
    parts: int,
    codes: np.ndarray,
    caps: np.ndarray,
    sources: np.ndarray,
    expected: np.ndarray,
    cap: int,
    scores: np.ndarray,
    neurons: np.ndarray,
) -> None:
    """Fill `scores[part]` and `neurons[part]` (rows, length) with the best of this part's neurons.

    A tile holds 64 probes side by side, and each neuron scores them all at once. `caps` is shaped
    as `codes`, with `cap` at known positions and 0 elsewhere; or it is empty, for no mask.
    """
    if parts > len(scores):
        raise RuntimeError("torch's number of threads changed during a search")
    count, fan_in = sources.shape
    rows = scores.shape[1]
    best_scores = scores[part]
    best_neurons = neurons[part]
    tiles = -(-rows // BYTE_LANES)
    tile = new_tile(codes, codes.shape[1], BYTE_LANES)
    cap_tile = new_tile(caps, caps.shape[1], BYTE_LANES)
    to_beat = np.empty(BYTE_LANES, np.float32)
    lane_scores = np.empty(BYTE_LANES, np.float32)
    for tile_index in range(tiles):
        first_neuron, end_neuron = tile_range(tiles, count, part, parts, tile_index)
        if first_neuron >= end_neuron:
            continue
        first_row = tile_index * BYTE_LANES
        load_tile(codes, first_row, 0, len(tile), tile)
        load_tile(caps, first_row, 0, len(cap_tile), cap_tile)
        for lane in range(BYTE_LANES):
            # No score beats that of a lane past the last probe.
            to_beat[lane] = np.inf if first_row + lane < rows else -np.inf
        for neuron in range(first_neuron, end_neuron):
            start = neuron * fan_in
            stop = start + fan_in
            if len(caps):
                improved = score_masked_tile(
                    tile, cap_tile, sources, expected, start, stop, cap, to_beat, lane_scores
                )
            else:
                improved = score_tile(
                    tile, cap_tile, sources, expected, start, stop, cap, to_beat, lane_scores
                )
            while improved:
                lane = np.int64(trailing_zeros(improved))  # type: ignore[assignment]
                improved &= improved - np.uint64(1)
                to_beat[lane] = insert_sorted(
                    best_scores, best_neurons, first_row + lane, lane_scores[lane], neuron
                )


@parallel_kernel
def _rank_bits(
    part: int,
    parts: int,
    codes: np.ndarray,
    sources: np.ndarray,
    expected_bits: np.ndarray,
    index_bits: int,
    scores: np.ndarray,
    neurons: np.ndarray,
) -> None:
    """`_rank_bytes` for two levels and one winner, by bit slicing.

    Bit b of a tile's lane holds probe 64 × b + lane. `expected_bits` is 255 where an input expects
    1, and otherwise 0.
    """
    if parts > len(scores):
        raise RuntimeError("torch's number of threads changed during a search")
    count, fan_in = sources.shape
    rows = scores.shape[1]
    width = codes.shape[1]
    tiles = -(-rows // _BIT_LANES)
    tile = new_tile(codes, width, BYTE_LANES)
    # The bit planes of each probe's lowest score so far, and then those of its neuron.
    planes = SCORE_BITS + index_bits
    best = aligned_bytes(planes * BYTE_LANES)
    packed = np.empty((min(len(codes), BYTE_LANES), width), np.uint8)
    for tile_index in range(tiles):
        first_neuron, end_neuron = tile_range(tiles, count, part, parts, tile_index)
        if first_neuron >= end_neuron:
            continue
        first_row = tile_index * _BIT_LANES
        probes = min(_BIT_LANES, rows - first_row)
        packed[:] = 0
        for probe in range(probes):
            bit, lane = divmod(probe, BYTE_LANES)
            flag = np.uint8(1 << bit)
            for j in range(width):
                packed[lane, j] |= flag if codes[first_row + probe, j] else np.uint8(0)
        load_tile(packed, 0, 0, width, tile)

        best[:] = 255
        for neuron in range(first_neuron, end_neuron):
            start = neuron * fan_in
            update_winners(tile, sources, expected_bits, start, start + fan_in, neuron, best)

        for probe in range(probes):
            bit, lane = divmod(probe, BYTE_LANES)
            key = 0
            for plane in range(planes):
                key |= (int(best[plane * BYTE_LANES + lane]) >> bit & 1) << plane
            scores[part, first_row + probe, 0] = key % 2**SCORE_BITS
            neurons[part, first_row + probe, 0] = key >> SCORE_BITS


@jit
def _merge_parts(scores: np.ndarray, neurons: np.ndarray) -> None:
    """Merge each part's lists into the first part's. Later parts have later neurons."""
    parts, rows, length = scores.shape
    best_scores = scores[0]
    best_neurons = neurons[0]
    for part in range(1, parts):
        for row in range(rows):
            for slot in range(length):
                score = scores[part, row, slot]
                if score < best_scores[row, length - 1]:
                    insert_sorted(best_scores, best_neurons, row, score, neurons[part, row, slot])


@parallel_kernel
def _compare(
    part: int,
    parts: int,
    probes: np.ndarray,
    probe_dtype_id: int,
    known: np.ndarray,
    patterns: np.ndarray,
    pattern_dtype_id: int,
    candidates: np.ndarray,
    gain: np.ndarray,
    cap: float,
    winners: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Fill `winners` and `errors` (rows,) as `maths.matching.nearest` does."""
    first_row, end_row = thread_range(len(probes), part, parts)
    for row in range(first_row, end_row):
        for neuron in candidates[row % len(candidates)]:
            if not 0 <= neuron < len(patterns):
                raise ValueError("candidates must be indices of patterns")

    length = candidates.shape[1]
    discounts_flat = len(known) == 0 and cap > 1
    full_error = np.int32(cap * STEPS_PER_CODE)
    # A chunk of a probe follows the last values of the chunk before, which its first runs need.
    overlap = FLAT_RUN - 1
    probe_buffer = np.empty(overlap + _CHUNK)
    pattern_buffer = np.empty(_CHUNK)
    weights = np.empty(_CHUNK, np.int32)
    weights[:] = DETAIL_WEIGHT
    capped_sums = np.empty(length, np.int64)
    weighted_sums = np.empty(length, np.int64)
    for row in range(first_row, end_row):
        neurons = candidates[row % len(candidates)]
        capped_sums[:] = 0
        weighted_sums[:] = 0
        # NaN equals nothing, so no run starts before the probe does.
        probe_buffer[_CHUNK:] = np.nan
        for start in range(0, len(gain), _CHUNK):
            gains = gain[start : start + _CHUNK]
            probe = probe_buffer[overlap : overlap + len(gains)]
            pattern = pattern_buffer[: len(gains)]
            _copy(probe_buffer[_CHUNK:], probe_buffer[:overlap])
            _read_values(probes[row], probe_dtype_id, start, probe)
            if discounts_flat:
                for j in range(len(gains)):
                    is_flat = True
                    for offset in range(FLAT_RUN - 1):
                        is_flat &= probe[j] == probe_buffer[j + offset]
                    weights[j] = 1 if is_flat else DETAIL_WEIGHT
            for slot in range(length):
                _read_values(patterns[neurons[slot]], pattern_dtype_id, start, pattern)
                if len(known):
                    mask = known[row, start:]
                    for j in range(len(gains)):
                        probe[j] = probe[j] if mask[j] else pattern[j]
                capped = np.int32(0)
                weighted = np.int32(0)
                for j in range(len(gains)):
                    gap = abs(probe[j] - pattern[j]) * gains[j]
                    error = np.int32(np.ceil((gap if gap < 2 * cap else 2 * cap) * STEPS_PER_CODE))
                    capped = np.int32(capped + min(error, full_error))
                    weighted = np.int32(weighted + error * weights[j])
                capped_sums[slot] += capped
                weighted_sums[slot] += weighted

        best = 0
        for slot in range(1, length):
            if (weighted_sums[slot], neurons[slot]) < (weighted_sums[best], neurons[best]):
                best = slot
        winners[row] = neurons[best]
        errors[row] = capped_sums[best]
