"""The `weight` of a compact layer that stands where a model expects a dense one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

READ_ONLY = "a compact layer's weight is a copy; edit its weights, or call rewire"
_PROPERTIES = ("dtype", "device", "shape", "ndim", "is_cuda", "is_cpu", "is_meta", "requires_grad")
_METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}


class LazyWeight(Tensor):
    """A dense weight, with gradients, that is built only by an operation that needs its values.

    Models read a weight's dtype or device at every call, which must cost nothing. Writing into it
    would be lost, and so is refused.
    """

    _build: Callable[[], Tensor]

    @classmethod
    def of(cls, build: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor) -> Tensor:
        """What `build` would give, which has that `shape` and is otherwise `like` a tensor."""
        weight = like.new_empty(()).expand(shape).as_subclass(cls)
        with torch._C.DisableTorchFunctionSubclass():
            weight.requires_grad_(like.requires_grad)
        weight._build = build
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = args[0] if args else kwargs.get("tensor")
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            build = first._build
            return cls.of(
                lambda: build().detach(),
                first.shape,
                torch.empty(0, dtype=first.dtype, device=first.device),
            )
        if isinstance(first, cls) and _writes(func.__name__):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda weight: weight._build(), (args, kwargs))
        return func(*args, **kwargs)


def _writes(name: str) -> bool:
    if name.startswith("__"):
        return name in ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__")
    return name.endswith("_")
