"""Priors: weights computed straight from the patterns.

Each takes inputs (*, count, in) and targets (*, count, out) and returns weights (*, out, in) in
Hebbian units, so that one `min_weight` means much the same for all of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.support.checks import check_choice

# Takes the patterns and their targets, or None if they are to recall themselves.
Prior = Callable[[Tensor, Tensor | None], Tensor]


def hebb(inputs: Tensor, targets: Tensor, out: Tensor | None = None) -> Tensor:
    """T_ij = sum over patterns of target_i input_j."""
    return torch.matmul(targets.mT, inputs, out=out)


def covariance(inputs: Tensor, targets: Tensor) -> Tensor:
    """Hebb's rule after subtracting each position's mean. It needs `centred_bias`."""
    return hebb(inputs - inputs.mean(-2, keepdim=True), targets - targets.mean(-2, keepdim=True))


def dual_basis(inputs: Tensor, ridge: float = 0.0) -> Tensor:
    """The transposed pseudo-inverse of `inputs`, (*, count, in), damped by `ridge`."""
    left, singular, right = torch.linalg.svd(inputs, full_matrices=False)
    cutoff = singular[..., :1] * max(inputs.shape[-2:]) * torch.finfo(inputs.dtype).eps
    inverses = torch.where(singular > cutoff, singular / (singular**2 + ridge), 0)
    return (left * inverses.unsqueeze(-2)) @ right


def projection(dual: Tensor, targets: Tensor, neurons: Tensor | None = None) -> Tensor:
    """The least-squares weights, whose fields equal the targets, from the inputs' `dual_basis`.

    If the targets are the positions `neurons` of the inputs, each row is divided by 1 - P_ii, so
    that it still gives those fields once its self-connection is dropped.
    """
    weight = hebb(dual, targets)
    if neurons is not None:
        rows = torch.arange(len(neurons), device=neurons.device)
        rest = 1 - weight[..., rows, neurons].unsqueeze(-1)
        weight = weight / torch.where(rest > 1e-9, rest, 1)
    return weight


def storkey(patterns: Tensor) -> Tensor:
    """Storkey's rule: Hebb's, less the crosstalk that the earlier patterns cause.

    For each pattern v in turn, T_ij += v_i v_j - (v_i h_ji + h_ij v_j) / |v|², where h_ij is the
    field on i from every neuron but i and j.
    """
    size = patterns.shape[-1]
    weight = patterns.new_zeros(*patterns.shape[:-2], size, size)
    for row in patterns.split(1, dim=-2):
        crosstalk = (weight @ row.mT - weight * row) * row
        energy = mean_energy(row).clamp_min(torch.finfo(row.dtype).tiny)
        weight += hebb(row, row) - (crosstalk + crosstalk.mT) / energy
        weight.diagonal(dim1=-2, dim2=-1).zero_()
    return weight


def mean_energy(inputs: Tensor) -> Tensor:
    """The mean of |v|² over patterns, of shape (*, 1, 1). It is N for ±1 patterns."""
    return inputs.square().sum(-1, keepdim=True).mean(-2, keepdim=True)


def _storkey_prior(patterns: Tensor, targets: Tensor | None) -> Tensor:
    if targets is not None:
        raise ValueError("the storkey prior is auto-associative, so it takes no targets")
    return storkey(patterns)


def _projection_prior(patterns: Tensor, targets: Tensor | None) -> Tensor:
    neurons = torch.arange(patterns.shape[-1], device=patterns.device) if targets is None else None
    outputs = patterns if targets is None else targets
    return projection(dual_basis(patterns), outputs, neurons) * mean_energy(patterns)


def _on_pairs(rule: Callable[[Tensor, Tensor], Tensor]) -> Prior:
    return lambda patterns, targets: rule(patterns, patterns if targets is None else targets)


PRIORS: dict[str, Prior] = {
    "hebb": _on_pairs(hebb),
    "covariance": _on_pairs(covariance),
    "storkey": _storkey_prior,
    "projection": _projection_prior,
}


def prior_weight(prior: str | Prior, patterns: Tensor, targets: Tensor | None = None) -> Tensor:
    """The prior's weights, before any mask. Without `targets`, patterns recall themselves."""
    if not callable(prior):
        check_choice("prior", prior, PRIORS)
        return PRIORS[prior](patterns, targets)
    weight = prior(patterns, targets)
    outputs = patterns if targets is None else targets
    expected = (*patterns.shape[:-2], outputs.shape[-1], patterns.shape[-1])
    if not (isinstance(weight, Tensor) and weight.shape == expected and weight.isfinite().all()):
        raise ValueError(f"prior must return a finite tensor of shape {expected}")
    return weight.to(patterns, copy=True)


def centred_bias(weight: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """The bias (*, out) that makes the fields of masked, centred weights proportional to targets.

    Centred weights give about gain × (target - its mean), so the bias adds gain × that mean back.
    """
    centre = inputs.mean(-2, keepdim=True)
    target_mean = targets.mean(-2, keepdim=True)
    centred_targets = targets - target_mean
    signal = (linear_field(inputs - centre, weight) * centred_targets).sum(-2, keepdim=True)
    variance = centred_targets.square().sum(-2, keepdim=True)
    measured = (variance > 1e-12) & (signal > 0)
    gain = torch.where(measured, signal / variance, 0)
    # A constant neuron shows no gain of its own, so it borrows the others'.
    typical = gain.sum(-1, keepdim=True) / measured.sum(-1, keepdim=True).clamp_min(1)
    gain = torch.where(measured, gain, torch.where(typical > 0, typical, inputs.shape[-1]))
    return (gain * target_mean - linear_field(centre, weight)).squeeze(-2)
