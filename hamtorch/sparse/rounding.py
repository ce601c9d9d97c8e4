"""Few-bit weights."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.support.checks import check_integer

# Codes are int8.
_MAX_BITS = 8
# The largest weight starts this far above the highest code, to which it still rounds.
_OVERSHOOT = 0.4
# Both searches below are greedy, and no further pass makes their error larger.
_PASSES = 3


def check_bits(bits: int) -> int:
    """`bits` as an int. Raises a ValueError unless a code can have that many."""
    return check_integer("bits", bits, 1, _MAX_BITS)


def code_range(bits: int) -> tuple[int, int]:
    """The least and greatest integer of `bits` bits. One bit holds -1 and 1, without 0."""
    bits = check_bits(bits)
    return (-1, 1) if bits == 1 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def as_codes(weights: Tensor, bits: int) -> Tensor:
    """`weights` as int8. Raises a ValueError unless each is a code of `bits` bits."""
    low, high = code_range(bits)
    is_code = (low <= weights) & (weights <= high) & (weights == weights.to(torch.int8))
    if bits == 1:
        is_code &= weights != 0
    if not is_code.all():
        codes = "of -1 or 1" if bits == 1 else f"that are integers from {low} to {high}"
        raise ValueError(
            f"bits={bits} needs frozen weights {codes}, got {weights[~is_code][0].item():g}; "
            "connections.rounded(bits, centre) makes such weights"
        )
    return weights.to(torch.int8)


def nearest_codes(values: Tensor, bits: int) -> Tensor:
    """The nearest integers of `bits` bits."""
    return values.sign() if bits == 1 else values.round().clamp_(*code_range(bits))


def round_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Integer codes (*, rows, in) and positive scales (*, rows, 1) whose product is near `weight`.

    A zero weight, such as a pruned one, gets the code 0.
    """
    scale = weight.abs().amax(-1, keepdim=True) / (code_range(bits)[1] + _OVERSHOOT)
    # Alternating least squares gives up the extremes for a smaller total error.
    for _ in range(1 if bits in (1, 8) else _PASSES):
        codes = nearest_codes(weight / torch.where(scale > 0, scale, 1), bits)
        squared_norm = codes.square().sum(-1, keepdim=True).clamp_min(1)
        scale = (codes * weight).sum(-1, keepdim=True) / squared_norm
    return codes, torch.where(scale > 0, scale, 1)


def round_keeping_fields(values: Tensor, inputs: Tensor, columns: Tensor, bits: int) -> Tensor:
    """Round the nonzero `values` (rows, width) to codes, so that the fields change least.

    This is coordinate descent on the squared error of the fields: each weight in turn, largest
    first, makes up for the errors so far. Narrow intervals between many levels need it. Entry
    [i, j] reads `inputs[:, columns[i, j]]`, where inputs are (count, in).
    """
    codes = values.clone()
    rows = torch.arange(len(values), device=values.device)
    error = values.new_zeros(len(values), len(inputs))
    largest_first = values.abs().topk(int(values.count_nonzero(1).max())).indices
    for _ in range(_PASSES):
        for entries in largest_first.T:
            read = inputs.T[columns[rows, entries]]
            before = codes[rows, entries]
            best = before + (error * read).sum(1) / read.square().sum(1)
            after = torch.where(values[rows, entries] != 0, nearest_codes(best, bits), 0)
            error -= (after - before).unsqueeze(1) * read
            codes[rows, entries] = after
    return codes


def exact_or_rounded_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Like `round_rows`, but rows of integers that fit, if only by a factor, stay exact."""
    low, high = code_range(bits)
    codes, scale = round_rows(weight, bits)
    # float64 holds every integer up to 2⁵³.
    is_integer = ((weight == weight.round()) & (weight.abs() < 2**53)).all(-1, keepdim=True)
    integers = torch.where(is_integer, weight, 0).long().cpu().numpy()
    divisor = torch.from_numpy(np.gcd.reduce(integers, -1, keepdims=True)).to(weight).clamp_min(1)
    for unit in (divisor, torch.ones_like(scale)):
        multiples = weight / unit
        fits = is_integer & ((low <= multiples) & (multiples <= high)).all(-1, keepdim=True)
        codes = torch.where(fits, multiples, codes)
        scale = torch.where(fits, unit, scale)
    return codes, scale
