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


def round_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Whole codes (*, rows, in) and positive scales (*, rows, 1) whose product is near `weight`.

    A zero weight, such as a pruned one, gets the code 0.
    """
    low, high = code_range(bits)
    tiny = torch.finfo(weight.dtype).tiny
    scale = weight.abs().amax(-1, keepdim=True) / (high + 0.4)
    # Fitting the scale to the codes and back gives up the extremes for a smaller total error.
    for _ in range(1 if bits in (1, 8) else 3):
        codes = (
            weight.sign()
            if bits == 1
            else (weight / scale.clamp_min(tiny)).round_().clamp_(low, high)
        )
        scale = (codes * weight).sum(-1, keepdim=True) / codes.square().sum(
            -1, keepdim=True
        ).clamp_min(1)
    return codes, torch.where(scale > 0, scale, 1)


def exact_or_rounded_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Like `round_rows`, but rows of whole numbers that fit, even by a common factor, stay exact."""
    low, high = code_range(bits)
    codes, scale = round_rows(weight, bits)
    whole = ((weight == weight.round()) & (weight.abs() < 2**53)).all(-1, keepdim=True)
    common = np.gcd.reduce(torch.where(whole, weight, 0).long().cpu().numpy(), -1, keepdims=True)
    for unit in (torch.from_numpy(common).to(weight).clamp_min(1), torch.ones_like(scale)):
        multiples = weight / unit
        fits = whole & ((low <= multiples) & (multiples <= high)).all(-1, keepdim=True)
        codes, scale = torch.where(fits, multiples, codes), torch.where(fits, unit, scale)
    return codes, scale
