"""Measures any memory on fresh probes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hamtorch.maths.measures import exact
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.damage import Damage, change_positions, damaged
from hamtorch.patterns.levels import Levels
from hamtorch.support.checks import check_integer
from hamtorch.support.intervals import Share, wilson_interval
from hamtorch.support.seeds import seeded

_BATCH_VALUES = 2**22


def probe_batches(
    memory: Memory, rows: Tensor, flips: int, damage: Damage | None, repeats: int, seed: int
) -> Iterator[Tensor]:
    """`repeats` probes of each of `rows`, in flat batches of whole repeats."""
    check_integer("flips", flips, 0, memory.size)
    levels, batch = memory.levels, max(1, _BATCH_VALUES // rows.numel())
    choices = (levels or Levels.of(rows)) if flips else None
    for done in range(0, check_integer("repeats", repeats, 1), batch):
        probes, generator = rows.repeat(min(batch, repeats - done), 1), seeded(seed, "probes", done)
        if damage is not None:
            probes = damaged(probes.view(-1, *memory.shape), damage, levels, generator).flatten(1)
        elif choices is not None:
            probes = change_positions(probes, flips, choices, generator)
        yield probes


@torch.no_grad()
def measure_recall(
    memory: Memory,
    patterns: Values | None = None,
    *,
    targets: Values | None = None,
    flips: int = 0,
    damage: Damage | None = None,
    probes: int = 1000,
    max_steps: int = 50,
    seed: int = 0,
) -> Share:
    """The share of damaged probes that settle exactly on their pattern, with its 95% interval.

    Args:
        memory: Any memory.
        patterns: The patterns or keys to probe, (count, ...); by default `memory.patterns`.
        targets: What those keys should recall; by default `memory.targets`.
        flips: The positions changed in each probe. With no damage at all, the result is exact.
        damage: A function such as `hamtorch.damage.square(12)`, in place of `flips`. What it
            returns is rounded to the memory's levels.
        probes: The least number of probes. Every pattern gets as many as the others.
        max_steps: The steps of recall; 1 gives the `one_step` measure.
        seed: Fixes the probes.
    """
    if flips and damage is not None:
        raise ValueError("give only one of flips= and damage=")
    rows = memory.pattern_rows(patterns)
    wanted = _wanted(memory, rows, patterns is None, targets)
    sampled = bool(flips) or damage is not None
    repeats, hits = -(-check_integer("probes", probes, 1) // len(rows)) if sampled else 1, 0
    for batch in probe_batches(memory, rows, flips, damage, repeats, seed):
        end = memory.recall(batch, max_steps)
        right = exact(end.state.reshape(-1, *wanted.shape), wanted).flatten()
        # A cycle may pass through the pattern just as the steps run out.
        hits += int((right if max_steps == 1 else right & end.converged).sum())
    share = hits / (repeats * len(rows))
    return Share(share, wilson_interval(share, repeats * len(rows)) if sampled else (share, share))


def _wanted(memory: Memory, rows: Tensor, own: bool, targets: Values | None) -> Tensor:
    """What each of `rows` should recall, as rows."""
    if targets is None and own:
        targets = memory.targets
    if targets is None:
        if not memory.autoassociative:
            raise ValueError("this memory maps keys to values, so pass the values as targets=")
        return rows
    values = as_tensor(targets, "targets").to(rows.device)
    if values.shape[:1] != rows.shape[:1] or values[0].numel() != math.prod(memory.output_shape):
        raise ValueError(
            f"targets must have shape {(len(rows), *memory.output_shape)}, "
            f"got {tuple(values.shape)}"
        )
    return values.reshape(len(rows), -1)
