"""Lets a module built from its size alone load any state dict of that size."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def make_room(
    module: nn.Module, name: str, state: Mapping[str, Tensor], prefix: str, device: torch.device
) -> None:
    """Give `module`'s tensor `name` the shape of the one in `state`, and a dtype as precise."""
    current, incoming = getattr(module, name), state.get(prefix + name)
    if incoming is None:
        return
    dtype = torch.promote_types(incoming.dtype, (incoming if current is None else current).dtype)
    if current is not None and (current.shape, current.dtype) == (incoming.shape, dtype):
        return
    room = torch.empty(incoming.shape, dtype=dtype, device=device)
    setattr(module, name, nn.Parameter(room) if name in module._parameters else room)
