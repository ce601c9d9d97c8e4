"""The patterns as training sees them, and the way back to the data's own values."""

import torch
from torch import Tensor

from hamtorch.maths.margin import MarginStart
from hamtorch.maths.masks import other_neurons
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.damage import damaged
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.storing.request import Request
from hamtorch.storing.wiring import Wiring

# In a warm start, the rest of a neuron's weights come from the new patterns' prior.
_OLD_SHARE = 0.75
# A stored field must clear its thresholds by this share of a step, so that no rounding undoes it.
_CLEARANCE = 1e-3


class Task:
    """What to learn: distinct examples in balanced levels, at the positions that vary among them.

    A constant position needs a bias alone, and tells the other neurons nothing.

    Attributes:
        inputs: (count, size). Keys are scaled to the range of their values' levels.
        targets: (count, neurons).
        centre: The mean of `inputs`, (size,).
        threshold: The neurons, for fields of `gain` times a level. That gives Hebbian units.
        allowed: The wiring's mask at these positions, (neurons, size), or None.
    """

    def __init__(self, request: Request, wiring: Wiring) -> None:
        self._request, self.noise, self.damage = request, request.noise, request.damage
        self.autoassociative = request.targets is None
        self._levels, self._patterns, outputs = _distinct_examples(request)
        self.gain = self._patterns.shape[1]
        self._coding = self._levels if self.autoassociative else self._coding_of_keys()
        targets = self._levels.balance(outputs)
        inputs = targets if self.autoassociative else self._coded(self._patterns)
        self._input_means, self._target_means = inputs.mean(0), targets.mean(0)
        self._read, self.positions = (
            (each != each[0]).any(0).nonzero()[:, 0] for each in (inputs, targets)
        )
        self.inputs = inputs[:, self._read].float()
        self.targets = self.inputs if self.autoassociative else targets[:, self.positions].float()
        stairs = self._levels.balanced().to(torch.float32).at_gain(self.gain)
        self.threshold = MultilevelThreshold.from_stairs(stairs)
        self.step = self.gain * float(stairs.values.diff().min())
        self.clearance = _CLEARANCE * self.step
        self._start = MarginStart(self.inputs, stairs, self.noise)
        self.centre = self._start.centre
        self.allowed = None
        if wiring.allowed is not None:
            allowed = wiring.allowed.to(inputs.device)[self.positions][:, self._read]
            self.allowed = allowed & allowed.T if wiring.symmetric else allowed
        self._old = None
        if isinstance(request.start, AssociativeMemory) and not request.forgets:
            self._old = request.start.layer.connection_list().to(inputs.device)

    @property
    def size(self) -> int:
        """The number of inputs that vary."""
        return len(self._read)

    @property
    def neurons(self) -> int:
        """The number of outputs that vary. `positions` says which they are."""
        return len(self.positions)

    @property
    def warm(self) -> bool:
        """Whether training starts from an earlier memory's weights."""
        return self._old is not None

    @property
    def origin(self) -> float:
        """The input that stands for the data's own zero."""
        return -self._coding.middle / self._coding.unit

    def readable(self, neurons: Tensor) -> Tensor:
        """The inputs (len(neurons), size) that each of `neurons` may read."""
        mask = other_neurons(neurons, self.size) | (not self.autoassociative)
        return mask if self.allowed is None else mask & self.allowed[neurons]

    def intervals(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """The fields (low, high] that give the targets, each (count, len(neurons))."""
        levels = self.threshold.stairs
        wanted = levels.indices(self.targets[:, neurons], "patterns")
        return levels.to(field_dtype(wanted.device)).intervals(wanted)

    def first_weights(self, neurons: Tensor) -> Tensor:
        """The rows (len(neurons), size) that training starts from, at a gain near 1."""
        swings = self.targets[:, neurons] - self.targets[:, neurons].mean(0)
        weight = self._start.weight(neurons) if self.autoassociative else self._start.onto(swings)

        def restricted(rows: Tensor) -> Tensor:
            rows = rows * self.readable(neurons)
            return at_unit_gain(rows, (self.inputs - self.centre) @ rows.T, swings)

        if self.allowed is not None:
            weight = restricted(weight)
        if self._old is None:
            return weight
        old = self._old.of_neurons(self.positions[neurons]).dense(self.gain)[0]
        return weight.lerp(restricted(old[:, self._read].float()), _OLD_SHARE)

    def damaged_inputs(self, repeats: int, generator: torch.Generator) -> Tensor:
        """Probes (repeats × count, size) with the user's `damage`, done in the data's own form."""
        assert self.damage is not None
        clean = self._patterns.repeat(repeats, 1).view(-1, *self._request.patterns.shape[1:])
        probes = damaged(clean, self.damage, None, generator).flatten(1)[:, self._read]
        return self._coded(self._levels.nearest(probes) if self.autoassociative else probes).float()

    def assemble(self, network: Connections, bits: int | None) -> AssociativeMemory:
        """The memory, on all positions and in the data's values, of a trained `network`.

        That may stop short of the last neuron. The others then get a bias alone.
        """
        network, means = network.to(self.positions.device), self._target_means
        trained = self.positions[: len(network.counts)]
        stairs, bias, centre = self._coding.unbalance(
            self.threshold.thresholds,
            (self.gain * means).index_copy(0, trained, network.bias.to(means)),
            torch.zeros_like(means).index_copy(0, trained, network.row_sums(network.values())),
            self._input_means,
        )
        connections = Connections(
            network.counts.new_zeros(len(means)).index_copy(0, trained, network.counts),
            self._read[network.sources.long()].int(),
            network.weights.to(torch.float32 if bits is None else torch.int8),
            network.scale.new_ones(len(means)).index_copy(0, trained, network.scale),
            bias.to(holding_dtype(bias)),
        )
        centre = centre.to(holding_dtype(self._patterns))
        edges = stairs.thresholds.to(holding_dtype(stairs.thresholds))
        kind = {"autoassociative": self.autoassociative}
        layer: HebbianLayer | CompactLayer
        if bits is None:
            weight, mask = connections.dense(self.gain)
            layer = HebbianLayer.from_weight(
                weight.to(connections.bias), mask=mask, bias=connections.bias, centre=centre, **kind
            )
        else:
            layer = CompactLayer.from_connections(connections, centre, bits, **kind)
        request, threshold = self._request, MultilevelThreshold(self._levels.values, edges)
        return AssociativeMemory(
            layer,
            threshold,
            shape=request.patterns.shape[1:],
            patterns=request.patterns,
            targets=request.targets,
            key_levels=None if request.levels is None else request.levels.values,
        )

    def _coding_of_keys(self) -> Levels:
        """Two levels whose middle and unit bring the keys to the range of the balanced targets."""
        low, high = float(self._patterns.min()), float(self._patterns.max())
        unit = ((high - low) / 2 or 1) / float(self._levels.balanced().values[-1])
        return Levels.listed([(low + high) / 2 - unit, (low + high) / 2 + unit])

    def _coded(self, rows: Tensor) -> Tensor:
        return (rows.to(field_dtype(rows.device)) - self._coding.middle) / self._coding.unit


def _distinct_examples(request: Request) -> tuple[Levels, Tensor, Tensor]:
    """The outputs' levels, and the distinct pairs of flat inputs and outputs."""
    rows = request.patterns.flatten(1)
    if request.targets is None:
        assert request.levels is not None
        rows = rows.unique(dim=0)
        return request.levels, rows, rows
    outputs = request.targets.reshape(len(rows), -1)
    if (levels := Levels.for_neurons(outputs)) is None:
        raise ValueError("these targets look continuous, which needs hidden=True")
    return levels, rows, outputs


def at_unit_gain(weight: Tensor, field: Tensor, swings: Tensor) -> Tensor:
    """Scale each row so that its centred `field` (count, rows) best matches the centred targets."""
    gain = (field * swings).sum(0) / swings.square().sum(0)
    return weight * torch.where(gain > 1e-9, 1 / gain, 0).unsqueeze(1)
