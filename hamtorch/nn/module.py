"""The base of every module here: one whose buffers are facts, not statistics."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.optim.swa_utils import AveragedModel


class ExactModule(nn.Module):
    """A module whose buffers (masks, indices, levels, codes) must keep their exact values.

    Weight averaging copies them instead of averaging them, and `to_empty` does not wipe them.
    """

    # The attributes that say what the module computes.
    _defining: tuple[str, ...] = ("forward",)
    _users_attributes: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        libraries = ("hamtorch.", "torch.")
        own = (each for each in cls.__mro__[:-1] if not each.__module__.startswith(libraries))
        cls._users_attributes = frozenset(name for each in own for name in vars(each))

    def overrides(self, *names: str) -> bool:
        """Whether one of these attributes is the user's own, and not the library's."""
        for name in names:  # noqa: SIM110 (every recall runs this, and a generator is slower)
            if name in self._users_attributes or name in self.__dict__:
                return True
        return False

    @property
    def is_plain(self) -> bool:
        """Whether no subclass or hook alters what it computes, so that a kernel may stand in."""
        return not (self._hooked or self.overrides(*self._defining))

    @torch.no_grad()
    def _hooks_change_output(self) -> bool:
        """Hooks that only watch do not. Running them also refreshes a weight that torch prunes."""
        sample = self._sample_input() if self._hooked else None
        return sample is not None and not torch.equal(self(sample), self.forward(sample))

    def _sample_input(self) -> Tensor | None:
        return None

    @property
    def _hooked(self) -> bool:
        if self._forward_hooks or _global_forward_hooks or _global_forward_pre_hooks:
            return True
        return tuple(self._forward_pre_hooks.values()) != self._own_hooks()

    def _own_hooks(self) -> tuple[Callable, ...]:
        return ()

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        """What the buffer `name` becomes in a move or a cast. By default it keeps its dtype."""
        return cast if cast.dtype == tensor.dtype else tensor.to(cast.device)

    def _restore_buffers(self) -> None:
        """Fill in the buffers, which have just left the meta device. By default they are zero."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = {name: each for name, each in self._buffers.items() if each is not None}
        super()._apply(fn, recurse)
        materialised = False
        for name, old in before.items():
            new: Any = self._buffers[name]
            if new is old or new.is_meta:
                continue
            if old.is_meta:
                materialised = True
                new.zero_()
            else:
                # `to_empty` gives new memory without the values.
                self._buffers[name] = self._cast(name, old, new.copy_(old))
        if materialised:
            with torch.no_grad():
                self._restore_buffers()
        return self

    def _resize_for_load(
        self,
        names: Iterable[str],
        state: Mapping[str, Tensor],
        prefix: str,
        *,
        widen: bool = False,
        resize: bool = True,
    ) -> None:
        """Give these tensors the shapes and dtypes of those in `state`, before it is loaded.

        So a module built from its size alone loads any state of that size. With `widen`, a dtype
        never becomes less precise. Without `resize`, shapes stay, so that a wrong one is refused.
        A parameter stays the object that optimisers hold.
        """
        device = next(each for each in (*self.parameters(), *self.buffers())).device
        for name in names:
            current, incoming = getattr(self, name), state.get(prefix + name)
            if incoming is None:
                continue
            dtype = incoming.dtype
            if current is not None and (widen or name in self._parameters):
                dtype = torch.promote_types(dtype, current.dtype)
            shape = incoming.shape if resize else current.shape
            if current is None or (current.shape, current.dtype) != (shape, dtype):
                empty = torch.empty(shape, dtype=dtype, device=device)
                if name in self._parameters:
                    current.data, current.grad = empty, None
                else:
                    setattr(self, name, empty)


def _average_parameters_only(averaged: AveragedModel, model: nn.Module) -> None:
    pairs = [
        (ours, theirs)
        for ours, theirs in zip(averaged.module.modules(), model.modules(), strict=False)
        if isinstance(ours, ExactModule)
    ]
    hidden = {module: module._buffers for pair in pairs for module in pair}
    try:
        for module in hidden:
            module._buffers = {}
        type(averaged).update_parameters(averaged, model)
    finally:
        for module, buffers in hidden.items():
            module._buffers = buffers
    for ours, theirs in pairs:
        for name, buffer in ours.named_buffers(recurse=False):
            buffer.copy_(theirs.get_buffer(name))


def _exempt_from_averaging(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`AveragedModel(use_buffers=True)` averages every buffer, and lets no module opt out.

    Tensors that are not buffers would escape it, but also DDP's broadcast of the mask.
    """
    wraps = isinstance(parent, AveragedModel) and child is not None
    if wraps and any(isinstance(each, ExactModule) for each in child.modules()):  # type: ignore[union-attr]
        parent.update_parameters = partial(_average_parameters_only, parent)  # type: ignore[arg-type,assignment]


nn.modules.module.register_module_module_registration_hook(_exempt_from_averaging)
