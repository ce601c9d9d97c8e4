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
    """The narrowest that the surrogate's step becomes, however small the fields.

    It is a quarter of the mean spacing of the thresholds: the mean distance from the nearest of
    them, for evenly spread fields. One threshold has no spacing, and gets 1.
    """
    thresholds = thresholds.detach()
    gaps = thresholds.shape[0] - 1
    if gaps == 0:
        return thresholds.new_ones(())
    # Learnt thresholds may all meet, and the width is a divisor.
    return ((thresholds[-1] - thresholds[0]) / (4 * gaps)).clamp_min(1e-12)


def surrogate(field: Tensor, levels: Levels, scale: float | None) -> Tensor:
    """A smooth step at the nearest threshold, whose gradient stands in for the staircase's.

    It is gap / 2 × softsign((field - threshold) / scale), where gap is the height of that step.
    Its slope falls off slowly, so even a large field passes some gradient. A `scale` of None
    stands for the mean distance from a threshold along the last dimension.
    """
    values, thresholds = levels.values, levels.thresholds
    if thresholds.shape[0] == 1:
        distance = field - thresholds[0]
        gap = values[1] - values[0]
    else:
        boundaries = midpoints(thresholds.detach().to(field.dtype))
        nearest = torch.bucketize(field.detach().contiguous(), boundaries)
        distance = field - thresholds[nearest]
        gap = (values[1:] - values[:-1])[nearest]
    # An infinite field would give infinity over infinity.
    limit = torch.finfo(field.dtype).max / 2
    distance = distance.clamp(-limit, limit)
    if scale is not None:
        return gap / 2 * (distance / (scale + distance.abs()))
    magnitudes = torch.atleast_1d(distance.detach().abs()).nan_to_num(0)
    width = torch.maximum(magnitudes.mean(-1, keepdim=True), least_width(thresholds))
    width = width.expand_as(magnitudes).reshape(distance.shape)
    return gap / 2 * (distance / (width + distance.abs()))


def soft_staircase(field: Tensor, levels: Levels, width: Tensor | float = 1.0) -> Tensor:
    """The staircase with logistic steps of this `width`. For the sign it is tanh(field / 2 width).

    Only the two steps on either side of a field count, so many levels cost no more than few.
    """
    values, thresholds = levels.values, levels.thresholds
    if len(levels) == 2:
        middle = (values[1] + values[0]) / 2
        half = (values[1] - values[0]) / 2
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
    areas = torch.cat([values.new_zeros(1), _prefix_sums(values.diff() * thresholds)])

    def from_lowest_level(points: Tensor) -> Tensor:
        step = torch.bucketize(points.detach().contiguous(), values[1:-1])
        return areas[step] + (points - values[step]) * thresholds[step]

    return from_lowest_level(states) - from_lowest_level(values.new_zeros(1))


def inverse_temperature(levels: Levels, gain: float, temperature: float) -> float:
    """1 / (`temperature` in units of energy), for fields of about `gain` times a level.

    On this scale, one pattern in Hebbian weights melts at a temperature of 1. More than two
    levels show their gain in the spacing of their thresholds.
    """
    gap = (float(levels.values[-1]) - float(levels.values[0])) / (len(levels) - 1)
    if len(levels) > 2:
        gain = float(levels.thresholds.diff().mean()) / gap
    return 4 / (temperature * gain * gap**2)


def sampled_staircase(field: Tensor, levels: Levels, beta: float, draws: Tensor) -> Tensor:
    """A level for each field, drawn with the Boltzmann weight exp(-beta × its energy).

    `draws` are uniform from 0 to 1. For ±1 this is Glauber's rule, P(1) = 1 / (1 + exp(-2 beta h)).
    """
    energies = level_cost(levels.values, levels) - field.unsqueeze(-1) * levels.values
    cumulative = _prefix_sums((-beta * energies).softmax(-1)[..., :-1])
    return levels.values[(cumulative <= draws.unsqueeze(-1)).sum(-1)]


def _prefix_sums(values: Tensor) -> Tensor:
    """`values.cumsum(-1)`. That raises on CUDA in deterministic mode, so GPUs scan by doubling."""
    if values.is_cpu:
        return values.cumsum(-1)
    shift = 1
    while shift < values.shape[-1]:
        values = values + torch.nn.functional.pad(values[..., :-shift], (shift, 0))
        shift *= 2
    return values
