"""The learning rules that `MemoryModule` can follow."""

from dataclasses import dataclass
from functools import partial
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
    """The delta rule, as in the thesis: dT_ij = rate × (v_i - y_i) × x_j after each pattern.

    Here x is the probe, v its target, and y = tanh(h/2) the soft output for the field h. With more
    than two levels, the step is normalised so that it removes the share `learning_rate` of the
    error. The loss that it reports is the mean squared error.
    Two levels other than ±1, such as 0 and 255, learn as ±1 would, if the layer has a bias.

    Args:
        derivative: Multiply the error by the slope of the output, (1 - y²)/2.
        learning_rate: The rate.

    Example:
        >>> import lightning
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, -1, -1, -1], [1, -1, 1, -1, 1, -1]]
        >>> rule = ham.training.DeltaRule(learning_rate=0.5)
        >>> module = ham.training.MemoryModule(ham.HebbianLayer(6), rule=rule)
        >>> trainer = lightning.Trainer(max_epochs=5, barebones=True)
        >>> trainer.fit(module, ham.training.PatternData(patterns))
        >>> module.to_memory().recall(patterns).state.tolist() == patterns
        True
    """

    derivative: bool = False
    learning_rate: float = 0.5

    def __post_init__(self) -> None:
        rate = check_number("learning_rate", self.learning_rate)
        vars(self).update(derivative=bool(self.derivative), learning_rate=rate)

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """Make the optimiser that holds the rate and counts Lightning's steps.

        Args:
            layer: The layer to train.
            threshold: Its neurons.

        Returns:
            An SGD that never sees a gradient, since `learn` makes the updates itself.

        Raises:
            ValueError: If the rule cannot train this layer or threshold.
        """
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
        """Update the layer in place, on each (probe, target) of `batch` in turn.

        Args:
            layer: The layer to train.
            threshold: Its neurons.
            batch: The examples of this step.
            optimizer: The optimiser that the method `optimizer` returned.
            step: The number of steps before this one.

        Returns:
            Each network's mean squared error, taken before each update.

        Shape:
            Output: (), or (networks,) for an ensemble.
        """
        weight, bias = layer.weight, layer.bias
        levels = threshold.stairs.to(batch.targets)
        inputs = layer.features(batch.probes)
        kept = as_factor(layer.mask, weight.dtype)
        weight.mul_(kept)
        train = partial(
            delta_pass, rate=optimizer.param_groups[0]["lr"], derivative=self.derivative
        )
        centre = _centre(layer, batch.levels)
        input_unit = _deviation(batch.levels) ** layer.order if len(levels) == 2 else 1
        output_unit = levels.unit
        if centre is None and input_unit == 1 and output_unit == 1:
            errors = train(weight, bias, kept, inputs, batch.targets, levels)
            return errors.square().mean((-2, -1))

        # The rule's step and its tanh suit ±1, so train the same network in those units.
        if centre is not None and bias is not None:
            inputs = inputs - centre.unsqueeze(-2)
            bias.add_(linear_field(centre, weight))
        weight.mul_(input_unit / output_unit)
        scaled_bias = None if bias is None else bias / output_unit
        scaled_levels = Levels(levels.values / output_unit, levels.thresholds / output_unit)
        targets = batch.targets / output_unit
        errors = train(weight, scaled_bias, kept, inputs / input_unit, targets, scaled_levels)
        weight.mul_(output_unit / input_unit)
        if bias is not None and scaled_bias is not None:
            bias.copy_(scaled_bias * output_unit)
            if centre is not None:
                bias.sub_(linear_field(centre, weight))
        return errors.square().mean((-2, -1))


@dataclass(frozen=True)
class MarginRule(Rule):
    """The rule behind `store`: widen each neuron's worst margin against noise.

    A margin is the distance from a field to the nearest threshold, in standard deviations of that
    field under the noise. The rule works the noise out in closed form, so give it clean patterns.
    Its steps are relative to the weights, so start from a prior or from random weights, never
    from zero.

    Args:
        noise: The share of positions that a probe is expected to have wrong.
        steps: The length of training. The rate falls to zero over the second half.
        learning_rate: The share of its norm that a neuron's weights move by in a step.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> patterns = ham.random_patterns(4, 30, generator=torch.Generator().manual_seed(0))
        >>> layer = ham.HebbianLayer.from_patterns(patterns, fan_in=8)
        >>> rule, sign = ham.training.MarginRule(noise=0.1), ham.MultilevelThreshold()
        >>> before = rule.loss(layer, sign, patterns, patterns).mean()
        >>> before.backward()
        >>> torch.optim.SGD(layer.parameters(), lr=10).step()
        >>> bool(rule.loss(layer, sign, patterns, patterns).mean() < before)
        True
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
        """Compute the loss, for a training loop of your own.

        Args:
            layer: The layer to train.
            threshold: Its neurons.
            patterns: Clean inputs.
            targets: What each should recall, in the threshold's levels.

        Returns:
            Minus each neuron's worst margin, as a soft minimum over the patterns.

        Shape:
            patterns (count, in) and targets (count, out) give (out,).
        """
        probes = patterns.to(layer.weight)
        batch = Batch(probes, targets.to(probes), input_levels(probes, threshold.stairs).to(probes))
        return self._loss(layer, layer.masked_weight, threshold, batch)

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """Make the optimiser, at the start of a fit.

        Args:
            layer: The layer to train.
            threshold: Its neurons.

        Returns:
            Gradient descent whose steps are relative to each neuron's weights.

        Raises:
            ValueError: If the rule cannot train this layer or threshold.
        """
        return NeuronDescent(_checked_layer(layer, threshold, "MarginRule"), self.learning_rate)

    def learn(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: NeuronDescent,
        step: int,
    ) -> Tensor:
        """Set this step's rate, and leave the gradient of the loss for `optimizer`.

        Args:
            layer: The layer to train.
            threshold: Its neurons.
            batch: The examples of this step.
            optimizer: The optimiser that the method `optimizer` returned.
            step: The number of steps before this one.

        Returns:
            Each network's loss, averaged over its neurons.

        Shape:
            Output: (), or (networks,) for an ensemble.
        """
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
        inputs = layer.features(batch.probes)
        levels = threshold.stairs.to(weight)
        bias: Tensor | None = layer.bias
        if not torch.equal(batch.levels.values, levels.values):
            # The loss takes the noise from the neurons' levels, so put the inputs in those units.
            scale = _deviation(batch.levels) / _deviation(levels)
            shift = batch.levels.values.mean() - scale * levels.values.mean()
            inputs = (inputs - shift) / scale
            offset = shift * weight.sum(-1)
            bias = offset if bias is None else bias + offset
            weight = scale * weight
        return margin_loss(weight, bias, inputs, batch.targets, levels, self.noise)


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
    """Whether a few random probes get the linear field, to within half precision's rounding."""
    shape = (*layer.weight.shape[:-2], 8, layer.in_features)
    probes = torch.randn(shape, generator=seeded(0), device="cpu").to(layer.weight)
    expected = linear_field(layer.features(probes), layer.weight * layer.mask, layer.bias).float()
    return bool((layer(probes) - expected).norm() <= 0.01 * expected.norm())


def _is_staircase(threshold: MultilevelThreshold) -> bool:
    """Whether fields just beside each threshold, and far from it, get the usual levels."""
    levels = threshold.stairs
    thresholds = threshold.thresholds
    offsets = thresholds.new_tensor([[0.001], [0.1], [10]]) * (1 + thresholds.abs())
    fields = torch.cat([thresholds - offsets, thresholds + offsets])
    return bool((threshold(fields) == staircase(fields, levels)).all())
