"""The staircase and its surrogate gradient, as operators that make one pass each way."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.staircase import least_width, staircase, surrogate
from hamtorch.patterns.levels import Levels
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import (
    KERNEL_DTYPES,
    as_array,
    cast,
    define_operator,
    is_traced,
    is_worth_a_kernel,
    needs_gradient,
    runs_operator,
)

# The kernels pass over the fields once for each threshold, whereas torch's search is logarithmic.
_MAX_KERNEL_LEVELS = 32
# The gradient of a field costs about this many times as much as its level.
_GRADIENT_WORK = 4


def threshold_with_surrogate(field: Tensor, levels: Levels, scale: float | None) -> Tensor:
    """The level of each `field`, with the gradient of `surrogate` at that `scale`."""
    values = levels.values
    thresholds = levels.thresholds
    # A graph must serve fields of any size.
    takes_operator = runs_operator(field) if is_traced() else is_worth_a_kernel(field)
    if takes_operator and field.is_cpu and _suits_kernels(field, values, thresholds):
        return _threshold(field, values, thresholds, scale)
    return plain_threshold(field, values, thresholds, scale)


def _suits_kernels(field: Tensor, values: Tensor, thresholds: Tensor) -> bool:
    return (
        _holds_levels(field, values, thresholds)
        and values.shape[0] <= _MAX_KERNEL_LEVELS
        and not needs_gradient(values, thresholds)
    )


def plain_threshold(
    field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    """The definition of `torch.ops.hamtorch.threshold`: a straight-through estimator."""
    levels = Levels(values, thresholds)
    # The levels are half precision only after a cast that changed none of them.
    output = staircase(field, levels).to(torch.promote_types(field.dtype, values.dtype))
    # A trace is checked without gradients, and must come out the same.
    if not (torch.jit.is_tracing() or torch.is_grad_enabled()):
        return output
    smooth = surrogate(field.to(torch.promote_types(output.dtype, torch.float32)), levels, scale)
    return output + (smooth - smooth.detach()).to(output.dtype)


def _threshold_cpu(
    field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    if not is_worth_a_kernel(field):
        return _threshold_without_kernel(field, values, thresholds, scale)
    _check_levels(field, values, thresholds)
    fields = as_array(field).reshape(-1)
    output = _new_like(field)
    kernels.layers.staircase(
        len(fields),
        fields,
        as_array(cast(values, field.dtype)),
        as_array(cast(thresholds, field.dtype)),
        output.numpy().reshape(-1),
    )
    return output


def _threshold_without_kernel(
    field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    _check_levels(field, values, thresholds)
    return staircase(field, Levels(values, thresholds)).to(field.dtype).contiguous()


def _threshold_fake(
    field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    _check_levels(field, values, thresholds)
    return _new_like(field)


def _threshold_setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    field, values, thresholds, ctx.scale = inputs
    ctx.save_for_backward(field, values, thresholds)


def _threshold_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    field, values, thresholds = ctx.saved_tensors
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        # Only a program that was exported without gradients gets here.
        plain = partial(plain_threshold, scale=ctx.scale)
        vector_jacobian_product = torch.func.vjp(plain, field, values, thresholds)[1]
        return *vector_jacobian_product(gradient), None
    return _threshold_backward(gradient, field, values, thresholds, ctx.scale), None, None, None


_threshold = define_operator(
    "threshold(Tensor field, Tensor values, Tensor thresholds, float? scale) -> Tensor",
    plain=plain_threshold,
    cpu=_threshold_cpu,
    other_devices=_threshold_without_kernel,
    fake=_threshold_fake,
    setup_context=_threshold_setup_context,
    backward=_threshold_gradients,
)


def plain_threshold_backward(
    gradient: Tensor, field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    """The definition of `torch.ops.hamtorch.threshold_backward`: `gradient` × surrogate slope."""
    levels = Levels(values, thresholds).to(field.dtype)
    vector_jacobian_product = torch.func.vjp(lambda x: surrogate(x, levels, scale), field)[1]
    return vector_jacobian_product(gradient)[0].contiguous()


def _threshold_backward_cpu(
    gradient: Tensor, field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    output = _threshold_backward_fake(gradient, field, values, thresholds, scale)
    if field.numel() == 0:
        return output
    size = field.shape[-1] if field.ndim else 1
    kernels.layers.surrogate_gradient(
        _GRADIENT_WORK * field.numel(),
        as_array(field).reshape(-1, size),
        as_array(gradient).reshape(-1, size),
        as_array(cast(values, field.dtype)),
        as_array(cast(thresholds, field.dtype)),
        float(least_width(cast(thresholds, field.dtype)) if scale is None else scale),
        scale is not None,
        output.numpy().reshape(-1, size),
    )
    return output


def _threshold_backward_fake(
    gradient: Tensor, field: Tensor, values: Tensor, thresholds: Tensor, scale: float | None
) -> Tensor:
    _check_levels(field, values, thresholds)
    if gradient.shape != field.shape or gradient.dtype != field.dtype:
        raise ValueError("gradient must have the shape and dtype of the field")
    return _new_like(field)


_threshold_backward = define_operator(
    "threshold_backward(Tensor gradient, Tensor field, Tensor values, Tensor thresholds, "
    "float? scale) -> Tensor",
    plain=plain_threshold_backward,
    cpu=_threshold_backward_cpu,
    fake=_threshold_backward_fake,
)


def _holds_levels(field: Tensor, values: Tensor, thresholds: Tensor) -> bool:
    """Whether the kernels take the dtype of `field`, and no level is rounded in it."""
    widest = max(values.dtype.itemsize, thresholds.dtype.itemsize)
    return field.dtype in KERNEL_DTYPES and widest <= field.dtype.itemsize


def _check_levels(field: Tensor, values: Tensor, thresholds: Tensor) -> None:
    if values.ndim != 1 or values.shape[0] < 2 or thresholds.shape != (values.shape[0] - 1,):
        raise ValueError("values must be a vector of 2 or more levels, with one threshold fewer")
    if not _holds_levels(field, values, thresholds):
        raise ValueError("field must be float32 or float64, and as wide as values and thresholds")


def _new_like(field: Tensor) -> Tensor:
    return torch.empty_like(field, memory_format=torch.contiguous_format)
