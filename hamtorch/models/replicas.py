"""Keeping the processes of `DistributedDataParallel` on one wiring."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Replicas:
    """The copies of a model that DDP trains together. Without DDP, it does nothing."""

    def __init__(self, model: nn.Module | None) -> None:
        modules = () if model is None else model.modules()
        wrappers = (module for module in modules if isinstance(module, DistributedDataParallel))
        self._watch(next(wrappers, None))

    def notice_wrapper(self) -> None:
        """Call this in a forward pass. A module is not otherwise told who wraps it."""
        if self._wrapper is None and DistributedDataParallel._active_ddp_module is not None:
            self._watch(DistributedDataParallel._active_ddp_module)

    def sum_(self, values: Tensor) -> Tensor:
        """Replace `values` with their sum over the processes."""
        if self._wrapper is not None:
            torch.distributed.all_reduce(values, group=self._wrapper.process_group)
        return values

    def follow_sizes(self) -> None:
        """If parameters have changed size, give DDP new buckets for their gradients.

        The old ones would no longer be filled, and the processes would drift apart.
        """
        wrapper, old_sizes = self._wrapper, self._sizes
        self._watch(wrapper)
        if wrapper is None or self._sizes == old_sizes:
            return
        # DDP has no call for this, but builds its buckets anew when it is unpickled.
        state = wrapper.__getstate__()
        wrapper._remove_autograd_hooks()
        wrapper.__setstate__(state)
        wrapper._has_rebuilt_buckets = False
        for hook, hook_state in wrapper._comm_hooks:
            torch.distributed._register_comm_hook(wrapper.reducer, hook_state, hook)

    def _watch(self, wrapper: DistributedDataParallel | None) -> None:
        self._wrapper = wrapper
        self._sizes = [] if wrapper is None else [tensor.numel() for tensor in wrapper.parameters()]
