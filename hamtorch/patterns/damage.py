"""Damaged copies of patterns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import survives
from hamtorch.support.checks import check_whole
from hamtorch.support.seeds import drawing_device
from hamtorch.support.tables import describe

# Up to this many positions, drawing them in turn is quicker than ranking them all.
_FEW_PICKS = 8


def random_positions(
    shape: Sequence[int], picks: int, generator: torch.Generator | None = None
) -> Tensor:
    """Indices of `picks` distinct positions in each row of `shape`: (*, N) gives (*, picks)."""
    device = drawing_device(generator)
    if picks > _FEW_PICKS:
        keys = torch.rand(tuple(shape), generator=generator, device=device)
        return keys.topk(picks, sorted=False).indices
    # Floyd's sampling: a position drawn twice gives way to the newest one allowed.
    *rows, size = shape
    chosen = torch.empty(picks, *rows, dtype=torch.long, device=device)
    for turn, newest in enumerate(range(size - picks, size)):
        drawn = torch.randint(newest + 1, rows, generator=generator, device=device)
        chosen[turn] = drawn.masked_fill_((chosen[:turn] == drawn).any(0), newest)
    return chosen.movedim(0, -1)


def corrupt(
    patterns: Values,
    flips: int,
    levels: Values | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Copy `patterns`, with exactly `flips` positions of each changed to another level.

    Args:
        patterns: Flat patterns. Flatten images first: only the last dimension counts as a pattern.
        flips: The number of distinct positions to change.
        levels: The values that a position can take; by default, those found in `patterns`.
        generator: The source of randomness; torch's default if None.

    Shape:
        Input and output: (*, size), of the same dtype.
    """
    patterns = as_tensor(patterns, "patterns")
    if patterns.ndim == 0:
        raise ValueError("patterns must have shape (*, size), got a single number")
    flips = check_whole("flips", flips, 0, patterns.shape[-1])
    return change_positions(patterns, flips, checked_levels(patterns, levels), generator)


def checked_levels(patterns: Tensor, levels: Values | None) -> Levels:
    """The levels to damage `patterns` with. The patterns must hold only those, and can hold all."""
    found = Levels.of(patterns, levels)
    values = found.values
    if not patterns.is_floating_point() and not survives(values, patterns.dtype):
        raise ValueError(f"patterns of {patterns.dtype} cannot hold the levels {describe(values)}")
    found.indices(patterns, "patterns")
    return found


def change_positions(
    patterns: Tensor, flips: int, levels: Levels, generator: torch.Generator | None
) -> Tensor:
    """`corrupt`, for `checked_levels`. Training calls it at every step."""
    positions = random_positions(patterns.shape, flips, generator)
    shifts = torch.randint(
        1, len(levels), positions.shape, generator=generator, device=positions.device
    )
    positions, shifts = positions.to(patterns.device), shifts.to(patterns.device)
    indices = levels.indices(patterns.gather(-1, positions), "patterns")
    changed = levels.values[(indices + shifts) % len(levels)]
    return patterns.scatter(-1, positions, changed.to(patterns.dtype))
