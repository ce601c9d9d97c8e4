"""Iterated recall: the one loop, and the soft sweeps that fill in unknown positions before it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels

MOVING, CYCLING, FIXED = range(3)
# Soft states are multiples of about 2⁻¹⁰ of the gap between levels. That is fine enough to steer
# by, and coarse enough for sums of them to be exact, often even in float32.
_GRID_BITS = 10
# The gain rises evenly from `_FIRST_GAIN` by 1 over the sweeps. Changing this schedule
# changes what stored memories complete.
_SWEEPS = 20
_FIRST_GAIN = 0.2


class Settled(NamedTuple):
    """For each row: its last state, the updates that changed it, and whether it is at rest."""

    state: Any
    steps: np.ndarray
    converged: np.ndarray


def compare_rows(following: Tensor, state: Tensor, earlier: Tensor) -> np.ndarray:
    """For each row, FIXED if `following` is `state`, CYCLING if it is `earlier`, else MOVING."""
    is_fixed = (following == state).all(-1)
    is_cycling = (following == earlier).all(-1)
    verdicts = torch.full_like(is_fixed, MOVING, dtype=torch.int8)
    return verdicts.masked_fill_(is_cycling, CYCLING).masked_fill_(is_fixed, FIXED).cpu().numpy()


def settle(
    update: Callable[[Any, np.ndarray], Any],
    start: Any,
    max_steps: int,
    compare: Callable[[Any, Any, Any], np.ndarray] = compare_rows,
) -> Settled:
    """Apply a deterministic `update` until each row stops changing, at most `max_steps` times.

    Args:
        update: Takes the states of the unfinished rows, and those rows' indices.
        start: A tensor or an array (rows, size).
        max_steps: At least 1. One more update tests whether the last state is a fixed point.
        compare: `compare_rows`, for these states.
    """
    active = np.arange(len(start))
    steps = np.full(len(start), max_steps)
    converged = np.zeros(len(start), bool)
    if len(start) == 0:
        return Settled(start, steps, converged)
    final = None
    earlier = state = start
    for step in range(max_steps + 1):
        following = update(state, active)
        verdicts = compare(following, state, earlier)
        moving = verdicts == MOVING
        finishing = len(active) if step == max_steps else len(active) - np.count_nonzero(moving)
        if finishing:
            resting = active[verdicts == FIXED]
            steps[resting] = step
            converged[resting] = True
            # A 2-cycle is finished too: the steps that remain decide which half it ends on.
            last = following if (max_steps - step) % 2 else state
            if final is None:
                # The first step finishes only fixed points, and `start` is not ours to write to.
                final = following if step == 0 else last
            else:
                final[active] = last
            if finishing == len(active):
                break
            active = active[moving]
            state = state[moving]
            following = following[moving]
        earlier, state = state, following
    return Settled(final, steps, converged)


def settle_networks(
    update: Callable[[Tensor, Tensor], Tensor], probes: Tensor, max_steps: int
) -> tuple[Tensor, Tensor]:
    """`settle` an ensemble's probes (networks, count, size): their ends, and which are at rest.

    `update` takes the states of the unfinished networks, and those networks' indices.
    """

    def step(rows: Tensor, networks: np.ndarray) -> Tensor:
        return update(rows.view(-1, *probes.shape[1:]), torch.from_numpy(networks)).flatten(1)

    end = settle(step, probes.flatten(1), max_steps).state.view_as(probes)
    return end, (update(end, torch.arange(len(end), device="cpu")) == end).all(-1)


class AnnealingSchedule(NamedTuple):
    """The schedule of `anneal`.

    Attributes:
        grid: States stay on multiples of this, so that every engine sums them to the same fields.
        slopes: How steep each neuron's soft step is, (size,).
        gains: What multiplies the slopes in each sweep.
    """

    grid: float
    slopes: Tensor
    gains: tuple[float, ...]

    @classmethod
    def of(cls, levels: Levels, norms: Tensor) -> "AnnealingSchedule":
        """The schedule for neurons whose weights have these lengths."""
        gap = (float(levels.values[-1]) - float(levels.values[0])) / (len(levels) - 1)
        # Rounding the norms to float32 hides the order in which an engine summed them.
        slopes = 1 / (norms.float().clamp_min(1e-30).to(norms.dtype) * gap)
        sweeps = _SWEEPS if len(levels) == 2 else 2 * _SWEEPS
        gains = tuple(_FIRST_GAIN + sweep / sweeps for sweep in range(sweeps))
        return cls(2.0 ** (math.floor(math.log2(gap)) - _GRID_BITS), slopes, gains)


def anneal(
    field: Callable[[Tensor], Tensor],
    start: Tensor,
    known: Tensor,
    levels: Levels,
    schedule: AnnealingSchedule,
) -> Tensor:
    """Mean-field annealing of the positions of `start` (*, size) that are not `known`.

    Each sweep sets x_i = soft staircase(gain × h_i / |w_i|), and rounds it to the grid.
    A hard first step would commit neurons that have no evidence yet, and their guesses would then
    outvote the known part. So outputs start soft, and sharpen over the sweeps.
    """
    grid = schedule.grid
    state = torch.where(known, start, (start / grid).round() * grid)
    for gain in schedule.gains:
        output = _parabolic_staircase(field(state), levels, schedule.slopes * gain)
        # Two levels bound the output. More can overshoot, so they go half way, twice as often.
        if len(levels) > 2:
            output = (state + output) / 2
        state = torch.where(known, start, (output / grid).round() * grid)
    return state


def _parabolic_staircase(field: Tensor, levels: Levels, slopes: Tensor) -> Tensor:
    """A staircase with parabolic steps. They follow tanh, but round alike on every processor."""

    def soft_step(distance: Tensor) -> Tensor:
        ramp = (distance * slopes).clamp(-1, 1)
        return (1 + ramp * (2 - ramp.abs())) / 2

    values = levels.values
    if len(levels) == 2:
        return values[0] + (values[1] - values[0]) * soft_step(field - levels.thresholds)
    indices = torch.bucketize(field.contiguous(), levels.thresholds)
    low, high = levels.intervals(indices)
    gaps = torch.nn.functional.pad(values.diff(), (1, 1))
    return (
        values[indices]
        + gaps[indices + 1] * soft_step(field - high)
        - gaps[indices] * soft_step(low - field)
    )
