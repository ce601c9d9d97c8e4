"""A stand-in for a GPU, on which tensors have values.

Its tensors are the CPU's, marked by their storage. It enforces what torch would: no mixing of
devices, no `.numpy()`, no CPU generators, and on "mps" no float64. It can also refuse what torch's
deterministic mode refuses on CUDA. It says nothing of a real device's kernels.
"""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# These take only a shape or values from their other arguments.
FOLLOW_THEIR_FIRST = {"copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "__set__"}
INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}


def is_nondeterministic(name, args, kwargs, result):
    """torch's list, less the pooling, padding, sampling and losses of `torch.nn`."""
    match name.removesuffix("_"):
        case "put" | "histc":
            return True
        case "bincount":
            return (args[1] if len(args) > 1 else kwargs.get("weights")) is not None
        case "median" | "nanmedian":
            return isinstance(result, tuple)
        case "cumsum":
            return result.is_floating_point() or result.is_complex()
        case "scatter_reduce":
            return (args[4] if len(args) > 4 else kwargs["reduce"]) == "prod"
    return False


class StandIn(TorchFunctionMode):
    """Within this block, `device` exists. It can be made torch's default device.

    With `deterministic`, an operation on it raises if `torch.use_deterministic_algorithms` is
    documented to refuse that operation on CUDA.
    """

    def __init__(self, kind, deterministic=False):
        super().__init__()
        self.deterministic = deterministic
        self.device = torch.device(kind, 0)
        self._storages = weakref.WeakSet()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("_parse_to", "_has_compatible_shallow_copy_type", "device"):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and self._holds(args[0]):
            raise TypeError(f"can't convert a {self.device} tensor to numpy")
        if name in ("to", "cpu", "type_as"):
            return self._move(args[0], *(["cpu"] if name == "cpu" else args[1:]), **kwargs)

        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        copies = name in ("tensor", "as_tensor", "asarray", "new_tensor")
        makes = func in _device._device_constructors()
        if makes and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE
        if kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = CPU if there else kwargs["device"]
        elif makes:
            there = copies and any(map(self._holds, tensors))
        else:
            there = self._where(name, tensors)
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} on {self.device} was given a CPU generator")
        result = func(*args, **kwargs)
        if there and self.deterministic and is_nondeterministic(name, args, kwargs, result):
            raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")
        if copies and (there or tensors) and not (tensors and self._holds(tensors[0]) == there):
            result = result.clone()
        return self._mark(result) if there and name not in ("__set__", "backward") else result

    def _where(self, name, tensors):
        there = [self._holds(each) for each in tensors]
        if not any(there) or name in FOLLOW_THEIR_FIRST or (name in INDEXING and there[0]):
            return any(there[:1])
        if name in INDEXING and all(each.ndim == 0 for each in tensors[1:]):
            return False
        if any(not held and each.ndim for each, held in zip(tensors, there, strict=True)):
            raise RuntimeError(f"{name} got tensors on both {self.device} and the CPU")
        return True

    def _attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if not self._holds(tensor):
            return value
        facts = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return facts.get(name, self._mark(value))

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and self._holds(args[0]):
            device = self.device
        there = self._holds(tensor) if device is None else device.type == self.device.type
        options = {"memory_format": layout} if layout else {}
        copy = copy or there != self._holds(tensor)
        moved = tensor.to(CPU if there else device, dtype, copy=copy, **options)
        return self._mark(moved) if there else moved

    def _holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._storages

    def _mark(self, result):
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and each.layout == torch.strided:
                if self.device.type == "mps" and each.dtype == torch.float64:
                    raise TypeError("MPS has no float64")
                self._storages.add(each.untyped_storage())
        return result
