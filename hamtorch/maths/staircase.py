"""The staircase that turns a field into a level, and its smooth relatives."""

import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels, midpoints


def staircase(field: Tensor, levels: Levels) -> Tensor:
    """values[number of thresholds below the field]. A tie takes the lower level; NaN stays NaN."""
    dtype = torch.promote_types(field.dtype, levels.thresholds.dtype)
    field, thresholds = field.detach().to(dtype), levels.thresholds.detach().to(dtype)
    if thresholds.shape[0] == 1:
        output = torch.where(field > thresholds[0], levels.values[1], levels.values[0])
    else:
        output = levels.values[torch.bucketize(field.contiguous(), thresholds)]
    return output.masked_fill(field.isnan(), torch.nan)


def least_width(thresholds: Tensor) -> Tensor:
    """The narrowest that the surrogate's step becomes, however small the fields."""
    edges = thresholds.detach()
    if edges.shape[0] == 1:
        return edges.new_ones(())
    return ((edges[-1] - edges[0]) / (4 * (edges.shape[0] - 1))).clamp_min(1e-12)


def surrogate(field: Tensor, stairs: Levels, scale: float | None) -> Tensor:
    """A smooth step at the nearest threshold, whose gradient stands in for the staircase's.

    It is gap / 2 × softsign((field - threshold) / scale), where gap is the height of that step.
    Its slope falls off slowly, so even a large field passes some gradient.
    """
    levels, thresholds = stairs.values, stairs.thresholds
    limit = torch.finfo(field.dtype).max / 2
    if thresholds.shape[0] == 1:
        distance, gap = field - thresholds[0], levels[1] - levels[0]
    else:
        edges = thresholds.detach().to(field.dtype)
        nearest = torch.bucketize(field.detach().contiguous(), midpoints(edges))
        distance, gap = field - thresholds[nearest], (levels[1:] - levels[:-1])[nearest]
    distance = distance.clamp(-limit, limit)
    if scale is None:
        typical = torch.atleast_1d(distance.detach().abs()).nan_to_num(0).mean(-1, keepdim=True)
        width = torch.maximum(typical, least_width(thresholds)).expand_as(
            torch.atleast_1d(distance)
        )
        return gap / 2 * (distance / (width.reshape(distance.shape) + distance.abs()))
    return gap / 2 * (distance / (scale + distance.abs()))


def soft_staircase(field: Tensor, levels: Levels, width: Tensor | float = 1.0) -> Tensor:
    """The staircase with logistic steps of this `width`. For the sign it is tanh(field / 2 width).

    Only the two steps on either side of a field count, so many levels cost no more than few.
    """
    values, thresholds = levels.values, levels.thresholds
    if len(levels) == 2:
        middle, half = (values[1] + values[0]) / 2, (values[1] - values[0]) / 2
        return middle + half * torch.tanh((field - thresholds[0]) / (2 * width))
    indices = torch.bucketize(field.detach().contiguous(), thresholds)
    low, high = levels.intervals(indices)
    gaps = torch.nn.functional.pad(values.diff(), (1, 1))
    rise = gaps[indices + 1] * torch.sigmoid((field - high) / width)
    return values[indices] + rise - gaps[indices] * torch.sigmoid((low - field) / width)


def matched(levels: Levels, field: Tensor, targets: Tensor) -> Levels:
    """`levels` with thresholds halfway, at the gain that best maps `targets` to `field`."""
    gain = (field * targets).sum() / targets.square().sum()
    return levels.at_gain(torch.where(gain > 0, gain, 1))


def level_cost(states: Tensor, levels: Levels) -> Tensor:
    """The integral of the staircase's inverse from 0 to each state: its part of the energy."""
    values, thresholds = levels.values, levels.thresholds
    if len(levels) == 2:
        return states * thresholds
    areas = torch.cat([values.new_zeros(1), (values.diff() * thresholds).cumsum(0)])

    def from_lowest_level(points: Tensor) -> Tensor:
        step = torch.bucketize(points.detach().contiguous(), values[1:-1])
        return areas[step] + (points - values[step]) * thresholds[step]

    return from_lowest_level(states) - from_lowest_level(values.new_zeros(1))


def coldness(levels: Levels, gain: float, temperature: float) -> float:
    """1 / (`temperature` in units of energy), for fields of about `gain` times a level.

    On this scale, one pattern in Hebbian weights melts at a temperature of 1. More than two
    levels show their gain in the spacing of their thresholds.
    """
    gap = (float(levels.values[-1]) - float(levels.values[0])) / (len(levels) - 1)
    if len(levels) > 2:
        gain = float(levels.thresholds.diff().mean()) / gap
    return 4 / (temperature * gain * gap**2)


def sampled_staircase(field: Tensor, levels: Levels, cold: float, draws: Tensor) -> Tensor:
    """A level for each field, with the Boltzmann weight exp(-cold × its energy).

    `draws` are uniform from 0 to 1. For ±1 this is Glauber's rule, P(1) = 1 / (1 + exp(-2 cold h)).
    """
    energies = level_cost(levels.values, levels) - field.unsqueeze(-1) * levels.values
    below = (-cold * energies).softmax(-1).cumsum(-1)[..., :-1]
    return levels.values[(below <= draws.unsqueeze(-1)).sum(-1)]
