"""What `recall` says of each probe."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.io.source import hashes, printable
from hamtorch.maths.matching import FULL_ERROR
from hamtorch.nn.base import Memory
from hamtorch.nn.result import Recall
from hamtorch.support.seeds import seeded

# Unrelated patterns are about 0.5 apart in two levels, and farther in more.
_FAR_BITS, _FAR = 1 / 3, 0.5
# A never-stored probe sides with each of two stored patterns about half of the time.
_SUPPORT = 0.65
_RIVALS, _MOST_PATTERNS, _MOST_POSITIONS, _BATCH_VALUES = 3, 4096, 4096, 2**20


class Verdict(NamedTuple):
    """A probe's name, the index and name of the pattern that it reached, and how to take that."""

    probe: str
    pattern: int | None
    name: str | None
    distance: float | None
    mark: str | None

    @property
    def reached(self) -> str:
        """The pattern, as tables and sheets show it."""
        return "-" if self.pattern is None else printable(self.name or str(self.pattern))

    @property
    def caption(self) -> list[str]:
        """The lines under its result on a sheet."""
        if self.pattern is None:
            return [self.mark or ""]
        return [self.reached, f"{self.distance:.2f} {self.mark or ''}"]


def verdicts_of(
    memory: Memory,
    probes: Tensor,
    known: Tensor | None,
    result: Recall,
    names: Sequence[str] | None,
    max_distance: float | None,
) -> list[Verdict]:
    """One for each of `probes`, marked "unsettled", "spurious" or "doubtful" if it is."""
    reached, distances = result.pattern.cpu(), result.distance.cpu()
    if max_distance is None:
        farthest = _FAR_BITS if memory.levels is not None and len(memory.levels) == 2 else _FAR
        # A whole probe that is its pattern leaves nothing to weigh.
        weighed = reached.where(distances > 0, -1) if known is None else reached
        doubtful = (distances > farthest) | (_support(memory, probes, known, weighed) < _SUPPORT)
    else:
        doubtful = distances > max_distance
    verdicts = []
    columns = (reached, distances, result.converged, doubtful)
    for index, (pattern, distance, settled, doubt) in enumerate(
        zip(*(column.tolist() for column in columns), strict=True)
    ):
        probe = str(index) if names is None else names[index]
        if pattern >= 0:
            name = None if memory.names is None else memory.names[pattern]
            verdicts.append(Verdict(probe, pattern, name, distance, "doubtful" if doubt else None))
        else:
            mark = "unsettled" if not settled else "spurious" if memory.count else None
            verdicts.append(Verdict(probe, None, None, None, mark))
    return verdicts


def _support(memory: Memory, probes: Tensor, known: Tensor | None, reached: Tensor) -> Tensor:
    """Where its pattern and a close rival differ, the share in which each probe sides with its own.

    No one distance would do: a noisy copy is often farther from its pattern than a stranger is.
    Large memories are judged on a fixed sample of their patterns and positions.
    """
    patterns, support = memory.patterns.flatten(1).cpu(), torch.ones(len(probes), device="cpu")
    if len(patterns) < 2:
        return support
    pool, places = (
        torch.randperm(count, generator=seeded(0, "support"), device="cpu")[:most].sort().values
        for count, most in zip(patterns.shape, (_MOST_PATTERNS, _MOST_POSITIONS), strict=True)
    )
    rivals = patterns[:, places][pool].double()
    low, span = rivals.amin(0), rivals.amax(0) - rivals.amin(0)
    span = (span if memory.levels is None else span.max()).clamp_min(1e-30)
    rivals = ((rivals - low) / span).float()
    # Keys of one value are no rivals, and nor are copies of one pattern.
    outputs = patterns if memory.targets is None else memory.targets.cpu()
    kinds = torch.tensor(hashes(outputs), device="cpu")
    seen = None if known is None else known.flatten(1)[:, places].expand(len(probes), -1)
    for rows in (reached >= 0).nonzero()[:, 0].split(_BATCH_VALUES // max(rivals.shape)):
        own, given = (
            ((each[:, places].double() - low) / span).float().nan_to_num()
            for each in (patterns[reached[rows]], probes.flatten(1)[rows])
        )
        mask = torch.ones_like(given) if seen is None else seen[rows].float()
        squares = rivals.square().sum(1) if seen is None else mask @ rivals.square().T
        apart = squares - 2 * (given * mask) @ rivals.T
        apart.masked_fill_(kinds[reached[rows], None] == kinds[pool], torch.inf)
        nearest = apart.topk(min(_RIVALS, len(pool)), largest=False)
        for far, rival in zip(nearest.values.T, nearest.indices.T, strict=True):
            weights = ((own - rivals[rival]).abs() / FULL_ERROR).clamp_max(1).square()
            sides = (given - own).abs() <= (given - rivals[rival]).abs()
            share = (weights * mask * sides).sum(1) / (weights * mask).sum(1).clamp_min(1e-30)
            compared = far.isfinite() & weights.any(1)
            support[rows] = torch.minimum(support[rows], share.where(compared, 1))
    return support
