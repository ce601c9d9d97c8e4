"""A batch of random networks. Each class computes the same step, and suits some cases best."""

import math
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field, pair_products
from hamtorch.maths.priors import hebb
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.patterns.precision import field_dtype
from hamtorch.simulation.bits import signs
from hamtorch.support.case import Case

# The values in a batch's largest tensor. It fits a processor's cache, and bounds the memory used.
BATCH_VALUES = 2**21
# The prior, its mask and the copies that building it makes, in float64.
_BYTES_PER_WEIGHT = 48

Chosen = Tensor | slice


class Networks:
    """Networks in plain torch, on any device. A subclass gives their `fields`.

    Attributes:
        patterns: What each network holds, in the form of its states.
        connections: Those of the networks that took the last step.
    """

    connections: Tensor | int

    def __init__(self, case: Case, prior: str, packed: Tensor, device: torch.device) -> None:
        self.case, self.device = case, device
        self.patterns = self.encode(packed)

    @classmethod
    def values_each(cls, case: Case) -> int:
        """The size of the largest tensor that a network needs, or would if it were small."""
        return case.count * case.size

    @classmethod
    def bytes_needed(cls, case: Case) -> int:
        """The memory that one network takes."""
        return 32 * cls.values_each(case)

    def encode(self, packed: Tensor) -> Tensor:
        """States from packed bits, in a dtype that holds every field exactly."""
        small = self.case.count * self.case.size**self.case.order < 2**23
        dtype = torch.float32 if small else field_dtype(self.device)
        return signs(packed, self.case.size, self.device, dtype)

    def decode(self, states: Tensor) -> Tensor:
        """States as ±1, (networks, count, size)."""
        return states

    def step(self, states: Tensor, chosen: Chosen) -> Tensor:
        """One synchronous step of the `chosen` networks. A field of zero gives -1."""
        return self.fields(states, chosen).gt_(0).mul_(2).sub_(1)

    def fields(self, states: Tensor, chosen: Chosen) -> Tensor:
        """The fields (networks, count, size) of `states` in the `chosen` networks."""
        raise NotImplementedError


class Unpruned(Networks):
    """Hebbian networks whose fields come from the overlaps, with no weights at all."""

    @classmethod
    def values_each(cls, case: Case) -> int:
        return case.count * max(case.size, case.count)

    def fields(self, states: Tensor, chosen: Chosen) -> Tensor:
        case, patterns = self.case, self.patterns[chosen]
        self.connections = len(patterns) * case.size * case.possible_inputs
        overlaps = states @ patterns.mT
        if case.order == 2:
            return overlaps.square_().sub_(case.size) @ patterns
        return (overlaps @ patterns).sub_(states, alpha=case.count)


class Pruned(Networks):
    """Hebbian networks whose weights are made a few neurons at a time."""

    @classmethod
    def values_each(cls, case: Case) -> int:
        return max(case.size, case.possible_inputs) * max(case.size, case.count)

    @classmethod
    def bytes_needed(cls, case: Case) -> int:
        return 32 * case.count * max(case.size, case.possible_inputs)

    def fields(self, states: Tensor, chosen: Chosen) -> Tensor:
        case, patterns = self.case, self.patterns[chosen]
        inputs, shown = patterns, states
        if case.order == 2:
            inputs, shown = pair_products(patterns), 2 * pair_products(states)
        rows = max(1, BATCH_VALUES // inputs[:, 0].numel())
        fields, self.connections = [], 0
        for first in range(0, case.size, rows):
            weight = hebb(inputs, patterns[..., first : first + rows])
            if case.order == 1:
                weight.diagonal(first, -2, -1).zero_()
            torch.ops.aten.hardshrink.out(weight, math.ceil(case.min_weight) - 0.5, out=weight)
            fields.append(linear_field(shown, weight))
            self.connections += weight.abs_().clamp_(max=1).sum().long()
        return torch.cat(fields, -1)


class FromPrior(Networks):
    """An ensemble of layers, for the priors other than Hebb's."""

    def __init__(self, case: Case, prior: str, packed: Tensor, device: torch.device) -> None:
        super().__init__(case, prior, packed, device)
        cutoff = case.min_weight or None
        self.layer = HebbianLayer.from_patterns(
            self.patterns, prior=prior, min_weight=cutoff, ensemble=True
        )

    @classmethod
    def values_each(cls, case: Case) -> int:
        # Storkey's rule passes over the weights many times, so fewer fit the cache.
        return 8 * case.size * max(case.size, case.count)

    @classmethod
    def bytes_needed(cls, case: Case) -> int:
        return _BYTES_PER_WEIGHT * case.size * max(case.size, case.count)

    def encode(self, packed: Tensor) -> Tensor:
        return signs(packed, self.case.size, self.device, field_dtype(self.device))

    def fields(self, states: Tensor, chosen: Chosen) -> Tensor:
        layer = self.layer
        self.connections = layer.mask[chosen].count_nonzero()
        bias = None if layer.bias is None else layer.bias[chosen]
        return linear_field(states, layer.weight[chosen], bias)


class Packed(Networks):
    """First-order Hebbian networks that stay as bits, for the compiled CPU kernel."""

    def encode(self, packed: Tensor) -> Tensor:
        return packed

    def decode(self, states: Tensor) -> Tensor:
        return signs(states, self.case.size, self.device, torch.int8)

    def step(self, states: Tensor, chosen: Chosen) -> Tensor:
        from hamtorch.sparse.kernels import hebbian

        case, patterns = self.case, self.patterns[chosen]
        following, kept = torch.empty_like(states), torch.empty_like(states[:, 0], dtype=torch.long)
        cutoff = math.ceil(min(case.min_weight, case.count + 1))
        arrays: Any = (tensor.numpy() for tensor in (patterns, states, following, kept))
        hebbian.step(states.numel() * case.size, *arrays, case.size, cutoff)
        self.connections = kept.sum()
        return following


def quickest(case: Case, prior: str, device: torch.device) -> type[Networks]:
    """The class that runs `case` fastest."""
    if prior != "hebb":
        return FromPrior
    # The kernel's work grows with size², and that of the overlaps with count².
    pays = case.min_weight > 0 or case.size <= 256 + 2 * case.count
    if pays and device.type == "cpu" and case.order == 1 and case.count * case.size < 2**31:
        return Packed
    return Pruned if case.min_weight > 0 else Unpruned
