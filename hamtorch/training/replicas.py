"""Keeps the processes of DDP on one network.

The rules are not sums over examples: one is sequential, and another follows the worst pattern. So
the processes share their batches, where DDP would share gradients.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hamtorch.training.batches import Pairs


def joined(pairs: Pairs) -> Pairs:
    """Every process's examples, in the order from which a `DistributedSampler` dealt them."""
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(
        parts, [rows.to("cpu", copy=True) for rows in (pairs.probes, pairs.targets)]
    )
    turns = torch.cat([torch.arange(probes.shape[-2], device="cpu") for probes, _ in parts])
    order = turns.argsort(stable=True)
    probes, targets = (
        torch.cat(rows, -2)[..., order, :].to(pairs.probes.device)
        for rows in zip(*parts, strict=True)
    )
    return pairs._replace(probes=probes, targets=targets)


def distinct(pairs: Pairs) -> Pairs:
    """`pairs` without repeats, which come when processes read the same examples."""
    probes, targets = pairs.probes, pairs.targets
    both = torch.cat([probes, targets], -1).unique(dim=-2)
    inputs, outputs = both.split([probes.shape[-1], targets.shape[-1]], -1)
    return pairs._replace(probes=inputs.to(probes.dtype), targets=outputs.to(targets.dtype))


@torch.no_grad()
def copy_from_first(layer: nn.Module) -> None:
    """Take the first process's parameters, so that rounding cannot let the others drift."""
    for parameter in layer.parameters():
        dist.broadcast(parameter, 0)
