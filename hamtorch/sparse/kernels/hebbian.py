"""Pruned Hebbian networks on packed bits, without ever holding their weights as numbers.

Position i of a pattern is bit i % 32 of word i // 32, set for +1. The weight between two neurons
is 2 × their agreements - count. Each lane holds one neuron's agreements with 32 others, one binary
digit to a word (a plane), so that pruning and fields are bitwise operations and counts of bits.
"""

import numpy as np

from hamtorch.sparse.kernels.lanes import (
    MOST_COUNTS,
    WIDTH,
    add_bytes,
    count_in_bytes,
    load,
    own_bits,
    positive_bits,
    splat,
    spread_bits,
    store,
)
from hamtorch.sparse.kernels.threads import aligned_bytes, parallel_kernel, thread_range

DRAW_BITS = 31


@parallel_kernel
def flip_bits(part: int, parts: int, rows: np.ndarray, draws: np.ndarray, size: int) -> None:
    """Flip one distinct position of each of `rows` for each of its `draws` of `DRAW_BITS` bits."""
    flips, chosen = draws.shape[1], np.empty(rows.shape[1], np.int32)
    first, last = thread_range(len(rows), part, parts)
    for row in range(first, last):
        for word in range(len(chosen)):
            chosen[word] = 0
        for turn in range(flips):
            # Floyd's sampling: a position drawn twice gives way to the newest one allowed.
            newest = size - flips + turn
            place = draws[row, turn] * (newest + 1) >> DRAW_BITS
            if chosen[place // WIDTH] >> place % WIDTH & 1:
                place = newest
            chosen[place // WIDTH] |= 1 << place % WIDTH
            rows[row, place // WIDTH] ^= 1 << place % WIDTH


@parallel_kernel
def step(
    part: int,
    parts: int,
    patterns: np.ndarray,
    states: np.ndarray,
    following: np.ndarray,
    connections: np.ndarray,
    size: int,
    cutoff: int,
) -> None:
    """Write one synchronous step of `states` (networks, probes, words) into `following`.

    `connections` (networks, words) gets the inputs that each word's neurons keep: those whose
    weights have at least the magnitude `cutoff`, which is at most count + 1.
    """
    networks, count, words = patterns.shape
    digits = 1
    while count >> digits:
        digits += 1
    # Plane p is rows p × words onwards. Plane 0 says which connections are kept.
    planes = aligned_bytes((digits + 1) * words * WIDTH * 4).view(np.int32)
    lanes = np.empty(WIDTH, np.int32)
    # Counting from here leaves weight // 2 in two's complement, once the top plane is inverted.
    # A weight's lowest bit is that of `count`, so for an odd count plane 0 serves as that bit.
    start, lowest = (1 << digits - 1) - (count + 1) // 2, 1 - count % 2
    # Counters above `low` and up to `high` give weights that are too small.
    low, high = start + (count - cutoff) // 2, start + (count + cutoff - 1) // 2
    last_word = (1 << size - (words - 1) * WIDTH) - 1

    first, last = thread_range(networks * words, part, parts)
    for task in range(first, last):
        network, tile = task // words, task % words
        for digit in range(digits):
            for word in range(words):
                store(planes, (digit + 1) * words + word, splat(-(start >> digit & 1)))
        for one in range(0, count, 2):
            # A full adder takes two patterns at once. An odd one out is paired with nothing.
            two, paired = min(one + 1, count - 1), -np.int32(one + 1 < count)
            own_one = spread_bits(~patterns[network, one, tile])
            own_two = spread_bits(~patterns[network, two, tile] & paired)
            for word in range(words):
                a = own_one ^ patterns[network, one, word]
                b = own_two ^ patterns[network, two, word] & paired
                c = load(planes, words + word)
                store(planes, words + word, a ^ b ^ c)
                carry = a & b | c & (a ^ b)
                for row in range(2 * words + word, (digits + 1) * words, words):
                    plane = load(planes, row)
                    store(planes, row, plane ^ carry)
                    carry = carry & plane

        neurons, inputs = spread_bits(last_word if tile == words - 1 else -1), splat(0)
        for word in range(words):
            past_low, past_high = splat(0), splat(0)
            for digit in range(digits):
                plane = load(planes, (digit + 1) * words + word)
                past_low = plane & past_low if low >> digit & 1 else plane | past_low
                past_high = plane & past_high if high >> digit & 1 else plane | past_high
            keep = (past_low ^ -1) & -(low >= 0) | past_high
            keep = keep & neurons & (last_word if word == words - 1 else -1)
            keep = keep & (own_bits() & -(word == tile) ^ -1)
            store(planes, word, keep)
            inputs = inputs + add_bytes(count_in_bytes(keep))
            for digit in range(digits):
                row = (digit + 1) * words + word
                store(planes, row, (load(planes, row) ^ -(digit == digits - 1)) & keep)
        store(lanes, 0, inputs)
        connections[network, tile] = lanes.sum()

        # A field is twice the weights from the inputs at +1, less all weights: those of probe -1.
        every_weight = splat(0)
        for probe in range(-1, states.shape[1]):
            weights, row, every = splat(0), max(probe, 0), -np.int32(probe < 0)
            for block in range(0, words, MOST_COUNTS):
                begin, end = np.uint64(block), np.uint64(min(block + MOST_COUNTS, words))
                total = splat(0)
                for place in range(digits, lowest - 1, -1):
                    counts = splat(0)
                    for at in range(begin, end):
                        plane = load(planes, place * words + np.int64(at))
                        counts = counts + count_in_bytes(plane & (states[network, row, at] | every))
                    # The top plane is the sign.
                    counts = add_bytes(counts)
                    total = total - counts if place == digits else total + total + counts
                weights = weights + total
            if probe < 0:
                every_weight = weights
            else:
                following[network, probe, tile] = positive_bits(weights + weights - every_weight)
