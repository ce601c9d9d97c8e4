"""Descent on the margin loss for few-bit weights.

Gradient steps through a rounding make the codes flicker and end worse than they began. Here each
neuron tries one whole move at a time, chosen by the gradient, and keeps it only if its loss falls.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.sparse.rounding import code_range


class Coded(NamedTuple):
    """Neurons with whole codes (rows, in), their loss (rows,) and its gradient (rows, in)."""

    codes: Tensor
    bias: Tensor
    loss: Tensor
    gradient: Tensor


# Takes codes and a bias; gives them back with the best bias for those codes, and the loss there.
Assess = Callable[[Tensor, Tensor], Coded]


def descend(
    assess: Assess,
    codes: Tensor,
    bias: Tensor,
    allowed: Tensor,
    fan_in: int,
    bits: int,
    rounds: int,
    generator: torch.Generator,
) -> Coded:
    """Improve `codes` for `rounds` moves, with at most `fan_in` of the `allowed` ones nonzero."""
    best = assess(codes, assess(codes, bias).bias)
    for turn in range(rounds):
        # Jitter makes a neuron try something else after a move that failed.
        jitter = 0.5 + torch.rand(codes.shape, generator=generator, device=generator.device).to(
            codes
        )
        if bits == 1 or (bits < 8 and turn % 2 == 0):
            moved = _swap(assess, best, allowed, bits, jitter)
        else:
            moved = _step(best, allowed, fan_in, bits, jitter)
        trial = assess(moved, best.bias)
        better = (trial.loss < best.loss) & moved.any(-1)
        best = Coded(*(choose_rows(better, new, old) for new, old in zip(trial, best, strict=True)))
    return best


def choose_rows(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Whole rows from one tensor or the other, by `condition` (rows,)."""
    return torch.where(condition.view(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)


def _swap(assess: Assess, now: Coded, allowed: Tensor, bits: int, jitter: Tensor) -> Tensor:
    """Drop the least useful connection, then add the most useful one, which may be the same."""
    harm = now.gradient * now.codes
    harm = (harm - harm.amin(-1, keepdim=True)) * jitter
    dropped = harm.masked_fill(now.codes == 0, -1).argmax(-1, keepdim=True)
    size = now.codes.gather(-1, dropped).abs().clamp_max(code_range(bits)[1])
    codes = now.codes.scatter(-1, dropped, 0)
    gradient = assess(codes, now.bias).gradient * (allowed & (codes == 0))
    added = gradient.abs().argmax(-1, keepdim=True)
    return codes.scatter_add(-1, added, -size * gradient.gather(-1, added).sign())


def _step(now: Coded, allowed: Tensor, fan_in: int, bits: int, jitter: Tensor) -> Tensor:
    """Move one code by one."""
    kept = now.codes != 0
    movable = kept | (allowed & (kept.sum(-1, keepdim=True) < fan_in))
    change = ((now.codes - now.gradient.sign()).clamp(*code_range(bits)) - now.codes) * movable
    place = (now.gradient * change * jitter).argmin(-1, keepdim=True)
    return now.codes.scatter_add(-1, place, change.gather(-1, place))
