"""A block of a task's neurons. Each is its own small classifier, so blocks can train apart."""

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.sparse.connections import Connections
from hamtorch.storing.task import Task, at_unit_gain


class FullBlock(Task):
    """The `neurons` of `task`, which choose among all its inputs. They train as one layer."""

    def __init__(self, task: Task, neurons: Tensor) -> None:
        targets = task.targets[:, neurons]
        allowed = task.readable(neurons)
        super().__init__(task.inputs, targets, task.levels, task.gain, task.noise, allowed)
        self._weight = task.first_weights(neurons)

    def first_weights(self, neurons: Tensor) -> Tensor:
        return self._weight[neurons]

    def in_task(self, network: Connections) -> Connections:
        """This block's `network`, with sources that count the inputs of the whole task."""
        return network


class CandidateBlock(Task):
    """The `neurons` of `task`, with `width` candidate inputs each.

    They train as an ensemble of networks of one neuron, so nothing grows as the size squared.
    """

    def __init__(self, task: Task, neurons: Tensor, width: int, generator: torch.Generator) -> None:
        weight, allowed = task.first_weights(neurons), task.readable(neurons)
        self._candidates = _draw_candidates(weight, allowed, width, generator)
        weight = weight.gather(1, self._candidates).unsqueeze(1)
        allowed = allowed.gather(1, self._candidates).unsqueeze(1)
        inputs = task.inputs.T[self._candidates].mT.contiguous()
        targets = task.targets[:, neurons].T.unsqueeze(-1)
        super().__init__(inputs, targets, task.levels, task.gain, task.noise, allowed)
        self.centre = task.centre[self._candidates]
        fields = linear_field(inputs, weight, -(weight * self.centre.unsqueeze(1)).sum(-1))
        self._weight = at_unit_gain(weight, fields, targets - targets.mean(1, keepdim=True))

    def first_weights(self, neurons: Tensor) -> Tensor:
        return self._weight[:, neurons]

    def in_task(self, network: Connections) -> Connections:
        """This block's `network`, with sources that count the inputs of the whole task."""
        sources = self._candidates[network.targets(), network.sources.long()]
        return network._replace(sources=sources.int())


def _draw_candidates(
    weight: Tensor, allowed: Tensor, width: int, generator: torch.Generator
) -> Tensor:
    """Each row's `width` candidate inputs: half the strongest, half drawn by their squared weight.

    In smooth images the strongest inputs are near copies of one another, all wrong together. The
    draw is an exponential race: the largest of strength / Exp(1) win.
    """
    strength = weight.square().masked_fill_(~allowed, -1)
    strongest = strength.topk(width // 2, sorted=False).indices
    strength.scatter_(1, strongest, -torch.inf)
    uniform = torch.rand(weight.shape, generator=generator, device=generator.device)
    exponential = uniform.to(weight).clamp_min_(1e-12).log_().neg_()
    drawn = strength.div_(exponential).topk(width - width // 2, sorted=False).indices
    return torch.cat([strongest, drawn], 1).sort(1).values
