"""The learning rules that `MemoryModule` can follow."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hamtorch.maths.delta import delta_pass
from hamtorch.maths.fields import linear_field
from hamtorch.maths.margin import margin_loss
from hamtorch.maths.masks import as_factor
from hamtorch.maths.staircase import staircase
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import seeded
from hamtorch.training.optimizer import NeuronDescent
from hamtorch.training.rule import Batch, Rule
from hamtorch.training.units import input_levels

_ADVICE = "train it with an optimiser of torch's, or write a Rule for it"


@dataclass(frozen=True)
class DeltaRule(Rule):
    """The thesis's rule, with an update after each pattern: dT_ij = rate × (v_i - y_i) × x_j.

    Here y = tanh(h/2). With more than two levels, the step is normalised so that it removes the
    share `learning_rate` of the error. The loss that it reports is the mean squared error.
    Two levels other than ±1, such as 0 and 255, learn as ±1 would, if the layer has a bias.

    Args:
        derivative: Multiply the error by the slope of the output, (1 - y²)/2.
        learning_rate: The rate.
    """

    derivative: bool = False
    learning_rate: float = 0.5

    def __post_init__(self) -> None:
        rate = check_number("learning_rate", self.learning_rate)
        vars(self).update(derivative=bool(self.derivative), learning_rate=rate)

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """Holds the rate and counts Lightning's steps. `learn` makes the updates itself."""
        layer = _checked_layer(layer, threshold, "DeltaRule")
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
        weight, bias, stairs = layer.weight, layer.bias, threshold.stairs.to(batch.targets)
        inputs, targets = layer.features(batch.probes), batch.targets
        kept = as_factor(layer.mask, weight.dtype)
        weight.mul_(kept)
        options = optimizer.param_groups[0]["lr"], self.derivative
        centre = _centre(layer, batch.levels)
        unit = _deviation(batch.levels) ** layer.order if len(stairs) == 2 else 1
        if centre is None and unit == 1 == stairs.unit:
            errors = delta_pass(weight, bias, kept, inputs, targets, stairs, *options)
            return errors.square().mean((-2, -1))

        # The rule's step and its tanh suit ±1, so train the same network in those units.
        if centre is not None and bias is not None:
            inputs = inputs - centre.unsqueeze(-2)
            bias.add_(linear_field(centre, weight))
        weight.mul_(unit / stairs.unit)
        offset = None if bias is None else bias / stairs.unit
        balanced = Levels(stairs.values / stairs.unit, stairs.thresholds / stairs.unit)
        errors = delta_pass(
            weight, offset, kept, inputs / unit, targets / stairs.unit, balanced, *options
        )
        weight.mul_(stairs.unit / unit)
        if bias is not None and offset is not None:
            bias.copy_(
                offset * stairs.unit - (0 if centre is None else linear_field(centre, weight))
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

    loss_tag: ClassVar[str] = "loss/margin"

    noise: float = 0.05
    steps: int = 300
    learning_rate: float = 0.1

    def __post_init__(self) -> None:
        if check_number("noise", self.noise) >= 0.5:
            raise ValueError(f"noise must be a share below 0.5, such as 0.1, got {self.noise}")
        vars(self).update(
            noise=float(self.noise),
            steps=check_integer("steps", self.steps, 1),
            learning_rate=check_number("learning_rate", self.learning_rate),
        )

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
        probes = patterns.to(layer.weight)
        batch = Batch(probes, targets.to(probes), input_levels(probes, threshold.stairs).to(probes))
        return self._loss(layer, layer.masked_weight, threshold, batch)

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """Descent that is relative to each neuron's weights."""
        return NeuronDescent(_checked_layer(layer, threshold, "MarginRule"), self.learning_rate)

    def learn(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: NeuronDescent,
        step: int,
    ) -> Tensor:
        """Leave the gradient of the loss for `optimizer`. Return each network's loss."""
        progress = step / self.steps
        optimizer.param_groups[0]["lr"] = self.learning_rate * min(1, max(0, 2 * (1 - progress)))
        if not optimizer.input_scale:
            optimizer.input_scale = _deviation(batch.levels)
            _centre(layer, batch.levels)
        loss = self._loss(layer, layer.weight, threshold, batch)
        loss.sum().backward(
            inputs=[part for part in (layer.weight, layer.bias) if part is not None]
        )
        return loss.detach().mean(-1)

    def _loss(
        self, layer: MaskedLayer, weight: Tensor, threshold: MultilevelThreshold, batch: Batch
    ) -> Tensor:
        inputs, stairs = layer.features(batch.probes), threshold.stairs.to(weight)
        bias: Tensor | None = layer.bias
        if not torch.equal(batch.levels.values, stairs.values):
            # The loss takes the noise from the neurons' levels, so put the inputs in those units.
            scale = _deviation(batch.levels) / _deviation(stairs)
            shift = batch.levels.values.mean() - scale * stairs.values.mean()
            inputs, offset = (inputs - shift) / scale, shift * weight.sum(-1)
            weight, bias = scale * weight, offset if bias is None else bias + offset
        return margin_loss(weight, bias, inputs, batch.targets, stairs, self.noise)


def _deviation(levels: Levels) -> float:
    return float(levels.values.std(correction=0))


@torch.no_grad()
def _centre(layer: MaskedLayer, levels: Levels) -> Tensor | None:
    """The layer's centre, if inputs of these `levels` need one. It gets their middle if unset."""
    if levels.middle == 0:
        return None
    if not layer.centre.any():
        shape = (*layer.centre.shape[:-1], layer.in_features)
        layer.centre.copy_(layer.features(layer.centre.new_full(shape, levels.middle)))
    return layer.centre


@torch.no_grad()
def _checked_layer(layer: Layer, threshold: MultilevelThreshold, rule: str) -> MaskedLayer:
    """`layer`, if its field is weight × `features` + bias and `threshold` is a staircase."""
    if not isinstance(layer, MaskedLayer) or not isinstance(layer.weight, nn.Parameter):
        raise ValueError(
            f"{rule} needs a HebbianLayer or QuadraticLayer whose weight is a plain Parameter, got "
            f"{type(layer).__name__}; {_ADVICE}"
        )
    if not all(part is None or part.requires_grad for part in (layer.weight, layer.bias)):
        raise ValueError(f"{rule} moves both the weight and the bias, but one of them is frozen")
    if not (layer.is_plain or _is_linear(layer)):
        raise ValueError(
            f"{rule} needs a field of weight × features + bias, which this {type(layer).__name__} "
            f"does not give; override only `features`, or {_ADVICE}"
        )
    if not (threshold.is_plain or _is_staircase(threshold)):
        raise ValueError(
            f"{rule} needs neurons that step between their levels at their thresholds, which this "
            f"{type(threshold).__name__} does not; {_ADVICE}"
        )
    return layer


def _is_linear(layer: MaskedLayer) -> bool:
    shape = (*layer.weight.shape[:-2], 8, layer.in_features)
    probes = torch.randn(shape, generator=seeded(0), device="cpu").to(layer.weight)
    expected = linear_field(layer.features(probes), layer.weight * layer.mask, layer.bias).float()
    return bool((layer(probes) - expected).norm() <= 0.01 * expected.norm())


def _is_staircase(threshold: MultilevelThreshold) -> bool:
    stairs, edges = threshold.stairs, threshold.thresholds
    offsets = edges.new_tensor([[0.001], [0.1], [10]]) * (1 + edges.abs())
    fields = torch.cat([edges - offsets, edges + offsets])
    return bool((threshold(fields) == staircase(fields, stairs)).all())
