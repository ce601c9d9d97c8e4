"""Iterated recall."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths.staircase import soft_staircase
from hamtorch.patterns.levels import Levels

_SWEEPS = 40


class Recall(NamedTuple):
    """Where iterated recall ended.

    Attributes:
        state: The final states, in the shape and dtype of the probes.
        steps: For each probe, the updates that changed it; 0 for a fixed point. Shape (*,).
        converged: For each probe, whether its final state is a fixed point. If not, it is in a
            cycle or needs a larger `max_steps`. Shape (*,).
    """

    state: Tensor
    steps: Tensor
    converged: Tensor


def settle(update: Callable[[Tensor, Tensor], Tensor], probes: Tensor, max_steps: int) -> Recall:
    """Apply a deterministic `update` until each probe stops changing, at most `max_steps` times.

    Args:
        update: Takes the states of the unfinished groups, and those groups' indices.
        probes: Shape (groups, *, size). A group is one probe, or all the probes of one network.
        max_steps: The limit. One more update tests whether the last state is a fixed point.
    """
    final = probes.clone()
    steps = torch.zeros(probes.shape[:-1], dtype=torch.long, device=probes.device)
    converged = torch.zeros_like(steps, dtype=torch.bool)
    groups = torch.arange(len(probes), device=probes.device)
    earlier = state = probes
    for step in range(max_steps + 1):
        if len(groups) == 0:
            break
        following = update(state, groups)
        fixed = (following == state).all(-1)
        converged[groups] = fixed
        if step == max_steps:
            final[groups] = state
            break
        steps[groups] += ~fixed
        # A 2-cycle is finished too: the steps that remain decide which half it ends on.
        repeats = fixed | (following == earlier).all(-1)
        finished = repeats.reshape(len(groups), -1).all(-1)
        if finished.any():
            last = following if (max_steps - step) % 2 else state
            final[groups[finished]] = last[finished]
            groups, state, following = groups[~finished], state[~finished], following[~finished]
        earlier, state = state, following
    return Recall(final, steps.masked_fill_(~converged, max_steps), converged)


def anneal(
    field: Callable[[Tensor], Tensor],
    start: Tensor,
    known: Tensor,
    levels: Levels,
    norms: Tensor,
) -> Tensor:
    """Let the unknown positions of `start` (*, size) drift towards the levels the known ones imply.

    A hard first step would commit neurons that have no evidence yet, and their guesses would then
    outvote the known part. So outputs start soft, on the scale of each neuron's weight `norms`,
    and sharpen over the sweeps.
    """
    gap = float(levels.values.diff().mean())
    # States stay on a binary grid, so that dense and compact layers sum them to the same fields.
    grid = 2.0 ** (math.floor(math.log2(gap)) - 10)
    widths = norms.clamp_min(1e-30) * gap / 4
    state = start
    for sweep in range(_SWEEPS):
        output = soft_staircase(field(state), levels, widths / (0.2 + sweep / _SWEEPS))
        state = torch.where(known, start, ((state + output) / (2 * grid)).round() * grid)
    return state
