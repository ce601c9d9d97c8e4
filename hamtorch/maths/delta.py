"""The delta rule: dT_ij = rate × (target_i - output_i) × input_j, on kept connections."""

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.maths.staircase import soft_staircase


def delta_pass(
    weight: Tensor,
    bias: Tensor | None,
    kept: Tensor,
    inputs: Tensor,
    targets: Tensor,
    levels: Tensor,
    thresholds: Tensor,
    rate: float,
    derivative: bool,
) -> Tensor:
    """Show each pattern once, in order, updating `weight` and `bias` in place after each.

    With two levels this is the thesis's rule: the output is tanh(h/2), and `derivative`
    multiplies the error by its slope. With more, a fixed step would overshoot the narrow inner
    intervals, so the step is normalised to remove the share `rate` of the error.

    Args:
        weight: (*, out, in), zero where pruned.
        bias: (*, out) or None.
        kept: The mask, as ones and zeros.
        inputs: (*, count, in).
        targets: (*, count, out).
        levels: The neurons' levels.
        thresholds: Their thresholds.
        rate: The learning rate.
        derivative: Whether to multiply the error by the slope of the output.

    Returns:
        The errors before each update, (*, count, out).
    """
    width, gain, steps = 1.0, 1.0, None
    if len(levels) > 2:
        spacing = float(thresholds.diff().mean())
        width, gain = spacing / 6, spacing / float(levels.diff().mean())
        reach = linear_field(inputs.square(), kept) + (bias is not None)
        steps = gain / torch.where(reach > 0, reach, 1)

    if rate == 0:
        field = linear_field(inputs, weight, bias)
        return targets - soft_staircase(field, levels, thresholds, width)

    errors = torch.empty_like(targets)
    kept_inputs = torch.empty_like(weight)
    for turn in range(inputs.shape[-2]):
        row = slice(turn, turn + 1)
        shown = inputs[..., row, :]
        field = linear_field(shown, weight, bias)
        output = soft_staircase(field, levels, thresholds, width)
        change = errors[..., row, :] = targets[..., row, :] - output
        if derivative:
            change = change * (gain * _slope(field, levels, thresholds, width))
        if steps is not None:
            change = change * steps[..., row, :]
        weight.addcmul_(torch.mul(kept, shown, out=kept_inputs), change.mT, value=rate)
        if bias is not None:
            bias.add_(change.squeeze(-2), alpha=rate)
    return errors


def _slope(field: Tensor, levels: Tensor, thresholds: Tensor, width: float) -> Tensor:
    with torch.enable_grad():
        field = field.detach().requires_grad_()
        return torch.autograd.grad(soft_staircase(field, levels, thresholds, width).sum(), field)[0]
