"""Which connections fit a budget."""

import torch
from torch import Tensor

from hamtorch.training.network.links import Links

# Each round offers the places that are still free to the connections that lost the last.
_ROUNDS = 6


def strongest_links(
    links: Links,
    strength: Tensor,
    *,
    connections: int | None = None,
    fan_in: int | None = None,
    fan_out: int | None = None,
    symmetric: bool = False,
) -> Tensor:
    """The ascending places of the strongest of `links` that keep each network within the limits.

    With `symmetric`, both directions of a connection must be listed, with the same `strength`.
    They then stay or go together.
    """
    order = torch.arange(len(links), device=strength.device)
    if symmetric:
        order = torch.minimum(order, links.mirrors).argsort(stable=True)
        fan_in = fan_out = min(filter(None, (fan_in, fan_out)), default=None)
        connections = None if connections is None else connections // 2 * 2
    order = order[strength[order].argsort(descending=True, stable=True)]
    caps = [(links.rows, fan_in), (links.columns, fan_out)]
    order = order[_under_caps([(group[order], cap) for group, cap in caps if cap], order)]
    if connections is not None:
        order = order[_ranks(links.networks[order]) < connections]
    return order.sort().values


def _under_caps(caps: list[tuple[Tensor, int]], order: Tensor) -> Tensor:
    """Which items, the earlier first, fit when each (groups, cap) allows `cap` in a group."""
    kept = torch.zeros_like(order, dtype=torch.bool)
    for _ in range(_ROUNDS if len(caps) > 1 else 1):
        free = [cap - groups.bincount(kept.float()).long()[groups] for groups, cap in caps]
        waiting = ~kept
        for places in free:
            waiting &= places > 0
        offered = waiting.nonzero()[:, 0]
        fits = torch.ones_like(offered, dtype=torch.bool)
        for (groups, _cap), places in zip(caps, free, strict=True):
            fits &= _ranks(groups[offered]) < places[offered]
        kept[offered[fits]] = True
    return kept


def _ranks(groups: Tensor) -> Tensor:
    """How many earlier items share each item's group."""
    together, places = groups.sort(stable=True)
    counts = groups.bincount()
    ranks = torch.arange(len(groups), device=groups.device) - (counts.cumsum(0) - counts)[together]
    return torch.empty_like(ranks).scatter_(0, places, ranks)
