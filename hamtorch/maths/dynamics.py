"""Iterated recall: the one loop, and the soft sweeps that fill in unknown positions before it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels

MOVING, CYCLING, FIXED = range(3)


class End(NamedTuple):
    """For each row: its last state, the updates that changed it, and whether it is at rest."""

    state: Any
    steps: np.ndarray
    converged: np.ndarray


def compare_rows(following: Tensor, state: Tensor, earlier: Tensor) -> np.ndarray:
    """For each row, FIXED if `following` is `state`, CYCLING if it is `earlier`, else MOVING."""
    fixed, cycling = ((following == other).all(-1) for other in (state, earlier))
    return (fixed * FIXED).maximum(cycling * CYCLING).cpu().numpy()


def settle(
    update: Callable[[Any, np.ndarray], Any],
    start: Any,
    max_steps: int,
    compare: Callable[[Any, Any, Any], np.ndarray] = compare_rows,
) -> End:
    """Apply a deterministic `update` until each row stops changing, at most `max_steps` times.

    Args:
        update: Takes the states of the unfinished rows, and those rows' indices.
        start: A tensor or an array (rows, size).
        max_steps: At least 1. One more update tests whether the last state is a fixed point.
        compare: `compare_rows`, for these states.
    """
    live = np.arange(len(start))
    steps, converged = np.array([max_steps]).repeat(len(live)), np.zeros(len(live), bool)
    final, earlier, state = None, start, start
    for step in range(max_steps + 1 if len(live) else 0):
        following = update(state, live)
        verdicts = compare(following, state, earlier)
        finishing = len(live) if step == max_steps else np.count_nonzero(verdicts)
        if finishing:
            resting = live[verdicts == FIXED]
            steps[resting], converged[resting] = step, True
            # A 2-cycle is finished too: the steps that remain decide which half it ends on.
            last = following if (max_steps - step) % 2 else state
            if final is None:
                # The first step finishes only fixed points, and `start` is not ours to write to.
                final = following if step == 0 else last
            else:
                final[live] = last
            if finishing == len(live):
                break
            moving = verdicts == MOVING
            live, state, following = live[moving], state[moving], following[moving]
        earlier, state = state, following
    return End(start if final is None else final, steps, converged)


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


class Cooling(NamedTuple):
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
    def of(cls, levels: Levels, norms: Tensor) -> "Cooling":
        """The schedule for neurons whose weights have these lengths."""
        gap = (float(levels.values[-1]) - float(levels.values[0])) / (len(levels) - 1)
        slopes = 1 / (norms.float().clamp_min(1e-30).to(norms.dtype) * gap)
        sweeps = 20 if len(levels) == 2 else 40
        gains = tuple(0.2 + sweep / sweeps for sweep in range(sweeps))
        return cls(2.0 ** (math.floor(math.log2(gap)) - 10), slopes, gains)


def anneal(
    field: Callable[[Tensor], Tensor],
    start: Tensor,
    known: Tensor,
    levels: Levels,
    cooling: Cooling,
) -> Tensor:
    """Let the unknown positions of `start` (*, size) drift towards the levels the known ones imply.

    A hard first step would commit neurons that have no evidence yet, and their guesses would then
    outvote the known part. So outputs start soft, and sharpen over the sweeps.
    """
    grid = cooling.grid
    state = torch.where(known, start, (start / grid).round() * grid)
    for gain in cooling.gains:
        output = _eased_staircase(field(state), levels, cooling.slopes * gain)
        # Two levels bound the output. More can overshoot, so they go half way, twice as often.
        output = output if len(levels) == 2 else (state + output) / 2
        state = torch.where(known, start, (output / grid).round() * grid)
    return state


def _eased_staircase(field: Tensor, levels: Levels, slopes: Tensor) -> Tensor:
    """A staircase with parabolic steps. They follow tanh, but round alike on every processor."""

    def eased(distance: Tensor) -> Tensor:
        ramp = (distance * slopes).clamp(-1, 1)
        return (1 + ramp * (2 - ramp.abs())) / 2

    values = levels.values
    if len(levels) == 2:
        return values[0] + (values[1] - values[0]) * eased(field - levels.thresholds)
    indices = torch.bucketize(field.contiguous(), levels.thresholds)
    low, high = levels.intervals(indices)
    gaps = torch.nn.functional.pad(values.diff(), (1, 1))
    return (
        values[indices]
        + gaps[indices + 1] * eased(field - high)
        - gaps[indices] * eased(low - field)
    )
