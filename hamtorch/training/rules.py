"""The learning rules that `MemoryModule` can follow."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hamtorch.maths.delta import delta_pass
from hamtorch.maths.margin import margin_loss
from hamtorch.maths.masks import as_factor
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.support.checks import check_number, check_whole
from hamtorch.training.optimizer import NeuronDescent
from hamtorch.training.rule import Batch, Rule


@dataclass(frozen=True)
class DeltaRule(Rule):
    """The thesis's rule, with an update after each pattern: dT_ij = rate × (v_i - y_i) × x_j.

    Here y = tanh(h/2). With more than two levels, the step is normalised so that it removes the
    share `learning_rate` of the error. The loss that it reports is the mean squared error.

    Args:
        derivative: Multiply the error by the slope of the output, (1 - y²)/2.
        learning_rate: The rate.
    """

    derivative: bool = False
    learning_rate: float = 0.5

    def __post_init__(self) -> None:
        check_number("learning_rate", self.learning_rate)

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """Holds the rate and counts Lightning's steps. `learn` makes the updates itself."""
        return torch.optim.SGD(layer.parameters(), lr=self.learning_rate)

    @torch.no_grad()
    def learn(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: torch.optim.Optimizer,
        step: int,
    ) -> Tensor:
        """Update on each (probe, target) of `batch` in turn. Return each network's loss."""
        probes, targets = batch.probes, batch.targets
        errors = delta_pass(
            layer.weight,
            layer.bias,
            as_factor(layer.mask, layer.weight.dtype),
            layer.features(probes),
            targets,
            threshold.stairs.to(targets),
            optimizer.param_groups[0]["lr"],
            self.derivative,
        )
        return errors.square().mean((-2, -1))


@dataclass(frozen=True)
class MarginRule(Rule):
    """The rule behind `store`: widen each neuron's worst margin against noise.

    It works the noise out in closed form, so give it clean patterns. Its steps are relative to
    the weights, so start from a prior or from random weights, never from zero.

    Args:
        noise: The share of positions that a probe is expected to have wrong.
        steps: The length of training. The rate falls to zero over the second half.
        learning_rate: The share of its norm that a neuron's weights move by in a step.
    """

    noise: float = 0.05
    steps: int = 300
    learning_rate: float = 0.1

    def __post_init__(self) -> None:
        if check_number("noise", self.noise) >= 0.5:
            raise ValueError(f"noise must be a share below 0.5, such as 0.1, got {self.noise}")
        check_whole("steps", self.steps, 1)
        check_number("learning_rate", self.learning_rate)

    def loss(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold,
        patterns: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """The loss for a training loop of your own: minus each neuron's worst margin.

        Shape:
            patterns (count, in) and targets (count, out) give (out,).
        """
        inputs = layer.features(patterns.to(layer.weight))
        return self._loss(layer.masked_weight, layer.bias, threshold, inputs, targets.to(inputs))

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """Descent that is relative to each neuron's weights."""
        return NeuronDescent(layer, self.learning_rate, float(threshold.levels.std(correction=0)))

    def learn(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: torch.optim.Optimizer,
        step: int,
    ) -> Tensor:
        """Leave the gradient of the loss for `optimizer`. Return each network's loss."""
        progress = step / self.steps
        optimizer.param_groups[0]["lr"] = self.learning_rate * min(1, max(0, 2 * (1 - progress)))
        loss = self._loss(layer.weight, layer.bias, threshold, layer.features(batch[0]), batch[1])
        loss.sum().backward(inputs=list(layer.parameters()))
        return loss.detach().mean(-1)

    def _loss(
        self,
        weight: Tensor,
        bias: Tensor | None,
        threshold: MultilevelThreshold,
        inputs: Tensor,
        targets: Tensor,
    ) -> Tensor:
        return margin_loss(weight, bias, inputs, targets, threshold.stairs.to(weight), self.noise)
