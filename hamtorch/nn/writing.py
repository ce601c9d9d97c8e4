"""Storing examples in slots: over an equal key, in a free slot, or in one that is made free."""

import torch
from torch import Tensor
from torch.nn import functional

from hamtorch.maths.association import top_in_blocks
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.slots import Contents, Slots
from hamtorch.nn.standardizing import standardize

# A full memory takes examples in rounds, within which they cannot merge with one another. So a new
# class claims a slot for each, and a round may be only a small share of the slots.
_ROUND, _ROUND_SHARE = 256, 1 / 16
# A round weighs this many slots for each of its examples, and at least so many, for merging.
_SLOTS_PER_EXAMPLE, _MIN_SLOTS = 2, 64
# Cosines cannot rank very near keys, so an equal key is sought among this many.
_SHORTLIST = 16


class Writer:
    """One call of `MemoryLayer.write`.

    Attributes:
        is_replaced: Whether each slot has taken a new example, (slots,).
    """

    def __init__(self, layer: Slots, tolerance: float) -> None:
        self._layer = layer
        self._tolerance = tolerance
        fan_ins = torch.stack([keys.fan_ins() for keys in layer.keys]).sum(0)
        # A slot keeps its fan-in, and rewiring leaves some with too few inputs for an example.
        self._is_writable = 2 * fan_ins >= fan_ins.sum() // layer.slots
        self.is_replaced = torch.zeros_like(self._is_writable)

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Store `keys` (count, in) and `values` (count, out), in order."""
        layer = self._layer
        standardize(layer, keys)
        examples = Contents(torch.cat(layer._queries(keys), 1), values, keys.new_ones(len(keys)))
        examples = _without_repeats(examples)
        if layer.is_written.any():
            examples = self._overwrite(examples)
        is_free = (layer.usage == 0) & ~layer.is_written & self._is_writable
        free = is_free.nonzero()[: len(examples.keys), 0]
        self._place(free, examples.select(slice(len(free))))
        size = min(_ROUND, max(1, int(_ROUND_SHARE * self._is_writable.sum())))
        for first in range(len(free), len(examples.keys), size):
            self._write_when_full(examples.select(slice(first, first + size)))

    def _overwrite(self, examples: Contents) -> Contents:
        """Store the examples whose keys are there already, and return the others."""
        layer = self._layer
        slots = self._nearest(examples.keys)
        held = layer._contents(slots, examples.keys.dtype)
        pruned = [
            functional.normalize(rows * keys.prune_mask(slots, rows))
            for keys, rows in layer._by_head(examples.keys)
        ]
        resolution = layer._resolution * layer.heads**0.5
        is_held = (torch.cat(pruned, 1) - held.keys).norm(dim=1) <= resolution
        slots, groups = slots[is_held].unique(return_inverse=True)
        repeats = _means(examples.select(is_held), groups, len(slots))
        self._place(slots, repeats._replace(usage=repeats.usage + layer.usage[slots]))
        return examples.select(~is_held)

    def _write_when_full(self, examples: Contents) -> None:
        """Free one place for each example, in the cheapest ways."""
        layer, count = self._layer, len(examples.keys)
        window = self._next_window(max(_MIN_SLOTS, _SLOTS_PER_EXAMPLE * count))
        candidates = _joined(examples, layer._contents(window, examples.keys.dtype))
        # An example stands at a number past those of the slots.
        origins = torch.cat([layer.slots + torch.arange(count, device=window.device), window])
        neighbours, costs = self._merges(candidates, origins)
        merged = _cheapest_merges(origins, neighbours, costs, count)
        # The dearest merge competes with the cheapest drop, and so on.
        merged = merged[costs[merged] <= self._drop_costs(count).flip(0)[: len(merged)]]
        self._merge(candidates.select(merged), neighbours[merged])

        is_waiting = torch.ones(count, dtype=torch.bool, device=window.device)
        is_waiting[merged[merged < count]] = False
        waiting, freed = examples.select(is_waiting), origins[merged[merged >= count]]
        layer.usage[freed] = 0
        dropped = self._least_needed(busy=torch.cat([freed, neighbours[merged]]))
        slots = torch.cat([freed, dropped])[: len(waiting.keys)]
        # Without its predecessor's usage, an example would be the next to go (Space-Saving).
        self._place(slots, waiting._replace(usage=waiting.usage + layer.usage[slots]))

    def _drop_costs(self, count: int) -> Tensor:
        """The `count` lowest costs of dropping a slot that only training has filled, ascending.

        Such a slot's queries are charged as if their key had moved by a right angle.
        """
        layer = self._layer
        may_drop = self._is_writable & ~layer.is_written
        costs = (2 * layer.heads * layer.usage).where(may_drop, torch.inf)
        return costs.topk(count, largest=False).values

    def _least_needed(self, busy: Tensor) -> Tensor:
        """The slots that may be replaced, by usage: unwritten, written, and then this call's."""
        slots = self._is_writable.index_fill(0, busy, False).nonzero()[:, 0]
        slots = slots[self._layer.usage[slots].argsort(stable=True)]
        ranks = self._layer.is_written[slots].int() + self.is_replaced[slots].int()
        return slots[ranks.argsort(stable=True)]

    def _next_window(self, size: int) -> Tensor:
        """The slots whose turn it is. Weighing all at every write would be quadratic in them."""
        layer, size = self._layer, min(size, self._layer.slots)
        slots = (layer.cursor + torch.arange(size, device=layer.cursor.device)) % layer.slots
        layer.cursor.add_(size).remainder_(layer.slots)
        return slots[self._is_writable[slots]]

    def _merges(self, candidates: Contents, origins: Tensor) -> tuple[Tensor, Tensor]:
        """The slot that each candidate would join, and the cost, which is infinite if it may not.

        A slot joins the nearest of like value. An example joins only the very nearest, which
        already answers it rightly. The cost is |a − b|² × √(m n / (m + n)), for usages m and n.
        Ward's rule has no root, but lets the first classes of a stream keep too many slots.
        """
        layer, dtype = self._layer, candidates.keys.dtype
        values = layer.values.to(dtype) * layer._gain(dtype)
        variances, mean = torch.var_mean(torch.cat([values, candidates.values]), 0, correction=0)
        # `cdist` subtracts squares, so its error is the root of a rounding error.
        tolerance = max(self._tolerance, _rounding(dtype) ** 0.5)
        max_difference = (
            tolerance * variances.sum().sqrt() + _rounding(layer.values.dtype) * mean.norm()
        )
        values, candidate_values = values - mean, candidates.values - mean
        slots = torch.arange(layer.slots, device=values.device)

        def score(rows: Tensor) -> Tensor:
            origin = origins[rows].unsqueeze(1)
            is_alike = torch.cdist(candidate_values[rows], values) <= max_difference
            may_join = (is_alike | (origin >= layer.slots)) & (origin != slots) & self._is_writable
            return self._cosines(candidates.keys[rows]).masked_fill_(~may_join, -torch.inf)

        rows = torch.arange(len(origins), device=origins.device)
        neighbours = top_in_blocks(score, rows, layer.slots, 1)[:, 0]
        others = layer._contents(neighbours, dtype)
        weights = (1 / candidates.usage + 1 / others.usage).reciprocal()
        costs = (candidates.keys - others.keys).square().sum(1) * weights.sqrt()
        is_alike = (candidates.values - others.values).norm(dim=1) <= max_difference
        may_join = is_alike & (neighbours != origins) & self._is_writable[neighbours]
        return neighbours, costs.where(may_join, torch.inf)

    def _nearest(self, rows: Tensor) -> Tensor:
        """The slot whose key is nearest to each of `rows` (count, in + heads)."""
        layer = self._layer
        slots = top_in_blocks(self._cosines, rows, layer.slots, min(_SHORTLIST, layer.slots))
        distances = [
            keys.distances(part, slots, keys(part, slots)) for keys, part in layer._by_head(rows)
        ]
        return slots.gather(1, torch.stack(distances).sum(0).argmin(1, keepdim=True))[:, 0]

    def _cosines(self, rows: Tensor) -> Tensor:
        """Those of `rows` (count, in + heads) to every slot, summed over the heads."""
        first, *others = (keys(part) for keys, part in self._layer._by_head(rows))
        return sum(others, first)

    def _merge(self, contents: Contents, targets: Tensor) -> None:
        slots, groups = targets.unique(return_inverse=True)
        members = _joined(self._layer._contents(slots, contents.keys.dtype), contents)
        groups = torch.cat([torch.arange(len(slots), device=slots.device), groups])
        self._layer._assign(slots, _means(members, groups, len(slots)))

    def _place(self, slots: Tensor, examples: Contents) -> None:
        self._layer._assign(slots, examples)
        self.is_replaced[slots] = True


def _rounding(dtype: torch.dtype) -> float:
    """The relative error of what has been stored and read back."""
    return 4 * torch.finfo(dtype).eps


def _cheapest_merges(origins: Tensor, targets: Tensor, costs: Tensor, most: int) -> Tensor:
    """Choose up to `most` merges, cheapest first, such that no slot both goes and grows."""
    order = costs.argsort(stable=True)[: int(costs.isfinite().sum())]
    chosen: list[int] = []
    gone, grown = set(), set()
    merges = zip(order.tolist(), origins[order].tolist(), targets[order].tolist(), strict=True)
    for index, origin, target in merges:
        if len(chosen) < most and origin not in grown and target not in gone:
            chosen.append(index)
            gone.add(origin)
            grown.add(target)
    return order.new_tensor(chosen)


def _without_repeats(examples: Contents) -> Contents:
    """One example for each distinct key, in order, with the mean of that key's values."""
    index = RowIndex(examples.keys)
    if len(index.first) == len(examples.keys):
        return examples
    groups = index.first.argsort().argsort()[index.groups]
    return _means(examples, groups.to(examples.keys.device), len(index.first))


def _means(members: Contents, groups: Tensor, count: int) -> Contents:
    """For each of `count` groups, the mean of its members by their usage, and their total usage."""
    usage = members.usage.clamp_min(torch.finfo(members.usage.dtype).tiny)
    totals = usage.new_zeros(count).index_add_(0, groups, usage)
    shares = (usage / totals[groups]).unsqueeze(1)
    numbers = torch.arange(len(groups), device=groups.device)
    first = groups.new_empty(count).scatter_reduce_(0, groups, numbers, "amin", include_self=False)

    def mean(rows: Tensor) -> Tensor:
        # As a shift from one member, so that equal rows stay exactly equal.
        return rows[first].index_add(0, groups, shares * (rows - rows[first[groups]]))

    return Contents(mean(members.keys), mean(members.values), totals)


def _joined(first: Contents, second: Contents) -> Contents:
    return Contents(*(torch.cat(pair) for pair in zip(first, second, strict=True)))
