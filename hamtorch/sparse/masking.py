"""A dense weight under its mask, at next to no cost beside the product that follows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import (
    KERNEL_DTYPES,
    as_array,
    can_call_kernel,
    define_operator,
    is_traced,
    is_worth_a_kernel,
    needs_gradient,
    runs_operator,
)

_INTEGERS_BY_SIZE = {1: np.int8, 4: np.int32, 8: np.int64}


def masked(weight: Tensor, mask: Tensor) -> Tensor:
    """`weight`, with zeros outside `mask`: the definition of `torch.ops.hamtorch.masked`."""
    # With a plain 0, torch 2.11 cannot export this to ONNX.
    return torch.where(mask, weight, weight.new_zeros(()))


def masked_for_product(weight: Tensor, mask: Tensor) -> Tensor:
    """`masked`, for a result that goes straight into one matrix product.

    Pruned weights are nearly always zero already. Then this only looks, copies nothing, and masks
    the product's gradient in place. A graph cannot branch on what it sees, so there it is a copy.
    """
    if is_traced():
        # Inductor's own loop over a boolean mask takes several times as long as the operator.
        if runs_operator(weight, mask) and weight.is_cpu and is_worth_a_kernel(weight):
            return _masked(weight, mask)
        return masked(weight, mask)
    if not is_worth_a_kernel(weight):
        return masked(weight, mask)
    if not (can_call_kernel(weight, mask) and weight.is_contiguous() and mask.is_contiguous()):
        return masked(weight, mask)
    if needs_gradient(weight):
        return _MaskedForProduct.apply(weight, mask)
    return weight if _is_masked(weight, mask) else _masked_cpu(weight, mask)


class _MaskedForProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        return weight.view_as(weight) if _is_masked(weight, mask) else _masked_cpu(weight, mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (mask,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not (
            can_call_kernel(gradient) and is_worth_a_kernel(gradient)
        ):
            return masked(gradient, mask), None
        gradient = gradient.contiguous()
        _apply_mask_(gradient, mask)
        return gradient, None


def _masked_cpu(weight: Tensor, mask: Tensor) -> Tensor:
    copy = weight.clone(memory_format=torch.contiguous_format)
    _apply_mask_(copy, mask)
    return copy


def _masked_other_devices(weight: Tensor, mask: Tensor) -> Tensor:
    return masked(weight, mask).contiguous()


def _masked_fake(weight: Tensor, mask: Tensor) -> Tensor:
    _check_mask(weight, mask)
    return weight.new_empty(weight.shape)


def _masked_setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _masked_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    (mask,) = ctx.saved_tensors
    return _masked(gradient, mask), None


_masked = define_operator(
    "masked(Tensor weight, Tensor mask) -> Tensor",
    plain=masked,
    cpu=_masked_cpu,
    other_devices=_masked_other_devices,
    fake=_masked_fake,
    setup_context=_masked_setup_context,
    backward=_masked_backward,
)


def _is_masked(weight: Tensor, mask: Tensor) -> bool:
    """Whether all of `weight` outside `mask` is +0.0."""
    _check_mask(weight, mask)
    result = np.array(True)
    kernels.layers.is_masked(mask.numel(), _as_bits(weight), _as_bits(mask), result)
    return bool(result)


def _apply_mask_(weight: Tensor, mask: Tensor) -> None:
    """Zero what is outside `mask` in a contiguous `weight`."""
    _check_mask(weight, mask)
    kernels.layers.apply_mask(mask.numel(), _as_bits(weight), _as_bits(mask))
    torch.autograd.graph.increment_version(weight)


def _check_mask(weight: Tensor, mask: Tensor) -> None:
    if weight.dtype not in KERNEL_DTYPES:
        raise ValueError(f"weight must be float32 or float64, got {weight.dtype}")
    if mask.shape != weight.shape or mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean and of shape {tuple(weight.shape)}")


def _as_bits(tensor: Tensor) -> np.ndarray:
    array = as_array(tensor).reshape(-1)
    return array.view(_INTEGERS_BY_SIZE[array.itemsize])
