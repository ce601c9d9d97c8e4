"""Stowe & Kak's storage: Hebbian weights, then the delta rule with three retry limits.

A wrong neuron gets dT_ij = c (v_i - y_i) v_j, where y is the hard staircase. All arithmetic is on
integers small enough for float64 too, so no rounding decides a level, here or in recall.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import describe

_EXACT_IN_FLOAT64 = 2**53
# Stands for an infinite threshold, and leaves int64 room for a sum.
_SENTINEL = 2**62
# Each adjustment changes the spacing by this much, so that ten reach from a third to three times.
_THRESHOLD_RATIO = 1.25


class Limits(NamedTuple):
    """How long the delta rule keeps trying.

    Attributes:
        per_pattern: Updates on one pattern before moving to the next.
        per_group: Passes over the set before trying another order.
        orderings: Orders to try. The weights carry over from one to the next.

    Example:
        >>> import hamtorch as ham
        >>> ham.multilevel.Limits(orderings=5)
        Limits(per_pattern=100, per_group=100, orderings=5)
    """

    per_pattern: int = 100
    per_group: int = 100
    orderings: int = 100


def checked_limits(limits: Iterable[int]) -> Limits:
    """`limits` as `Limits` of Python's numbers."""
    named = Limits(*limits)._asdict()
    return Limits(*(check_integer(name, limit, 1, 100_000) for name, limit in named.items()))


class RetryOutcome(NamedTuple):
    """The end of the retry loop on several sets of patterns.

    Attributes:
        coefficients: (sets, size, count). Row i of the weights is coefficients[i] @ patterns.
        failed: (sets, size), whether each neuron is still wrong on some pattern.
        too_large: (sets, size), whether it stopped because exact arithmetic would have failed.
    """

    coefficients: Tensor
    failed: Tensor
    too_large: Tensor


def orderings(count: int, limits: Limits, seed: int) -> Tensor:
    """The orders to try, (orderings, count): the given one, then random ones."""
    orders = torch.rand(limits.orderings, count, generator=seeded(seed, "orderings")).argsort(-1)
    orders[0] = torch.arange(count)
    return orders


def adjusted(levels: Levels, adjustments: int) -> Iterator[Levels]:
    """`levels`, then with ever wider and narrower thresholds: the variable-threshold search."""
    for attempt in range(adjustments + 1):
        # The exponents run 0, 1, -1, 2, -2 and so on.
        exponent = (attempt + 1) // 2 if attempt % 2 else -attempt // 2
        yield Levels(levels.values, levels.thresholds.double() * _THRESHOLD_RATIO**exponent)


def check_exact(
    levels: Levels, count: int, size: int, scale: int = 1, largest_rate: float = 1
) -> int:
    """Raise unless the rule is exact in units of 1 / `scale`. Return the largest coefficient."""
    if not levels.is_integer:
        raise ValueError(
            f"the delta rule needs integer levels, got {describe(levels.values)}; use the solver"
        )
    top = int(levels.values.abs().max())
    largest = _EXACT_IN_FLOAT64 // (count * size * top**2)
    if (
        scale * top * max(1, 2 * largest_rate) > largest
        or scale * float(levels.thresholds.abs().max()) >= _SENTINEL
    ):
        raise ValueError(
            "these levels and thresholds are too large for exact arithmetic; scale them down"
        )
    return largest


def retry(
    patterns: Tensor,
    levels: Levels,
    limits: Limits,
    seed: int,
    *,
    normalised: bool,
    give_up_early: bool,
) -> RetryOutcome:
    """Run the loop on `patterns` (sets, count, size), in parallel over the sets.

    The paper's step is c = 1. The normalised one is c = spacing / (2 |v|²) for each level of
    error, which moves a field by half an inner interval, so it cannot jump over the target.
    """
    from hamtorch.multilevel import retry_kernel

    sets, count, size = patterns.shape
    values = patterns.double().mT
    thresholds = levels.thresholds.double()
    rates = torch.ones_like(values)
    if normalised and len(levels) > 2:
        squared_norms = (values.square().sum(-2, keepdim=True) - values.square()).clamp_min(1)
        rates = thresholds.diff().min() / levels.values.diff().min() / (2 * squared_norms)
    # Fixed point makes the smallest step at least 64 units. A power of two divides out exactly.
    scale = 1 if (rates == 1).all() else 2 ** max(0, math.ceil(math.log2(64 / rates.min())))

    largest = check_exact(levels, count, size, scale, float(rates.max()))
    edges = np.concatenate([[-_SENTINEL], (scale * thresholds).floor().long().numpy(), [_SENTINEL]])
    coefficients = (scale * values).long().contiguous()
    outcomes = np.full((sets, size), retry_kernel.SKIPPED, np.int8)
    retry_kernel.train_sets(
        (sets - 1) * size * count**2 * limits.per_group,
        levels.indices(patterns, "patterns").numpy(),
        coefficients.numpy(),
        (scale * rates).round().long().contiguous().numpy(),
        levels.values.long().numpy(),
        edges,
        orderings(count, limits, seed).numpy(),
        limits.per_pattern,
        limits.per_group,
        largest,
        give_up_early,
        outcomes,
    )
    failed = outcomes != retry_kernel.STORED
    too_large = outcomes == retry_kernel.TOO_LARGE
    return RetryOutcome(
        coefficients.double() / scale, torch.from_numpy(failed), torch.from_numpy(too_large)
    )
