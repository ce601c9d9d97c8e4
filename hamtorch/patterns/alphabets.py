"""Finding the levels of real data, and giving levels to data that has none."""

import math

import torch
from torch import Tensor

from hamtorch.maths.staircase import midpoints, staircase
from hamtorch.patterns.coercion import MAX_LEVELS, Values, as_ascending, as_patterns, levels_of
from hamtorch.patterns.precision import survives
from hamtorch.support.checks import check_whole

# Data with more values than this is taken for a grey scale, of which some values went unused.
_FEW_LEVELS = 16


def alphabet_of(patterns: Tensor, levels: Values | None) -> Tensor:
    """The levels to store `patterns` with: `levels` if given, else those of the data."""
    found = levels_of(patterns, levels)
    whole = torch.equal(found, found.round())
    if len(found) > MAX_LEVELS or not (whole or len(found) == 2 or levels is not None):
        raise ValueError(
            f"the patterns look continuous, with {len(found):,} distinct values; quantise them "
            "first with hamtorch.quantize(patterns, 4) or --levels 4, or list them as levels="
        )
    if levels is None and len(found) > _FEW_LEVELS:
        gaps = found.diff().long()
        step = math.gcd(*gaps.tolist())
        if gaps.median() == step and gaps.sum() < MAX_LEVELS * step:
            found = found[0] + step * torch.arange(int(gaps.sum()) // step + 1).to(found)
            if step == 1 and found[0] >= 0 and found[-1] <= 255 and len(found) > 128:
                found = torch.arange(256).to(found)
    return found.float() if survives(found, torch.float32) else found


def nearest_levels(values: Tensor, levels: Tensor) -> Tensor:
    """Each of `values` moved to the nearest of `levels`."""
    return staircase(values.double(), levels, midpoints(levels.double()))


def rounded_to(values: Tensor, wanted: int | Values) -> tuple[Tensor, Tensor]:
    """`values` at the nearest of the `wanted` levels, or of that many even ones; and the levels."""
    if isinstance(wanted, int):
        found = values.unique().double()
        if len(found) == check_whole("levels", wanted, 2, MAX_LEVELS):
            return values, found
        even = torch.linspace(float(found[0]), float(found[-1]), wanted, dtype=torch.float64)
        whole = torch.equal(found, found.round())
        levels = as_ascending((even.round() if whole else even).unique(), "the data's values", 2)
    else:
        levels = as_ascending(wanted, "levels", 2)
    return nearest_levels(values, levels), levels


def quantize(values: Values, levels: int) -> Tensor:
    """Round continuous data to whole numbers from 0 to `levels` - 1, evenly over its range.

    Shape:
        Input and output: (count, ...).

    Example:
        >>> quantize([[0.0, 0.3, 0.6, 1.0]], 3).tolist()
        [[0, 1, 1, 2]]
    """
    top = check_whole("levels", levels, 2, MAX_LEVELS) - 1
    data = as_patterns(values, "values").double()
    span = (data.max() - data.min()).clamp_min(1e-300)
    return ((data - data.min()) / span * top).round().long()
