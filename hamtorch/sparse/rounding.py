"""Few-bit weights."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.support.checks import check_choice

BITS = (1, 2, 4, 8)


def code_range(bits: int) -> tuple[int, int]:
    """The least and greatest whole number of `bits` bits. One bit holds -1 and 1, without 0."""
    check_choice("bits", bits, BITS)
    return (-1, 1) if bits == 1 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def nearest_codes(values: Tensor, bits: int) -> Tensor:
    """The nearest whole numbers of `bits` bits."""
    return values.sign() if bits == 1 else values.round().clamp_(*code_range(bits))


def round_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Whole codes (*, rows, in) and positive scales (*, rows, 1) whose product is near `weight`.

    A zero weight, such as a pruned one, gets the code 0.
    """
    scale = weight.abs().amax(-1, keepdim=True) / (code_range(bits)[1] + 0.4)
    # Fitting the scale to the codes and back gives up the extremes for a smaller total error.
    for _ in range(1 if bits in (1, 8) else 3):
        codes = nearest_codes(weight / torch.where(scale > 0, scale, 1), bits)
        power = codes.square().sum(-1, keepdim=True).clamp_min(1)
        scale = (codes * weight).sum(-1, keepdim=True) / power
    return codes, torch.where(scale > 0, scale, 1)


def round_keeping_fields(values: Tensor, inputs: Tensor, columns: Tensor, bits: int) -> Tensor:
    """Round the nonzero `values` (rows, width) to codes, so that the fields change least.

    Each weight in turn makes up for the errors so far. Narrow intervals between many levels need
    this. The weight at a place reads `inputs[:, columns[place]]`, where inputs are (count, in).
    """
    codes, rows = values.clone(), torch.arange(len(values), device=values.device)
    error = values.new_zeros(len(values), len(inputs))
    largest_first = values.abs().topk(int(values.count_nonzero(1).max())).indices
    for places in [*largest_first.T] * 3:
        shown, before = inputs.T[columns[rows, places]], codes[rows, places]
        wanted = before + (error * shown).sum(1) / shown.square().sum(1)
        after = torch.where(values[rows, places] != 0, nearest_codes(wanted, bits), 0)
        error -= (after - before).unsqueeze(1) * shown
        codes[rows, places] = after
    return codes


def exact_or_rounded_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Like `round_rows`, but rows of whole numbers that fit, if only by a factor, stay exact."""
    low, high = code_range(bits)
    codes, scale = round_rows(weight, bits)
    whole = ((weight == weight.round()) & (weight.abs() < 2**53)).all(-1, keepdim=True)
    common = np.gcd.reduce(torch.where(whole, weight, 0).long().cpu().numpy(), -1, keepdims=True)
    for unit in (torch.from_numpy(common).to(weight).clamp_min(1), torch.ones_like(scale)):
        multiples = weight / unit
        fits = whole & ((low <= multiples) & (multiples <= high)).all(-1, keepdim=True)
        codes, scale = torch.where(fits, multiples, codes), torch.where(fits, unit, scale)
    return codes, scale
