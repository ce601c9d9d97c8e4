"""Counting what training reads, and widening the slots that it would leave unused."""

import math
from typing import Any

import torch
from torch import Tensor

# Usage is a running mean over the time in which a slot's fair share is this many queries.
_HORIZON = 8
# A read of full weight narrows a radius by this much, in its logarithm.
_RATE = 0.05
# Where there are more slots than the data can use, radii would otherwise race upward for ever.
_MAX_LOG_RADIUS = math.log(16)


class TrackUsage(torch.autograd.Function):
    """Passes on the softmax `weights` (rows, reads) of `slots`, and counts them when they train.

    A slot's radius grows while its share of the weight is under its floor, where 1 is fair, and
    shrinks back toward 1 otherwise; a floor of 0 leaves it as it is.
    That is frequency-sensitive competitive learning.

    The buffers change in the backward pass. So a forward pass alone changes nothing, and one that
    is recomputed reads the same slots.
    """

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, slots: Tensor, usage: Tensor, log_radii: Tensor, floors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weights, slots)
        # Not saved, as a second call's backward pass would make them count as stale.
        ctx.usage, ctx.log_radii, ctx.floors = usage, log_radii, floors
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, slots = ctx.saved_tensors
        usage, log_radii = ctx.usage, ctx.log_radii
        reads = weights.detach().flatten().nan_to_num(0).to(usage.dtype)
        shares = torch.zeros_like(usage).index_add_(0, slots.flatten(), reads)
        fair_share = weights.shape[0] / usage.shape[0]
        usage.add_((shares - fair_share * usage) / (fair_share + _HORIZON))
        # The divisor bounds the step of a batch that has many rows for each slot.
        shortfall = (ctx.floors * fair_share - shares) / (fair_share + 1)
        steered = log_radii.add(shortfall, alpha=_RATE).clamp_(0, _MAX_LOG_RADIUS)
        log_radii.copy_(steered.where(ctx.floors > 0, log_radii))
        return gradient, None, None, None, None
