"""Counting what training reads, and widening the slots that it would leave unused.

A backward pass only adds to `reads`, and the next forward pass acts on them. So a forward pass that
is recomputed reads the same slots, and DDP's processes act on the counts that it has broadcast.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hamtorch.nn.slots import Slots

# Usage is a running mean over the time in which a slot's fair share is this many queries.
_HORIZON = 8
# A read of full weight narrows a radius by this much, in its logarithm. The rate that revives a
# starved slot soon would make a used one oscillate.
_RATE, _STARVED_RATE = 0.05, 0.25
# Where there are more slots than the data can use, radii would otherwise race upward for ever.
_MAX_RADIUS = 16
# A dormant slot's radius returns to 1 by this much at each step, so that outputs do not jump.
_WAKING_RATE = 0.15
# That of a running mean over batches, as in batch normalisation.
_MOMENTUM = 0.1
# It is tuned: at 0.5 new classes are hardly read, and at 1 they take the old ones' queries.
_EXAMPLE_REACH = 0.7


class CountReads(torch.autograd.Function):
    """Passes on the softmax `weights` of `slots`, and adds them to `reads` in the backward pass.

    It also moves the layer's `example_radius` toward the `radius` that suits this batch.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        slots: Tensor,
        radius: Tensor,
        reads: Tensor,
        example_radius: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(weights, slots, radius)
        # Not saved, as a second call's backward pass would make them count as stale.
        ctx.reads, ctx.example_radius = reads, example_radius
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, slots, radius = ctx.saved_tensors
        shares = weights.detach().flatten().nan_to_num(0).to(ctx.reads.dtype)
        ctx.reads.index_add_(0, slots.flatten(), shares)
        ctx.example_radius.add_((radius - ctx.example_radius).nan_to_num(0), alpha=_MOMENTUM)
        return gradient, None, None, None, None


def fair_radius(queries: list[Tensor], distances: Tensor, weights: Tensor) -> Tensor:
    """The radius at which a written example would not take the queries of trained slots.

    Keys that are trained from a random start part the data without lying near it, so any real
    example is nearer. At this radius, a typical query is somewhat further from another than from
    the slots that it reads. One query alone gives NaN.
    """
    rows = torch.cat(queries, 1).detach()
    # For unit rows, the mean of 1 − cosine over all pairs is their variance.
    between_queries = (rows - rows.mean(0)).square().sum() / (rows.shape[0] - 1) / len(queries)
    is_read = weights > 0
    to_slots = distances.detach().where(is_read, 0).sum() / is_read.sum()
    return (_EXAMPLE_REACH * between_queries / to_slots).clamp(1 / _MAX_RADIUS, _MAX_RADIUS)


def balance(layer: Slots, min_usage: float) -> None:
    """Move the layer's `reads` into its usage, and steer the radii of slots that were not written.

    A radius grows while its slot has under `min_usage` of a fair share of the reads, and shrinks
    back toward 1 otherwise. That is frequency-sensitive competitive learning.
    """
    reads, usage, log_radii = layer.reads, layer.usage, layer.log_radii
    fair_share = reads.mean()
    usage.add_((reads - fair_share * usage) / (fair_share + _HORIZON))
    if min_usage:
        # The divisor bounds the step of a batch that has many rows for each slot.
        shortfall = (min_usage * fair_share - reads) / (fair_share + 1)
        lowest = (log_radii + _WAKING_RATE * fair_share.sign()).clamp_max(0)
        rates = _STARVED_RATE + (_RATE - _STARVED_RATE) * (usage / min_usage).clamp_max(1)
        steered = (log_radii + rates * shortfall).clamp_max(math.log(_MAX_RADIUS)).maximum(lowest)
        log_radii.copy_(log_radii.where(layer.is_written, steered))
    reads.zero_()
