"""Sums as a chip adds them: unsigned, whole, and no wider than they need to be."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Network
from hamtorch.sparse.connections import Connections


class Counters(NamedTuple):
    """Each neuron adds |weight| × amount, or |weight| × (top - amount) for a negative weight.

    Attributes:
        links: Connections with whole weights.
        amounts: The amount that an input at each level stands for, from 0 to `top`.
    """

    links: Connections
    amounts: list[int]

    @property
    def top(self) -> int:
        """The amount of the highest level."""
        return self.amounts[-1]

    def totals(self) -> Tensor:
        """The largest sum of each neuron."""
        return self.top * self.links.row_sums(self.links.weights.long().abs())

    def unsigned(self, cuts: Tensor) -> Tensor:
        """`cuts` (neurons, *) on the sum of weight × amount, as cuts on these sums.

        Every sum passes a cut of -1, and none passes a cut that is the neuron's total.
        """
        offsets = self.top * self.links.row_sums((-self.links.weights.long()).clamp_min(0))
        return (cuts + offsets[:, None]).clamp_min(-1).minimum(self.totals()[:, None]).long()


def counted(network: Network) -> tuple[Counters, Tensor] | None:
    """The counters of a few-bit `network` and their cuts, or None if no whole sums match it."""
    if network.bits is None or network.levels is None:
        return None
    values = network.levels.values.double()
    weight_sums = network.links.row_sums(network.links.weights.long())[:, None]
    return _by_index(network, values, weight_sums) or _in_grains(network, values, weight_sums)


def index_bits(count: int) -> int:
    """The bits that number `count` things; at least one."""
    return max(1, (count - 1).bit_length())


def _by_index(
    network: Network, values: Tensor, weight_sums: Tensor
) -> tuple[Counters, Tensor] | None:
    """Counts level indices, if uneven spacing and rounding cannot carry a sum across an edge.

    Levels such as thirds are even only to within their rounding, and are many grains apart.
    """
    links, counters = network.links, Counters(network.links, list(range(len(values))))
    step = (values[-1] - values[0]) / counters.top
    unevenness = (values - values[0] - step * values.new_tensor(counters.amounts)).abs().max()
    reach = links.row_sums(links.weights.double().abs())[:, None]
    sizes = (
        reach * values.abs().max() + network.edges.abs() + (links.bias / links.scale).abs()[:, None]
    )
    doubt = reach * unevenness + (links.counts[:, None] + 8) * 2**-52 * sizes
    edges = network.edges - values[0] * weight_sums
    low, high = (counters.unsigned(((edges + each) / step).floor()) for each in (-doubt, doubt))
    return (counters, low) if torch.equal(low, high) else None


def _in_grains(
    network: Network, values: Tensor, weight_sums: Tensor
) -> tuple[Counters, Tensor] | None:
    """Counts the levels' greatest common step, which is exact at ties too."""
    if network.cuts is None:
        return None
    low, *others = (int(value) for value in values / network.grain)
    step = math.gcd(*(value - low for value in others))
    counters = Counters(network.links, [(value - low) // step for value in (low, *others)])
    return counters, counters.unsigned((network.cuts.long() - low * weight_sums) // step)
