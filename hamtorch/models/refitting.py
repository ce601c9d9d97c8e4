"""Pruning a trained layer so that it still gives the dense model's outputs, by least squares.

This is the `projection` prior under a budget. With X the standardised inputs, Y the wanted outputs
and W₀ the old weights, it minimises |X Wᵀ - Y|² / rows + ridge × |W - W₀|² over sparse W, by ADMM:
a linear solve and a projection by magnitude take turns, while the budget tightens.
"""

import torch
from torch import Tensor

from hamtorch.models.budget import Quota
from hamtorch.models.method import Examples, Site
from hamtorch.sparse.connections import Connections

# Towards the old weights, which are all that is known where the data does not vary.
_RIDGE = 0.1
_ROUNDS = 40
# The budget falls to its final size over these first rounds.
_TIGHTENING_ROUNDS = 24
# ADMM's penalty grows between these, so that the mask moves freely at first and then settles.
_PENALTIES = 0.1, 1.5
# Steps of conjugate gradients on the final mask.
_POLISHING_STEPS = 10
# Products of inputs take the square of their number in memory, and its cube in time. A wider
# layer keeps the weights that are largest against their inputs, as in Wanda (Sun et al., 2024).
_MAX_REFITTED_INPUTS = 8192


class Refitting:
    """The `Method` for a trained model. Without data, it prunes by magnitude."""

    keeps_function = True

    def without_data(self, site: Site, quota: Quota) -> Connections:
        return Connections.from_rows(site.weight, quota.mask(site.weight), site.bias)

    def from_examples(self, site: Site, quota: Quota, examples: Examples) -> Connections:
        inputs, targets = examples
        # A bias takes up the means. Without one, they are part of what is fitted.
        has_bias = site.bias is not None
        input_mean, target_mean = has_bias * inputs.mean(0), has_bias * targets.mean(0)
        standard, size = _standardised(inputs, input_mean)
        # In these units, an error in any weight costs about the same.
        units = site.sensitivity.unsqueeze(1) * size
        weight = site.weight * units
        if len(size) > _MAX_REFITTED_INPUTS:
            mask = quota.mask(weight)
        else:
            gram = standard.T @ standard / len(inputs)
            gram.diagonal().add_(_RIDGE)
            wanted = (targets - target_mean) * site.sensitivity
            moments = wanted.T @ standard / len(inputs) + _RIDGE * weight
            weight, mask = _sparse_solve(gram, moments, weight, quota)
        weight = weight * mask / units
        return Connections.from_rows(weight, mask, target_mean - weight @ input_mean)


def _standardised(inputs: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """`inputs` about `mean`, over each one's root mean square; and that size, never zero."""
    centred = inputs - mean
    size = centred.square().mean(0).sqrt()
    # What is left of a constant input is rounding. It ranks below all others, whatever their units.
    varies = size > 8 * torch.finfo(size.dtype).eps * mean.abs()
    floor = size.where(varies, torch.inf).min().nan_to_num(posinf=1) / 100
    size = size.where(varies, floor)
    return centred.mul_(varies / size), size


def _sparse_solve(
    gram: Tensor, moments: Tensor, start: Tensor, quota: Quota
) -> tuple[Tensor, Tensor]:
    """The sparse W, and its mask, for which W `gram` is nearest to `moments`, in gram's metric."""
    eigenvalues, basis = torch.linalg.eigh(gram)
    sparse, dual = start, torch.zeros_like(start)
    first, last = _PENALTIES
    for index in range(_ROUNDS):
        penalty = first * (last / first) ** (index / (_ROUNDS - 1))
        solved = ((moments + penalty * sparse - dual) @ basis / (eigenvalues + penalty)) @ basis.T
        wanted = solved + dual / penalty
        slack = max(0, 1 - (index + 1) / _TIGHTENING_ROUNDS) ** 3
        extra = round(slack * (start.numel() - quota.connections))
        mask = quota._replace(connections=quota.connections + extra).mask(wanted)
        sparse = wanted * mask
        dual += penalty * (solved - sparse)
    return _polished(gram, moments, sparse, mask), mask


def _polished(gram: Tensor, moments: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    """`weight` after some steps of conjugate gradients for each neuron, within `mask`."""
    tiny = torch.finfo(weight.dtype).tiny
    direction = residual = (moments - weight @ gram) * mask
    length = residual.square().sum(1, keepdim=True)
    for _ in range(_POLISHING_STEPS):
        image = direction @ gram * mask
        step = length / (direction * image).sum(1, keepdim=True).clamp_min(tiny)
        weight = weight + step * direction
        residual = residual - step * image
        previous, length = length, residual.square().sum(1, keepdim=True)
        direction = residual + length / previous.clamp_min(tiny) * direction
    return weight
