"""The staircase that turns a field into a level, and its smooth relatives."""

import torch
from torch import Tensor


def midpoints(values: Tensor) -> Tensor:
    """The points halfway between neighbouring `values`."""
    return (values[1:] + values[:-1]) / 2


def staircase(field: Tensor, levels: Tensor, thresholds: Tensor) -> Tensor:
    """levels[number of thresholds below the field]. A tie takes the lower level; NaN stays NaN."""
    dtype = torch.promote_types(field.dtype, thresholds.dtype)
    field, thresholds = field.detach().to(dtype), thresholds.detach().to(dtype)
    if thresholds.shape[0] == 1:
        output = torch.where(field > thresholds[0], levels[1], levels[0])
    else:
        output = levels[torch.bucketize(field.contiguous(), thresholds)]
    return output.masked_fill(field.isnan(), torch.nan)


def surrogate(field: Tensor, levels: Tensor, thresholds: Tensor, scale: float | None) -> Tensor:
    """A smooth step at the nearest threshold, whose gradient stands in for the staircase's.

    It is gap / 2 × softsign((field - threshold) / scale), where gap is the height of that step.
    Its slope falls off slowly, so even a large field passes some gradient.
    """
    limit = torch.finfo(field.dtype).max / 2
    if thresholds.shape[0] == 1:
        distance, gap, floor = field - thresholds[0], levels[1] - levels[0], levels.new_ones(())
    else:
        edges = thresholds.detach().to(field.dtype)
        nearest = torch.bucketize(field.detach().contiguous(), midpoints(edges))
        distance, gap = field - thresholds[nearest], (levels[1:] - levels[:-1])[nearest]
        floor = ((edges[-1] - edges[0]) / (4 * (edges.shape[0] - 1))).clamp_min(1e-12)
    distance = distance.clamp(-limit, limit)
    if scale is None:
        typical = torch.atleast_1d(distance.detach().abs()).nan_to_num(0).mean(-1, keepdim=True)
        width = torch.maximum(typical, floor).expand_as(torch.atleast_1d(distance))
        return gap / 2 * (distance / (width.reshape(distance.shape) + distance.abs()))
    return gap / 2 * (distance / (scale + distance.abs()))


def interval_of(indices: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """The fields (low, high] that give the levels at `indices`. The outer ends are infinite."""
    infinity = thresholds.new_full((1,), torch.inf)
    edges = torch.cat([-infinity, thresholds, infinity])
    return edges[indices], edges[indices + 1]


def soft_staircase(
    field: Tensor, levels: Tensor, thresholds: Tensor, width: Tensor | float = 1.0
) -> Tensor:
    """The staircase with logistic steps of this `width`. For the sign it is tanh(field / 2 width).

    Only the two steps on either side of a field count, so many levels cost no more than few.
    """
    if len(thresholds) == 1:
        middle, half = (levels[1] + levels[0]) / 2, (levels[1] - levels[0]) / 2
        return middle + half * torch.tanh((field - thresholds[0]) / (2 * width))
    indices = torch.bucketize(field.detach().contiguous(), thresholds)
    low, high = interval_of(indices, thresholds)
    gaps = torch.nn.functional.pad(levels.diff(), (1, 1))
    rise = gaps[indices + 1] * torch.sigmoid((field - high) / width)
    return levels[indices] + rise - gaps[indices] * torch.sigmoid((low - field) / width)


def matched_thresholds(field: Tensor, targets: Tensor, levels: Tensor) -> Tensor:
    """Thresholds halfway between `levels`, at the gain that best maps `targets` to `field`."""
    gain = (field * targets).sum() / targets.square().sum()
    return midpoints(levels) * torch.where(gain > 0, gain, 1)


def level_cost(states: Tensor, levels: Tensor, thresholds: Tensor) -> Tensor:
    """The integral of the staircase's inverse from 0 to each state: its part of the energy."""
    areas = torch.cat([levels.new_zeros(1), (levels.diff() * thresholds).cumsum(0)])

    def from_lowest_level(values: Tensor) -> Tensor:
        step = torch.bucketize(values.detach().contiguous(), levels[1:-1])
        return areas[step] + (values - levels[step]) * thresholds[step]

    return from_lowest_level(states) - from_lowest_level(levels.new_zeros(1))
