"""Single passes for a dense layer's mask and for the threshold, where torch makes several."""

from functools import partial

import numpy as np

from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range

# This many float64 fields and their levels fill a first-level cache of 32 KiB.
_CHUNK = 2048


@parallel_kernel
def is_masked(
    part: int, parts: int, bits: np.ndarray, mask: np.ndarray, result: np.ndarray
) -> None:
    """Clear the scalar `result` if a weight outside `mask` has any of its `bits` set."""
    start, stop = thread_range(len(bits), part, parts)
    bits = bits[start:stop]
    mask = mask[start:stop]
    # numba widens integers to 64 bits unless each step is cast back.
    integer = bits.dtype.type
    stray_bits = integer(0)
    for j in range(len(bits)):
        ones_if_pruned = integer(integer(mask[j]) - 1)
        stray_bits = integer(stray_bits | (bits[j] & ones_if_pruned))
    if stray_bits:
        result[()] = False


@parallel_kernel
def apply_mask(part: int, parts: int, bits: np.ndarray, mask: np.ndarray) -> None:
    """Zero the entries outside `mask`."""
    start, stop = thread_range(len(bits), part, parts)
    bits = bits[start:stop]
    mask = mask[start:stop]
    integer = bits.dtype.type
    for j in range(len(bits)):
        ones_if_kept = integer(-integer(mask[j]))
        bits[j] &= ones_if_kept


@parallel_kernel
def staircase(
    part: int,
    parts: int,
    field: np.ndarray,
    values: np.ndarray,
    thresholds: np.ndarray,
    out: np.ndarray,
) -> None:
    """`maths.staircase.staircase`, on flat arrays, passing over a chunk once for each threshold."""
    chunks = -(-len(field) // _CHUNK)
    for chunk in range(*thread_range(chunks, part, parts)):
        start = chunk * _CHUNK
        fields = field[start : start + _CHUNK]
        outputs = out[start : start + _CHUNK]
        threshold = thresholds[0]
        below, above = values[0], values[1]
        for j in range(len(fields)):
            value = fields[j]
            # NaN fails both comparisons, and stays.
            below_or_nan = below if value <= threshold else value
            outputs[j] = above if value > threshold else below_or_nan
        for level in range(1, len(thresholds)):
            threshold = thresholds[level]
            above = values[level + 1]
            for j in range(len(fields)):
                outputs[j] = above if fields[j] > threshold else outputs[j]


@partial(jit, fastmath={"reassoc"})
def _mean_distance(distances: np.ndarray) -> float:
    """The mean of `distances`, in which NaN counts as zero."""
    total = zero = distances.dtype.type(0)
    for j in range(len(distances)):
        total += distances[j] if distances[j] > zero else zero
    return total / distances.dtype.type(len(distances))


@parallel_kernel
def surrogate_gradient(
    part: int,
    parts: int,
    field: np.ndarray,
    gradient: np.ndarray,
    values: np.ndarray,
    thresholds: np.ndarray,
    min_width: float,
    is_width_fixed: bool,
    out: np.ndarray,
) -> None:
    """`gradient` times the slope of `maths.staircase.surrogate`, on rows.

    The slope is gap / 2 × width / (width + distance)², at the nearest threshold. Unless it is fixed
    at `min_width`, the width is the row's mean distance, if that is more.
    """
    real = field.dtype.type
    size = field.shape[1]
    distances = np.empty(size, field.dtype)
    half_gaps = np.empty(size, field.dtype)
    half = real(0.5)
    # A row's sum must stay finite.
    max_distance = real(np.finfo(field.dtype).max / (4 * size))
    for row in range(*thread_range(len(field), part, parts)):
        fields = field[row]
        threshold = thresholds[0]
        half_gap = half * (values[1] - values[0])
        for j in range(size):
            distances[j] = min(abs(fields[j] - threshold), max_distance)
            half_gaps[j] = half_gap
        for level in range(1, len(thresholds)):
            threshold = thresholds[level]
            half_gap = half * (values[level + 1] - values[level])
            midpoint = half * (threshold + thresholds[level - 1])
            for j in range(size):
                is_nearer = fields[j] > midpoint
                distances[j] = (
                    min(abs(fields[j] - threshold), max_distance) if is_nearer else distances[j]
                )
                half_gaps[j] = half_gap if is_nearer else half_gaps[j]
        width = real(min_width)
        if not is_width_fixed:
            width = max(_mean_distance(distances), width)
        gradients = gradient[row]
        outputs = out[row]
        for j in range(size):
            inverse = real(1) / (width + distances[j])
            outputs[j] = gradients[j] * half_gaps[j] * (width * inverse) * inverse
