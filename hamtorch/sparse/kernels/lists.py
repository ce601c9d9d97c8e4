"""Checking and measuring a list of connections. The kernels that follow index without checks."""

import math

import numpy as np

from hamtorch.sparse.kernels.threads import (
    jit,
    jit_without_allocation,
    parallel_kernel,
    thread_range,
)

# What a layer's weights are: integers that int8 holds, other finite numbers, or neither.
BYTES, FLOATS, NOT_FINITE = range(3)
# The rows of `scale_and_bias`, which has a column for each neuron.
SCALE, BIAS = range(2)

_MISFIT = "the layer's connections do not fit its size"


@jit_without_allocation
def check_offsets(offsets: np.ndarray, connections: int) -> None:
    """Raise a ValueError unless `offsets` divide so many `connections` among the neurons."""
    fits = offsets[0] == 0 and offsets[-1] == connections
    for neuron in range(len(offsets) - 1):
        fits &= offsets[neuron] <= offsets[neuron + 1]
    if not fits:
        raise ValueError(_MISFIT)


@jit
def fill_scale_and_bias(
    offsets: np.ndarray,
    sources: int,
    weights: int,
    scale: np.ndarray,
    bias: np.ndarray,
    scale_and_bias: np.ndarray,
) -> bool:
    """Fill `scale_and_bias` (2, out). Return whether they are finite, and the scales positive.

    Raises a ValueError unless `offsets` divide so many `sources` and `weights` among the neurons.
    """
    neurons = scale_and_bias.shape[1]
    if not (len(offsets) - 1 == len(scale) == len(bias) == neurons and sources == weights):
        raise ValueError(_MISFIT)
    check_offsets(offsets, sources)
    # These loops are vectorised only if they are kept apart.
    regular = True
    infinity = np.float32(np.inf)
    for neuron in range(neurons):
        is_positive = scale[neuron] > np.float32(0)
        regular &= is_positive & (scale[neuron] < infinity) & (abs(bias[neuron]) < infinity)
    for neuron in range(neurons):
        scale_and_bias[SCALE, neuron] = scale[neuron]
    for neuron in range(neurons):
        scale_and_bias[BIAS, neuron] = bias[neuron]
    return regular


@jit_without_allocation
def check_sources(sources: np.ndarray, start: int, stop: int, inputs: int) -> None:
    """Raise a ValueError unless the unsigned sources[start:stop] are below `inputs`."""
    largest = sources.dtype.type(0)
    for k in range(np.uint64(start), np.uint64(stop)):
        largest = max(largest, sources[k])
    if start < stop and largest >= inputs:
        raise ValueError(_MISFIT)


@parallel_kernel
def check_all_sources(part: int, parts: int, sources: np.ndarray, inputs: int) -> None:
    """`check_sources`, for the whole list."""
    start, stop = thread_range(len(sources), part, parts)
    check_sources(sources, start, stop, inputs)


def classify_weights(weights: np.ndarray) -> int:
    """Whether floating-point `weights` are BYTES, FLOATS or NOT_FINITE."""
    seen = np.zeros(3, bool)
    _classify_weights(len(weights), weights, seen)
    if seen[NOT_FINITE]:
        return NOT_FINITE
    return FLOATS if seen[FLOATS] else BYTES


@jit
def is_byte(weight: float) -> bool:
    """Whether int8 holds `weight`."""
    return (weight == np.floor(weight)) & (weight >= np.float32(-128)) & (weight <= np.float32(127))


@parallel_kernel
def _classify_weights(part: int, parts: int, weights: np.ndarray, seen: np.ndarray) -> None:
    start, stop = thread_range(len(weights), part, parts)
    all_bytes = True
    all_finite = True
    for k in range(np.uint64(start), np.uint64(stop)):
        all_bytes &= is_byte(weights[k])
        all_finite &= abs(weights[k]) < np.float32(np.inf)
    if not all_bytes:
        seen[FLOATS] = True
    if not all_finite:
        seen[NOT_FINITE] = True


@jit
def weight_norms(
    offsets: np.ndarray, weights: np.ndarray, scale_and_bias: np.ndarray
) -> tuple[np.ndarray, float]:
    """The length of each neuron's scaled weights, and the largest sum of a neuron's |weights|."""
    norms = np.empty(scale_and_bias.shape[1])
    largest_sum = 0.0
    for neuron in range(scale_and_bias.shape[1]):
        squares = 0.0
        magnitudes = 0.0
        for k in range(offsets[neuron], offsets[neuron + 1]):
            weight = np.float64(weights[k])
            scaled = weight * scale_and_bias[SCALE, neuron]
            squares += scaled * scaled
            magnitudes += abs(weight)
        norms[neuron] = math.sqrt(squares)
        largest_sum = max(largest_sum, magnitudes)
    return norms, largest_sum
