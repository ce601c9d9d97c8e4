"""The delta rule: dT_ij = rate × (target_i - output_i) × input_j, on kept connections."""

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.maths.priors import hebb
from hamtorch.maths.staircase import soft_staircase
from hamtorch.patterns.levels import Levels

# Patterns whose updates reach the weights together. Their pairs grow as the square of this.
_GROUP_SIZE = 6


def delta_pass(
    weight: Tensor,
    bias: Tensor | None,
    kept: Tensor,
    inputs: Tensor,
    targets: Tensor,
    levels: Levels,
    rate: float,
    derivative: bool,
) -> Tensor:
    """Show each pattern once, in order, with an update after each, in place on `weight` and `bias`.

    With two levels this is the thesis's rule: the output is tanh(h/2), and `derivative`
    multiplies the error by its slope. With more, a fixed step would overshoot the narrow inner
    intervals, so the step is normalised to remove the share `rate` of the error.

    Args:
        weight: (*, out, in), zero where pruned.
        bias: (*, out) or None.
        kept: The mask, as ones and zeros.
        inputs: (*, count, in).
        targets: (*, count, out).
        levels: The neurons' levels and thresholds.
        rate: The learning rate.
        derivative: Whether to multiply the error by the slope of the output.

    Returns:
        The errors before each update, (*, count, out).
    """
    width = 1.0
    gain = 1.0
    step_sizes = None
    if len(levels) > 2:
        spacing = float(levels.thresholds.diff().mean())
        # Narrow enough that the soft staircase is nearly flat in the middle of an interval.
        width = spacing / 6
        gain = spacing / float(levels.values.diff().mean())
        squared_norms = linear_field(inputs.square(), kept)
        if bias is not None:
            squared_norms = squared_norms + 1
        step_sizes = gain / torch.where(squared_norms > 0, squared_norms, 1)

    if rate == 0:
        field = linear_field(inputs, weight, bias)
        return targets - soft_staircase(field, levels, width)

    errors = torch.empty_like(targets)
    update = torch.empty_like(weight)
    for first in range(0, inputs.shape[-2], _GROUP_SIZE):
        # Within a group, an update reaches the later patterns' fields through their overlaps on
        # the kept inputs. That is the same rule, but passes over the weights only once.
        group = inputs[..., first : first + _GROUP_SIZE, :]
        count = group.shape[-2]
        fields = linear_field(group, weight, bias)
        earlier, later = torch.triu_indices(count, count, 1, device=group.device)
        pairs = group.index_select(-2, earlier) * group.index_select(-2, later)
        overlaps = linear_field(pairs, kept) if count > 1 else fields[..., :0, :]
        if bias is not None:
            overlaps = overlaps + 1
        changes = []
        for index, overlap in enumerate(overlaps.split(list(reversed(range(count))), -2)):
            row = first + index
            field = fields[..., index, :].contiguous()
            output = soft_staircase(field, levels, width)
            change = errors[..., row, :] = targets[..., row, :] - output
            if derivative:
                change = change * (gain * _slope(field, levels, width))
            if step_sizes is not None:
                change = change * step_sizes[..., row, :]
            fields[..., index + 1 :, :].addcmul_(overlap, change.unsqueeze(-2), value=rate)
            changes.append(change)
        summed = torch.stack(changes, -2)
        weight.addcmul_(kept, hebb(group, summed, out=update), value=rate)
        if bias is not None:
            bias.add_(summed.sum(-2), alpha=rate)
    return errors


def _slope(field: Tensor, levels: Levels, width: float) -> Tensor:
    with torch.enable_grad():
        field = field.detach().requires_grad_()
        return torch.autograd.grad(soft_staircase(field, levels, width).sum(), field)[0]
