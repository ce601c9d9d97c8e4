"""Steps by counting: weights of ±1 on two levels, with one bit for each of 256 probes in a row.

A tile holds each input's bits and their inverse, so a connection only picks one of the two.
"""

import numpy as np

from hamtorch.sparse.kernels.threads import aligned_bytes, jit, parallel_kernel, tile_range
from hamtorch.sparse.kernels.vectors import (
    BIT_LANES,
    BLOCK,
    COUNT_DIGITS,
    count_neuron,
    transpose_block,
)

_OCTETS = BIT_LANES // 8
_WORDS = _OCTETS // 8
_LOW_BITS = np.uint64(0x0101010101010101)


@jit
def plan(
    offsets: np.ndarray, sources: np.ndarray, weights: np.ndarray, cuts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each neuron's run of rows to count, padded with a row of zeros, and its counter's start."""
    starts, head_starts = np.zeros(len(offsets), np.int64), np.empty(len(cuts), np.int64)
    places = np.full(len(sources) + BLOCK * len(cuts), 2 * width)
    for neuron in range(len(cuts)):
        at, needed = starts[neuron], cuts[neuron, 0] + 1
        for k in range(offsets[neuron], offsets[neuron + 1]):
            if weights[k]:
                places[at] = 2 * sources[k] + (weights[k] < 0)
                at, needed = at + 1, needed + (weights[k] < 0)
        starts[neuron + 1] = -(-at // BLOCK) * BLOCK
        head_starts[neuron] = 2**COUNT_DIGITS - min(max(needed, 0), 2**COUNT_DIGITS)
    return starts, places[: starts[-1]], head_starts


@jit
def _load_tile(words: np.ndarray, packed: np.ndarray, tile: np.ndarray) -> None:
    """Pack rows of codes, eight codes to a word, into `tile`."""
    packed[:] = 0
    for row in range(min(BIT_LANES, len(words))):
        given, octets, shift = words[row], packed[row // 8], np.uint64(row % 8)
        for j in range(len(given)):
            octets[j] |= given[j] << shift
    flat, width = packed.view(np.uint8), 8 * words.shape[1]
    for j in range(0, width, BLOCK):
        for octet in range(0, _OCTETS, BLOCK):
            transpose_block(
                flat, octet * width + j, width, tile, 2 * j * _OCTETS + octet, 2 * _OCTETS
            )
    bits = tile.view(np.uint64)
    for j in range(np.uint64(width)):
        for word in range(np.uint64(_WORDS)):
            at = np.uint64(2 * _WORDS) * j + word
            bits[at + np.uint64(_WORDS)] = ~bits[at]


@parallel_kernel
def step(
    part: int,
    parts: int,
    starts: np.ndarray,
    places: np.ndarray,
    head_starts: np.ndarray,
    codes: np.ndarray,
    out: np.ndarray,
) -> None:
    tiles, width, out_width = -(-len(codes) // BIT_LANES), codes.shape[1], out.shape[1]
    tile, fired = aligned_bytes((2 * width + 1) * _OCTETS), aligned_bytes(out_width * _OCTETS)
    tile[2 * width * _OCTETS :] = 0
    fired[len(head_starts) * _OCTETS :] = 0
    packed = np.empty((_OCTETS, width // 8), np.uint64)
    unpacked = np.empty((_OCTETS, out_width), np.uint8)
    bits, fired_bits = tile.view(np.uint64), fired.view(np.uint64)
    octet_words, out_words = unpacked.view(np.uint64), out.view(np.uint64)
    for number in range(tiles):
        first, last = tile_range(tiles, out_width // BLOCK, part, parts, number)
        if first >= last:
            continue
        first, last, top = first * BLOCK, last * BLOCK, number * BIT_LANES
        _load_tile(codes[top:].view(np.uint64), packed, tile)
        for neuron in range(first, min(last, len(head_starts))):
            start, stop = starts[neuron], starts[neuron + 1]
            count_neuron(bits, places, start, stop, head_starts[neuron], fired_bits, neuron)
        for j in range(first, last, BLOCK):
            for octet in range(0, _OCTETS, BLOCK):
                at = octet * out_width + j
                transpose_block(fired, j * _OCTETS + octet, _OCTETS, unpacked, at, out_width)
        for row in range(min(BIT_LANES, len(codes) - top)):
            given, shift = octet_words[row // 8, first // 8 : last // 8], np.uint64(row % 8)
            wanted = out_words[top + row, first // 8 : last // 8]
            for j in range(len(given)):
                wanted[j] = given[j] >> shift & _LOW_BITS
