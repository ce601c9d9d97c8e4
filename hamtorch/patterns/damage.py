"""Damaged copies of patterns.

A damage is any function `(patterns, generator) -> probes`, where both are (count, *shape) in the
data's own values. `changed`, `square` and `gaussian` make the usual ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import runs_on_numpy, survives
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import drawing_device
from hamtorch.support.tables import describe

__all__ = ["changed", "gaussian", "parse", "square"]

Damage = Callable[[Tensor, torch.Generator | None], Tensor]

# Up to this many positions, drawing them in turn is quicker than ranking them all.
_FEW_PICKS = 8
_MOST_CHANNELS = 4
OWN = "own"


@dataclass(frozen=True)
class _Changed:
    share: float

    def __call__(self, patterns: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return corrupt(patterns, round(self.share * patterns[0].numel()), generator=generator)

    def __repr__(self) -> str:
        return f"changed:{self.share:g}"


@dataclass(frozen=True)
class _Square:
    side: int

    def __call__(self, patterns: Tensor, generator: torch.Generator | None = None) -> Tensor:
        count, *shape = patterns.shape
        channels_first = len(shape) == 3 and shape[0] <= _MOST_CHANNELS < shape[2]
        axes = (2, 3) if channels_first else (1, 2)
        if len(shape) not in (2, 3) or any(patterns.shape[axis] < self.side for axis in axes):
            raise ValueError(
                f"a square of side {self.side} needs pictures at least that large, of shape "
                f"(count, height, width) with or without channels, got {tuple(patterns.shape)}"
            )
        covered = patterns.new_ones((), dtype=torch.bool)
        for axis in axes:
            length, device = patterns.shape[axis], drawing_device(generator)
            corner = torch.randint(
                length - self.side + 1, (count, 1), generator=generator, device=device
            )
            inside = torch.arange(length, device=device) - corner
            along = [count, *(length if each == axis else 1 for each in range(1, patterns.ndim))]
            covered = covered & ((inside >= 0) & (inside < self.side)).view(along).to(covered)
        return torch.where(covered, patterns.min(), patterns)

    def __repr__(self) -> str:
        return f"square:{self.side}"


@dataclass(frozen=True)
class _Gaussian:
    deviation: float

    def __call__(self, patterns: Tensor, generator: torch.Generator | None = None) -> Tensor:
        low, high = float(patterns.min()), float(patterns.max())
        noise = torch.randn(patterns.shape, generator=generator, device=drawing_device(generator))
        probes = patterns + self.deviation * (high - low) * noise.to(patterns.device)
        if (levels := Levels.for_neurons(patterns)) is not None:
            probes = levels.nearest(probes)
        elif not patterns.is_floating_point():
            probes = probes.round().clamp(low, high)
        return probes.to(patterns.dtype)

    def __repr__(self) -> str:
        return f"gaussian:{self.deviation:g}"


def changed(share: float) -> Damage:
    """The damage that moves this `share` of each pattern's positions to another of the values."""
    return _Changed(check_number("share", share, 0, 1))


def square(side: int) -> Damage:
    """The damage that blanks a square, anywhere within each picture, to the lowest value.

    Pictures are (height, width), with or without up to four channels before or after.
    """
    return _Square(check_integer("side", side, 1))


def gaussian(deviation: float) -> Damage:
    """The damage that adds Gaussian noise, whose `deviation` is a share of the data's range.

    Data in two levels or in whole numbers is then rounded to its levels.
    """
    return _Gaussian(check_number("deviation", deviation))


def name_of(damage: Damage) -> str:
    """The text that `parse` turns back into `damage`, or `OWN` for a function of the user's."""
    return repr(damage) if isinstance(damage, _Changed | _Square | _Gaussian) else OWN


def parse(text: str) -> Damage:
    """The damage that `text` names: "changed:0.1", "square:12" or "gaussian:0.2"."""
    name, _, amount = text.partition(":")
    try:
        if name == "square":
            return square(int(amount))
        return {"changed": changed, "gaussian": gaussian}[name](float(amount))
    except (KeyError, ValueError):
        raise ValueError(
            "damage must be changed:SHARE, square:SIDE or gaussian:DEVIATION, such as "
            f"changed:0.1, square:12 or gaussian:0.2, got {text!r}"
        ) from None


def corrupt(
    patterns: Values,
    flips: int | None = None,
    levels: Values | None = None,
    *,
    damage: Damage | None = None,
    ensemble: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Copy `patterns`, with exactly `flips` positions of each changed, or with some `damage`.

    Args:
        patterns: (count, *shape), or one flat pattern.
        flips: The number of distinct positions to move to another level.
        levels: The values that a position can take; by default, those found in `patterns`.
            What `damage` returns is rounded to them only if they are given.
        damage: A function such as `hamtorch.damage.square(12)`, in place of `flips`.
        ensemble: Whether the patterns are (networks, count, *shape).
        generator: The source of randomness; torch's default if None.

    Returns:
        Probes of the patterns' shape and dtype.
    """
    given = as_tensor(patterns, "patterns")
    if given.ndim < (3 if ensemble else 1):
        expected = "(networks, count, *shape)" if ensemble else "(count, *shape)"
        raise ValueError(f"patterns must have shape {expected}, got {tuple(given.shape)}")
    if (flips is None) == (damage is None):
        raise ValueError("give exactly one of flips= and damage=")
    each = given.flatten(0, 1) if ensemble else torch.atleast_2d(given)
    if damage is not None:
        stairs = None if levels is None else checked_levels(given, levels)
        return damaged(each, damage, stairs, generator).reshape(given.shape)
    rows = each.flatten(1)
    flips = check_integer("flips", flips, 0, rows.shape[1])
    probes = change_positions(rows, flips, checked_levels(given, levels), generator)
    return probes.reshape(given.shape)


def damaged(
    patterns: Tensor, damage: Damage, levels: Levels | None, generator: torch.Generator | None
) -> Tensor:
    """What `damage` makes of a copy of `patterns`, checked, and rounded to any `levels`."""
    if not callable(damage):
        raise ValueError(
            "damage must be a function (patterns, generator) -> probes, such as "
            f"hamtorch.damage.square(12), got {damage!r}"
        )
    probes = as_tensor(damage(patterns.clone(), generator), "what damage returns")
    if probes.shape != patterns.shape:
        raise ValueError(
            f"damage must return the shape that it is given, {tuple(patterns.shape)}, "
            f"got {tuple(probes.shape)}"
        )
    if not probes.isfinite().all():
        raise ValueError("damage must return finite values, got NaN or infinity")
    probes = probes.to(patterns.device)
    return probes if levels is None else levels.nearest(probes).to(patterns.dtype)


def random_positions(
    shape: Sequence[int], picks: int, generator: torch.Generator | None = None
) -> Tensor:
    """Indices of `picks` distinct positions in each row of `shape`: (*, N) gives (*, picks)."""
    device = drawing_device(generator)
    if picks > _FEW_PICKS:
        keys = torch.rand(tuple(shape), generator=generator, device=device)
        if runs_on_numpy(keys):
            return torch.from_numpy(keys.numpy().argpartition(-picks)[..., -picks:])
        return keys.topk(picks, sorted=False).indices
    # Floyd's sampling: a position drawn twice gives way to the newest one allowed.
    *rows, size = shape
    chosen = torch.empty(picks, *rows, dtype=torch.long, device=device)
    for turn, newest in enumerate(range(size - picks, size)):
        drawn = torch.randint(newest + 1, rows, generator=generator, device=device)
        chosen[turn] = drawn.masked_fill_((chosen[:turn] == drawn).any(0), newest)
    return chosen.movedim(0, -1)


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
