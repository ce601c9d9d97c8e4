"""Recall on a dense weight (out, in) and its mask of bytes: listing it, or checking its product."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from hamtorch.sparse.kernels.codes import THRESHOLD, VALUE, level_index
from hamtorch.sparse.kernels.lists import is_byte
from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range
from hamtorch.sparse.kernels.vectors import INT8, Emitter, popcount

# The rows of `measure_rows`, which has a column for each neuron: the sum of |weight|, the number
# of connections, whether a pruned weight is not zero, and whether int8 does not hold some weight.
MAGNITUDE, FAN_IN, PRUNED_NONZERO, NOT_BYTES = range(4)

_WORD_BITS = 64
_FLOAT32_ROUNDOFF = 2.0**-24
_FLOAT32_INFINITY_BITS = 0x7F800000
# These sums may be taken in any order, which lets them be vectorised.
_ANY_ORDER = {"reassoc"}


def count_connections(mask: np.ndarray) -> np.ndarray:
    """The offsets (out + 1,) at which each neuron's connections start in a list."""
    offsets = np.zeros(len(mask) + 1, np.int64)
    _count_rows(mask.size // 8, mask, offsets[1:])
    return offsets.cumsum()


def measure_rows(weight: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The statistics (4, out) of each neuron's float32 weights."""
    statistics = np.empty((4, len(weight)), np.float32)
    _measure_rows(mask.size, weight, mask, statistics)
    return statistics


@intrinsic
def _nonzero_bits(_: Any, array: Any, start: Any) -> Any:
    """A word whose bit i says whether byte `start` + i of a contiguous `array` is not zero."""

    def emit(*site: Any) -> Any:
        code = Emitter(*site)
        data, first = code.arguments
        bytes_type = ir.VectorType(INT8, _WORD_BITS)
        values = code.load(code.vector_at(data, first, bytes_type))
        flags = code.builder.icmp_unsigned("!=", values, bytes_type(None))
        return code.builder.bitcast(flags, ir.IntType(_WORD_BITS))

    return types.uint64(array, types.uint64), emit


@parallel_kernel
def _count_rows(part: int, parts: int, mask: np.ndarray, fan_ins: np.ndarray) -> None:
    inputs = mask.shape[1]
    tail = inputs - inputs % _WORD_BITS
    for neuron in range(*thread_range(len(mask), part, parts)):
        count = 0
        for j in range(0, tail, _WORD_BITS):
            count += popcount(_nonzero_bits(mask, neuron * inputs + j))
        for column in range(np.uint64(tail), np.uint64(inputs)):
            count += int(mask[neuron, column] != 0)
        fan_ins[neuron] = count


@parallel_kernel
def list_connections(
    part: int,
    parts: int,
    weight: np.ndarray,
    mask: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill `sources` and `weights`, given the `count_connections` of `mask`."""
    one = np.uint64(1)
    inputs = np.uint64(mask.shape[1])
    word = np.uint64(_WORD_BITS)
    for neuron in range(*thread_range(len(mask), part, parts)):
        k = np.uint64(offsets[neuron])
        stop = np.uint64(offsets[neuron + 1])
        start = np.uint64(0)
        while k < stop and start + word <= inputs:
            bits = _nonzero_bits(mask, np.uint64(neuron) * inputs + start)
            if popcount(bits) == _WORD_BITS and k + word <= stop:
                for j in range(word):
                    sources[k + j] = start + j
                for j in range(word):
                    weights[k + j] = weight[neuron, start + j]
                k += word
            else:
                while bits and k < stop:
                    source = start + trailing_zeros(bits)
                    sources[k] = source
                    weights[k] = weight[neuron, source]
                    k += one
                    bits &= bits - one
            start += word
        for source in range(start, inputs):
            if k == stop:
                break
            sources[k] = source
            weights[k] = weight[neuron, source]
            k += np.uint64(mask[neuron, source] != 0)


@partial(parallel_kernel, fastmath=_ANY_ORDER)
def _measure_rows(
    part: int, parts: int, weight: np.ndarray, mask: np.ndarray, statistics: np.ndarray
) -> None:
    for neuron in range(*thread_range(len(weight), part, parts)):
        row = weight[neuron]
        kept = mask[neuron]
        magnitude = np.float32(0)
        fan_in = np.int32(0)
        pruned_nonzero = False
        all_bytes = True
        for j in range(len(row)):
            magnitude += abs(row[j])
            fan_in = np.int32(fan_in + np.int32(kept[j] != 0))
            pruned_nonzero |= (kept[j] == 0) & (row[j] != np.float32(0))
            all_bytes &= is_byte(row[j])
        statistics[MAGNITUDE, neuron] = magnitude
        statistics[FAN_IN, neuron] = fan_in
        statistics[PRUNED_NONZERO, neuron] = pruned_nonzero
        statistics[NOT_BYTES, neuron] = not all_bytes


@partial(jit, fastmath=_ANY_ORDER)
def _float64_dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for j in range(len(first)):
        total += np.float64(first[j]) * np.float64(second[j])
    return total


@parallel_kernel
def threshold_fields(
    part: int,
    parts: int,
    weight: np.ndarray,
    bias: np.ndarray,
    statistics: np.ndarray,
    level_table: np.ndarray,
    states: np.ndarray,
    fields: np.ndarray,
) -> None:
    """Replace the float32 `fields` of `states` by the levels that float64 fields would give.

    A float32 sum of n terms is off by at most about n × 2⁻²⁴ × the sum of their magnitudes. A field
    that near a threshold is summed again. A row with a NaN or an infinity comes back as all NaN.
    """
    neurons = len(weight)
    largest_threshold = max(abs(level_table[THRESHOLD, 0]), abs(level_table[THRESHOLD, -2]))
    other_terms = np.empty(neurons, np.float32)
    relative_error = np.empty(neurons, np.float32)
    for neuron in range(neurons):
        other_terms[neuron] = abs(bias[neuron]) + largest_threshold
        # Six more terms cover the bias, the threshold's rounding and that of the tests below.
        terms = statistics[FAN_IN, neuron] + 6
        # The exact bound is nu / (1 - nu). Its magnitude is a float32 sum too, hence the 2.
        relative_error[neuron] = (
            terms * _FLOAT32_ROUNDOFF / max(1 - 2 * terms * _FLOAT32_ROUNDOFF, 0)
        )

    uncertain = np.empty(neurons, np.bool_)
    low, high = np.float32(level_table[VALUE, 0] + 0.0), np.float32(level_table[VALUE, 1] + 0.0)
    first_threshold = np.float32(level_table[THRESHOLD, 0])
    for row in range(*thread_range(len(states), part, parts)):
        state = states[row]
        field = fields[row]
        # Magnitudes order as their bits do, and a maximum of integers is vectorised.
        bits = state.view(np.int32)
        largest_bits = np.int32(0)
        for j in range(len(bits)):
            largest_bits = max(largest_bits, np.int32(bits[j] & 0x7FFFFFFF))
        if largest_bits >= _FLOAT32_INFINITY_BITS:
            field[:] = np.nan
            continue
        largest_input = np.int32(largest_bits).view(np.float32)

        for neuron in range(neurons):
            magnitude = statistics[MAGNITUDE, neuron] * largest_input + other_terms[neuron]
            # The constant covers products that underflow.
            error = magnitude * relative_error[neuron] + np.float32(1e-30)
            value = field[neuron]
            if level_table.shape[1] == 2:
                uncertain[neuron] = not abs(value - first_threshold) > error
                field[neuron] = high if value > first_threshold else low
            else:
                level = level_index(value, level_table)
                clear_above = level_table[THRESHOLD, level] - value > error
                clear_below = level == 0 or value - level_table[THRESHOLD, level - 1] > error
                uncertain[neuron] = not (clear_above and clear_below)
                field[neuron] = level_table[VALUE, level] + 0.0
        for neuron in range(neurons):
            if uncertain[neuron]:
                exact = _float64_dot(weight[neuron], state) + bias[neuron]
                field[neuron] = level_table[VALUE, level_index(exact, level_table)] + 0.0
