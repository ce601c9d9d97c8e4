"""The patterns as training sees them, and the way back to a memory in the data's own values."""

import math

import torch
from torch import Tensor

from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.damage import Damage, damaged
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.storing.request import StoreRequest
from hamtorch.storing.task import Task
from hamtorch.support.seeds import seeded
from hamtorch.training.data import PatternData

# In a warm start, the old weights count this much. The rest lets the new patterns' denoiser offer
# connections that the old memory had pruned.
_OLD_WEIGHT_SHARE = 0.75
# The least rows of a damaged batch: more than `RecallRule` draws in a step, so that few repeat.
_DAMAGED_ROWS = 192


class StoreTask(Task):
    """The distinct examples of a request, at the positions that vary among them.

    A constant position needs a bias alone, and tells the other neurons nothing. Keys are scaled to
    the range of their values' levels.

    Attributes:
        positions: The output position of each neuron, (neurons,).
    """

    def __init__(self, request: StoreRequest[AssociativeMemory]) -> None:
        self._request = request
        self._start = _warm_start(request)
        self._output_levels, self._patterns, outputs = _distinct_examples(request)
        targets = self._output_levels.balance(outputs)
        if request.targets is None:
            self._input_scale = self._output_levels
            inputs = targets
        else:
            self._input_scale = _scale_of_keys(self._patterns, self._output_levels)
            inputs = self._scaled(self._patterns)
        self._input_means, self._target_means = inputs.mean(0), targets.mean(0)
        self._input_positions, self.positions = _varying(inputs), _varying(targets)

        wiring, allowed = request.options.wiring, None
        if wiring.allowed is not None:
            allowed = wiring.allowed.to(inputs.device)[self.positions][:, self._input_positions]
            if wiring.symmetric:
                allowed = allowed & allowed.T
        signs = None
        if wiring.signs is not None:
            signs = wiring.signs.to(inputs.device)[self._input_positions]
        super().__init__(
            inputs[:, self._input_positions].float(),
            None if request.targets is None else targets[:, self.positions].float(),
            self._output_levels.balanced().to(torch.float32),
            gain=self._patterns.shape[1],
            noise=request.options.noise,
            allowed=allowed,
            signs=signs,
        )
        self.origin = -self._input_scale.middle / self._input_scale.unit
        self.warm = self._start is not None

    def first_weights(self, neurons: Tensor) -> Tensor:
        weight = super().first_weights(neurons)
        if self._start is None:
            return weight
        old = self._start.of_neurons(self.positions[neurons]).dense(self._patterns.shape[1])[0]
        old = self._within_wiring(old[:, self._input_positions].float(), neurons)
        return weight.lerp(old, _OLD_WEIGHT_SHARE)

    def damaged_data(self, batches: int, seed: int) -> PatternData:
        damage = self._request.options.damage
        if damage is None:
            return self.data(batches, seed)
        return _DamagedData(self, damage, batches, seed)

    def damaged_inputs(self, damage: Damage, repeats: int, generator: torch.Generator) -> Tensor:
        """Probes (repeats × count, size), with the `damage` done in the data's own form."""
        clean = self._patterns.repeat(repeats, 1).view(-1, *self._request.patterns.shape[1:])
        probes = damaged(clean, damage, None, generator).flatten(1)[:, self._input_positions]
        if self.autoassociative:
            probes = self._output_levels.nearest(probes)
        return self._scaled(probes).float()

    def assemble(self, network: Connections) -> AssociativeMemory:
        """The memory, on all positions and in the data's values, of a trained `network`.

        That may stop short of the last neuron. The others then get a bias alone.
        """
        request, bits = self._request, self._request.options.bits
        network = network.to(self.positions.device)
        if bits is not None and not torch.equal(network.weights, network.weights.round()):
            raise ValueError(f"bits={bits} needs integer weights, so end stages= with Rounding()")
        trained = self.positions[: len(network.counts)]

        def at_all_positions(values: Tensor, default: Tensor | float) -> Tensor:
            everywhere = values.new_zeros(len(self._target_means)) + default
            return everywhere.index_copy(0, trained, values)

        means = self._target_means
        levels, bias, centre = self._input_scale.unbalance(
            self.levels.thresholds,
            at_all_positions(network.bias.to(means), self.gain * means),
            at_all_positions(network.row_sums(network.values()), 0),
            self._input_means,
        )
        connections = Connections(
            at_all_positions(network.counts, 0),
            self._input_positions[network.sources.long()].int(),
            network.weights.float(),
            at_all_positions(network.scale, 1),
            bias.to(holding_dtype(bias)),
        )
        centre = centre.to(holding_dtype(self._patterns))
        thresholds = levels.thresholds.to(holding_dtype(levels.thresholds))
        return AssociativeMemory(
            self._layer(connections, centre, bits),
            MultilevelThreshold(self._output_levels.values, thresholds),
            shape=request.patterns.shape[1:],
            patterns=request.patterns,
            targets=request.targets,
            key_levels=None if request.levels is None else request.levels.values,
        )

    def _layer(
        self, connections: Connections, centre: Tensor, bits: int | None
    ) -> HebbianLayer | CompactLayer:
        if bits is not None:
            return CompactLayer.from_connections(
                connections, centre, bits, autoassociative=self.autoassociative
            )
        weight, mask = connections.dense(len(centre))
        return HebbianLayer.from_weight(
            weight.to(connections.bias),
            mask=mask,
            bias=connections.bias,
            centre=centre,
            autoassociative=self.autoassociative,
        )

    def _scaled(self, rows: Tensor) -> Tensor:
        scale = self._input_scale
        return (rows.to(field_dtype(rows.device)) - scale.middle) / scale.unit


class _DamagedData(PatternData):
    """A task's examples, with the user's damage done afresh for each batch."""

    def __init__(self, task: StoreTask, damage: Damage, batches: int, seed: int) -> None:
        targets = None if task.autoassociative else task.targets
        super().__init__(task.inputs, targets, batches=batches, seed=seed)
        self._task, self._users_damage = task, damage

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        repeats = math.ceil(_DAMAGED_ROWS / len(self.targets))
        generator = seeded(self.seed, "damage", step)
        probes = self._task.damaged_inputs(self._users_damage, repeats, generator)
        return probes, self.targets.repeat(repeats, 1)


def _warm_start(request: StoreRequest[AssociativeMemory]) -> Connections | None:
    """The old weights, unless patterns are to go: each weight holds a trace of them all."""
    if request.start is None or request.forgotten:
        return None
    return request.start.layer.connection_list().to(request.patterns.device)


def _distinct_examples(request: StoreRequest[AssociativeMemory]) -> tuple[Levels, Tensor, Tensor]:
    """The outputs' levels, and the flat inputs and outputs. Equal patterns count once."""
    rows = request.patterns.flatten(1)
    if request.targets is None:
        assert request.levels is not None
        rows = rows.unique(dim=0)
        return request.levels, rows, rows
    outputs = request.targets.reshape(len(rows), -1)
    levels = Levels.for_neurons(outputs)
    if levels is None:
        raise ValueError("these targets look continuous, which needs hidden=True")
    return levels, rows, outputs


def _scale_of_keys(keys: Tensor, output_levels: Levels) -> Levels:
    """Two levels whose middle and unit bring `keys` to the range of the balanced targets."""
    low, high = float(keys.min()), float(keys.max())
    middle, half_range = (low + high) / 2, (high - low) / 2
    unit = (half_range or 1) / float(output_levels.balanced().values[-1])
    return Levels.listed([middle - unit, middle + unit])


def _varying(rows: Tensor) -> Tensor:
    """The columns of `rows` that hold more than one value."""
    return (rows != rows[0]).any(0).nonzero()[:, 0]
