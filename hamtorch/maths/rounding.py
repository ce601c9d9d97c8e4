"""Few-bit weights."""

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
