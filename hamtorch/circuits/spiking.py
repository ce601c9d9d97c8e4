"""Layers of spiking neurons, which is how a circuit writes itself for NIR."""

from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.sparse.connections import Connections

# NIR's matrices are dense. This many float32 weights take 1 GB.
_MAX_WEIGHTS = 2**28
# float32 adds whole numbers of this many bits exactly, and still holds the quarters between them.
_SUM_BITS = 21


class SpikingLayer(NamedTuple):
    """Neurons that spike where weight @ spikes > threshold.

    Attributes:
        weight: (neurons, inputs).
        threshold: (neurons,).
        spikes: If False, it gives weight @ inputs - threshold as it is.
    """

    weight: Tensor
    threshold: Tensor
    spikes: bool = True

    def with_whole_weights(self) -> "SpikingLayer":
        """The same neurons, with whole weights and each threshold halfway between two sums.

        A neuron with fractions is scaled by a power of two, and rounded far below its largest sum.
        """
        weight = self.weight.float()
        l1_norms = weight.abs().sum(1)
        scale = torch.ldexp(torch.ones_like(l1_norms), _SUM_BITS - torch.frexp(l1_norms).exponent)
        is_whole = (weight == weight.round()).all(1)
        scale = torch.where(is_whole, scale.clamp(max=1), scale)
        weight = (weight * scale[:, None]).round()
        lowest, highest = weight.clamp(max=0).sum(1), weight.clamp(min=0).sum(1)
        threshold = (self.threshold * scale).floor().clamp(lowest - 1, highest) + 0.5
        return self._replace(weight=weight, threshold=threshold)


def weight_matrix(connections: Connections, inputs: int) -> Tensor:
    """The weights, without their scales, as a float32 matrix (neurons, inputs)."""
    matrix = torch.zeros(len(connections.counts), inputs, dtype=torch.float32, device="cpu")
    entries = connections.targets(), connections.sources.long()
    return matrix.index_put_(entries, connections.weights.float(), accumulate=True)


def check_weight_count(count: int, advice: str) -> None:
    """Raise, with this `advice`, if dense matrices of `count` weights are too large to write."""
    if count > _MAX_WEIGHTS:
        raise ValueError(
            f"NIR holds dense matrices, and this export needs {count:,} weights there, past the "
            f"limit of {_MAX_WEIGHTS:,}; {advice}"
        )
