"""Damaged copies of patterns.

A damage is any function `(patterns, generator) -> probes`, where both are (count, *shape) in the
data's own values. `changed`, `square` and `gaussian` make the usual ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.patterns.precision import runs_on_numpy, survives
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import drawing_device
from hamtorch.support.tables import describe

__all__ = ["changed", "gaussian", "parse", "square"]

Damage = Callable[[Tensor, torch.Generator | None], Tensor]

# Up to this many positions, drawing them in turn is quicker than ranking them all.
_MAX_SEQUENTIAL_PICKS = 8
# RGBA has the most.
_MAX_CHANNELS = 4
# What a memory's settings record for a damage function of the user's.
OWN = "own"
# The share of wrong positions that a memory expects, unless it is told another.
DEFAULT_NOISE = 0.05


@dataclass(frozen=True)
class _Changed:
    share: float

    def __call__(self, patterns: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return corrupt(patterns, flip_count(self.share, patterns[0].numel()), generator=generator)

    def __repr__(self) -> str:
        return f"changed:{self.share:g}"


@dataclass(frozen=True)
class _Square:
    side: int

    def __call__(self, patterns: Tensor, generator: torch.Generator | None = None) -> Tensor:
        count, *shape = patterns.shape
        channels_first = len(shape) == 3 and shape[0] <= _MAX_CHANNELS < shape[2]
        axes = (2, 3) if channels_first else (1, 2)
        if len(shape) not in (2, 3) or any(patterns.shape[axis] < self.side for axis in axes):
            raise ValueError(
                f"a square of side {self.side} needs pictures at least that large, of shape "
                f"(count, height, width) with or without channels, got {tuple(patterns.shape)}"
            )
        covered = patterns.new_ones((), dtype=torch.bool)
        device = drawing_device(generator)
        for axis in axes:
            length = patterns.shape[axis]
            corner = torch.randint(
                length - self.side + 1, (count, 1), generator=generator, device=device
            )
            offsets = torch.arange(length, device=device) - corner
            inside = (offsets >= 0) & (offsets < self.side)
            broadcast_shape = [count] + [1] * len(shape)
            broadcast_shape[axis] = length
            covered = covered & inside.view(broadcast_shape).to(covered)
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


def flip_count(share: float, size: int) -> int:
    """The positions that this `share` of `size` changes: the nearest count, but never none."""
    return max(1, round(share * size)) if share > 0 else 0


def changed(share: float) -> Damage:
    """Make the damage that moves a share of each pattern's positions to another of the values.

    Args:
        share: The share of positions, from 0 to 1. Their number is rounded to the nearest, and
            is at least 1 unless the share is 0.

    Returns:
        A function `(patterns, generator) -> probes`, to pass as `damage=`.

    Shape:
        Patterns and probes: (count, *shape).

    Example:
        >>> import hamtorch as ham
        >>> patterns = ham.random_patterns(2, 20)
        >>> probes = ham.corrupt(patterns, damage=ham.damage.changed(0.25))
        >>> (probes != patterns).sum(1).tolist()
        [5, 5]
    """
    return _Changed(check_number("share", share, 0, 1))


def square(side: int) -> Damage:
    """Make the damage that blanks a square, anywhere within each picture, to the lowest value.

    Args:
        side: The side of the square, in pixels.

    Returns:
        A function `(patterns, generator) -> probes`, to pass as `damage=`.

    Shape:
        Patterns and probes: (count, height, width), with or without up to four channels before
        the height or after the width.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> pictures = torch.stack([torch.ones(8, 8), torch.zeros(8, 8)])
        >>> probes = ham.corrupt(pictures, damage=ham.damage.square(3))
        >>> int((probes[0] == 0).sum())
        9
    """
    return _Square(check_integer("side", side, 1))


def gaussian(deviation: float) -> Damage:
    """Make the damage that adds Gaussian noise.

    Data in two levels or in integers is then rounded to its levels.

    Args:
        deviation: The standard deviation of the noise, as a share of the data's range.

    Returns:
        A function `(patterns, generator) -> probes`, to pass as `damage=`.

    Shape:
        Patterns and probes: (count, *shape).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> ramp = torch.linspace(0, 10, 5000).view(1, -1)
        >>> seeded = torch.Generator().manual_seed(0)
        >>> probes = ham.corrupt(ramp, damage=ham.damage.gaussian(0.2), generator=seeded)
        >>> round(float((probes - ramp).std()), 1)
        2.0
    """
    return _Gaussian(check_number("deviation", deviation))


def name_of(damage: Damage) -> str:
    """The text that `parse` turns back into `damage`, or `OWN` for a function of the user's."""
    return repr(damage) if isinstance(damage, _Changed | _Square | _Gaussian) else OWN


def parse(text: str) -> Damage:
    """Make the damage that a text names, as the `--damage` option does.

    Args:
        text: "changed:SHARE", "square:SIDE" or "gaussian:DEVIATION".

    Returns:
        A function `(patterns, generator) -> probes`, to pass as `damage=`.

    Raises:
        ValueError: If the text has none of those forms.

    Example:
        >>> import hamtorch as ham
        >>> ham.damage.parse("square:12") == ham.damage.square(12)
        True
    """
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

    Shape:
        Input and output: (count, *shape), (size,), or (networks, count, *shape) with `ensemble`.

    Example:
        >>> import hamtorch as ham
        >>> patterns = ham.random_patterns(3, 50)
        >>> (ham.corrupt(patterns, flips=4) != patterns).sum(1).tolist()
        [4, 4, 4]
    """
    patterns = as_tensor(patterns, "patterns")
    if patterns.ndim < (3 if ensemble else 1):
        expected = "(networks, count, *shape)" if ensemble else "(count, *shape)"
        raise ValueError(f"patterns must have shape {expected}, got {tuple(patterns.shape)}")
    if (flips is None) == (damage is None):
        raise ValueError("give exactly one of flips= and damage=")
    batch = patterns.flatten(0, 1) if ensemble else torch.atleast_2d(patterns)
    if damage is None:
        flips = check_integer("flips", flips, 0, batch.shape[1:].numel())
        grid = checked_levels(patterns, levels)
        probes = change_positions(batch.flatten(1), flips, grid, generator)
    else:
        rounding = None if levels is None else checked_levels(patterns, levels)
        probes = damaged(batch, damage, rounding, generator)
    return probes.reshape(patterns.shape)


def draw_probes(
    patterns: Tensor,
    flips: int,
    damage: Damage | None,
    levels: Levels | None,
    generator: torch.Generator | None,
) -> Tensor:
    """One flat probe (count, size) of each of `patterns` (count, *shape).

    Args:
        patterns: The clean patterns.
        flips: The positions to move to another level, if there is no `damage`.
        damage: The function that makes the probes, or None.
        levels: What `damage`'s result is rounded to, and what flips move among. If None,
            nothing is rounded, and flips move among the values in `patterns`.
        generator: The source of randomness.
    """
    if damage is not None:
        return damaged(patterns, damage, levels, generator).flatten(1)
    rows = patterns.flatten(1)
    if flips == 0:
        return rows
    return change_positions(rows, flips, levels or Levels.of(rows), generator)


def damaged(
    patterns: Tensor, damage: Damage, levels: Levels | None, generator: torch.Generator | None
) -> Tensor:
    """What `damage` makes of a copy of `patterns`, checked, and rounded to any `levels`."""
    if not callable(damage):
        raise ValueError(
            "damage must be a function (patterns, generator) -> probes, such as "
            f"hamtorch.damage.square(12), got {damage!r}"
        )
    try:
        result = damage(patterns.clone(), generator)
    except TypeError as error:
        # With a deeper frame, the call itself was right, and the fault is inside the function.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        advice = "it must take both, even if it ignores the generator"
        if damage in (changed, square, gaussian, parse):
            advice = f"call it to make one, as in hamtorch.damage.{damage.__name__}(...)"
        raise ValueError(
            f"damage must be a function (patterns, generator) -> probes, but {error}; {advice}"
        ) from None
    probes = as_tensor(result, "what damage returns")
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
    if picks > _MAX_SEQUENTIAL_PICKS:
        keys = torch.rand(tuple(shape), generator=generator, device=device)
        if runs_on_numpy(keys):
            return torch.from_numpy(keys.numpy().argpartition(-picks)[..., -picks:])
        return keys.topk(picks, sorted=False).indices
    # Floyd's sampling: a position drawn twice gives way to the newest one allowed.
    *rows, size = shape
    chosen = torch.empty(picks, *rows, dtype=torch.long, device=device)
    for pick, newest in enumerate(range(size - picks, size)):
        drawn = torch.randint(newest + 1, rows, generator=generator, device=device)
        chosen[pick] = drawn.masked_fill_((chosen[:pick] == drawn).any(0), newest)
    return chosen.movedim(0, -1)


def checked_levels(patterns: Tensor, levels: Values | None) -> Levels:
    """The levels to damage `patterns` with. The patterns must hold only those, and can hold all."""
    resolved = Levels.of(patterns, levels)
    values = resolved.values
    if not patterns.is_floating_point() and not survives(values, patterns.dtype):
        raise ValueError(f"patterns of {patterns.dtype} cannot hold the levels {describe(values)}")
    resolved.indices(patterns, "patterns")
    return resolved


def change_positions(
    patterns: Tensor,
    flips: int,
    levels: Levels,
    generator: torch.Generator | None,
    *,
    same_draws: bool = False,
    check: bool = True,
) -> Tensor:
    """Copy flat `patterns` (*, size), with `flips` positions of each moved to another level.

    Args:
        patterns: The clean patterns.
        flips: The number of distinct positions to change.
        levels: The values that a position can take.
        generator: The source of randomness.
        same_draws: Give every network of (networks, count, size) the same draws, so that the result
            does not depend on how processes share the networks out.
        check: Refuse a changed value that was not a level. Otherwise it counts as the nearest
            one, which spares a training step its wait for the device.
    """
    shape = patterns.shape[1:] if same_draws else patterns.shape
    positions = random_positions(shape, flips, generator)
    shifts = torch.randint(
        1, len(levels), positions.shape, generator=generator, device=positions.device
    )
    positions = positions.to(patterns.device).expand(*patterns.shape[:-1], flips)
    old_values = patterns.gather(-1, positions)
    if check:
        indices = levels.indices(old_values, "patterns")
    else:
        indices = torch.bucketize(old_values, midpoints(levels.values))
    new_values = levels.shifted(indices, shifts.to(patterns.device))
    return patterns.scatter(-1, positions, new_values.to(patterns.dtype))
