"""A block of neurons. Each is its own small classifier, so blocks train apart from one another."""

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.maths.margin import margin_loss, noise_moments
from hamtorch.maths.masks import other_neurons
from hamtorch.maths.solver import NeuronProblem
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.storing.discrete import Coded
from hamtorch.storing.task import Task, at_unit_gain
from hamtorch.training import PatternData

# A stored field must clear its thresholds by this share of a step, so that no rounding undoes it.
_CLEARANCE = 1e-3


class Block:
    """Some of a task's neurons, each with all the inputs or with `width` candidates of its own.

    Its methods take weights (rows, width) and biases (rows,). With candidates, training sees an
    ensemble of one-neuron networks.

    Attributes:
        columns: The input behind each weight, (rows, width).
        allowed: False for a neuron's own input, (rows, width).
        centre: The mean of those inputs, (rows, width).
    """

    def __init__(
        self, task: Task, neurons: Tensor, width: int | None, generator: torch.Generator
    ) -> None:
        self.task, self.generator = task, generator
        weight, self._targets = task.first_weights(neurons), task.states[:, neurons]
        self.allowed = other_neurons(neurons, task.size)
        self.columns, self._inputs = (
            torch.arange(task.size).to(neurons).expand_as(weight),
            task.states,
        )
        self._ensemble = width is not None
        if width is not None:
            self.columns = _candidates(weight, self.allowed, width, generator)
            weight, self.allowed = (rows.gather(1, self.columns) for rows in (weight, self.allowed))
            self._inputs = task.states.T[self.columns].mT.contiguous()
        self.centre = task.centre[self.columns]
        self._means = task.centre[neurons]
        if width is not None:
            swing = self.field(weight, -(weight * self.centre).sum(1))
            weight = at_unit_gain(weight, swing, self._targets - self._means)
        self._first_weights = task.gain * weight
        levels = task.threshold.stairs
        self._low, self._high = levels.to(torch.float64).intervals(
            levels.indices(self._targets, "patterns")
        )
        self._step = task.gain * float(levels.values.diff().min())

    def layer(self) -> HebbianLayer:
        """The untrained layer."""
        weight = self._first_weights
        bias = self.task.gain * self._means - (weight * self.centre).sum(1)
        centre = self.centre if self._ensemble else self.task.centre
        weight, mask, bias = self._shaped(weight, self.allowed, bias)
        return HebbianLayer.from_weight(weight, mask=mask, bias=bias, centre=centre)

    def data(self, batches: int) -> PatternData:
        """The clean patterns, for that layer."""
        return PatternData(self._inputs, self._shaped_targets(), batches=batches)

    def field(self, weight: Tensor, bias: Tensor) -> Tensor:
        """The fields of the patterns, (count, rows)."""
        field = linear_field(self._inputs.to(weight.dtype), *self._shaped(weight, bias))
        return field.squeeze(-1).T if self._ensemble else field

    def failing(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Which neurons (rows,) are wrong, or nearly so, on some pattern."""
        field = self.field(weight.double(), bias.double())
        return (
            torch.minimum(field - self._low, self._high - field).amin(0) < _CLEARANCE * self._step
        )

    def neuron(self, row: int, kept: Tensor) -> NeuronProblem:
        """The exact problem of one neuron, on its `kept` inputs."""
        inputs = self.task.states[:, self.columns[row, kept]].double()
        low, high = (edges[:, row].cpu().numpy() for edges in (self._low, self._high))
        return NeuronProblem(inputs.cpu().numpy(), low, high, unit=self._step / 2, bias=True)

    @torch.enable_grad()
    def judge(
        self, scale: Tensor, noise: float, sharpness: float, codes: Tensor, bias: Tensor
    ) -> Coded:
        """The margin loss of weights codes × scale, where `bias` is the field at the centre."""
        weight, bias = (codes * scale).requires_grad_(), bias.detach().requires_grad_()
        levels = self.task.threshold.stairs
        rows, offset = self._shaped(weight, bias - (weight * self.centre).sum(1))
        loss = margin_loss(
            rows, offset, self._inputs, self._shaped_targets(), levels, noise, sharpness
        ).flatten()
        gradient, push = torch.autograd.grad(loss.sum(), (weight, bias))
        # The loss is log(a e^-b + c e^b) in the bias b, so its slope gives the minimum outright.
        deviation = noise_moments(levels, noise)[2] * weight.detach().norm(dim=1)
        tilt = (push * deviation).clamp(-0.999, 0.999)
        best_bias = bias.detach() - deviation / sharpness * tilt.atanh()
        return Coded(
            codes, best_bias, loss.detach() + torch.log1p(-(tilt**2)) / (2 * sharpness), gradient
        )

    def _shaped(self, *rows: Tensor) -> list[Tensor]:
        return [each.unsqueeze(1) if self._ensemble else each for each in rows]

    def _shaped_targets(self) -> Tensor:
        return self._targets.T.unsqueeze(-1) if self._ensemble else self._targets


def _candidates(weight: Tensor, allowed: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """Each row's `width` candidate inputs: half the strongest, half drawn by their squared weight.

    In smooth images the strongest inputs are near copies of one another, all wrong together.
    """
    strength = weight.square().masked_fill_(~allowed, -1)
    strongest = strength.topk(width // 2, sorted=False).indices
    waits = torch.rand(weight.shape, generator=generator).to(weight).clamp_min_(1e-12).log_().neg_()
    drawn = (
        strength.scatter_(1, strongest, -1)
        .div_(waits)
        .topk(width - width // 2, sorted=False)
        .indices
    )
    return torch.cat([strongest, drawn], 1).sort(1).values
