"""Backpropagation through several steps of recall, worked out by hand.

Step t has fields h_t = W x_t + b and states x_(t+1) = threshold(h_t), whose slope is taken to be
that of a tanh (a surrogate gradient). The loss is the weighted sum, over steps, probes and neurons,
of softplus(margin - the field's distance from the wrong side of a threshold).

States are tiles (tiles, neurons, LANES) of probes side by side, with values from -1 to 1. Fields
are in each neuron's own unit, in which the loss and the stand-in slope have a fixed width.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.kernels import TILE_BYTES
from hamtorch.sparse.products import tiled_matrix

# The float32 probes that lie side by side in a tile.
LANES = TILE_BYTES // 4
# The first of every this many probes is clean.
CLEAN_EVERY = 8
# The margin of the loss: a quarter of the norm of a neuron's weights.
_MARGIN = 0.5
# A step passes gradients as tanh(_SLOPE × field) would. Twice this makes them explode.
_SLOPE = 0.35
# Smaller terms would become denormal numbers, which are very slow.
_LEAST_EXPONENT = -20.0


def as_tiles(rows: Tensor) -> Tensor:
    """Probes (networks, probes, size) as tiles (tiles, networks × size, LANES)."""
    tiles = rows.unflatten(1, (-1, LANES)).permute(1, 0, 3, 2)
    return tiles.reshape(len(tiles), -1, LANES).contiguous()


class Neurons(Protocol):
    """How fields become states, and how far they are from giving the targets."""

    def threshold(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The states, and the slope that stands in for the staircase's."""

    def errors(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """How likely each field is to be wrong, and the gradient of its loss."""


class BinaryNeurons:
    """Neurons of two levels, whose threshold is zero."""

    def __init__(self, targets: Tensor) -> None:
        self._wrong_way = -targets

    def threshold(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        return fields.sign(), _step_slope(fields)

    def errors(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        probability = _error_probability(fields * self._wrong_way)
        return probability, probability * self._wrong_way


class MultilevelNeurons:
    """Neurons of more `levels`, whose thresholds apply to a field times its neuron's `unit`."""

    def __init__(self, targets: Tensor, levels: Levels, unit: Tensor) -> None:
        self._levels = levels
        self._unit = unit.unsqueeze(1)
        low, high = levels.intervals(torch.bucketize(targets, midpoints(levels.values)))
        self._low = low / self._unit
        self._high = high / self._unit

    def threshold(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        values, thresholds = self._levels.values, self._levels.thresholds
        nearest = torch.bucketize(fields * self._unit, midpoints(thresholds))
        beyond = fields - thresholds.take(nearest) / self._unit
        slope = _step_slope(beyond).mul_((values.diff() / 2).take(nearest))
        return values.take(nearest + (beyond > 0)), slope

    def errors(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        over = _error_probability(fields - self._high)
        under = _error_probability(self._low - fields)
        return over + under, over - under


def _error_probability(excess: Tensor) -> Tensor:
    return excess.add_(_MARGIN).clamp_min_(_LEAST_EXPONENT).sigmoid_()


def _step_slope(fields: Tensor) -> Tensor:
    # torch's sigmoid is several times as fast as its tanh.
    soft = (fields * (2 * _SLOPE)).clamp_min_(_LEAST_EXPONENT).sigmoid_()
    return soft.addcmul_(soft, soft, value=-1).mul_(4 * _SLOPE)


class Gradients(NamedTuple):
    """The gradients of the loss on one batch, and how wrong its recall was.

    Attributes:
        inputs: What each step read, as tiles.
        fields: The gradient of each step's fields, as tiles.
        weights: The gradient of each connection's weight.
        biases: The gradient of each neuron's bias.
        probe_errors: The expected number of wrong neurons after the last step, (networks, probes).
        neuron_errors: How likely each neuron is to be wrong at the first step, on its worst clean
            probe.
    """

    inputs: list[Tensor]
    fields: list[Tensor]
    weights: Tensor
    biases: Tensor
    probe_errors: Tensor
    neuron_errors: Tensor


def unroll(
    connections: Connections,
    networks: int,
    weights: Tensor,
    biases: Tensor,
    probes: Tensor,
    neurons: Neurons,
    loss_weights: Tensor,
) -> Gradients:
    """Recall for several steps, and go back through them.

    Args:
        connections: Which connections exist. An ensemble's must be `block_diagonal`.
        networks: The number of networks in the list.
        weights: One for each connection, in float32.
        biases: One for each neuron.
        probes: Tiles.
        neurons: They know the targets.
        loss_weights: How much each step of each probe counts, (steps, tiles, 1, LANES).

    Returns:
        The gradients.
    """
    matrix = tiled_matrix(connections.offsets(), connections.sources, probes.shape[1])
    inputs = [probes]
    slopes: list[Tensor] = []
    field_gradients: list[Tensor] = []
    for step, loss_weight in enumerate(loss_weights):
        fields = matrix.product(weights, inputs[step]).add_(biases.unsqueeze(1))
        if step + 1 < len(loss_weights):
            states, slope = neurons.threshold(fields)
            inputs.append(states)
            slopes.append(slope)
        errors, gradient = neurons.errors(fields)
        if step == 0:
            neuron_errors = errors[..., ::CLEAN_EVERY].amax((0, 2))
        field_gradients.append(gradient.mul_(loss_weight))

    for step in reversed(range(len(slopes))):
        later = matrix.transposed_product(weights, field_gradients[step + 1]).mul_(slopes[step])
        # A probe that is lost in a cycle has a huge gradient, which says little, so clip its norm.
        later = later.unflatten(1, (networks, -1))
        clipping = later.square().sum(2, keepdim=True).clamp_min_(1).rsqrt_()
        field_gradients[step].view_as(later).addcmul_(later, clipping)

    by_step = list(map(matrix.weight_gradient, inputs, field_gradients))
    return Gradients(
        inputs=inputs,
        fields=field_gradients,
        weights=torch.stack(by_step).sum(0),
        biases=torch.stack([gradient.sum(2).sum(0) for gradient in field_gradients]).sum(0),
        probe_errors=errors.unflatten(1, (networks, -1)).sum(2).transpose(0, 1).flatten(1),
        neuron_errors=neuron_errors,
    )
