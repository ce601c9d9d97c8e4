"""Defining operators in `torch.ops.hamtorch`, and choosing between one and its plain definition.

Each operator has a plain definition in torch's own operations, which says what it computes.
`define_operator` gives the one function that chooses among the kernel, the operator and that.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.autograd import forward_ad

KERNEL_DTYPES = (torch.float32, torch.float64)
# Smaller tensors gain a few microseconds at most, which does not repay loading numba.
_MIN_KERNEL_ELEMENTS = 2**11
# A trace must serve every batch size, so plain definitions cut their blocks for this one.
_TRACED_BATCH_SIZE = 16

_LIBRARY = torch.library.Library("hamtorch", "FRAGMENT")
PLAIN_DEFINITIONS: dict[Any, Callable] = {}


def define_operator(
    schema: str,
    *,
    plain: Callable,
    cpu: Callable,
    fake: Callable,
    other_devices: Callable | None = None,
    setup_context: Callable | None = None,
    backward: Callable | None = None,
) -> Callable:
    """Register an operator, and return the function through which to call it.

    On the CPU in eager mode that function skips the dispatcher, which would add about a third to
    the time of a small layer or threshold. It takes `plain` where `runs_operator` says no, for a
    gradient that has no `backward`, and off the CPU unless there is `other_devices`.

    Args:
        schema: Its name, arguments and results, as `torch.library.define` takes them.
        plain: Its definition in torch's own operations.
        cpu: Its kernel. Anyone can call this through `torch.ops`, so it must check the shapes,
            dtypes and indices that it relies on. Results are new, and laid out as `fake`'s.
        fake: Gives empty results of the right shapes and dtypes, for tracing.
        other_devices: What runs off the CPU; by default `plain`.
        setup_context: Saves what `backward` needs, as in `torch.library.register_autograd`.
        backward: Its gradient, if it has one.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.hamtorch, name).default
    _LIBRARY.impl(name, cpu, "CPU")
    _LIBRARY.impl(name, other_devices or plain, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(
            operator, backward, setup_context=setup_context, lib=_LIBRARY
        )
    PLAIN_DEFINITIONS[operator] = plain

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            output = cpu(*arguments)
            setup_context(ctx, arguments, output)  # type: ignore[misc]
            return output

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            return backward(ctx, gradient)  # type: ignore[misc]

    # `Kernel.apply` first prepares for `torch.func`, which `can_call_kernel` has ruled out.
    record_kernel = super(torch.autograd.Function, Kernel).apply

    def call(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_recorded = needs_gradient(*tensors)
        if is_recorded and backward is None:
            return plain(*arguments)
        if can_call_kernel(*tensors):
            return record_kernel(*arguments) if is_recorded else cpu(*arguments)
        if runs_operator(*tensors) and (other_devices is not None or tensors[0].is_cpu):
            return operator(*arguments)
        return plain(*arguments)

    return call


def runs_operator(*tensors: Tensor | None) -> bool:
    """Whether an operator may take `tensors`: in eager mode, `torch.compile` or `torch.export`.

    ONNX and TorchScript files must run without hamtorch. `torch.func`, forward-mode gradients and
    tensor subclasses have rules only for torch's own operations. All these get plain definitions.
    """
    if (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return False
    if not (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0):
        return all(tensor is None or _is_ordinary(tensor) for tensor in tensors)
    if torch.onnx.is_in_onnx_export():
        return False
    # A tracer's stand-ins are subclasses too, but they wrap no other tensors.
    return not any(hasattr(type(tensor), "__tensor_flatten__") for tensor in tensors)


def is_traced() -> bool:
    """Whether something is recording or transforming torch's operations, and must see them all."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def batch_size(rows: Tensor) -> int:
    """The number of `rows` for which a plain definition should size its temporaries."""
    return _TRACED_BATCH_SIZE if is_traced() else max(1, len(rows))


def check_rows(probes: Tensor, known: Tensor | None, patterns: Tensor) -> None:
    """Refuse shapes that would take a search's kernel out of bounds."""
    if probes.ndim != 2 or probes.shape[1] == 0:
        raise ValueError(f"probes must have shape (rows, size), got {tuple(probes.shape)}")
    if known is not None and (known.dtype != torch.bool or known.shape != probes.shape):
        raise ValueError("known must be boolean, and shaped as the probes")
    size = probes.shape[1]
    if patterns.ndim != 2 or patterns.shape[1] != size:
        raise ValueError(f"patterns must have shape (count, {size}), got {tuple(patterns.shape)}")


def check_k(k: int, patterns: Tensor) -> None:
    """Refuse a search for more results than there are `patterns`, or for none."""
    if not 1 <= k <= patterns.shape[0]:
        raise ValueError(f"k must be from 1 to {len(patterns)}, got {k}")


def can_call_kernel(*tensors: Tensor | None) -> bool:
    """Whether a kernel may read `tensors` directly: they are on the CPU and nothing traces them."""
    if is_traced():
        return False
    for tensor in tensors:
        if tensor is not None and not (tensor.is_cpu and _is_ordinary(tensor)):
            return False
    return True


def is_worth_a_kernel(values: Tensor) -> bool:
    """Whether an elementwise kernel takes the dtype of `values`, and gains on so many of them."""
    return values.dtype in KERNEL_DTYPES and values.numel() >= _MIN_KERNEL_ELEMENTS


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd is recording for one of `tensors`."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, but quicker when that changes nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def without_autocast(device: torch.device) -> AbstractContextManager:
    """A context in which torch's products keep their operands' precision, as the kernels do."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def as_array(tensor: Tensor) -> np.ndarray:
    """What a kernel takes: the same memory if it is contiguous, else a copy that is."""
    if type(tensor) is nn.Parameter and distributed.is_available() and distributed.is_initialized():
        # `numpy` pins a tensor's memory for good, and FSDP must be able to free a parameter's.
        return np.from_dlpack(tensor.detach().contiguous())
    return tensor.contiguous().numpy(force=tensor.requires_grad)


def _is_ordinary(tensor: Tensor) -> bool:
    # The tensors of `autograd.grad(is_grads_batched=True)` differ only in having no storage.
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
    )
