"""The base of every module here: one whose buffers must keep their exact values."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    _global_forward_hooks,
    _global_forward_pre_hooks,
    register_module_module_registration_hook,
)
from torch.optim.swa_utils import AveragedModel

from hamtorch.nn.optimizer_state import replace_data

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class ExactModule(nn.Module):
    """A module whose buffers (masks, indices, levels, codes) must keep their exact values.

    Weight averaging copies them instead of averaging them, `to_empty` does not wipe them, and they
    never leave the meta device uninitialised.
    """

    # The attributes that say what the module computes.
    _computing_methods: tuple[str, ...] = ("forward",)
    # The forward pre-hooks that the module registers on itself.
    _own_hooks: ClassVar[tuple[Callable, ...]] = ()
    _users_attributes: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        names: set[str] = set()
        for base in cls.__mro__:
            if base is not object and not base.__module__.startswith(("hamtorch.", "torch.")):
                names.update(vars(base))
        cls._users_attributes = frozenset(names)

    def overrides(self, *names: str) -> bool:
        """Whether a subclass of yours, or an assignment, has replaced one of these attributes.

        Args:
            names: Names of methods or properties.

        Returns:
            True if any of them is not the library's own.
        """
        # Every recall runs this. A generator is slower, and `torch.compile` refuses `isdisjoint`.
        for name in names:  # noqa: SIM110
            if name in self._users_attributes or name in self.__dict__:
                return True
        return False

    @property
    def is_plain(self) -> bool:
        """Whether no subclass or hook alters what it computes, so that a kernel may stand in."""
        return not (self._has_hooks() or self.overrides(*self._computing_methods))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        # Assigning to a buffer also comes here.
        super().register_buffer(name, _MetaBuffer.wrap(tensor), persistent)
        if tensor is not None and vars(tensor).pop(_UNINITIALISED, False):
            self._reset_buffer(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        previous = self._parameters.get(name)
        super().register_parameter(name, param)
        _MetaParameter.convert(param)
        if param is not None and vars(param).pop(_UNINITIALISED, False):
            self._reset_parameter(name, param.detach())
            param.requires_grad_(previous is None or previous.requires_grad)

    def _has_hooks(self) -> bool:
        if self._forward_hooks or _global_forward_hooks or _global_forward_pre_hooks:
            return True
        return tuple(self._forward_pre_hooks.values()) != self._own_hooks

    @torch.no_grad()
    def _hooks_change_output(self) -> bool:
        """Whether hooks change the output on a made-up input, which they, global ones too, see.

        Running them also refreshes a weight that torch prunes.
        """
        sample = self._sample_input() if self._has_hooks() else None
        return sample is not None and not torch.equal(self(sample), self.forward(sample))

    def _sample_input(self) -> Tensor | None:
        """An input on which to try the hooks, if this module has one."""
        return None

    def _state_error(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        """Why this module would refuse to load `state`, or None. Asking changes nothing."""
        return None

    def _refuses_state(
        self, state: Mapping[str, Tensor], prefix: str, missing_keys: list[str], errors: list[str]
    ) -> bool:
        """Whether there is a `_state_error`, which this reports with any missing keys."""
        problem = self._state_error(state, prefix)
        if problem is None:
            return False
        keys = [prefix + name for name in (*self._parameters, *self._buffers)]
        missing_keys += [key for key in keys if key not in state]
        errors.append(problem)
        return True

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        """What the buffer `name` becomes in a move or a cast. By default it keeps its dtype."""
        return cast if cast.dtype == tensor.dtype else tensor.to(cast.device)

    def _reset_buffer(self, name: str) -> None:
        """Fill in the buffer `name`, which has just left the meta device. By default it is zero."""
        self.get_buffer(name).zero_()

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        """Fill in the `values` of a parameter that a checkpoint lacks. By default they are zero."""
        values.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        old_buffers = {name: old for name, old in self._buffers.items() if old is not None}
        super()._apply(fn, recurse)
        for parameter in self._parameters.values():
            _MetaParameter.convert(parameter)
        for name, old in old_buffers.items():
            new: Any = self._buffers[name]
            if new is old:
                continue
            if new.is_meta:
                self._buffers[name] = _MetaBuffer.wrap(new)
            elif old.is_meta:
                vars(new).pop(_UNINITIALISED, None)
                self._reset_buffer(name)
            else:
                # `to_empty` gives new memory without the values.
                self._buffers[name] = self._cast(name, old, new.copy_(old))
        return self

    def _resize_for_load(
        self,
        names: Iterable[str],
        state: Mapping[str, Tensor],
        prefix: str,
        *,
        widen: bool = False,
    ) -> None:
        """Give these tensors the shapes and dtypes of those in `state`, before it is loaded.

        So a module built from its size alone loads any state of that size. With `widen`, a dtype
        never becomes less precise. A parameter stays the object that optimisers hold.
        """
        device = [*self.parameters(), *self.buffers()][0].device
        for name in names:
            current, incoming = getattr(self, name), state.get(prefix + name)
            if incoming is None:
                continue
            dtype = incoming.dtype
            if current is not None and (widen or name in self._parameters):
                dtype = torch.promote_types(dtype, current.dtype)
            if current is not None and current.shape == incoming.shape and current.dtype == dtype:
                continue
            empty = torch.empty(incoming.shape, dtype=dtype, device=device)
            if name in self._parameters:
                replace_data(current, empty)
            else:
                setattr(self, name, empty)


_UNINITIALISED = "_hamtorch_uninitialised"


class _MetaBuffer(Tensor):
    """A buffer on the meta device, whose `empty_like` is marked as not yet initialised.

    Transformers' `from_pretrained` builds a model on the meta device. It assigns `empty_like` to
    each buffer that the checkpoint lacks, and initialises only the modules that it knows. The mark
    lets a module tell such a buffer from a loaded one.
    """

    @classmethod
    def wrap(cls, tensor: Tensor | None) -> Tensor | None:
        return tensor.as_subclass(cls) if type(tensor) is Tensor and tensor.is_meta else tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func is torch.empty_like and not result.is_meta:
            setattr(result, _UNINITIALISED, True)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor | None:
        return self.wrap(self.clone())


class _MetaParameter(nn.Parameter):
    """The same for a parameter. A loader would wrap a plain tensor, and so lose the mark."""

    @classmethod
    def convert(cls, parameter: nn.Parameter | None) -> None:
        # In place, so that tied parameters stay one object.
        if type(parameter) is nn.Parameter and parameter.is_meta:
            parameter.__class__ = cls

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _MetaBuffer.__torch_function__(func, types, args, kwargs)
        if func is torch.empty_like and not result.is_meta:
            result = nn.Parameter(result, requires_grad=False)
            setattr(result, _UNINITIALISED, True)
        return result


def input_of(args: tuple, kwargs: Mapping[str, Any]) -> Tensor:
    """The input of a layer, from what a hook is told of its call."""
    return args[0] if args else next(iter(kwargs.values()))


def check_last_size(name: str, tensor: Tensor, size: int) -> None:
    """Raise unless `tensor` has shape (*, size). A trace would warn of the comparison."""
    if not torch.jit.is_tracing() and (tensor.ndim == 0 or tensor.size(-1) != size):
        raise ValueError(f"{name} must have shape (*, {size}), got {tuple(tensor.shape)}")


def map_nested(function: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Apply `function` to each sequence of a nested tensor, such as torch's transformer makes."""
    outputs = [function(sequence) for sequence in input.unbind()]
    return torch.nested.as_nested_tensor(outputs, layout=input.layout)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or tensor parallelism has spread the parameters of `module` among processes."""
    # FSDP shows whole copies of them from a forward pass until its backward pass.
    return getattr(module, "_is_fsdp_managed_module", False) or any(
        hasattr(parameter, "device_mesh") for parameter in module.parameters(recurse=False)
    )


def shallow_copy(module: AnyModule) -> AnyModule:
    """A module that shares every attribute of `module`, so that a few can be set on it alone."""
    copy = object.__new__(type(module))
    copy.__dict__.update(module.__dict__)
    return copy


def _without_exact_buffers(module: AnyModule) -> AnyModule:
    """A view of `module` with the same parameters, in which our modules have no buffers."""
    if not any(isinstance(part, ExactModule) for part in module.modules()):
        return module
    view = shallow_copy(module)
    view._modules = {
        name: None if child is None else _without_exact_buffers(child)
        for name, child in module._modules.items()
    }
    if isinstance(view, ExactModule):
        view._buffers = {}
    return view


# Pickles of an `AveragedModel` name this function.
def _average_parameters_only(averaged: AveragedModel, model: nn.Module) -> None:
    """`averaged.update_parameters(model)`, but our buffers are copied instead of averaged."""
    view = _without_exact_buffers(averaged)
    type(averaged).update_parameters(view, _without_exact_buffers(model))
    # A subclass may keep counters of its own.
    vars(averaged).update(vars(view), _modules=averaged._modules)
    for copy, original in zip(averaged.module.modules(), model.modules(), strict=False):
        if isinstance(copy, ExactModule):
            for name, buffer in copy.named_buffers(recurse=False):
                buffer.copy_(original.get_buffer(name))


def _exempt_from_averaging(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`AveragedModel(use_buffers=True)` averages every buffer, and lets no module opt out.

    That raises on a mask, and shifts indices and levels. Tensors that are not buffers would escape
    it, but also DDP's broadcast.
    """
    if not isinstance(parent, AveragedModel) or child is None:
        return
    if any(isinstance(part, ExactModule) for part in child.modules()):
        vars(parent)["update_parameters"] = partial(_average_parameters_only, parent)


register_module_module_registration_hook(_exempt_from_averaging)
