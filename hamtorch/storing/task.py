"""The patterns as training sees them, and the way back to the data's own values."""

import torch
from torch import Tensor

from hamtorch.maths.margin import MarginStart
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import holding_dtype
from hamtorch.sparse.connections import Connections

# In a warm start, the rest of a neuron's weights come from the new patterns' prior.
_OLD_SHARE = 0.75


class Task:
    """Distinct patterns in balanced levels, at only the positions that vary among them.

    A constant position needs a bias alone, and tells the other neurons nothing.

    Attributes:
        states: (count, live).
        threshold: The neurons, for fields of `gain` times a level. That gives Hebbian units.
    """

    def __init__(
        self, patterns: Tensor, levels: Levels, noise: float, old: Connections | None
    ) -> None:
        self._data_levels, self.gain = levels, patterns.shape[1]
        every = levels.balance(patterns.unique(dim=0))
        self._centre = every.mean(0)
        self._live = (every != every[0]).any(0).nonzero()[:, 0]
        self.states, self.noise = every[:, self._live].float(), noise
        stairs = levels.balanced().to(torch.float32).at_gain(self.gain)
        self.threshold = MultilevelThreshold.from_stairs(stairs)
        self._start = MarginStart(self.states, stairs, noise)
        self.centre, self._old = self._start.centre, old

    @property
    def size(self) -> int:
        """The number of positions that vary."""
        return len(self._live)

    def first_weights(self, neurons: Tensor) -> Tensor:
        """The rows (len(neurons), size) that training starts from, at a gain near 1."""
        weight = self._start.weight(neurons)
        if self._old is None:
            return weight
        old = self._old.of_neurons(self._live[neurons]).dense(self.gain)[0][:, self._live].float()
        old[torch.arange(len(neurons)), neurons] = 0
        swings = self.states - self.centre
        return weight.lerp(at_unit_gain(old, swings @ old.T, swings[:, neurons]), _OLD_SHARE)

    def assemble(
        self, blocks: list[Connections], bits: int | None
    ) -> tuple[HebbianLayer | CompactLayer, MultilevelThreshold, Tensor]:
        """The layer and threshold, on all positions and in the data's values, of these `blocks`.

        They may stop short of the last neuron, so this also says which positions they cover.
        """
        nothing = torch.zeros(0, 0, dtype=torch.float32 if bits is None else torch.int8)
        trained = Connections.join(blocks or [Connections.from_rows(nothing, nothing.bool())])
        trained = trained.to(self._live.device)
        size, live = self.gain, self._live[: len(trained.counts)]
        covered = torch.zeros_like(self._centre, dtype=torch.bool).index_fill_(0, live, True)
        stairs, bias, centre = self._data_levels.unbalance(
            self.threshold.thresholds,
            (self.gain * self._centre).index_copy(0, live, trained.bias.to(self._centre)),
            torch.zeros_like(self._centre).index_copy(0, live, trained.row_sums(trained.values())),
            self._centre,
        )
        listed = Connections(
            trained.counts.new_zeros(size).index_copy(0, live, trained.counts),
            self._live[trained.sources.long()].int(),
            trained.weights,
            trained.scale.new_ones(size).index_copy(0, live, trained.scale),
            bias.to(holding_dtype(bias)),
        )
        centre = centre.to(holding_dtype(stairs.values))
        edges = stairs.thresholds.to(holding_dtype(stairs.thresholds))
        threshold = MultilevelThreshold(stairs.values, edges)
        if bits is not None:
            return CompactLayer.from_connections(listed, centre, bits), threshold, covered
        weight, mask = listed.dense(size)
        layer = HebbianLayer.from_weight(
            weight.to(listed.bias), mask=mask, bias=listed.bias, centre=centre
        )
        return layer, threshold, covered


def at_unit_gain(weight: Tensor, field: Tensor, swings: Tensor) -> Tensor:
    """Scale each row so that its centred `field` (count, rows) best matches the centred targets."""
    gain = (field * swings).sum(0) / swings.square().sum(0)
    return weight * torch.where(gain > 1e-9, 1 / gain, 0).unsqueeze(1)
