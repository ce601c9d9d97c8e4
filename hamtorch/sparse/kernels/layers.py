"""Single passes for a dense layer's mask and for the threshold, where torch makes several."""

from functools import partial

import numpy as np

from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range

_CHUNK = 2048


@parallel_kernel
def find_unmasked(
    part: int, parts: int, bits: np.ndarray, mask: np.ndarray, found: np.ndarray
) -> None:
    """Set found[0] if a weight outside `mask` has any of its `bits` set."""
    first, last = thread_range(len(bits), part, parts)
    bits, mask, seen = bits[first:last], mask[first:last], bits.dtype.type(0)
    for j in range(len(bits)):
        seen = bits.dtype.type(seen | (bits[j] & bits.dtype.type(bits.dtype.type(mask[j]) - 1)))
    if seen:
        found[0] = True


@parallel_kernel
def clear_unmasked(part: int, parts: int, bits: np.ndarray, mask: np.ndarray) -> None:
    """Zero the entries outside `mask`."""
    first, last = thread_range(len(bits), part, parts)
    bits, mask = bits[first:last], mask[first:last]
    for j in range(len(bits)):
        bits[j] &= bits.dtype.type(-bits.dtype.type(mask[j]))


@parallel_kernel
def staircase(
    part: int, parts: int, field: np.ndarray, values: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> None:
    """`maths.staircase.staircase`, on flat arrays, passing over a chunk once for each threshold."""
    for chunk in range(*thread_range(-(-len(field) // _CHUNK), part, parts)):
        first = chunk * _CHUNK
        given, wanted = field[first : first + _CHUNK], out[first : first + _CHUNK]
        edge, low, high = edges[0], values[0], values[1]
        for j in range(len(given)):
            each = given[j]
            wanted[j] = high if each > edge else low if each <= edge else each
        for level in range(1, len(edges)):
            edge, high = edges[level], values[level + 1]
            for j in range(len(given)):
                wanted[j] = high if given[j] > edge else wanted[j]


@partial(jit, fastmath={"reassoc"})
def _mean(sizes: np.ndarray) -> float:
    total = zero = sizes.dtype.type(0)
    for j in range(len(sizes)):
        total += sizes[j] if sizes[j] > zero else zero
    return total / sizes.dtype.type(len(sizes))


@parallel_kernel
def surrogate_gradient(
    part: int,
    parts: int,
    field: np.ndarray,
    gradient: np.ndarray,
    values: np.ndarray,
    edges: np.ndarray,
    least_width: float,
    fixed_width: bool,
    out: np.ndarray,
) -> None:
    """`gradient` times the slope of `maths.staircase.surrogate`, on rows."""
    kind, size = field.dtype.type, field.shape[1]
    sizes, rises, half = np.empty(size, field.dtype), np.empty(size, field.dtype), kind(0.5)
    limit = kind(np.finfo(field.dtype).max / (4 * size))
    for row in range(*thread_range(len(field), part, parts)):
        given, incoming, wanted = field[row], gradient[row], out[row]
        edge, rise = edges[0], half * (values[1] - values[0])
        for j in range(size):
            sizes[j], rises[j] = min(abs(given[j] - edge), limit), rise
        for level in range(1, len(edges)):
            edge, rise = edges[level], half * (values[level + 1] - values[level])
            between = half * (edge + edges[level - 1])
            for j in range(size):
                nearer = given[j] > between
                sizes[j] = min(abs(given[j] - edge), limit) if nearer else sizes[j]
                rises[j] = rise if nearer else rises[j]
        width = kind(least_width) if fixed_width else max(_mean(sizes), kind(least_width))
        for j in range(size):
            inverse = kind(1) / (width + sizes[j])
            wanted[j] = incoming[j] * rises[j] * (width * inverse) * inverse
