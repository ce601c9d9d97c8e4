"""The pattern sets and thresholds of Stowe & Kak's experiments."""

import math

import torch
from torch import Tensor

from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.levels import midpoints
from hamtorch.patterns.sampling import random_patterns
from hamtorch.support.checks import check_integer, check_number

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

    Shape:
        Output: (count, size), or (networks, count, size).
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
    count, size = check_integer("count", count, 1), check_integer("size", size, 1)
    if levels ** min(size - 1, count.bit_length()) < count:
        raise _too_many(count, size, levels)


def _too_many(count: int, size: int, levels: int) -> ValueError:
    return ValueError(
        f"cannot draw {count} patterns of size {size} and {levels} levels that all differ in "
        "two neurons; use fewer patterns"
    )


def even_thresholds(levels: int, spacing: float) -> tuple[float, ...]:
    """The thresholds for that many `levels`, `spacing` apart and balanced about 0."""
    levels = check_integer("the number of levels", levels, 2)
    spacing = check_number("spacing", spacing, strict=True)
    return tuple(spacing * (place - (levels - 2) / 2) for place in range(levels - 1))


def bits_stored(count: int, size: int, levels: int) -> float:
    """The information in `count` patterns of `size` neurons with that many `levels`."""
    return int(count) * int(size) * math.log2(levels)


def neurons_for(size: int, levels: Values, thresholds: Values | None) -> MultilevelThreshold:
    """The neurons for storage. Default thresholds are far enough apart for the paper's step."""
    values = as_ascending(levels, "levels", 2).cpu()
    if thresholds is None:
        wide = values.double()
        thresholds = midpoints(wide) * math.ceil(2 * size * wide.square().mean())
    return MultilevelThreshold(values, thresholds)
