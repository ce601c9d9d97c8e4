"""What `recall` says of each probe."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.io.source import printable
from hamtorch.maths.matching import FULL_ERROR
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.base import Memory
from hamtorch.nn.result import Recall
from hamtorch.support.seeds import seeded

# Unrelated patterns are about 0.5 apart in two levels, and farther in more.
_MAX_BINARY_DISTANCE = 1 / 3
_MAX_DISTANCE = 0.5
# A never-stored probe sides with each of two stored patterns about half of the time.
_MIN_SUPPORT = 0.65
# These bound the time and memory of judging a probe, whatever the size of the memory.
_RIVALS = 3
_SAMPLE_SIZE = 4096
_BATCH_VALUES = 2**20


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
    reached = result.pattern.cpu()
    distances = result.distance.cpu()
    if max_distance is None:
        is_binary = memory.levels is not None and len(memory.levels) == 2
        too_far = distances > (_MAX_BINARY_DISTANCE if is_binary else _MAX_DISTANCE)
        # A complete probe that equals its pattern needs no comparison with rivals.
        to_compare = reached.where(distances > 0, -1) if known is None else reached
        doubtful = too_far | (_support(memory, probes, known, to_compare) < _MIN_SUPPORT)
    else:
        doubtful = distances > max_distance
    verdicts = []
    columns = reached.tolist(), distances.tolist(), result.converged.tolist(), doubtful.tolist()
    for index, (pattern, distance, converged, is_doubtful) in enumerate(zip(*columns, strict=True)):
        probe = str(index) if names is None else names[index]
        if pattern >= 0:
            name = None if memory.names is None else memory.names[pattern]
            mark = "doubtful" if is_doubtful else None
            verdicts.append(Verdict(probe, pattern, name, distance, mark))
        elif not converged:
            verdicts.append(Verdict(probe, None, None, None, "unsettled"))
        else:
            verdicts.append(Verdict(probe, None, None, None, "spurious" if memory.count else None))
    return verdicts


def _support(memory: Memory, probes: Tensor, known: Tensor | None, reached: Tensor) -> Tensor:
    """Where its pattern and a close rival differ, the share in which each probe sides with its own.

    No one distance would do: a noisy copy is often farther from its pattern than a stranger is.
    Large memories are judged on a fixed sample of their patterns and positions.
    """
    patterns = memory.patterns.flatten(1).cpu()
    support = torch.ones(len(probes), device="cpu")
    if len(patterns) < 2:
        return support
    pool = _sample(patterns.shape[0])
    positions = _sample(patterns.shape[1])
    rivals = patterns[:, positions][pool].double()
    low = rivals.amin(0)
    span = rivals.amax(0) - low
    span = (span if memory.levels is None else span.max()).clamp_min(1e-30)
    rivals = ((rivals - low) / span).float()

    def scaled(rows: Tensor) -> Tensor:
        return ((rows[:, positions].double() - low) / span).float().nan_to_num()

    # Keys of one value are no rivals, and nor are copies of one pattern.
    outputs = patterns if memory.targets is None else memory.targets.cpu()
    groups = RowIndex(outputs.reshape(len(outputs), -1)).groups
    seen = None if known is None else known.flatten(1)[:, positions].expand(len(probes), -1)
    for batch in (reached >= 0).nonzero()[:, 0].split(_BATCH_VALUES // max(rivals.shape)):
        answer = scaled(patterns[reached[batch]])
        probe = scaled(probes.flatten(1)[batch])
        mask = torch.ones_like(probe) if seen is None else seen[batch].float()
        squares = rivals.square().sum(1) if seen is None else mask @ rivals.square().T
        # Squared distances to the rivals, less the probe's own squared norm.
        distances = squares - 2 * (probe * mask) @ rivals.T
        distances.masked_fill_(groups[reached[batch], None] == groups[pool], torch.inf)
        nearest = distances.topk(min(_RIVALS, len(pool)), largest=False)
        for distance, rival in zip(nearest.values.T, nearest.indices.T, strict=True):
            weights = ((answer - rivals[rival]).abs() / FULL_ERROR).clamp_max(1).square()
            agrees = (probe - answer).abs() <= (probe - rivals[rival]).abs()
            share = (weights * mask * agrees).sum(1) / (weights * mask).sum(1).clamp_min(1e-30)
            compared = distance.isfinite() & weights.any(1)
            support[batch] = torch.minimum(support[batch], share.where(compared, 1))
    return support


def _sample(count: int) -> Tensor:
    """A fixed, ascending sample of the indices below `count`."""
    order = torch.randperm(count, generator=seeded(0, "support"), device="cpu")
    return order[:_SAMPLE_SIZE].sort().values
