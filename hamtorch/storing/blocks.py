"""A block of neurons. Each is its own small classifier, so blocks train apart from one another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.storing.job import Job
from hamtorch.storing.task import Task, at_unit_gain
from hamtorch.training import PatternData


class Rows(NamedTuple):
    """A block's neurons, whose field is scale × (weight · inputs) + bias.

    Attributes:
        weight: (rows, width), floating-point or whole codes, and zero where not `kept`.
        kept: (rows, width).
        bias: (rows,).
        scale: (rows,).
    """

    weight: Tensor
    kept: Tensor
    bias: Tensor
    scale: Tensor


class Block(ABC):
    """Some of a task's neurons, each with `width` inputs to choose from.

    Attributes:
        columns: The input behind each weight, (rows, width).
        allowed: Whether the neuron may read it, (rows, width).
        centre: The mean of those inputs, (rows, width).
        inputs: The clean inputs, as this block's layer takes them.
        low, high: The fields that give the targets, (count, rows).
        advance: Moves the progress bar on by a share of this block.
    """

    columns: Tensor
    allowed: Tensor
    inputs: Tensor
    _first_weights: Tensor

    def __init__(self, task: Task, neurons: Tensor, generator: torch.Generator) -> None:
        self.task, self.generator = task, generator
        self.advance: Callable[[float], object] = lambda share: None
        self._targets = task.targets[:, neurons]
        self.low, self.high = task.intervals(neurons)

    @abstractmethod
    def shaped(self, rows: Tensor) -> Tensor:
        """A tensor (rows, ...) as this block's layer holds it."""

    @property
    @abstractmethod
    def targets(self) -> Tensor:
        """The targets, as this block's layer gives them."""

    @abstractmethod
    def field(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The fields (count, rows) of the clean inputs."""

    @abstractmethod
    def _layer_centre(self) -> Tensor: ...

    def untrained(self) -> Rows:
        """The neurons that training starts from."""
        weight = self.task.gain * self._first_weights
        bias = self.task.gain * self._targets.mean(0) - (weight * self.centre).sum(1)
        return Rows(weight, self.allowed, bias, torch.ones_like(bias))

    @cached_property
    def centre(self) -> Tensor:
        return self.task.centre[self.columns]

    def layer(self, rows: Rows) -> HebbianLayer:
        """A layer of `rows`, to train."""
        weight, mask, bias = map(self.shaped, rows[:3])
        return HebbianLayer.from_weight(
            weight, mask=mask, bias=bias, centre=self._layer_centre(), autoassociative=False
        )

    def data(self, batches: int) -> PatternData:
        """The clean examples, for that layer."""
        return PatternData(self.inputs, self.targets, batches=batches)

    def failing(self, rows: Rows) -> Tensor:
        """Which neurons (rows,) are wrong, or nearly so, on some pattern."""
        weight = rows.weight.to(self.low) * rows.scale.unsqueeze(1)
        field = self.field(weight, rows.bias.to(weight))
        return torch.minimum(field - self.low, self.high - field).amin(0) < self.task.clearance


class FullBlock(Block):
    """Neurons that choose among all the inputs. They train as one layer."""

    def __init__(self, task: Task, neurons: Tensor, generator: torch.Generator) -> None:
        super().__init__(task, neurons, generator)
        self._first_weights, self.allowed = task.first_weights(neurons), task.readable(neurons)
        self.columns = torch.arange(task.size, device=neurons.device).expand_as(self.allowed)
        self.inputs = task.inputs

    def shaped(self, rows: Tensor) -> Tensor:
        return rows

    @property
    def targets(self) -> Tensor:
        return self._targets

    def field(self, weight: Tensor, bias: Tensor) -> Tensor:
        return linear_field(self.inputs.to(weight.dtype), weight, bias)

    def _layer_centre(self) -> Tensor:
        return self.task.centre


class CandidateBlock(Block):
    """Neurons with `width` candidate inputs each. They train as an ensemble of lone neurons."""

    def __init__(self, task: Task, neurons: Tensor, generator: torch.Generator, width: int) -> None:
        super().__init__(task, neurons, generator)
        weight, allowed = task.first_weights(neurons), task.readable(neurons)
        self.columns = _candidates(weight, allowed, width, generator)
        weight, self.allowed = (rows.gather(1, self.columns) for rows in (weight, allowed))
        self.inputs = task.inputs.T[self.columns].mT.contiguous()
        swing = self.field(weight, -(weight * self.centre).sum(1))
        self._first_weights = at_unit_gain(weight, swing, self._targets - self._targets.mean(0))

    def shaped(self, rows: Tensor) -> Tensor:
        return rows.unsqueeze(1)

    @property
    def targets(self) -> Tensor:
        return self._targets.T.unsqueeze(-1)

    def field(self, weight: Tensor, bias: Tensor) -> Tensor:
        inputs = self.inputs.to(weight.dtype)
        return linear_field(inputs, self.shaped(weight), self.shaped(bias)).squeeze(-1).T

    def _layer_centre(self) -> Tensor:
        return self.centre


class BlockStage(Protocol):
    """A stage that treats each neuron alone. `ByNeuron` runs a list of them on every block."""

    def __call__(self, job: Job, block: Block, rows: Rows) -> Rows:
        """Improved `rows`."""


def _candidates(weight: Tensor, allowed: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """Each row's `width` candidate inputs: half the strongest, half drawn by their squared weight.

    In smooth images the strongest inputs are near copies of one another, all wrong together.
    """
    strength = weight.square().masked_fill_(~allowed, -1)
    strongest = strength.topk(width // 2, sorted=False).indices
    waits = torch.rand(weight.shape, generator=generator, device=generator.device)
    drawn = (
        strength.scatter_(1, strongest, -torch.inf)
        .div_(waits.to(weight).clamp_min_(1e-12).log_().neg_())
        .topk(width - width // 2, sorted=False)
        .indices
    )
    return torch.cat([strongest, drawn], 1).sort(1).values
