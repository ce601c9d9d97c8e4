"""Several steps of recall, and the gradient of their loss, worked out by hand.

States are tiles (tiles, neurons, LANES) of probes side by side, with values from -1 to 1. Fields
are in each neuron's own unit, in which the loss and the stand-in slope have a fixed width.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.sparse.dispatch import runs_compiled
from hamtorch.sparse.products import TILE_BYTES, TiledMatrix
from hamtorch.training.network.links import Links

LANES = TILE_BYTES // 4
# The first of every this many probes is clean.
CLEAN_EVERY = 8
# A field costs softplus(_MARGIN - its distance from the wrong side of a threshold).
_MARGIN = 0.5
# A step passes gradients as tanh(_SLOPE × field) would. Twice this makes them explode.
_SLOPE = 0.35
# Smaller terms would become denormal numbers, which are very slow.
_LEAST_EXPONENT = -20.0
_CHUNK = 2**14


def as_tiles(rows: Tensor) -> Tensor:
    """Probes (networks, probes, size) as tiles (tiles, networks × size, LANES)."""
    tiles = rows.unflatten(1, (-1, LANES)).permute(1, 0, 3, 2)
    return tiles.reshape(len(tiles), -1, LANES).contiguous()


class Neurons(Protocol):
    """How fields become states, and how far they are from giving the targets."""

    def fire(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The states, and the slope that stands in for the staircase's."""

    def errors(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """How likely each field is to be wrong, and the gradient of its loss."""


class Signs:
    """Neurons of two levels, whose threshold is zero."""

    def __init__(self, targets: Tensor) -> None:
        self._wrong_way = -targets

    def fire(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        return fields.sign(), _step_slope(fields)

    def errors(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        doubt = _doubt(fields * self._wrong_way)
        return doubt, doubt * self._wrong_way


class Stairs:
    """Neurons of more `levels`, whose thresholds apply to a field times its neuron's `unit`."""

    def __init__(self, targets: Tensor, levels: Levels, unit: Tensor) -> None:
        self._levels, self._unit = levels, unit.unsqueeze(1)
        wanted = torch.bucketize(targets, midpoints(levels.values))
        self._low, self._high = (edges / self._unit for edges in levels.intervals(wanted))

    def fire(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        values, thresholds = self._levels.values, self._levels.thresholds
        nearest = torch.bucketize(fields * self._unit, midpoints(thresholds))
        beyond = fields - thresholds.take(nearest) / self._unit
        slope = _step_slope(beyond).mul_((values.diff() / 2).take(nearest))
        return values.take(nearest + (beyond > 0)), slope

    def errors(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        over, under = _doubt(fields - self._high), _doubt(self._low - fields)
        return over + under, over - under


def _doubt(excess: Tensor) -> Tensor:
    return excess.add_(_MARGIN).clamp_min_(_LEAST_EXPONENT).sigmoid_()


def _step_slope(fields: Tensor) -> Tensor:
    # torch's sigmoid is several times as fast as its tanh.
    soft = (fields * (2 * _SLOPE)).clamp_min_(_LEAST_EXPONENT).sigmoid_()
    return soft.addcmul_(soft, soft, value=-1).mul_(4 * _SLOPE)


class Unrolled(NamedTuple):
    """What a batch teaches.

    Attributes:
        inputs: What each step read, as tiles.
        pushes: The gradient of each step's fields, as tiles.
        weights: The gradient of each connection's weight.
        biases: The gradient of each neuron's bias.
        doubts: The neurons likely to be wrong after the last step, (networks, probes).
        unsettled: How likely each neuron is to be wrong on its worst clean probe, at once.
    """

    inputs: list[Tensor]
    pushes: list[Tensor]
    weights: Tensor
    biases: Tensor
    doubts: Tensor
    unsettled: Tensor


def unroll(
    links: Links, weights: Tensor, biases: Tensor, probes: Tensor, neurons: Neurons, shares: Tensor
) -> Unrolled:
    """Recall from `probes` for len(shares) steps, and go back through them.

    Args:
        links: The connections.
        weights: Theirs, in float32.
        biases: One for each neuron.
        probes: Tiles.
        neurons: They know the targets.
        shares: How much each step of each probe counts in the loss, (steps, tiles, 1, LANES).
    """
    networks, _, size = links.shape
    matrix: TiledMatrix | _PlainMatrix = _PlainMatrix(links)
    if runs_compiled(weights, probes):
        matrix = TiledMatrix(links.offsets, links.columns.int(), networks * size)
    inputs, slopes, pushes = [probes], [], []
    for step, share in enumerate(shares, 1):
        fields = matrix.product(weights, inputs[-1]).add_(biases.unsqueeze(1))
        if step < len(shares):
            states, slope = neurons.fire(fields)
            inputs.append(states)
            slopes.append(slope)
        doubt, push = neurons.errors(fields)
        if step == 1:
            unsettled = doubt[..., ::CLEAN_EVERY].amax((0, 2))
        pushes.append(push.mul_(share))
    for step in reversed(range(len(slopes))):
        back = matrix.transposed_product(weights, pushes[step + 1]).mul_(slopes[step])
        # A probe that is lost in a cycle has a huge gradient, which says little.
        back = back.unflatten(1, (networks, -1))
        shrink = back.square().sum(2, keepdim=True).clamp_min_(1).rsqrt_()
        pushes[step].view_as(back).addcmul_(back, shrink)
    return Unrolled(
        inputs,
        pushes,
        torch.stack([*map(matrix.weight_gradient, inputs, pushes)]).sum(0),
        torch.stack([push.sum(2).sum(0) for push in pushes]).sum(0),
        doubt.unflatten(1, (networks, -1)).sum(2).transpose(0, 1).flatten(1),
        unsettled,
    )


class _PlainMatrix:
    """`TiledMatrix` in plain torch, for other devices."""

    def __init__(self, links: Links) -> None:
        self._rows, self._columns = links.rows.split(_CHUNK), links.columns.split(_CHUNK)
        self._outputs, self._inputs = (links.shape[0] * size for size in links.shape[1:])

    def product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        return _spread(weights, tiles, self._columns, self._rows, self._outputs)

    def transposed_product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        return _spread(weights, tiles, self._rows, self._columns, self._inputs)

    def weight_gradient(self, inputs: Tensor, gradients: Tensor) -> Tensor:
        pairs = zip(self._rows, self._columns, strict=True)
        return torch.cat([(gradients[:, i] * inputs[:, j]).sum((0, 2)) for i, j in pairs])


def _spread(
    weights: Tensor, tiles: Tensor, reads: tuple[Tensor, ...], feeds: tuple[Tensor, ...], size: int
) -> Tensor:
    sums = tiles.new_zeros(len(tiles), size, LANES)
    for some, read, fed in zip(weights.split(_CHUNK), reads, feeds, strict=True):
        sums.index_add_(1, fed, tiles[:, read] * some.unsqueeze(1))
    return sums
