"""Checking and measuring a list of connections. The kernels that follow index without checks."""

import math

import numpy as np

from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range

# What a layer's weights are: integers that int8 holds, other finite numbers, or neither.
BYTES, FLOATS, NOT_FINITE = range(3)
# The columns of `neuron_terms`.
SCALE, BIAS = range(2)

_MISFIT = "the layer's connections do not fit its size"


@jit
def neuron_terms(
    offsets: np.ndarray, connections: int, scale: np.ndarray, bias: np.ndarray, neurons: int
) -> tuple[np.ndarray, bool]:
    """Each neuron's scale and bias in float64, and whether all are finite and the scales positive.

    Raises a ValueError unless `offsets` divide the `connections` among the `neurons`.
    """
    fits = len(offsets) == neurons + 1 and len(scale) == neurons and len(bias) == neurons
    if not (fits and offsets[0] == 0 and offsets[neurons] == connections):
        raise ValueError(_MISFIT)
    terms = np.empty((neurons, 2))
    regular = True
    for neuron in range(neurons):
        fits &= offsets[neuron] <= offsets[neuron + 1]
        regular &= (scale[neuron] > 0) & (scale[neuron] < np.inf) & (abs(bias[neuron]) < np.inf)
        terms[neuron, SCALE] = scale[neuron]
        terms[neuron, BIAS] = bias[neuron]
    if not fits:
        raise ValueError(_MISFIT)
    return terms, regular


def check_connections(sources: np.ndarray, weights: np.ndarray, inputs: int) -> int:
    """The kind of the `weights`. Raises a ValueError unless each has a source below `inputs`."""
    if sources.shape != weights.shape:
        raise ValueError(_MISFIT)
    # The loops are vectorised, so each of their operations covers several connections.
    work = len(sources) // 4
    _check_sources(work, sources, inputs)
    if weights.itemsize == 1:
        return BYTES
    seen = np.zeros(3, bool)
    _classify_weights(work, weights, seen)
    if seen[NOT_FINITE]:
        return NOT_FINITE
    return FLOATS if seen[FLOATS] else BYTES


@parallel_kernel
def _check_sources(part: int, parts: int, sources: np.ndarray, inputs: int) -> None:
    start, stop = thread_range(len(sources), part, parts)
    largest = np.uint32(0)
    for k in range(np.uint64(start), np.uint64(stop)):
        largest = max(largest, sources[k])
    if largest >= inputs:
        raise ValueError(_MISFIT)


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
    offsets: np.ndarray, weights: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, float]:
    """The length of each neuron's scaled weights, and the largest sum of a neuron's |weights|."""
    norms = np.empty(len(terms))
    largest_sum = 0.0
    for neuron in range(len(terms)):
        squares = 0.0
        magnitudes = 0.0
        for k in range(offsets[neuron], offsets[neuron + 1]):
            weight = np.float64(weights[k])
            scaled = weight * terms[neuron, SCALE]
            squares += scaled * scaled
            magnitudes += abs(weight)
        norms[neuron] = math.sqrt(squares)
        largest_sum = max(largest_sum, magnitudes)
    return norms, largest_sum
