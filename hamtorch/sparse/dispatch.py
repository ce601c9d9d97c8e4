"""When a compiled CPU kernel may stand in for plain torch."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_WORTH_A_KERNEL = 2**11


def is_traced() -> bool:
    """Whether something is recording or transforming torch's operations, and must see them all."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def runs_compiled(*tensors: Tensor) -> bool:
    """Whether `tensors` are plain memory on the CPU, with nothing tracing them."""
    if is_traced():
        return False
    for each in tensors:
        plain = type(each) in (Tensor, nn.Parameter) and each.is_cpu and not each.is_nested
        if not (plain and torch._C._has_storage(each)):
            return False
    return True


def as_array(tensor: Tensor) -> np.ndarray:
    """What a kernel takes: the same memory if it is contiguous, else a copy that is."""
    return tensor.detach().contiguous().numpy()


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd is recording for one of `tensors`."""
    return torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in tensors
    )


def worth_compiling(values: Tensor, *others: Tensor) -> bool:
    """`runs_compiled`, for float32 or float64 `values` that are many enough to gain by it."""
    if is_traced() or values.dtype not in (torch.float32, torch.float64):
        return False
    return values.numel() >= _WORTH_A_KERNEL and runs_compiled(values, *others)
