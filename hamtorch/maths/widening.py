"""The fuller search, for probes on which the pruned neurons single no pattern out.

Two full lookups nominate a few patterns each, and the nominee that describes the probe in the
fewest bits wins. That is minimum description length, which needs no list of damages.

`codes` are those of `maths/matching.py`. The CPU kernels must agree with all that is here.
"""

import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.matching import BLOCK_VALUES, BYTE_TOP, Coding

# Beside a kernel, small steps run on arrays, where each takes a fifth of the time.
Array = TypeVar("Array", Tensor, np.ndarray)

# Each lookup nominates this many. More change hardly an answer, but these serve as rivals too.
NOMINEES = 4
# The table of (pattern's bin, probe's bin) has this many bins a side: some hundreds of positions
# must fill it.
BINS = 16
# A region of one grey or one colour may be a cover, which says nothing of the pattern under it.
# Its values repeat with the period of RGB. Shorter stretches than this are often chance.
COVER_PERIOD, COVER_RUN = 3, 9
# The errors at flat positions count this much. That is too little for a cover to decide, and enough
# to tell patterns apart where a probe is mostly flat, as a compressed picture of the sky is.
FLAT_WEIGHT = 1 / 16
# The mean error and the variance that rounding to bytes leaves by itself.
ROUNDING_ERROR, ROUNDING_VARIANCE = 1 / 2, 1 / 12
# What a value costs if it is not a copy.
COPY_BITS = 8
# Description lengths are rounded to these fractions of a bit, so that the last digit of a
# logarithm decides no tie.
BIT_FRACTIONS = 1024


def in_range(probes: Tensor, known: Tensor | None, coding: Coding) -> Tensor:
    """The known positions of `probes` (rows, size), less a table's values far out of range.

    Over half its column's range outside it, a value is a fault, a marker, or noise that a narrow
    range has blown up. Clamped to a code, it would favour the extreme patterns. Where positions
    share a range, clamping is mere saturation, which the descriptions can fit.
    """
    if coding.gain.shape[0] == 1:
        is_inside = torch.ones_like(probes, dtype=torch.bool)
    else:
        is_inside = (coding.scaled(probes) - coding.top / 2).abs() < coding.top
    return is_inside if known is None else is_inside & known


def detail(codes: Array, seen: Array, is_masked: bool) -> Array:
    """The `seen` positions of `codes` (rows, size), less the flat ones unless a mask was given.

    A position is flat if it lies in a stretch of `COVER_RUN` that repeats with `COVER_PERIOD`.
    """
    if is_masked or codes.shape[1] < COVER_RUN:
        return seen
    nowhere = codes[:, : COVER_RUN - 1] < 0
    repeats = codes[:, COVER_PERIOD:] == codes[:, :-COVER_PERIOD]
    starts = _over_windows(operator.and_, repeats, COVER_RUN - COVER_PERIOD)
    parts = [nowhere, starts, nowhere]
    padded = torch.cat(parts, 1) if isinstance(codes, Tensor) else np.hstack(parts)
    return seen & ~_over_windows(operator.or_, padded, COVER_RUN)


def _over_windows(combine: Callable, flags: Array, length: int) -> Array:
    """`combine` over each window of this `length` in `flags` (rows, size), by doubling."""
    reach = 1
    while reach < length:
        step = min(reach, length - reach)
        flags = combine(flags[:, step:], flags[:, :-step])
        reach += step
    return flags


def filled(codes: Tensor, seen: Tensor) -> Tensor:
    """`codes` (rows, size) with each row's mean, rounded down, wherever it is not `seen`."""
    means = (codes * seen).sum(1, keepdim=True) // seen.sum(1, keepdim=True).clamp_min(1)
    return torch.where(seen, codes, means.to(codes.dtype))


def lowest(values: Tensor, k: int, groups: Tensor | None = None) -> Tensor:
    """The indices of the `k` lowest `values` (rows, count), in order. Ties go to the first.

    With `groups` (count,), only the lowest of each group counts, and 0 makes up any shortfall.
    """
    # `topk` leaves the order of ties open, and `torch.onnx.export` has no stable sort.
    values = values.clamp_max(torch.finfo(values.dtype).max)
    indices = []
    for _ in range(k):
        indices.append(values.argmin(1, keepdim=True))
        if groups is None:
            values = values.scatter(1, indices[-1], torch.inf)
        else:
            values = values.masked_fill(groups[indices[-1]] == groups, torch.inf)
    return torch.cat(indices, 1)


def nominate(
    codes: Tensor, mask: Tensor, patterns: Tensor, groups: Tensor, k: int, batch_size: int
) -> Tensor:
    """The `k` nearest patterns by Manhattan distance within `mask`, then the `k` most correlated.

    The first lookup withstands replaced and covered positions, and the second dense noise and
    changes of brightness or contrast. Each gives only the best pattern of any of the `groups`, so
    that copies and keys of one target hide no rival. Patterns are compared in blocks that suit
    `batch_size`.

    Shape:
        `codes` and `mask`: (rows, size). `patterns`: (count, size). `groups`: (count,).
        Output: (rows, 2 × k).
    """
    size = int(patterns.shape[1])
    probes = codes.double()
    distances = []
    correlations = []
    for block in patterns.split(max(1, BLOCK_VALUES // (batch_size * size))):
        errors = (codes.int().unsqueeze(1) - block.int()).abs()
        distances.append((errors * mask.unsqueeze(1)).sum(-1).double())
        values = block.double()
        sums = values.sum(1)
        covariances = size * (probes @ values.T) - probes.sum(1, keepdim=True) * sums
        variances = size * values.square().sum(1) - sums * sums
        # The probe's own deviation is the same for all patterns.
        correlations.append(covariances * (1 / variances.clamp_min(1).sqrt()))
    return torch.cat(
        [
            lowest(torch.cat(distances, 1), k, groups),
            lowest(-torch.cat(correlations, 1), k, groups),
        ],
        1,
    )


def description_lengths(
    codes: Tensor, seen: Tensor, mask: Tensor, patterns: Tensor, nominees: Tensor, top: int
) -> Tensor:
    """The bits that each nominee needs to describe its probe; 0 if the two are equal.

    It is the sum of three descriptions, each of which fits its own parameters to the pair. Each
    alone favours some wrong patterns, and the three seldom favour the same one.

    - Errors of any size, as Laplace noise: n × log₂(1 + mean error / ROUNDING_ERROR). The flat
      positions, outside `mask`, have a mean of their own and count `FLAT_WEIGHT`.
    - A rising straight line with Gaussian noise: n / 2 × log₂(1 + variance / ROUNDING_VARIANCE),
      for the variance that a least-squares line from pattern to probe leaves.
    - Any map of values with any noise: n × the conditional entropy of the probe's bin given the
      pattern's, within `mask`. This is the maximum mutual information decoder.

    Shape:
        `codes`, `seen` and `mask`: (rows, size). `patterns`: (count, size).
        `nominees` and the output: (rows, length).
    """
    # Two levels count as black and white.
    scale = BYTE_TOP // top
    probes = codes.double() * scale
    seen = seen.double()
    detailed = mask.double()
    flat = seen - detailed
    count = seen.sum(1)

    lengths = []
    for column in nominees.unbind(1):
        nominee = patterns[column].double() * scale
        errors = (probes - nominee).abs()
        shared = covariance(probes, nominee, seen).clamp_min(0)
        explained = shared * (shared / covariance(nominee, nominee, seen).clamp_min(1))
        unexplained = (covariance(probes, probes, seen) - explained).clamp_min(0)
        variance = unexplained / (count * count).clamp_min(1)
        lengths.append(
            _laplace_bits(errors, detailed)
            + FLAT_WEIGHT * _laplace_bits(errors, flat)
            + count / 2 * (1 + variance / ROUNDING_VARIANCE).log2()
            + _conditional_entropy(probes, nominee, mask)
        )
    return (torch.stack(lengths, 1) * BIT_FRACTIONS).round() / BIT_FRACTIONS


def copy_lengths(
    probes: Tensor, codes: Tensor, mask: Tensor, patterns: Tensor, nominees: Tensor, top: int
) -> Tensor:
    """A fourth description, of a probe as a partial copy: 8 × (m² - copies²) / n bits.

    Of the n positions of `mask`, m have a code short of either end of the range, where clipping
    piles values up. A copy is one of those at which the two are exactly equal. It saves its byte,
    but only in proportion to the share of copies, as a few come by chance.

    Shape:
        `probes`, their `codes` and `mask`: (rows, size). `patterns`: (count, size), as values.
        `nominees` and the output: (rows, length).
    """
    inner = mask & (codes > 0) & (codes < top)
    values = probes.double()
    columns = [
        ((patterns[column].double() == values) & inner).double().sum(1)
        for column in nominees.unbind(1)
    ]
    copies = torch.stack(columns, 1)
    most = inner.double().sum(1, keepdim=True)
    return (
        COPY_BITS
        * (most * most - copies * copies)
        / mask.double().sum(1, keepdim=True).clamp_min(1)
    )


def covariance(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    """n² × the covariance (*,) of rows (*, size) at the n positions of `mask`. It is an integer."""
    first = first * mask
    return mask.sum(-1) * (first * second).sum(-1) - first.sum(-1) * (second * mask).sum(-1)


def _laplace_bits(errors: Tensor, mask: Tensor) -> Tensor:
    count = mask.sum(1)
    return count * (1 + (errors * mask).sum(1) / count.clamp_min(1) / ROUNDING_ERROR).log2()


def _conditional_entropy(probes: Tensor, patterns: Tensor, mask: Tensor) -> Tensor:
    """Σ count × log₂(row's count / count), over each pair's table of bins: (rows,)."""
    width = (BYTE_TOP + 1) // BINS
    cells = patterns.long() // width * BINS + probes.long() // width
    table = probes.new_zeros(probes.shape[0], BINS * BINS).scatter_add(1, cells, mask.double())
    row_counts = table.view(-1, BINS, BINS).sum(2)

    def count_bits(counts: Tensor) -> Tensor:
        return (counts * counts.clamp_min(1).log2()).sum(1)

    return count_bits(row_counts) - count_bits(table)
