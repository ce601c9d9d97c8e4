"""The loops of the fuller search. They give what `maths/widening.py` and `maths/doubt.py` give.

Rows are contiguous bytes, and masks come from `padded_masks`. The operators check shapes, and the
functions here check indices.
"""

from functools import lru_cache

import numpy as np
from torch import Tensor

from hamtorch.maths.doubt import CLEAR_SUPPORT, EXTRA_POSITIONS, MIN_CORRELATION
from hamtorch.maths.matching import BYTE_TOP
from hamtorch.maths.widening import (
    BINS,
    BIT_FRACTIONS,
    COPY_BITS,
    FLAT_WEIGHT,
    ROUNDING_ERROR,
    ROUNDING_VARIANCE,
)
from hamtorch.sparse.kernels.best import insert_block, merge_parts, new_lists, own_lists
from hamtorch.sparse.kernels.threads import (
    jit_inline,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
)
from hamtorch.sparse.kernels.values import as_bytes, read_values, readable_rows
from hamtorch.sparse.kernels.vectors import popcount
from hamtorch.sparse.kernels.widening_vectors import (
    GROUP,
    WIDTH,
    compare_group,
    compare_rows,
    padded_masks,
    read_bits,
)

# All probes pass over a block of this many patterns, which meanwhile stays in the cache.
_BLOCK = 32
_BIN_WIDTH = (BYTE_TOP + 1) // BINS


def nominate(
    codes: np.ndarray, mask: np.ndarray, patterns: np.ndarray, groups: np.ndarray, top: int, k: int
) -> np.ndarray:
    """`maths.widening.nominate`."""
    rows, size = codes.shape
    # Each probe has two lists, one for each lookup.
    scores, nominees = new_lists(2 * rows, k, np.float64)
    arrays = _readable(codes), _masks(mask), _everywhere(size)[0], _readable(patterns)
    _scan(rows * patterns.size // WIDTH, *arrays, top == 1, groups, scores, nominees)
    merge_parts(scores, nominees, groups)
    return nominees[0].reshape(rows, 2 * k)


def description_lengths(
    codes: np.ndarray,
    seen: np.ndarray,
    mask: np.ndarray,
    patterns: np.ndarray,
    nominees: np.ndarray,
    top: int,
) -> np.ndarray:
    """`maths.widening.description_lengths`."""
    size = codes.shape[1]
    lengths = np.empty(nominees.shape)
    arrays = _readable(codes), _masks(seen), _masks(mask), _readable(mask), _readable(patterns)
    _describe(lengths.size * size, *arrays, nominees, top, lengths)
    return lengths


def copy_lengths(
    probes: Tensor, codes: np.ndarray, mask: np.ndarray, patterns: Tensor, nominees: np.ndarray
) -> np.ndarray:
    """`maths.widening.copy_lengths`, for more than two levels."""
    patterns, slots = readable_rows(patterns, nominees)
    lengths = np.empty(nominees.shape)
    arrays = *as_bytes(probes), codes, mask, *as_bytes(patterns), slots
    _count_copies(lengths.size * codes.shape[1], *arrays, lengths)
    return lengths


def support(
    codes: np.ndarray,
    mask: np.ndarray | None,
    patterns: np.ndarray,
    answer: np.ndarray,
    rivals: np.ndarray,
) -> np.ndarray:
    """`maths.doubt.support`."""
    return _supports(codes, mask, patterns, np.hstack([answer[:, None], rivals]), False, -np.inf)


def is_clear(
    codes: np.ndarray, known: np.ndarray | None, patterns: np.ndarray, listed: np.ndarray, top: int
) -> np.ndarray:
    """Whether the first of each row of `listed` has `CLEAR_SUPPORT` against all the others.

    `codes` may be padded past the last probe, and past the patterns' size.
    """
    if listed.shape[1] == 1:
        return np.ones(len(listed), bool)
    supports = _supports(codes[: len(listed)], known, patterns, listed, top == 1, CLEAR_SUPPORT)
    # A row ends at its first support that falls short, which is written last.
    return supports[:, -1, 1] >= CLEAR_SUPPORT


def _supports(
    codes: np.ndarray,
    mask: np.ndarray | None,
    patterns: np.ndarray,
    candidates: np.ndarray,
    two_levels: bool,
    bar: float,
) -> np.ndarray:
    rows, length = candidates.shape
    size = patterns.shape[1]
    if size < WIDTH:
        # Only the candidates are padded, however many patterns there are.
        _check_indices(candidates, len(patterns))
        codes, patterns = codes[:, :size], patterns[candidates.ravel()]
        candidates = np.arange(candidates.size).reshape(rows, length)
    supports = np.empty((rows, length - 1, 2))
    masks = _everywhere(size) if mask is None else _masks(mask)
    arrays = _readable(codes), masks, _readable(patterns), candidates
    _support(candidates.size * size, *arrays, two_levels, bar, supports)
    return supports


def _readable(rows: np.ndarray) -> np.ndarray:
    """`rows` as bytes, padded with zeros to `WIDTH` if they are shorter."""
    if rows.shape[1] >= WIDTH:
        return rows.view(np.uint8)
    padded = np.zeros((len(rows), WIDTH), np.uint8)
    padded[:, : rows.shape[1]] = rows
    return padded


def _masks(masks: np.ndarray) -> np.ndarray:
    return padded_masks(_readable(masks))


@lru_cache(maxsize=4)
def _everywhere(size: int) -> np.ndarray:
    """One mask, of all `size` positions."""
    return _masks(np.ones((1, size), bool))


@jit_without_allocation
def _check_indices(indices: np.ndarray, count: int) -> None:
    for row in range(len(indices)):
        for index in indices[row]:
            if not 0 <= index < count:
                raise ValueError("rivals and answers must be indices of patterns")


@jit_without_allocation
def _covariance(count: int, first_sum: int, second_sum: int, product_sum: int) -> float:
    return float(count) * float(product_sum) - float(first_sum) * float(second_sum)


@jit_without_allocation
def _correlation(covariance: float, first_variance: float, second_variance: float) -> float:
    return covariance / np.sqrt(max(first_variance * second_variance, 1.0))


@jit_inline
def _compare(
    first: np.ndarray,
    second: np.ndarray,
    first_sum: int,
    mask: np.ndarray,
    size: int,
    two_levels: bool,
) -> tuple[int, int, int, int]:
    """`compare_rows`. For two levels the products follow from the sums, and are never computed."""
    if not two_levels:
        return compare_rows(first, second, mask, size)
    distance, _, second_sum, _ = compare_rows(first, second, mask, size)
    return distance, (first_sum + second_sum - distance) // 2, second_sum, second_sum


@jit_without_allocation
def _count(mask: np.ndarray) -> int:
    return compare_rows(mask, mask, mask, len(mask))[2] // 255


@jit_without_allocation
def _pack(row: np.ndarray, mask: np.ndarray, words: np.ndarray) -> None:
    """Fill `words` with one bit for each position of `row` that is in `mask` and is not 0."""
    for word in range(len(words)):
        start = 2 * WIDTH * word
        bits = np.uint64(read_bits(row, mask, start, len(row)))
        if start + WIDTH < len(mask):
            bits |= np.uint64(read_bits(row, mask, start + WIDTH, len(row))) << np.uint64(WIDTH)
        words[word] = bits


@parallel_kernel
def _scan(
    part: int,
    parts: int,
    codes: np.ndarray,
    masks: np.ndarray,
    everywhere: np.ndarray,
    patterns: np.ndarray,
    two_levels: bool,
    groups: np.ndarray,
    scores: np.ndarray,
    nominees: np.ndarray,
) -> None:
    """Fill this part's lists (2 × rows, k) with the best of its patterns, by each lookup in turn.

    Two levels are compared as bits, which are packed as they are read.
    """
    best_scores, best = own_lists(scores, nominees, part, parts)
    rows, size = codes.shape
    positions = _count(everywhere)
    words = -(-len(everywhere) // (2 * WIDTH)) if two_levels else 0
    probe_sums = np.empty(rows, np.int64)
    probe_bits = np.empty((rows, words), np.uint64)
    mask_bits = np.empty((rows, words), np.uint64)
    for row in range(rows):
        probe_sums[row] = compare_rows(codes[row], codes[row], everywhere, size)[2]
        _pack(codes[row], everywhere, probe_bits[row])
        _pack(masks[row], masks[row], mask_bits[row])

    block_bits = np.empty((words, _BLOCK), np.uint64)
    bit_counts = np.empty(_BLOCK, np.int64)
    sums = np.empty(_BLOCK)
    inverse_deviations = np.empty(_BLOCK)
    distances = np.empty(_BLOCK)
    products = np.empty(_BLOCK)
    correlations = np.empty(_BLOCK)
    start, stop = thread_range(len(patterns), part, parts)
    for first in range(start, stop, _BLOCK):
        length = min(_BLOCK, stop - first)
        for slot in range(length):
            pattern = patterns[first + slot]
            if two_levels:
                _pack(pattern, everywhere, block_bits[:, slot])
                total = 0
                for word in range(words):
                    total += popcount(block_bits[word, slot])
                squares = total
            else:
                _, _, total, squares = compare_rows(pattern, pattern, everywhere, size)
            sums[slot] = total
            variance = _covariance(positions, total, total, squares)
            inverse_deviations[slot] = 1 / np.sqrt(max(variance, 1.0))

        for row in range(rows):
            if two_levels:
                # Both counts go in one word, whose halves they cannot overflow.
                for slot in range(_BLOCK):
                    bit_counts[slot] = 0
                for word in range(words):
                    bits = probe_bits[row, word]
                    keep = mask_bits[row, word]
                    for slot in range(_BLOCK):
                        other = block_bits[word, slot]
                        bit_counts[slot] += popcount((bits ^ other) & keep) + (
                            popcount(bits & other) << 32
                        )
                for slot in range(_BLOCK):
                    distances[slot] = np.int32(bit_counts[slot])
                    products[slot] = np.int32(bit_counts[slot] >> 32)
            else:
                for slot in range(0, length, GROUP):
                    group = compare_group(
                        codes[row], masks[row], everywhere, patterns, first + slot, stop - 1, size
                    )
                    for member in range(GROUP):
                        distances[slot + member] = group[2 * member]
                        products[slot + member] = group[2 * member + 1]

            probe_sum = probe_sums[row]
            for slot in range(_BLOCK):
                covariance = _covariance(positions, probe_sum, sums[slot], products[slot])
                correlations[slot] = -covariance * inverse_deviations[slot]
            insert_block(best_scores, best, groups, 2 * row, distances[:length], first)
            insert_block(best_scores, best, groups, 2 * row + 1, correlations[:length], first)


@jit_without_allocation
def _n_log2_n(count: int) -> float:
    return count * np.log2(count) if count > 1 else 0.0


@jit_without_allocation
def _laplace_bits(errors: int, count: int) -> float:
    return count * np.log2(1 + errors / max(count, 1) / ROUNDING_ERROR)


@jit_without_allocation
def _split_bits(count: int, part: int) -> float:
    """The bits that say which `part` of `count` positions are of one kind."""
    return _n_log2_n(count) - _n_log2_n(part) - _n_log2_n(count - part)


@jit_without_allocation
def _conditional_entropy(
    probe: np.ndarray, pattern: np.ndarray, flags: np.ndarray, cells: np.ndarray, table: np.ndarray
) -> float:
    """That of `maths/widening.py`, where `flags` is 1. `cells` and `table` are scratch space."""
    for j in range(len(cells)):
        cells[j] = pattern[j] // _BIN_WIDTH * BINS + probe[j] // _BIN_WIDTH
    for cell in range(len(table)):
        table[cell] = 0
    for j in range(len(cells)):
        table[cells[j]] += flags[j]
    bits = 0.0
    for first_cell in range(0, BINS * BINS, BINS):
        row_count = 0
        for cell in range(first_cell, first_cell + BINS):
            row_count += table[cell]
            bits -= _n_log2_n(table[cell])
        bits += _n_log2_n(row_count)
    return bits


@parallel_kernel
def _describe(
    part: int,
    parts: int,
    codes: np.ndarray,
    known_masks: np.ndarray,
    masks: np.ndarray,
    flags: np.ndarray,
    patterns: np.ndarray,
    nominees: np.ndarray,
    top: int,
    lengths: np.ndarray,
) -> None:
    """Fill `lengths`, shaped as `nominees`. `flags` is `masks` as 0 or 1, without padding."""
    size = patterns.shape[1]
    scale = BYTE_TOP // top
    _check_indices(nominees, len(patterns))
    table = np.empty(BINS * BINS, np.int64)
    cells = np.empty(size, np.uint8)
    for pair in range(*thread_range(nominees.size, part, parts)):
        row, slot = divmod(pair, nominees.shape[1])
        probe = codes[row]
        pattern = patterns[nominees[row, slot]]
        known = known_masks[row]
        count = _count(known)
        _, _, probe_sum, probe_squares = compare_rows(probe, probe, known, size)
        errors, products, pattern_sum, pattern_squares = compare_rows(probe, pattern, known, size)

        detail_errors, both, detail_sum, _ = compare_rows(probe, pattern, masks[row], size)
        detail_count = _count(masks[row])
        bits = _laplace_bits(scale * detail_errors, detail_count)
        bits += FLAT_WEIGHT * _laplace_bits(scale * (errors - detail_errors), count - detail_count)

        shared = max(_covariance(count, probe_sum, pattern_sum, products), 0.0)
        spread = _covariance(count, pattern_sum, pattern_sum, pattern_squares)
        explained = shared * (shared / max(spread, 1.0))
        unexplained = max(_covariance(count, probe_sum, probe_sum, probe_squares) - explained, 0.0)
        variance = scale * scale * unexplained / max(count * count, 1)
        bits += count / 2 * np.log2(1 + variance / ROUNDING_VARIANCE)

        if top == 1:
            # The four cells of two levels follow from the sums.
            only_probe = detail_errors - (detail_sum - both)
            bits += _split_bits(detail_sum, both) + _split_bits(
                detail_count - detail_sum, only_probe
            )
        else:
            bits += _conditional_entropy(probe, pattern, flags[row], cells, table)
        lengths[row, slot] = np.rint(bits * BIT_FRACTIONS) / BIT_FRACTIONS


@parallel_kernel
def _count_copies(
    part: int,
    parts: int,
    probes: np.ndarray,
    probe_dtype_id: int,
    codes: np.ndarray,
    mask: np.ndarray,
    patterns: np.ndarray,
    pattern_dtype_id: int,
    nominees: np.ndarray,
    lengths: np.ndarray,
) -> None:
    size = codes.shape[1]
    probe = np.empty(size)
    pattern = np.empty(size)
    start, stop = thread_range(len(probes), part, parts)
    _check_indices(nominees[start:stop], len(patterns))
    for row in range(start, stop):
        read_values(probes[row], probe_dtype_id, 0, probe)
        count = 0
        most = 0
        for j in range(size):
            is_inner = mask[row, j] & (codes[row, j] > 0) & (codes[row, j] < BYTE_TOP)
            count += mask[row, j]
            most += is_inner
            # NaN equals nothing.
            probe[j] = probe[j] if is_inner else np.nan
        for slot in range(nominees.shape[1]):
            read_values(patterns[nominees[row, slot]], pattern_dtype_id, 0, pattern)
            copies = 0
            for j in range(size):
                copies += probe[j] == pattern[j]
            lengths[row, slot] = COPY_BITS * (most * most - copies * copies) / max(count, 1)


@parallel_kernel
def _support(
    part: int,
    parts: int,
    codes: np.ndarray,
    masks: np.ndarray,
    patterns: np.ndarray,
    candidates: np.ndarray,
    two_levels: bool,
    bar: float,
    supports: np.ndarray,
) -> None:
    """Fill `supports` (rows, length - 1, 2), for each row's first candidate against the others.

    A row stops at the first support below `bar`, which is then also its last entry.
    """
    size = patterns.shape[1]
    start, stop = thread_range(len(candidates), part, parts)
    _check_indices(candidates[start:stop], len(patterns))
    count = _count(masks[0]) if len(masks) else 0
    for row in range(start, stop):
        probe = codes[row]
        answer = patterns[candidates[row, 0]]
        mask = masks[row % len(masks)]
        if len(masks) > 1:
            count = _count(mask)
        slack = EXTRA_POSITIONS / max(count, 1)
        _, _, probe_sum, squares = _compare(probe, probe, 0, mask, size, two_levels)
        probe_variance = _covariance(count, probe_sum, probe_sum, squares)
        distance, products, answer_sum, squares = _compare(
            probe, answer, probe_sum, mask, size, two_levels
        )
        answer_variance = _covariance(count, answer_sum, answer_sum, squares)
        covariance = _covariance(count, probe_sum, answer_sum, products)
        correlation = _correlation(covariance, probe_variance, answer_variance)

        for slot in range(supports.shape[1]):
            rival = patterns[candidates[row, slot + 1]]
            rival_distance, products, rival_sum, squares = _compare(
                probe, rival, probe_sum, mask, size, two_levels
            )
            rival_variance = _covariance(count, rival_sum, rival_sum, squares)
            covariance = _covariance(count, probe_sum, rival_sum, products)
            lead = correlation - _correlation(covariance, probe_variance, rival_variance)
            separation, products, _, _ = _compare(answer, rival, answer_sum, mask, size, two_levels)
            covariance = _covariance(count, answer_sum, rival_sum, products)
            likeness = _correlation(covariance, answer_variance, rival_variance)
            by_distance = (rival_distance - distance) / max(separation, 1)
            by_correlation = lead / (max(correlation, MIN_CORRELATION) * (1 - likeness) + slack)
            supports[row, slot, 0] = by_distance
            supports[row, slot, 1] = by_correlation
            if min(by_distance, by_correlation) < bar:
                supports[row, -1, 1] = min(by_distance, by_correlation)
                break
