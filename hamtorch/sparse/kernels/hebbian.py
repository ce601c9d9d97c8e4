"""Pruned Hebbian networks on packed bits, without ever holding their weights as numbers.

Position i of a pattern is bit i % 32 of word i // 32, set for +1. The weight between two neurons
is count - 2 × their distance: the number of patterns in which they differ. Each lane holds one
neuron's distances to 32 others, one binary digit to a word (a plane), so that both the pruning
and the fields are bitwise operations and counts of bits.
"""

import numpy as np

from hamtorch.sparse.kernels.lanes import (
    WIDTH,
    count_bits,
    load,
    own_bits,
    positive_bits,
    splat,
    spread_bits,
    store,
)
from hamtorch.sparse.kernels.threads import aligned_bytes, share, shared

DRAW_BITS = 31


@shared
def flip_bits(part: int, parts: int, rows: np.ndarray, draws: np.ndarray, size: int) -> None:
    """Flip one distinct position of each of `rows` for each of its `draws` of `DRAW_BITS` bits."""
    flips, chosen = draws.shape[1], np.empty(rows.shape[1], np.int32)
    first, last = share(len(rows), part, parts)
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


@shared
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
    # Row digit × words + word; the last `words` rows say which connections are kept.
    planes = aligned_bytes((digits + 1) * words * WIDTH * 4).view(np.int32)
    kept, lanes = digits * words, np.empty(WIDTH, np.int32)
    # Distances above `near` and up to `far` give weights that are too small.
    near, far = (count - cutoff) // 2, (count + cutoff - 1) // 2
    last_word = (1 << size - (words - 1) * WIDTH) - 1

    first, last = share(networks * words, part, parts)
    for task in range(first, last):
        network, tile = task // words, task % words
        for row in range(kept):
            store(planes, row, splat(0))
        for one in range(0, count, 2):
            # A full adder takes two patterns at once. An odd one out is paired with nothing.
            two, paired = min(one + 1, count - 1), -np.int32(one + 1 < count)
            own_one = spread_bits(patterns[network, one, tile])
            own_two = spread_bits(patterns[network, two, tile])
            for word in range(words):
                a = own_one ^ patterns[network, one, word]
                b = (own_two ^ patterns[network, two, word]) & paired
                c = load(planes, word)
                store(planes, word, a ^ b ^ c)
                carry = a & b | c & (a | b)
                for digit in range(1, digits):
                    plane = load(planes, digit * words + word)
                    store(planes, digit * words + word, plane ^ carry)
                    carry = carry & plane

        neurons = spread_bits(last_word if tile == words - 1 else -1)
        inputs, distances = splat(0), splat(0)
        for word in range(words):
            past_near, past_far = splat(0), splat(0)
            for digit in range(digits):
                plane = load(planes, digit * words + word)
                past_near = plane & past_near | (plane | past_near) & (near >> digit & 1) - 1
                past_far = plane & past_far | (plane | past_far) & (far >> digit & 1) - 1
            past_near = past_near | -(near < 0)
            keep = (past_near ^ -1 | past_far) & neurons & (last_word if word == words - 1 else -1)
            keep = keep & (own_bits() & -(word == tile) ^ -1)
            store(planes, kept + word, keep)
            inputs = inputs + count_bits(keep)
            for digit in range(digits):
                plane = load(planes, digit * words + word) & keep
                store(planes, digit * words + word, plane)
                distances = distances + count_bits(plane) * (1 << digit)
        every_weight = inputs * count - distances * 2
        store(lanes, 0, inputs)
        connections[network, tile] = lanes.sum()

        for probe in range(states.shape[1]):
            weights_on = splat(0)
            for word in range(words):
                on, distance = splat(states[network, probe, word]), splat(0)
                for digit in range(digits - 1, -1, -1):
                    plane = load(planes, digit * words + word)
                    distance = distance + distance + count_bits(plane & on)
                weights = count_bits(load(planes, kept + word) & on) * count - distance * 2
                weights_on = weights_on + weights
            following[network, probe, tile] = positive_bits(weights_on * 2 - every_weight)
