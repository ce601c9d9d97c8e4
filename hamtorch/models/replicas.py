"""Keeping the processes of `DistributedDataParallel` on one wiring."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Replicas:
    """The copies of a model that DDP trains together. Without DDP, it does nothing."""

    def __init__(self, model: nn.Module | None) -> None:
        modules = () if model is None else model.modules()
        wrappers = (module for module in modules if isinstance(module, DistributedDataParallel))
        self._wrapper = next(wrappers, None)

    def notice_wrapper(self) -> None:
        """Call this in a forward pass. A module is not otherwise told who wraps it."""
        if self._wrapper is None:
            self._wrapper = DistributedDataParallel._active_ddp_module

    def sum_(self, values: Tensor) -> Tensor:
        """Replace `values` with their sum over the processes."""
        if self._wrapper is not None:
            torch.distributed.all_reduce(values, group=self._wrapper.process_group)
        return values

    @contextmanager
    def following_sizes(self) -> Iterator[None]:
        """If parameters change size in this block, give DDP new buckets for their gradients.

        The old ones would no longer be filled, and the processes would drift apart.
        """
        wrapper = self._wrapper
        shapes = self._shapes()
        yield
        if wrapper is None or shapes == self._shapes():
            return
        # DDP has no call for this, but builds its buckets anew when it is unpickled.
        state = wrapper.__getstate__()
        wrapper._remove_autograd_hooks()
        wrapper.__setstate__(state)
        wrapper._has_rebuilt_buckets = False
        for hook, hook_state in wrapper._comm_hooks:
            torch.distributed._register_comm_hook(wrapper.reducer, hook_state, hook)

    def _shapes(self) -> list[torch.Size]:
        parameters = () if self._wrapper is None else self._wrapper.parameters()
        return [parameter.shape for parameter in parameters]
