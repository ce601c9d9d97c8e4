"""An optimiser for which the size of a neuron's weights does not matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.masks import as_factor
from hamtorch.nn.masked import MaskedLayer

# 1 - Adam's betas. A run has a few hundred steps, so the second moment must forget quickly.
_FIRST_MOMENT_RATE = 0.1
_SECOND_MOMENT_RATE = 0.05
# At that rate, a momentum takes some 800 steps to decay into denormal numbers, which are very slow.
_CLEAR_MOMENTUM_EVERY = 100
# What checkpoints of format versions 1 and 2 called the moments.
_OLD_NAMES = {"momentum": "exp_avg", "power": "exp_avg_sq"}


# Pickles name this class: a fitted `PatternData` holds its Trainer, and so the optimiser.
class NeuronDescent(torch.optim.Optimizer):
    """Momentum descent in which each neuron moves by the share `lr` of its own weights' norm.

    It is Adam with one second moment for each neuron: w -= lr × |w| × exp_avg / sqrt(exp_avg_sq),
    where exp_avg_sq averages the squared norm of the neuron's gradient.

    It descends as if the inputs were centred on `layer.centre`, so that the weights need not
    stand in for the bias, and it never moves a pruned weight. One rate then suits any data.

    Args:
        layer: The layer to train.
        lr: The share of its norm that a neuron moves by in one step.

    Attributes:
        input_scale: The typical size of a centred input, which sets the bias's step. The rule
            sets it from the first batch.
    """

    def __init__(self, layer: MaskedLayer, lr: float) -> None:
        super().__init__(layer.parameters(), {"lr": lr})
        self.layer = layer
        self.input_scale = 0.0
        # The loss reads the raw weight, so clear whatever was left under the mask.
        layer.weight.detach().masked_fill_(~layer.mask, 0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for state in self.state.values():
            for old_name in _OLD_NAMES.keys() & state.keys():
                state[_OLD_NAMES[old_name]] = state.pop(old_name)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step with the gradients that the layer holds."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        weight, bias = self.layer.weight, self.layer.bias
        assert weight.grad is not None
        centre = self.layer.centre.unsqueeze(-2)
        kept = as_factor(self.layer.mask, weight.dtype)
        norm = torch.linalg.vector_norm(weight, dim=-1, keepdim=True)
        step_size = self.param_groups[0]["lr"] * norm

        if bias is not None and bias.grad is not None:
            weight.grad.addcmul_(bias.grad.unsqueeze(-1), centre, value=-1)
            centred_bias = bias + (centre @ weight.mT).squeeze(-2)
        momentum, factor = self._direction(weight, weight.grad.mul_(kept), norm)
        weight.addcmul_(momentum, step_size * factor, value=-1).mul_(kept)
        if self.state[weight]["step"] % _CLEAR_MOMENTUM_EVERY == 0:
            # For weights that were pruned without this optimiser.
            momentum.mul_(kept)
        if bias is not None and bias.grad is not None:
            momentum, factor = self._direction(bias, bias.grad.unsqueeze(-1), norm)
            centred_bias -= self.input_scale * (momentum * step_size * factor).squeeze(-1)
            bias.copy_(centred_bias - (centre @ weight.mT).squeeze(-2))
        return loss

    def _direction(
        self, parameter: Tensor, gradient: Tensor, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The momentum, and the factor for each neuron that brings it to about unit length."""
        state = self.state[parameter]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(gradient)
            state["exp_avg_sq"] = torch.zeros_like(norm)
        state["step"] += 1
        exp_avg, exp_avg_sq = state["exp_avg"], state["exp_avg_sq"]
        exp_avg.lerp_(gradient, _FIRST_MOMENT_RATE)
        length = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
        exp_avg_sq.lerp_(length.square(), max(_SECOND_MOMENT_RATE, 1 / state["step"]))
        return exp_avg, torch.where(exp_avg_sq > 0, exp_avg_sq.rsqrt(), 0)
