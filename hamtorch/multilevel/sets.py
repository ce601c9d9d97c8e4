"""The pattern sets and thresholds of Stowe & Kak's experiments."""

import math

import torch
from torch import Tensor

from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.levels import midpoints
from hamtorch.patterns.sampling import random_patterns
from hamtorch.support.checks import check_integer, check_number

# Near the largest possible set, redrawing may never succeed, so it must give up.
_REDRAWS = 1000


def distinct_patterns(
    count: int,
    size: int,
    levels: Values,
    *,
    networks: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Like `random_patterns`, but any two patterns of a set differ in at least two neurons.

    No memory without self-connections can store two patterns that differ in just one.

    Args:
        count: The number of patterns in a set.
        size: The positions in each.
        levels: The ascending values that a position can take.
        networks: Draw this many independent sets.
        generator: The source of randomness; torch's default if None.

    Returns:
        Floating-point patterns, on the generator's device.

    Raises:
        ValueError: If there are too few such patterns to draw `count`.

    Shape:
        Output: (count, size), or (networks, count, size).

    Example:
        >>> import hamtorch as ham
        >>> first, second = ham.multilevel.distinct_patterns(2, 2, levels=[-1, 1])
        >>> (first != second).tolist()
        [True, True]
    """
    check_distinct_exist(count, size, len(levels))
    patterns = random_patterns(count, size, levels, networks=networks or 1, generator=generator)
    unchecked = torch.arange(len(patterns), device=patterns.device)
    for _ in range(_REDRAWS):
        sets = patterns[unchecked]
        too_close = (torch.cdist(sets, sets, p=0) < 2).tril(-1).any(-1)
        if not too_close.any():
            return patterns if networks else patterns[0]
        sets[too_close] = random_patterns(int(too_close.sum()), size, levels, generator=generator)
        patterns[unchecked] = sets
        unchecked = unchecked[too_close.any(-1)]
    raise _too_many(count, size, len(levels))


def check_distinct_exist(count: int, size: int, levels: int) -> None:
    """Raise if there are not `count` patterns that all differ in two neurons."""
    count = check_integer("count", count, 1)
    size = check_integer("size", size, 1)
    if levels ** min(size - 1, count.bit_length()) < count:
        raise _too_many(count, size, levels)


def _too_many(count: int, size: int, levels: int) -> ValueError:
    return ValueError(
        f"cannot draw {count} patterns of size {size} and {levels} levels that all differ in "
        "two neurons; use fewer patterns"
    )


def even_thresholds(levels: int, spacing: float) -> tuple[float, ...]:
    """Make evenly spaced thresholds, balanced about 0.

    Args:
        levels: The number of levels.
        spacing: The distance between neighbouring thresholds.

    Returns:
        `levels` - 1 thresholds, in ascending order.

    Example:
        >>> import hamtorch as ham
        >>> ham.multilevel.even_thresholds(4, spacing=30)
        (-30.0, 0.0, 30.0)
    """
    levels = check_integer("the number of levels", levels, 2)
    spacing = check_number("spacing", spacing, strict=True)
    return tuple(spacing * (index - (levels - 2) / 2) for index in range(levels - 1))


def bits_stored(count: int, size: int, levels: int) -> float:
    """Count the information in a set of random patterns.

    Args:
        count: The number of patterns.
        size: The positions in each.
        levels: The number of levels.

    Returns:
        count × size × log2(levels), in bits.

    Example:
        >>> import hamtorch as ham
        >>> ham.multilevel.bits_stored(count=3, size=7, levels=4)
        42.0
    """
    return int(count) * int(size) * math.log2(levels)


def make_threshold(size: int, levels: Values, thresholds: Values | None) -> MultilevelThreshold:
    """The neurons for storage. Default thresholds are far enough apart for the paper's step."""
    values = as_ascending(levels, "levels", 2).cpu()
    if thresholds is None:
        wide = values.double()
        thresholds = midpoints(wide) * math.ceil(2 * size * wide.square().mean())
    return MultilevelThreshold(values, thresholds)
