"""Sums as a chip adds them: unsigned integers, no wider than they need to be."""

from typing import NamedTuple

from torch import Tensor

from hamtorch.sparse.connections import Connections


class Counters(NamedTuple):
    """Each neuron adds |weight| × amount, or |weight| × (top - amount) for a negative weight.

    Attributes:
        connections: Their weights are integers, but for those of a truth table.
        amounts: The amount that an input at each level stands for, from 0 to `top`.
    """

    connections: Connections
    amounts: list[int]

    @property
    def top(self) -> int:
        """The amount of the highest level."""
        return self.amounts[-1]

    def max_sums(self) -> Tensor:
        """The largest sum of each neuron, (neurons,)."""
        return self.top * self.connections.row_sums(self._weights.abs())

    def offsets(self) -> Tensor:
        """How far each neuron's sum lies above that of weight × amount, (neurons,)."""
        return -self.top * self.connections.row_sums(self._weights.clamp_max(0))

    def unsigned(self, cuts: Tensor) -> Tensor:
        """Thresholds (neurons, *) on the sum of weight × amount, as thresholds on these sums.

        Every sum passes a threshold of -1, and none passes one that is the neuron's largest sum.
        """
        cuts = cuts + self.offsets()[:, None]
        return cuts.clamp_min(-1).minimum(self.max_sums()[:, None]).long()

    @property
    def _weights(self) -> Tensor:
        weights = self.connections.weights
        return weights.double() if weights.is_floating_point() else weights.long()


def index_bits(count: int) -> int:
    """The bits that number `count` things; at least one."""
    return max(1, (count - 1).bit_length())
