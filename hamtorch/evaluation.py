"""Measures any memory on fresh probes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hamtorch.maths.measures import exact
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.damage import corrupt
from hamtorch.support.checks import check_whole
from hamtorch.support.intervals import Share, wilson_interval
from hamtorch.support.seeds import seeded

_BATCH_VALUES = 2**22


def recalled_states(
    memory: AssociativeMemory, patterns: Tensor, flips: int, repeats: int, max_steps: int, seed: int
) -> Iterator[Tensor]:
    """What `repeats` probes of each pattern recall, in batches (*, count, size)."""
    batch = max(1, _BATCH_VALUES // patterns.numel())
    for done in range(0, check_whole("repeats", repeats, 1), batch):
        clean = patterns.expand(min(batch, repeats - done), -1, -1)
        probes = corrupt(
            clean, flips, memory.threshold.levels, generator=seeded(seed, "probes", done)
        )
        yield memory.recall(probes, max_steps).state


@torch.no_grad()
def measure_recall(
    memory: AssociativeMemory,
    patterns: Values | None = None,
    *,
    flips: int = 0,
    probes: int = 1000,
    max_steps: int = 50,
    seed: int = 0,
) -> Share:
    """The share of damaged probes that end exactly on their pattern, with its 95% interval.

    Args:
        memory: Any auto-associative memory.
        patterns: The patterns to probe, (count, ...); by default `memory.patterns`.
        flips: The positions changed in each probe. With none, the result is exact.
        probes: The least number of probes. Every pattern gets as many as the others.
        max_steps: The steps of recall; 1 gives the `one_step` measure.
        seed: Fixes the probes.
    """
    stored = memory.pattern_rows(patterns)
    repeats = -(-check_whole("probes", probes, 1) // len(stored)) if flips else 1
    ends = recalled_states(memory, stored, flips, repeats, max_steps, seed)
    share = sum(int(exact(states, stored).sum()) for states in ends) / (repeats * len(stored))
    return Share(share, wilson_interval(share, repeats * len(stored)) if flips else (share, share))
