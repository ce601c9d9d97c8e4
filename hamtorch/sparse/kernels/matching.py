"""The loops behind a hidden memory. They give exactly what `maths/matching.py` gives.

The operators in `sparse/matching.py` check shapes, and the loops here check indices.
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from hamtorch.maths.matching import DETAIL_WEIGHT, FLAT_RUN, STEPS_PER_CODE, Coding
from hamtorch.sparse.dispatch import as_array, cast
from hamtorch.sparse.kernels.best import NO_GROUPS, insert_sorted, merge_parts, new_lists, own_lists
from hamtorch.sparse.kernels.integers import padded_width
from hamtorch.sparse.kernels.matching_vectors import (
    SCORE_BITS,
    SIGN_BIT,
    SMALL_SCORE_BITS,
    score_bit_tile,
    score_masked_tile,
    score_small_bit_tile,
    score_tile,
)
from hamtorch.sparse.kernels.threads import (
    aligned_bytes,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
    tile_range,
)
from hamtorch.sparse.kernels.tiles import load_tile, new_tile
from hamtorch.sparse.kernels.values import DTYPE_IDS, as_bytes, read_values, readable_rows
from hamtorch.sparse.kernels.vectors import BLOCK, BYTE_LANES

# Long patterns are read this many values at a time. They then stay in the fastest cache, and
# their weighted errors sum in 32 bits.
_CHUNK = 1024
# The probes in a tile, at one bit each.
_BIT_LANES = 8 * BYTE_LANES
# Up to this many probes are scored one by one, as a tile takes as long however few it holds.
_FEW_PROBES = 3
_STRAY_SOURCE = "sources must be positions below the size of a pattern"
# From this many values of these dtypes on, two levels repay a loop for each dtype.
_MANY_VALUES, _WIDE_DTYPES = 2**18, (torch.float32, torch.int64)
_BYTE_ID = DTYPE_IDS[torch.uint8]
_NO_MASK = np.empty((0, 0), np.uint8)


def encode(probes: Tensor, coding: Coding, threaded: bool = True) -> tuple[np.ndarray, bool]:
    """`coding.encode(probes)`, in the corner of an array that is padded with any bytes.

    It also says whether the codes are exact: whether no value was rounded or clamped.
    """
    rows, size = probes.shape
    low = _per_position(coding.low, size)
    gain = _per_position(coding.gain, size)
    codes = _empty_tiles(rows, size)
    is_exact = np.array([True])
    work = rows * size if threaded else 0
    if coding.top == 1 and work >= _MANY_VALUES and probes.dtype in _WIDE_DTYPES:
        # Most probes of two levels hold just those, which can be told apart in their own dtype.
        values = as_array(probes)
        levels = np.array([low[0], low[0] + 1 / gain[0]]).astype(values.dtype)
        if ((levels[:, None] - low) * gain == [[0], [1]]).all():
            _encode_levels(work, values, *levels, codes, is_exact)
            if is_exact[0]:
                return codes, True
            is_exact[0] = True
    _encode(work, *as_bytes(probes), low, gain, float(coding.top), codes, is_exact)
    return codes, is_exact[0]


def code_errors(codes: np.ndarray, patterns: np.ndarray, winners: np.ndarray, cap: int) -> Tensor:
    """The errors of `check`, for exact `encode`d probes and the exact codes of their patterns."""
    errors = np.empty(len(winners), np.int64)
    _sum_costs(len(winners) * codes.shape[1], codes, patterns.view(np.uint8), winners, cap, errors)
    return torch.from_numpy(errors)


def shortlist(
    codes: np.ndarray,
    rows: int,
    size: int,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    coding: Coding,
    length: int,
) -> np.ndarray:
    """The `length` neurons of lowest score, best first, for `encode`d probes (rows, size)."""
    count, fan_in = sources.shape
    # Read as unsigned, a negative source is too large, so that one comparison checks both ends.
    positions = np.ascontiguousarray(sources.numpy(), np.int32).view(np.uint32)
    weights = as_array(cast(weight, torch.float32))
    scores, neurons = new_lists(rows, length, np.float32)
    work = rows * count * fan_in
    if rows <= _FEW_PROBES and known is None:
        _rank_few(work, codes, size, positions, weights, coding.top, coding.cap, scores, neurons)
    elif coding.top == 1 and known is None and fan_in < 2**SCORE_BITS - 1:
        _rank_bits(work, codes, size, positions, weights, scores, neurons)
    else:
        expected = np.empty((count, fan_in), np.uint8)
        _round_weights(weights.ravel(), positions.ravel(), size, coding.top, expected.ravel())
        caps = _NO_MASK
        if known is not None:
            caps = _empty_tiles(rows, size)
            np.multiply(known.numpy(), np.uint8(coding.cap), out=caps[:rows, :size])
        _rank_bytes(work, codes, caps, positions, expected ^ SIGN_BIT, coding.cap, scores, neurons)
    merge_parts(scores, neurons, NO_GROUPS)
    return neurons[0]


def check(
    probes: Tensor, known: Tensor | None, patterns: Tensor, candidates: np.ndarray, coding: Coding
) -> tuple[Tensor, Tensor]:
    """Of each probe's `candidates` (rows or 1, length), the nearest (rows,), and its errors."""
    patterns, slots = readable_rows(patterns, candidates)
    rows, size = probes.shape
    winners = np.empty(rows, np.int64)
    errors = np.empty(rows, np.int64)
    _compare(
        rows * size * candidates.shape[1],
        *as_bytes(probes),
        _NO_MASK if known is None else as_array(known).view(np.uint8),
        *as_bytes(patterns),
        np.ascontiguousarray(slots),
        _per_position(coding.gain, size),
        float(coding.cap),
        winners,
        errors,
    )
    if slots is not candidates:
        winners = np.unique(candidates)[winners]
    return torch.from_numpy(winners), torch.from_numpy(errors)


def _per_position(values: Tensor, size: int) -> np.ndarray:
    """`values` (1,) or (size,) as float64 of shape (size,)."""
    array = as_array(cast(values, torch.float64))
    if len(array) == size:
        return array
    expanded = np.empty(size)
    expanded.fill(array[0])
    return expanded


def _empty_tiles(rows: int, size: int) -> np.ndarray:
    """Entire blocks of padded rows, which `load_tile` moves fastest."""
    return np.empty((-(-rows // BLOCK) * BLOCK, padded_width(size)), np.uint8)


@jit_without_allocation
def _all_equal(values: np.ndarray, value: float) -> bool:
    others = 0
    for j in range(len(values)):
        others += values[j] != value
    return others == 0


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
    is_exact: np.ndarray,
) -> None:
    size = len(low)
    buffer = np.empty(_CHUNK)
    are_codes = dtype_id == _BYTE_ID and _all_equal(low, 0.0) and _all_equal(gain, 1.0)
    for row in range(*thread_range(len(probes), part, parts)):
        differs = False
        if are_codes:
            for j in range(size):
                codes[row, j] = min(probes[row, j], np.uint8(top))
                differs |= probes[row, j] > np.uint8(top)
        else:
            for start in range(0, size, _CHUNK):
                values = buffer[: size - start]
                read_values(probes[row], dtype_id, start, values)
                lows = low[start:]
                gains = gain[start:]
                out = codes[row, start:]
                for j in range(len(values)):
                    scaled = (values[j] - lows[j]) * gains[j]
                    code = np.ceil(scaled - 0.5)
                    code = code if code > 0.0 else 0.0
                    code = code if code < top else top
                    out[j] = np.int32(code)
                    differs |= code != scaled
        if differs and is_exact[0]:
            is_exact[0] = False


@parallel_kernel
def _encode_levels(
    part: int,
    parts: int,
    probes: np.ndarray,
    low: float,
    high: float,
    codes: np.ndarray,
    is_exact: np.ndarray,
) -> None:
    for row in range(*thread_range(len(probes), part, parts)):
        values = probes[row]
        out = codes[row]
        differs = False
        for j in range(len(values)):
            out[j] = values[j] == high
            differs |= (values[j] != high) & (values[j] != low)
        if differs:
            is_exact[0] = False
            return


@parallel_kernel
def _sum_costs(
    part: int,
    parts: int,
    codes: np.ndarray,
    patterns: np.ndarray,
    winners: np.ndarray,
    cap: int,
    errors: np.ndarray,
) -> None:
    for row in range(*thread_range(len(winners), part, parts)):
        errors[row] = 0
        for start in range(0, patterns.shape[1], _CHUNK):
            probe = codes[row, start:]
            pattern = patterns[winners[row], start : start + _CHUNK]
            total = np.int32(0)
            for j in range(len(pattern)):
                total = np.int32(total + capped_cost(probe[j], pattern[j], np.uint8(cap)))
            errors[row] += STEPS_PER_CODE * total


@jit_without_allocation
def _weight_code(weight: np.float32, top: int) -> np.int32:
    """`Coding.rounded`."""
    shifted = weight + np.float32(1)
    if top == 1:
        return np.int32(shifted > np.float32(1))
    code = np.rint(shifted * np.float32(top / 2))
    code = code if code > np.float32(0) else np.float32(0)
    return np.int32(code if code < np.float32(top) else np.float32(top))


@jit_without_allocation
def _round_weights(
    weight: np.ndarray, sources: np.ndarray, size: int, top: int, out: np.ndarray
) -> None:
    """Fill `out` with the weights' codes, and check their sources."""
    highest_source = np.uint32(0)
    for k in range(len(out)):
        out[k] = _weight_code(weight[k], top)
        highest_source = max(highest_source, sources[k])
    if highest_source >= size:
        raise ValueError(_STRAY_SOURCE)


@jit_without_allocation
def capped_cost(first: np.uint8, second: np.uint8, cap: np.uint8) -> np.uint8:
    """min(|first - second|, cap), in bytes throughout, so that it vectorises."""
    return min(np.uint8(max(first, second) - min(first, second)), cap)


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
    `expected` has its `SIGN_BIT` flipped.
    """
    best_scores, best_neurons = own_lists(scores, neurons, part, parts)
    count, fan_in = sources.shape
    rows = len(best_scores)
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
        for position in range(len(tile)):
            for lane in range(BYTE_LANES):
                tile[position, lane] ^= np.uint8(SIGN_BIT)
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
def _rank_few(
    part: int,
    parts: int,
    codes: np.ndarray,
    size: int,
    sources: np.ndarray,
    weight: np.ndarray,
    top: int,
    cap: int,
    scores: np.ndarray,
    neurons: np.ndarray,
) -> None:
    """`_rank_bytes` without tiles or a mask, straight from the weights."""
    best_scores, best_neurons = own_lists(scores, neurons, part, parts)
    last_position = np.uint32(size - 1)
    highest_source = np.uint32(0)
    # The loop vectorises best if all its numbers have 32 bits.
    probe = np.empty(size, np.int32)
    for row in range(len(best_scores)):
        for j in range(size):
            probe[j] = codes[row, j]
        bound = np.float32(np.inf)
        for neuron in range(*thread_range(len(sources), part, parts)):
            positions = sources[neuron]
            weights = weight[neuron]
            score = np.int32(0)
            for k in range(len(positions)):
                highest_source = max(highest_source, positions[k])
                gap = np.int32(
                    probe[min(positions[k], last_position)] - _weight_code(weights[k], top)
                )
                score = np.int32(score + min(np.int32(abs(gap)), np.int32(cap)))
            if score < bound:
                bound = insert_sorted(best_scores, best_neurons, row, np.float32(score), neuron)
    if highest_source > last_position:
        raise ValueError(_STRAY_SOURCE)


@parallel_kernel
def _rank_bits(
    part: int,
    parts: int,
    codes: np.ndarray,
    size: int,
    sources: np.ndarray,
    weight: np.ndarray,
    scores: np.ndarray,
    neurons: np.ndarray,
) -> None:
    """`_rank_bytes` for two levels, by bit slicing.

    Bit b of a tile's lane holds probe 64 × b + lane.
    """
    best_scores, best_neurons = own_lists(scores, neurons, part, parts)
    count, fan_in = sources.shape
    rows = len(best_scores)
    width = codes.shape[1]
    tiles = -(-rows // _BIT_LANES)
    tile = new_tile(codes, width, BYTE_LANES)
    # The bit planes of the score that each probe's list ends with, and of one neuron's scores.
    bounds = aligned_bytes(SCORE_BITS * BYTE_LANES)
    planes = aligned_bytes((SCORE_BITS + 1) * BYTE_LANES)
    planes[:] = 0
    bound_words = bounds.view(np.uint64)
    plane_words = planes.view(np.uint64)
    words = BYTE_LANES // 8
    one = np.uint64(1)
    expected = np.empty(fan_in, np.int32)
    packed = np.empty((min(len(codes), BYTE_LANES), width), np.uint8)
    for tile_index in range(tiles):
        first_neuron, end_neuron = tile_range(tiles, count, part, parts, tile_index)
        if first_neuron >= end_neuron:
            continue
        first_row = tile_index * _BIT_LANES
        probes = min(_BIT_LANES, rows - first_row)
        packed[:] = 0
        # No score is below the bound of a bit past the last probe.
        bounds[:] = 0
        for probe in range(probes):
            bit, lane = divmod(probe, BYTE_LANES)
            flag = np.uint8(1 << bit)
            for j in range(width):
                packed[lane, j] |= flag if codes[first_row + probe, j] else np.uint8(0)
            for plane in range(SCORE_BITS):
                bounds[plane * BYTE_LANES + lane] |= flag
        load_tile(packed, 0, 0, width, tile)

        for neuron in range(first_neuron, end_neuron):
            positions = sources[neuron]
            highest_source = np.uint32(0)
            for k in range(fan_in):
                expected[k] = -_weight_code(weight[neuron, k], 1)
                highest_source = max(highest_source, positions[k])
            if highest_source >= size:
                raise ValueError(_STRAY_SOURCE)
            if fan_in < 2**SMALL_SCORE_BITS - 1:
                improves = score_small_bit_tile(
                    tile, positions, expected, 0, fan_in, bounds, planes
                )
            else:
                improves = score_bit_tile(tile, positions, expected, 0, fan_in, bounds, planes)
            if not improves:
                continue
            for word in range(words):
                improved = plane_words[SCORE_BITS * words + word]
                while improved:
                    shift = np.uint64(trailing_zeros(improved))
                    improved &= improved - one
                    score = np.uint64(0)
                    for plane in range(SCORE_BITS):
                        score |= (plane_words[plane * words + word] >> shift & one) << np.uint64(
                            plane
                        )
                    row = (
                        first_row
                        + np.int64(shift) % 8 * BYTE_LANES
                        + 8 * word
                        + np.int64(shift) // 8
                    )
                    former = best_scores[row, -1]
                    last = insert_sorted(best_scores, best_neurons, row, np.float32(score), neuron)
                    if last == former:
                        continue
                    bound = np.uint64(min(last, 2**SCORE_BITS - 1))
                    for plane in range(SCORE_BITS):
                        others = bound_words[plane * words + word] & ~(one << shift)
                        bound_words[plane * words + word] = (
                            others | (bound >> np.uint64(plane) & one) << shift
                        )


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
    """Fill `winners` and `errors` (rows,) as `maths.matching.check` does."""
    first_row, end_row = thread_range(len(probes), part, parts)
    for row in range(first_row, end_row):
        for neuron in candidates[row % len(candidates)]:
            if not 0 <= neuron < len(patterns):
                raise ValueError("candidates must be indices of patterns")

    length = candidates.shape[1]
    discounts_flat = len(known) == 0 and cap > 1 and length > 1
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
            for j in range(overlap):
                probe_buffer[j] = probe_buffer[_CHUNK + j]
            read_values(probes[row], probe_dtype_id, start, probe)
            if discounts_flat:
                for j in range(len(gains)):
                    is_flat = True
                    for offset in range(FLAT_RUN - 1):
                        is_flat &= probe[j] == probe_buffer[j + offset]
                    weights[j] = 1 if is_flat else DETAIL_WEIGHT
            for slot in range(length):
                read_values(patterns[neurons[slot]], pattern_dtype_id, start, pattern)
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
