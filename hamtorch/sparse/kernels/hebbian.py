"""Pruned Hebbian networks on packed bits, without ever holding their weights as numbers.

Position i of a pattern is bit i % 32 of word i // 32, set for +1. The weight between two neurons
is 2 × their agreements - count. The arithmetic is bit-sliced: 32 neurons are handled at once, one
to a lane, and a lane holds its neuron's agreements with 32 others, one binary digit to a word (a
plane). Pruning and fields are then bitwise operations and counts of bits.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from hamtorch.sparse.kernels.threads import aligned_bytes, jit, parallel_kernel, thread_range
from hamtorch.sparse.kernels.vectors import INT8, INT32, Emitter

# Draws are int32, and must not be negative.
DRAW_BITS = 31
_WORD_BITS = 32
# The counts of bits that a byte can add up, at 8 each.
_MAX_BYTE_COUNTS = 255 // 8

_WORDS = ir.VectorType(INT32, _WORD_BITS)


class _Lanes(types.Type):
    """32 words of 32 bits, which the kernel handles as one number.

    They take `&`, `|`, `^`, `+` and `-`, with each other or with a number on the right.
    """


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, _WORDS))


def _as_lanes(code: Emitter, value: Any) -> Any:
    if value.type == _WORDS:
        return value
    return code.splat(code.builder.trunc(value, INT32), _WORD_BITS)


def _overload_for_lanes(function: Callable) -> None:
    """Let one of `operator`'s functions take lanes, by LLVM's instruction of the same name."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(*site: Any) -> Any:
            code = Emitter(*site)
            instruction = getattr(code.builder, function.__name__)
            return instruction(code.arguments[0], _as_lanes(code, code.arguments[1]))

        return _LANES(left, right), emit

    @overload(function)
    def choose(left, right):  # type: ignore[no-untyped-def]
        return (lambda left, right: apply(left, right)) if left == _LANES else None


for _function in (operator.and_, operator.or_, operator.xor, operator.add, operator.sub):
    _overload_for_lanes(_function)


@intrinsic
def _splat(_: Any, word: Any) -> Any:
    """The same `word` in every lane."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        return _as_lanes(code, code.arguments[0])

    return _LANES(word), emit


@intrinsic
def _load(_: Any, array: Any, row: Any) -> Any:
    """That `row` of a contiguous int32 array, whose rows have a word for each lane."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        data, number = code.arguments
        return code.load(code.row_at(data, number, _WORDS))

    return _LANES(array, row), emit


@intrinsic
def _store(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    """Write the row that `_load` reads."""

    def emit(*site: Any) -> None:
        code = Emitter(*site)
        data, number, words = code.arguments
        code.store(words, code.row_at(data, number, _WORDS))

    return types.void(array, row, lanes), emit


@intrinsic
def _count_in_bytes(_: Any, lanes: Any) -> Any:
    """The number of bits set in each byte.

    Without an instruction to count bits, this takes half the time of counting entire words.
    """

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        builder = code.builder
        bytes_type = ir.VectorType(INT8, 4 * _WORD_BITS)
        octets = builder.bitcast(code.arguments[0], bytes_type)
        counts = code.call(f"llvm.ctpop.v{bytes_type.count}i8", bytes_type, octets)
        return builder.bitcast(counts, _WORDS)

    return _LANES(lanes), emit


@intrinsic
def _add_bytes(_: Any, lanes: Any) -> Any:
    """The sum of each lane's four bytes."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        builder = code.builder
        total = code.arguments[0]
        for shift, low_bits in ((8, 0x00FF00FF), (16, 0x0000FFFF)):
            mask = code.splat(INT32(low_bits), _WORD_BITS)
            shifted = builder.lshr(total, code.splat(INT32(shift), _WORD_BITS))
            total = builder.add(builder.and_(total, mask), builder.and_(shifted, mask))
        return total

    return _LANES(lanes), emit


@intrinsic
def _diagonal(_: Any) -> Any:
    """Only bit i set, in lane i."""
    return _LANES(), lambda *_: _WORDS([1 << lane for lane in range(_WORD_BITS)])


@intrinsic
def _spread_bits(_: Any, word: Any) -> Any:
    """Bit i of `word` in every bit of lane i."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        builder = code.builder
        flags_type = ir.VectorType(ir.IntType(1), _WORD_BITS)
        flags = builder.bitcast(builder.trunc(code.arguments[0], INT32), flags_type)
        return builder.sext(flags, _WORDS)

    return _LANES(word), emit


@intrinsic
def _positive_bits(_: Any, lanes: Any) -> Any:
    """A word whose bit i says whether lane i is above zero."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        flags = code.builder.icmp_signed(">", code.arguments[0], _WORDS(None))
        return code.builder.bitcast(flags, INT32)

    return types.int32(lanes), emit


@parallel_kernel
def flip_bits(part: int, parts: int, rows: np.ndarray, draws: np.ndarray, size: int) -> None:
    """Flip one distinct position of each of `rows` for each of its `draws` of `DRAW_BITS` bits.

    This is Floyd's sampling: a position drawn twice gives way to the newest one allowed.
    """
    flips = draws.shape[1]
    flipped = np.empty(rows.shape[1], np.int32)
    first, last = thread_range(len(rows), part, parts)
    for row in range(first, last):
        for word in range(len(flipped)):
            flipped[word] = 0
        for turn in range(flips):
            newest = size - flips + turn
            position = (draws[row, turn] * (newest + 1)) >> DRAW_BITS
            if (flipped[position // _WORD_BITS] >> (position % _WORD_BITS)) & 1:
                position = newest
            bit = 1 << (position % _WORD_BITS)
            flipped[position // _WORD_BITS] |= bit
            rows[row, position // _WORD_BITS] ^= bit


@parallel_kernel
def step(
    part: int,
    parts: int,
    patterns: np.ndarray,
    states: np.ndarray,
    next_states: np.ndarray,
    connections: np.ndarray,
    size: int,
    cutoff: int,
) -> None:
    """Write one synchronous step of `states` (networks, probes, words) into `next_states`.

    `connections` (networks, words) gets the inputs that each word's neurons keep: those whose
    weights have at least the magnitude `cutoff`, which is at most count + 1.
    """
    networks, count, words = patterns.shape
    digits = 1
    while count >> digits:
        digits += 1
    # Plane p is rows p × words onwards. Plane 0 says which connections are kept.
    planes = aligned_bytes((digits + 1) * words * _WORD_BITS * 4).view(np.int32)
    fan_ins = np.empty(_WORD_BITS, np.int32)
    # Counting from here leaves weight // 2 in two's complement, once the top plane is inverted.
    start = (1 << (digits - 1)) - (count + 1) // 2
    # A weight's lowest bit is that of `count`, so for an odd count plane 0 serves as that bit.
    lowest_plane = 1 - count % 2
    # Counters above `low` and up to `high` give weights that are too small.
    low = start + (count - cutoff) // 2
    high = start + (count + cutoff - 1) // 2
    all_positive = np.full(words, -1, np.int32)

    first, last = thread_range(networks * words, part, parts)
    for task in range(first, last):
        network, neuron_word = divmod(task, words)
        _count_agreements(planes, digits, patterns[network], neuron_word, start)
        _store(fan_ins, 0, _prune(planes, digits, size, neuron_word, low, high))
        connections[network, neuron_word] = fan_ins.sum()
        # A field is twice the weights from the inputs at +1, less all the weights.
        all_weights = _sum_weights(planes, digits, lowest_plane, all_positive, 0, words)
        for probe in range(states.shape[1]):
            state = (network * states.shape[1] + probe) * words
            weights = _sum_weights(planes, digits, lowest_plane, states, state, words)
            fields = weights + weights - all_weights
            next_states[network, probe, neuron_word] = _positive_bits(fields)


@jit
def _ones_if(condition: bool) -> int:
    return -1 if condition else 0


@partial(jit, inline="always")
def _count_agreements(
    planes: np.ndarray, digits: int, patterns: np.ndarray, neuron_word: int, start: int
) -> None:
    """Count from `start` the `patterns` in which each neuron of a word agrees with each input."""
    count, words = patterns.shape
    for digit in range(digits):
        for word in range(words):
            _store(planes, (digit + 1) * words + word, _splat(_ones_if((start >> digit) & 1)))
    for first in range(0, count, 2):
        # A full adder takes two patterns at once. An odd one out is paired with nothing.
        second = min(first + 1, count - 1)
        has_second = _ones_if(first + 1 < count)
        negative_in_first = _spread_bits(~patterns[first, neuron_word])
        negative_in_second = _spread_bits(~patterns[second, neuron_word] & has_second)
        for word in range(words):
            a = negative_in_first ^ patterns[first, word]
            b = negative_in_second ^ (patterns[second, word] & has_second)
            c = _load(planes, words + word)
            _store(planes, words + word, a ^ b ^ c)
            carry = (a & b) | (c & (a ^ b))
            for row in range(2 * words + word, (digits + 1) * words, words):
                plane = _load(planes, row)
                _store(planes, row, plane ^ carry)
                carry = carry & plane


@partial(jit, inline="always")
def _prune(
    planes: np.ndarray, digits: int, size: int, neuron_word: int, low: int, high: int
) -> Any:
    """Turn counters into weights, with zeros above `low` and up to `high`. Give the fan-ins."""
    words = -(-size // _WORD_BITS)
    last_word_bits = (1 << (size - (words - 1) * _WORD_BITS)) - 1
    real_neurons = _spread_bits(last_word_bits if neuron_word == words - 1 else -1)
    fan_ins = _splat(0)
    for word in range(words):
        above_low = _splat(0)
        above_high = _splat(0)
        for digit in range(digits):
            plane = _load(planes, (digit + 1) * words + word)
            above_low = plane & above_low if (low >> digit) & 1 else plane | above_low
            above_high = plane & above_high if (high >> digit) & 1 else plane | above_high
        up_to_low = (above_low ^ -1) & _ones_if(low >= 0)
        real_inputs = last_word_bits if word == words - 1 else -1
        other_neurons = (_diagonal() & _ones_if(word == neuron_word)) ^ -1
        kept = (up_to_low | above_high) & real_neurons & real_inputs & other_neurons
        _store(planes, word, kept)
        fan_ins = fan_ins + _add_bytes(_count_in_bytes(kept))
        for digit in range(digits):
            row = (digit + 1) * words + word
            _store(planes, row, (_load(planes, row) ^ _ones_if(digit == digits - 1)) & kept)
    return fan_ins


@partial(jit, inline="always")
def _sum_weights(
    planes: np.ndarray, digits: int, lowest_plane: int, states: np.ndarray, state: int, words: int
) -> Any:
    """Each neuron's sum of the weights from the bits set in the `words` at states.flat[state]."""
    weights = _splat(0)
    for block in range(0, words, _MAX_BYTE_COUNTS):
        block_words = min(_MAX_BYTE_COUNTS, words - block)
        total = _splat(0)
        # Horner's rule, from the top plane, which is the sign.
        for plane in range(digits, lowest_plane - 1, -1):
            counts = _splat(0)
            for word in range(block, block + block_words):
                inputs = states.flat[np.uint64(state + word)]
                counts = counts + _count_in_bytes(_load(planes, plane * words + word) & inputs)
            counts = _add_bytes(counts)
            total = total - counts if plane == digits else total + total + counts
        weights = weights + total
    return weights
