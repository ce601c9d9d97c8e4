"""A batch of random networks. Each class computes the same step, and suits some cases best."""

import math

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
# Patterns, probes, overlaps and fields, in float64.
_BYTES_PER_VALUE = 32
# The prior, its mask and the copies that building it makes, in float64.
_BYTES_PER_WEIGHT = 48
# float32 holds every integer up to 2²⁴, and a second-order field has a factor of 2.
_MAX_FLOAT32_FIELD = 2**23
# The kernel sums fields in int32.
_MAX_PACKED_FIELD = 2**31

# Some of a batch's networks: their indices, or a slice.
Selection = Tensor | slice


class NetworkBatch:
    """Networks in plain torch, on any device. A subclass gives their `fields`.

    Attributes:
        patterns: What each network stores, in the form of its states.
        connections: The total number in the networks that took the last step.
    """

    connections: Tensor | int

    def __init__(self, case: Case, prior: str, packed: Tensor, device: torch.device) -> None:
        self.case = case
        self.device = device
        self.patterns = self.encode(packed)

    @classmethod
    def values_per_network(cls, case: Case) -> int:
        """The size of the largest tensor that a network needs, unless it is split into blocks."""
        return case.count * case.size

    @classmethod
    def bytes_per_network(cls, case: Case) -> int:
        """The memory that one network takes."""
        return _BYTES_PER_VALUE * cls.values_per_network(case)

    def encode(self, packed: Tensor) -> Tensor:
        """States from packed bits, in a dtype that holds every field exactly."""
        largest_field = self.case.count * self.case.size**self.case.order
        dtype = torch.float32 if largest_field < _MAX_FLOAT32_FIELD else field_dtype(self.device)
        return signs(packed, self.case.size, self.device, dtype)

    def decode(self, states: Tensor) -> Tensor:
        """States as ±1, (networks, count, size)."""
        return states

    def step(self, states: Tensor, selected: Selection) -> Tensor:
        """One synchronous step of the `selected` networks. A field of zero gives -1."""
        return self.fields(states, selected).gt_(0).mul_(2).sub_(1)

    def fields(self, states: Tensor, selected: Selection) -> Tensor:
        """The fields (networks, count, size) of `states` in the `selected` networks."""
        raise NotImplementedError


class Unpruned(NetworkBatch):
    """Hebbian networks whose fields come from the overlaps, with no weights at all.

    For patterns V and a state x, the field is Vᵀ(V x) - count × x, or Vᵀ((V x)² - size) in the
    second order.
    """

    @classmethod
    def values_per_network(cls, case: Case) -> int:
        return case.count * max(case.size, case.count)

    def fields(self, states: Tensor, selected: Selection) -> Tensor:
        case = self.case
        patterns = self.patterns[selected]
        self.connections = len(patterns) * case.size * case.possible_inputs
        overlaps = states @ patterns.mT
        if case.order == 2:
            return overlaps.square_().sub_(case.size) @ patterns
        return (overlaps @ patterns).sub_(states, alpha=case.count)


class Pruned(NetworkBatch):
    """Hebbian networks whose weights are made a block of neurons at a time."""

    @classmethod
    def values_per_network(cls, case: Case) -> int:
        return max(case.size, case.possible_inputs) * max(case.size, case.count)

    @classmethod
    def bytes_per_network(cls, case: Case) -> int:
        return _BYTES_PER_VALUE * case.count * max(case.size, case.possible_inputs)

    def fields(self, states: Tensor, selected: Selection) -> Tensor:
        case = self.case
        patterns = self.patterns[selected]
        pattern_features = patterns if case.order == 1 else pair_products(patterns)
        state_features = states if case.order == 1 else 2 * pair_products(states)
        block = max(1, BATCH_VALUES // pattern_features[:, 0].numel())
        # Weights are integers, so this falls between the largest pruned and the smallest kept.
        cutoff = math.ceil(case.min_weight) - 0.5
        fields = []
        self.connections = 0
        for first in range(0, case.size, block):
            weight = hebb(pattern_features, patterns[..., first : first + block])
            if case.order == 1:
                weight.diagonal(first, -2, -1).zero_()
            torch.ops.aten.hardshrink.out(weight, cutoff, out=weight)
            fields.append(linear_field(state_features, weight))
            self.connections += weight.abs_().clamp_(max=1).sum().long()
        return torch.cat(fields, -1)


class FromPrior(NetworkBatch):
    """An ensemble of layers, for the priors other than Hebb's."""

    def __init__(self, case: Case, prior: str, packed: Tensor, device: torch.device) -> None:
        super().__init__(case, prior, packed, device)
        self.layer = HebbianLayer.from_patterns(
            self.patterns, prior=prior, min_weight=case.min_weight or None, ensemble=True
        )

    @classmethod
    def values_per_network(cls, case: Case) -> int:
        # Storkey's rule passes over the weights many times, so fewer fit the cache.
        return 8 * case.size * max(case.size, case.count)

    @classmethod
    def bytes_per_network(cls, case: Case) -> int:
        return _BYTES_PER_WEIGHT * case.size * max(case.size, case.count)

    def encode(self, packed: Tensor) -> Tensor:
        return signs(packed, self.case.size, self.device, field_dtype(self.device))

    def fields(self, states: Tensor, selected: Selection) -> Tensor:
        layer = self.layer
        self.connections = layer.mask[selected].count_nonzero()
        bias = None if layer.bias is None else layer.bias[selected]
        return linear_field(states, layer.weight[selected], bias)


class Packed(NetworkBatch):
    """First-order Hebbian networks that stay as bits, for the compiled CPU kernel."""

    def encode(self, packed: Tensor) -> Tensor:
        return packed

    def decode(self, states: Tensor) -> Tensor:
        return signs(states, self.case.size, self.device, torch.int8)

    def step(self, states: Tensor, selected: Selection) -> Tensor:
        from hamtorch.sparse.kernels import hebbian

        case = self.case
        next_states = torch.empty_like(states)
        connections = torch.empty_like(states[:, 0], dtype=torch.long)
        hebbian.step(
            states.numel() * case.size,
            self.patterns[selected].numpy(),
            states.numpy(),
            next_states.numpy(),
            connections.numpy(),
            case.size,
            math.ceil(min(case.min_weight, case.count + 1)),
        )
        self.connections = connections.sum()
        return next_states


def fastest_class(case: Case, prior: str, device: torch.device) -> type[NetworkBatch]:
    """The class that runs `case` fastest."""
    if prior != "hebb":
        return FromPrior
    is_pruned = case.min_weight > 0
    if device.type == "cpu" and case.order == 1 and case.count * case.size < _MAX_PACKED_FIELD:
        # The kernel's work grows with size², and that of the overlaps with count². Both give the
        # same states, so this rough crossover affects only the speed.
        overlaps_are_faster = not is_pruned and case.size > 256 + 2 * case.count
        return Unpruned if overlaps_are_faster else Packed
    return Pruned if is_pruned else Unpruned
