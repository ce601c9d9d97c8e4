"""Masks: which connections to keep."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.precision import runs_on_numpy
from hamtorch.support.checks import check_integer, check_number

# A large prime, so that neighbouring rows start their ties at unrelated columns.
_ROW_STRIDE = 7919


def other_neurons(neurons: Tensor, size: int) -> Tensor:
    """The mask (len(neurons), size) that connects each of `neurons` to all but itself."""
    return neurons.unsqueeze(-1) != torch.arange(size, device=neurons.device)


def as_factor(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """`mask` as ones and zeros. Multiplying by it is ten times faster than `torch.where`."""
    return mask.view(torch.uint8).to(dtype)


def kth_largest(values: Tensor, k: int) -> Tensor:
    """The `k`th largest of each row of (*, size), as (*, 1)."""
    if runs_on_numpy(values):
        return torch.from_numpy(np.partition(values.numpy(), -k)[..., -k, None].copy())
    return values.topk(k, sorted=False).values.amin(-1, keepdim=True)


def strongest(weight: Tensor, allowed: Tensor, keep: int, neurons: Tensor | None = None) -> Tensor:
    """Keep the `keep` allowed weights of largest magnitude in each row of (*, rows, in).

    Integer weights tie often. Ties are taken at even strides, from a start that differs by
    row, so that no input is favoured. `neurons` numbers the rows if they are a block of a layer.
    """
    allowed = allowed.expand_as(weight)
    if keep == 0 or keep >= weight.shape[-1]:
        return allowed & (keep > 0)
    strength = weight.detach().abs().masked_fill_(~allowed, -1)
    cutoff = kth_largest(strength, keep)
    above = strength > cutoff
    tied = (strength == cutoff).contiguous()
    vacancies = keep - above.count_nonzero(-1)[..., None]
    ties = tied.count_nonzero(-1)[..., None]
    if not torch.equal(vacancies, ties):
        if neurons is None:
            neurons = torch.arange(weight.shape[-2], device=weight.device)
        # Only the tied entries are numbered, each from 1 within its row.
        rows, columns = tied.view(-1, tied.shape[-1]).nonzero().T
        start = (neurons.unsqueeze(-1) * _ROW_STRIDE).expand_as(ties).flatten()[rows]
        vacancies, ties = vacancies.flatten(), ties.flatten()
        ranks = torch.arange(1, len(rows) + 1, device=rows.device) - (ties.cumsum(0) - ties)[rows]
        taken = (ranks * vacancies[rows] + start) % ties[rows] < vacancies[rows]
        tied.view(-1, tied.shape[-1])[rows, columns] = taken
    return (above | tied) & allowed


def prune_mask(
    weight: Tensor,
    allowed: Tensor,
    possible_inputs: int,
    *,
    min_weight: float | None = None,
    fan_in: int | None = None,
    density: float | None = None,
) -> Tensor:
    """Narrow `allowed` by at most one criterion, for weights (*, out, in).

    Args:
        weight: Its magnitudes rank the connections.
        allowed: The connections that may stay.
        possible_inputs: The inputs of an unpruned neuron, which `fan_in` and `density` count from.
        min_weight: Keep weights of at least this magnitude.
        fan_in: Keep each neuron's strongest inputs, this many.
        density: Keep each network's strongest connections, this share of the possible ones.
    """
    criteria = {"min_weight": min_weight, "fan_in": fan_in, "density": density}
    passed = [name for name, value in criteria.items() if value is not None]
    if len(passed) > 1:
        raise ValueError(
            f"give only one of min_weight, fan_in and density, got {' and '.join(passed)}"
        )
    allowed = allowed.expand_as(weight)
    if min_weight is not None:
        return allowed & (weight.abs() >= check_number("min_weight", min_weight))
    if fan_in is not None:
        return strongest(weight, allowed, check_integer("fan_in", fan_in, 1, possible_inputs))
    if density is not None:
        keep = round(check_number("density", density, 0, 1) * possible_inputs * weight.shape[-2])
        one_row = (*weight.shape[:-2], 1, -1)
        return strongest(weight.reshape(one_row), allowed.reshape(one_row), keep).view(weight.shape)
    return allowed.clone()
