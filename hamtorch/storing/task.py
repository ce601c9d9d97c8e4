"""What a stage trains a network for."""

from functools import cached_property

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.maths.margin import MarginStart
from hamtorch.maths.masks import other_neurons
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.training.data import PatternData

# A stored field must clear its thresholds by this share of the distance between two levels'
# fields, so that no rounding of the weights undoes it.
_CLEARANCE = 1e-3


class Task:
    """The examples that a network is to learn, in levels that are balanced about zero.

    An ensemble's tensors have a leading `networks` dimension. Its `Connections` list the neurons
    of one network after those of another, and count the sources within each network.

    Args:
        inputs: (*, count, size).
        targets: (*, count, neurons), or None if the inputs are to recall themselves.
        levels: The values of the targets.
        gain: Fields are to be about this many times their target. The size of a pattern gives
            Hebbian units.
        noise: The share of wrong inputs that the first weights are fitted for.
        allowed: Boolean (*, neurons, size), True where a neuron may read an input; or None.
        signs: The sign that the weights from each input must have, or 0, (size,); or None.

    Attributes:
        size: The inputs of one network.
        neurons: The neurons of one network.
        networks: The number of networks in an ensemble, or None for a single network.
        centre: The mean of the inputs, (*, size).
        level_spacing: The least distance between the fields of two levels: `gain` times their gap.
        clearance: How far a field must lie inside its interval for `failing` to count it as right.
        origin: The input that stands for the data's own zero.
        warm: Whether the first weights come from an earlier memory.

    Example:
        >>> import hamtorch as ham
        >>> def report(job, network):
        ...     print(job.task.neurons, job.task.failing(network).any().item())
        ...     return network
        >>> stages = [ham.stages.MarginTraining(steps=10), report]
        >>> memory = ham.store([[1, 1, 1, -1, 1], [-1, -1, -1, 1, 1]], stages=stages)
        4 False
    """

    origin = 0.0
    warm = False

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor | None,
        levels: Levels,
        gain: int,
        noise: float,
        allowed: Tensor | None = None,
        signs: Tensor | None = None,
    ) -> None:
        self.inputs = inputs
        self.targets = inputs if targets is None else targets
        self.autoassociative = targets is None
        self.levels = levels.at_gain(gain)
        self.gain = gain
        self.noise = noise
        self.allowed = allowed
        self.signs = signs
        self.size = inputs.shape[-1]
        self.neurons = self.targets.shape[-1]
        self.networks = len(inputs) if inputs.ndim == 3 else None
        self.centre = inputs.mean(-2)
        self.level_spacing = gain * float(levels.values.diff().min())
        self.clearance = _CLEARANCE * self.level_spacing

    def empty_network(self) -> Connections:
        """The network of no neurons, which the first stage is given."""
        nothing = self.inputs.new_zeros(0, 0)
        return Connections.from_rows(nothing, nothing.bool())

    def failing(self, network: Connections) -> Tensor:
        """Find the neurons that are wrong, or nearly so, on some example.

        Args:
            network: The connections of every neuron.

        Returns:
            Boolean, with an entry for each neuron of `network`.
        """
        low, high = self.intervals
        weight = self.shaped(network.dense(self.size)[0].to(low))
        fields = linear_field(self.inputs.to(low), weight, self.shaped(network.bias.to(low)))
        return torch.minimum(fields - low, high - fields).amin(-2).flatten() < self.clearance

    @cached_property
    def intervals(self) -> tuple[Tensor, Tensor]:
        """The fields (low, high] that give the targets, each (*, count, neurons)."""
        indices = self.levels.indices(self.targets, "patterns")
        return self.levels.to(field_dtype(indices.device)).intervals(indices)

    def readable(self, neurons: Tensor | None = None) -> Tensor:
        """Find the inputs that neurons may read.

        Args:
            neurons: Their indices within a network; by default, all.

        Returns:
            Boolean, (*, len(neurons), size).
        """
        if neurons is None:
            neurons = torch.arange(self.neurons, device=self.inputs.device)
        mask = other_neurons(neurons, self.size)
        if not self.autoassociative:
            mask = torch.ones_like(mask)
        if self.allowed is not None:
            mask = mask & self.allowed[..., neurons, :]
        return mask.expand(*self.inputs.shape[:-2], -1, -1)

    def shaped(self, rows: Tensor) -> Tensor:
        """A tensor with a row for each neuron of a network's list, as (*, neurons, ...)."""
        return rows.view(*self.inputs.shape[:-2], self.neurons, *rows.shape[1:])

    def first_weights(self, neurons: Tensor) -> Tensor:
        """The best linear denoiser's weights (*, len(neurons), size), at a gain near 1."""
        if self.autoassociative:
            weight = self._denoiser.weight(neurons)
        else:
            weight = self._denoiser.onto(self._centred_targets(neurons))
        return weight if self.allowed is None else self._within_wiring(weight, neurons)

    def masked_layer(self, network: Connections) -> HebbianLayer:
        """A trainable copy of `network`; or, if that is empty, a layer of the first weights."""
        if len(network.counts):
            weight, mask = network.dense(self.size)
            weight, mask, bias = self.shaped(weight), self.shaped(mask), self.shaped(network.bias)
        else:
            neurons = torch.arange(self.neurons, device=self.inputs.device)
            weight, mask = self.gain * self.first_weights(neurons), self.readable()
            bias = self.gain * self.targets.mean(-2) - (weight * self.centre.unsqueeze(-2)).sum(-1)
        return HebbianLayer.from_weight(
            weight, mask=mask, bias=bias, centre=self.centre, autoassociative=self.autoassociative
        )

    def threshold(self) -> MultilevelThreshold:
        """New neurons, for fields of `gain` times a level."""
        return MultilevelThreshold.from_stairs(self.levels)

    def data(self, batches: int, seed: int) -> PatternData:
        """The clean examples, served whole in each of an epoch's `batches`."""
        targets = None if self.autoassociative else self.targets
        return PatternData(self.inputs, targets, batches=batches, seed=seed)

    def damaged_data(self, batches: int, seed: int) -> PatternData:
        """Like `data`, but with the user's own damage done to the probes, if there is any."""
        return self.data(batches, seed)

    def select(self, network: int) -> "Task":
        """The task of one network of an ensemble."""
        targets = None if self.autoassociative else self.targets[network]
        allowed = None if self.allowed is None else self.allowed[network]
        inputs = self.inputs[network]
        return Task(inputs, targets, self.levels, self.gain, self.noise, allowed, self.signs)

    @cached_property
    def _denoiser(self) -> MarginStart:
        return MarginStart(self.inputs, self.levels, self.noise)

    def _centred_targets(self, neurons: Tensor) -> Tensor:
        targets = self.targets[..., neurons]
        return targets - targets.mean(-2, keepdim=True)

    def _within_wiring(self, weight: Tensor, neurons: Tensor) -> Tensor:
        """`weight` without the inputs that `neurons` may not read, scaled to a gain of 1."""
        weight = weight * self.readable(neurons)
        fields = (self.inputs - self.centre.unsqueeze(-2)) @ weight.mT
        return at_unit_gain(weight, fields, self._centred_targets(neurons))


def at_unit_gain(weight: Tensor, fields: Tensor, targets: Tensor) -> Tensor:
    """Scale each row of `weight` (*, out, in) so that its `fields` best match the `targets`.

    Both are centred, and of shape (*, count, out). A row whose field ignores its target becomes 0.
    """
    gain = (fields * targets).sum(-2) / targets.square().sum(-2)
    return weight * torch.where(gain > 1e-9, 1 / gain, 0).unsqueeze(-1)
