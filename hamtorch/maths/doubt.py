"""Which answers of a recall not to trust."""

import torch
from torch import Tensor

from hamtorch.maths.matching import FULL_ERROR
from hamtorch.maths.row_index import RowIndex
from hamtorch.support.seeds import seeded

# Unrelated patterns are about 0.5 apart in two levels, and farther in more.
MAX_BINARY_DISTANCE = 1 / 3
_MAX_DISTANCE = 0.5
# A never-stored probe sides with each of two stored patterns about half of the time.
_MIN_SUPPORT = 0.65
# These bound the time and memory of judging a probe, whatever the size of the memory.
_RIVALS = 3
_SAMPLE_SIZE = 4096
_BATCH_VALUES = 2**18


def doubtful(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    outputs: Tensor,
    reached: Tensor,
    distance: Tensor,
    *,
    level_count: int | None,
) -> Tensor:
    """Whether each probe is far from its answer, or sides with a close rival too often.

    Args:
        probes: Shape (rows, size).
        known: Which of their positions count, (rows, size), or None for all.
        patterns: The stored patterns or keys, (count, size). With none, only distance counts.
        outputs: What each of those recalls, (count, ...). Patterns of one output are no rivals.
        reached: The index of each probe's pattern, or -1, (rows,).
        distance: How far each probe was from its answer, from 0 to 1, (rows,).
        level_count: The number of values that a position can take, or None for any. Continuous
            positions are each measured on their own range.

    Returns:
        Booleans (rows,), on the device of `distance`.
    """
    too_far = distance > (MAX_BINARY_DISTANCE if level_count == 2 else _MAX_DISTANCE)
    if len(patterns) < 2:
        return too_far
    if known is None:
        # A complete probe that equals its pattern needs no comparison with rivals.
        reached = reached.where(distance > 0, -1)
    else:
        known = known.cpu()
    groups = RowIndex(outputs.reshape(len(outputs), -1)).groups
    support = _support(
        probes.cpu(), known, patterns.cpu(), groups, reached.cpu(), level_count is None
    )
    return too_far | (support < _MIN_SUPPORT).to(too_far.device)


def _support(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    groups: Tensor,
    reached: Tensor,
    is_continuous: bool,
) -> Tensor:
    """Where its pattern and a close rival differ, the share in which each probe sides with its own.

    No one distance would do: a noisy copy is often farther from its pattern than a stranger is.
    Large memories are judged on a fixed sample of their patterns and positions.
    """
    support = torch.ones(len(probes), dtype=torch.float32, device="cpu")
    pool = _sample(patterns.shape[0])
    positions = _sample(patterns.shape[1])
    rivals = patterns[:, positions][pool].double()
    low = rivals.amin(0)
    span = rivals.amax(0) - low
    span = (span if is_continuous else span.max()).clamp_min(1e-30)
    rivals = ((rivals - low) / span).float()

    def scaled(rows: Tensor) -> Tensor:
        if len(positions) < rows.shape[1]:
            rows = rows[:, positions]
        return (rows - low).div_(span).float().nan_to_num_()

    seen = None if known is None else known[:, positions]
    for batch in (reached >= 0).nonzero()[:, 0].split(_BATCH_VALUES // max(rivals.shape)):
        answer = scaled(patterns.index_select(0, reached[batch]))
        probe = scaled(probes.index_select(0, batch))
        mask = torch.ones_like(probe) if seen is None else seen[batch].float()
        squares = rivals.square().sum(1) if seen is None else mask @ rivals.square().T
        # Squared distances to the rivals, less the probe's own squared norm.
        distances = squares - 2 * (probe * mask) @ rivals.T
        distances.masked_fill_(groups[reached[batch], None] == groups[pool], torch.inf)
        nearest = distances.topk(min(_RIVALS, len(pool)), largest=False)
        errors = (probe - answer).abs_()
        for distance, index in zip(nearest.values.T, nearest.indices.T, strict=True):
            rival = rivals.index_select(0, index)
            weights = (answer - rival).abs_().div_(FULL_ERROR).clamp_max_(1).square_()
            compared = distance.isfinite() & (weights.sum(1) > 0)
            weights *= mask
            # Compared in place, which keeps the dtype and is quicker than a boolean mask.
            agrees = rival.sub_(probe).abs_().ge_(errors)
            share = agrees.mul_(weights).sum(1) / weights.sum(1).clamp_min(1e-30)
            support[batch] = torch.minimum(support[batch], share.where(compared, 1))
    return support


def _sample(count: int) -> Tensor:
    """A fixed, ascending sample of the indices below `count`."""
    order = torch.randperm(count, generator=seeded(0, "support"), device="cpu")
    return order[:_SAMPLE_SIZE].sort().values
