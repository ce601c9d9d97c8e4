"""A dense weight under its mask, at next to no cost beside the product that follows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse.dispatch import as_array, needs_gradient, worth_compiling


def masked(weight: Tensor, mask: Tensor) -> Tensor:
    """`weight`, with zeros outside `mask`."""
    # With a plain 0, torch 2.11 cannot export this to ONNX.
    return torch.where(mask, weight, weight.new_zeros(()))


def masked_for_product(weight: Tensor, mask: Tensor) -> Tensor:
    """`masked`, for a result that goes straight into one matrix product.

    Pruned weights are nearly always zero already. Then this only looks, copies nothing, and masks
    the product's gradient in place.
    """
    if not (worth_compiling(weight, mask) and weight.is_contiguous() and mask.is_contiguous()):
        return masked(weight, mask)
    from hamtorch.sparse.kernels import layers

    if mask.shape != weight.shape or mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean and of shape {tuple(weight.shape)}")
    found = np.zeros(1, bool)
    layers.find_unmasked(mask.numel(), _bits(weight), _bits(mask), found)
    if needs_gradient(weight):
        return _Masked.apply(weight, mask, bool(found[0]))
    return _cleared(weight.clone(), mask) if found[0] else weight


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, mask: Tensor, dirty: bool) -> Tensor:
        ctx.save_for_backward(mask)
        return _cleared(weight.clone(), mask) if dirty else weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (mask,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not worth_compiling(gradient):
            return masked(gradient, mask), None, None
        return _cleared(gradient.contiguous(), mask), None, None


def _cleared(values: Tensor, mask: Tensor) -> Tensor:
    from hamtorch.sparse.kernels import layers

    layers.clear_unmasked(mask.numel(), _bits(values), _bits(mask))
    return values


def _bits(tensor: Tensor) -> np.ndarray:
    return as_array(tensor).reshape(-1).view(f"i{tensor.dtype.itemsize}")
