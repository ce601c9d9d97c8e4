"""Measures any memory on fresh probes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hamtorch.maths.measures import exact
from hamtorch.nn.base import Memory, widen_option
from hamtorch.patterns.coercion import Values, as_targets
from hamtorch.patterns.damage import Damage, draw_probes
from hamtorch.patterns.levels import Levels
from hamtorch.support.checks import check_integer
from hamtorch.support.intervals import Share, wilson_interval
from hamtorch.support.seeds import seeded

# The values in a batch of probes. It bounds the memory used, and a seed's draws depend on it.
_BATCH_VALUES = 2**22


def probe_batches(
    memory: Memory, rows: Tensor, flips: int, damage: Damage | None, repeats: int, seed: int
) -> Iterator[Tensor]:
    """`repeats` probes of each of `rows`, in flat batches that each cover every row equally."""
    check_integer("flips", flips, 0, memory.size)
    check_integer("repeats", repeats, 1)
    levels = memory.levels
    if levels is None and flips and damage is None:
        # Found once, as `draw_probes` would sort every batch for them.
        levels = Levels.of(rows)
    repeats_per_batch = max(1, _BATCH_VALUES // rows.numel())
    for done in range(0, repeats, repeats_per_batch):
        clean = rows.repeat(min(repeats_per_batch, repeats - done), 1).view(-1, *memory.shape)
        yield draw_probes(clean, flips, damage, levels, seeded(seed, "probes", done))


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
    widen: bool | None = None,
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
        widen: As for `recall`: False measures a hidden memory's pruned neurons alone.

    Returns:
        A named tuple of the share, `mean`, and its Wilson `interval`, (low, high).

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> share = ham.measure_recall(memory, flips=1, probes=100)
        >>> share.mean, round(share.interval[0], 3)
        (1.0, 0.963)
    """
    if flips and damage is not None:
        raise ValueError("give only one of flips= and damage=")
    rows = memory.pattern_rows(patterns)
    if patterns is None and targets is None:
        targets = memory.targets
    expected = _expected_outputs(memory, rows, targets)
    is_sampled = bool(flips) or damage is not None
    repeats = math.ceil(check_integer("probes", probes, 1) / len(rows)) if is_sampled else 1
    hits = 0
    for batch in probe_batches(memory, rows, flips, damage, repeats, seed):
        result = memory.recall(batch, max_steps, **widen_option(memory, widen))
        correct = exact(result.state.reshape(-1, *expected.shape), expected).flatten()
        if max_steps != 1:
            # A cycle may pass through the pattern just as the steps run out.
            correct = correct & result.converged
        hits += int(correct.sum())
    trials = repeats * len(rows)
    share = hits / trials
    return Share(share, wilson_interval(share, trials) if is_sampled else (share, share))


def _expected_outputs(memory: Memory, rows: Tensor, targets: Values | None) -> Tensor:
    """What each of `rows` should recall, as rows."""
    if targets is None:
        if not memory.autoassociative:
            raise ValueError("this memory maps keys to values, so pass the values as targets=")
        return rows
    ordered = memory._ordered_targets(targets)
    values = as_targets(ordered, rows, flat=False, size=math.prod(memory.output_shape))
    return values.to(rows.device).reshape(len(rows), -1)
