"""The staircase with its surrogate gradient, in one pass each way where that is possible."""

from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.staircase import least_width, staircase, surrogate
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.dispatch import as_array, needs_gradient, worth_compiling

# The kernels pass over the fields once for each threshold.
_MOST_LEVELS = 32


def threshold_with_surrogate(field: Tensor, levels: Levels, scale: float | None) -> Tensor:
    """The level of each `field`, with the gradient of `surrogate`."""
    values, thresholds = levels.values, levels.thresholds
    if (
        worth_compiling(field, values, thresholds)
        and len(levels) <= _MOST_LEVELS
        and max(values.dtype.itemsize, thresholds.dtype.itemsize) <= field.dtype.itemsize
        and not needs_gradient(thresholds)
    ):
        levels = levels.to(field.dtype)
        return _Fire.apply(field, levels, scale) if needs_gradient(field) else _fired(field, levels)
    # The levels are half precision only after a cast that changed none of them.
    output = staircase(field, levels).to(torch.promote_types(field.dtype, values.dtype))
    # A trace is checked without gradients, and must come out the same.
    if not (torch.jit.is_tracing() or torch.is_grad_enabled()):
        return output
    smooth = surrogate(field.to(torch.promote_types(output.dtype, torch.float32)), levels, scale)
    return output + (smooth - smooth.detach()).to(output.dtype)


def _fired(field: Tensor, levels: Levels) -> Tensor:
    from hamtorch.sparse.kernels import layers

    out = field.new_empty(field.shape)
    arrays = as_array(field).reshape(-1), as_array(levels.values), as_array(levels.thresholds)
    layers.staircase(field.numel(), *arrays, out.numpy().reshape(-1))
    return out


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, field: Tensor, levels: Levels, scale: float | None) -> Tensor:
        ctx.save_for_backward(field)
        ctx.levels, ctx.scale = levels, scale
        return _fired(field, levels)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (field,), levels, scale = ctx.saved_tensors, ctx.levels, ctx.scale
        if torch.is_grad_enabled() or not worth_compiling(gradient):
            _, pull = torch.func.vjp(lambda each: surrogate(each, levels, scale), field)[:2]
            return *pull(gradient), None, None
        from hamtorch.sparse.kernels import layers

        out, size = field.new_empty(field.shape), field.shape[-1]
        layers.surrogate_gradient(
            4 * field.numel(),
            *(as_array(each).reshape(-1, size) for each in (field, gradient)),
            as_array(levels.values),
            as_array(levels.thresholds),
            float(least_width(levels.thresholds) if scale is None else scale),
            scale is not None,
            out.numpy().reshape(-1, size),
        )
        return out, None, None
