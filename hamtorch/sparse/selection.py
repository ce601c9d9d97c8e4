"""Which connections fit a budget."""

import torch
from torch import Tensor

from hamtorch.maths.masks import kth_largest
from hamtorch.sparse.connections import Connections

# Under two caps, a connection can lose its slot in one to a rival that the other then refuses.
# Each round offers such slots again; the number bounds the time, and the caps hold after any.
_ROUNDS = 6


def strongest_connections(
    candidates: Connections,
    strength: Tensor,
    *,
    networks: int = 1,
    connections: int | None = None,
    fan_in: int | None = None,
    fan_out: int | None = None,
    symmetric: bool = False,
) -> Tensor:
    """Choose connections greedily, strongest first, so that each network is within the limits.

    Args:
        candidates: The candidates. An ensemble's must be `block_diagonal`.
        strength: One for each candidate. Of two that tie, the earlier wins.
        networks: The number of networks in the list.
        connections: The most that a network keeps.
        fan_in: The most inputs that a neuron keeps.
        fan_out: The most neurons that an input feeds.
        symmetric: Keep or drop both directions of a connection together. Both must be listed,
            with the same strength.

    Returns:
        Whether each candidate is kept, (candidates,).
    """
    if networks == 1 and not (fan_in or fan_out or symmetric):
        return _largest(strength, len(strength) if connections is None else connections)
    order = torch.arange(len(strength), device=strength.device)
    if symmetric:
        # The two directions become neighbours, which the stable sort below leaves them.
        transposed = candidates.find(candidates.sources, candidates.targets())
        order = torch.minimum(order, transposed).argsort(stable=True)
        fan_in = fan_out = min((cap for cap in (fan_in, fan_out) if cap), default=None)
        connections = None if connections is None else connections // 2 * 2
    order = order[strength[order].argsort(descending=True, stable=True)]

    targets = candidates.targets()
    caps = []
    if fan_in:
        caps.append((targets[order], fan_in))
    if fan_out:
        caps.append((candidates.sources[order].long(), fan_out))
    if caps and len(order):
        order = order[_under_caps(caps)]
    if connections is not None:
        network = targets[order] // (len(candidates.counts) // networks)
        order = order[_ranks(network) < connections]
    return torch.zeros_like(strength, dtype=torch.bool).index_fill_(0, order, True)


def _largest(values: Tensor, count: int) -> Tensor:
    """The mask of the `count` largest `values`, the earlier first, in linear time."""
    if not 0 < count < len(values):
        return torch.full_like(values, count > 0, dtype=torch.bool)
    cutoff = kth_largest(values, count)
    above, tied = values > cutoff, values == cutoff
    return above | (tied & (tied.cumsum(0) <= count - above.count_nonzero()))


def _under_caps(caps: list[tuple[Tensor, int]]) -> Tensor:
    """Which items, the earlier first, fit when each (groups, cap) allows `cap` in a group."""
    kept = torch.zeros_like(caps[0][0], dtype=torch.bool)
    for _ in range(_ROUNDS if len(caps) > 1 else 1):
        free_slots = []
        waiting = ~kept
        for groups, cap in caps:
            taken = groups[kept].bincount(minlength=int(groups.max()) + 1)
            free_slots.append(cap - taken[groups])
            waiting &= free_slots[-1] > 0
        offered = waiting.nonzero()[:, 0]
        fits = torch.ones_like(offered, dtype=torch.bool)
        for (groups, _cap), slots in zip(caps, free_slots, strict=True):
            fits &= _ranks(groups[offered]) < slots[offered]
        kept[offered[fits]] = True
    return kept


def _ranks(groups: Tensor) -> Tensor:
    """How many earlier items share each item's group."""
    sorted_groups, order = groups.sort(stable=True)
    counts = groups.bincount()
    starts = counts.cumsum(0) - counts
    ranks = torch.arange(len(groups), device=groups.device) - starts[sorted_groups]
    return torch.empty_like(ranks).scatter_(0, order, ranks)
