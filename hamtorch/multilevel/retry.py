"""Stowe & Kak's storage: Hebbian weights, then the delta rule with three retry limits.

A wrong neuron gets dT_ij = c (v_i - y_i) v_j, where y is the hard staircase. All arithmetic is on
whole numbers small enough for float64 too, so no rounding decides a level, here or in recall.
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
_SENTINEL = 2**62


class Limits(NamedTuple):
    """How long the delta rule keeps trying.

    Attributes:
        per_pattern: Updates on one pattern before moving to the next.
        per_group: Passes over the set before trying another order.
        orderings: Orders to try. The weights carry over from one to the next.
    """

    per_pattern: int = 100
    per_group: int = 100
    orderings: int = 100


def checked_limits(limits: Iterable[int]) -> Limits:
    """`limits` as `Limits` of Python's numbers."""
    given = Limits(*limits)._asdict()
    return Limits(*(check_integer(name, limit, 1, 100_000) for name, limit in given.items()))


class Attempt(NamedTuple):
    """The end of the retry loop on several sets of patterns."""

    amounts: Tensor  # (sets, size, count): row i of the weights is amounts[i] @ patterns
    failed: Tensor  # (sets, size)
    too_large: Tensor  # (sets, size)


def orderings(count: int, limits: Limits, seed: int) -> Tensor:
    """The orders to try, (orderings, count): the given one, then random ones."""
    orders = torch.rand(limits.orderings, count, generator=seeded(seed, "orderings")).argsort(-1)
    orders[0] = torch.arange(count)
    return orders


def adjusted(levels: Levels, adjustments: int) -> Iterator[Levels]:
    """`levels`, then with ever wider and narrower thresholds: the variable-threshold search."""
    for attempt in range(adjustments + 1):
        factor = 1.25 ** ((attempt + 1) // 2 * (1 if attempt % 2 else -1))
        yield Levels(levels.values, levels.thresholds.double() * factor)


def check_exact(
    levels: Levels, count: int, size: int, scale: int = 1, largest_rate: float = 1
) -> int:
    """Raise unless the rule is exact in units of 1 / `scale`. Return the most an amount may be."""
    if not levels.is_integer:
        raise ValueError(
            f"the delta rule needs whole levels, got {describe(levels.values)}; use the solver"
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
    stairs: Levels,
    limits: Limits,
    seed: int,
    *,
    normalised: bool,
    give_up_early: bool,
) -> Attempt:
    """Run the loop on `patterns` (sets, count, size), in parallel over the sets.

    The paper's step is c = 1. The normalised one is c = spacing / (2 |v|²) for each level of
    error, which moves a field by half an inner interval, so it cannot jump over the target.
    """
    from hamtorch.multilevel import retry_kernel

    levels, thresholds = stairs.values, stairs.thresholds
    sets, count, size = patterns.shape
    values, thresholds = patterns.double().mT, thresholds.double()
    rates = torch.ones_like(values)
    if normalised and len(levels) > 2:
        reach = (values.square().sum(-2, keepdim=True) - values.square()).clamp_min(1)
        rates = thresholds.diff().min() / levels.diff().min() / (2 * reach)
    # Fixed point keeps a fractional step whole. A power of two divides out again exactly.
    scale = 1 if (rates == 1).all() else 2 ** max(0, math.ceil(math.log2(64 / rates.min())))

    largest = check_exact(stairs, count, size, scale, float(rates.max()))
    edges = np.concatenate([[-_SENTINEL], (scale * thresholds).floor().long().numpy(), [_SENTINEL]])
    amounts = (scale * values).long().contiguous()
    outcomes = np.full((sets, size), retry_kernel.SKIPPED, np.int8)
    retry_kernel.train_sets(
        (sets - 1) * size * count**2 * limits.per_group,
        stairs.indices(patterns, "patterns").numpy(),
        amounts.numpy(),
        (scale * rates).round().long().contiguous().numpy(),
        levels.long().numpy(),
        edges,
        orderings(count, limits, seed).numpy(),
        limits.per_pattern,
        limits.per_group,
        largest,
        give_up_early,
        outcomes,
    )
    failed, too_large = outcomes != retry_kernel.STORED, outcomes == retry_kernel.TOO_LARGE
    return Attempt(amounts.double() / scale, torch.from_numpy(failed), torch.from_numpy(too_large))
