"""An optimiser for which the size of a neuron's weights does not matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.masks import as_factor
from hamtorch.nn.masked import MaskedLayer


class NeuronDescent(torch.optim.Optimizer):
    """Momentum descent in which each neuron moves by the share `lr` of its own weights' norm.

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
        self.layer, self.input_scale = layer, 0.0
        # The loss reads the raw weight, so clear whatever was left under the mask.
        layer.weight.detach().masked_fill_(~layer.mask, 0)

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
        reach = self.param_groups[0]["lr"] * norm

        if bias is not None and bias.grad is not None:
            weight.grad.addcmul_(bias.grad.unsqueeze(-1), centre, value=-1)
            centred_bias = bias + (centre @ weight.mT).squeeze(-2)
        momentum, rate = self._direction(weight, weight.grad.mul_(kept), norm)
        weight.addcmul_(momentum, reach * rate, value=-1).mul_(kept)
        if self.state[weight]["step"] % 100 == 0:
            # A pruned weight's momentum would decay into denormal numbers, which are very slow.
            momentum.mul_(kept)
        if bias is not None and bias.grad is not None:
            momentum, rate = self._direction(bias, bias.grad.unsqueeze(-1), norm)
            centred_bias -= self.input_scale * (momentum * reach * rate).squeeze(-1)
            bias.copy_(centred_bias - (centre @ weight.mT).squeeze(-2))
        return loss

    def _direction(
        self, parameter: Tensor, gradient: Tensor, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The momentum, and the factor for each neuron that brings it to about unit length."""
        state = self.state[parameter]
        if not state:
            state.update(step=0, momentum=torch.zeros_like(gradient), power=torch.zeros_like(norm))
        state["step"] += 1
        state["momentum"].lerp_(gradient, 0.1)
        length = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
        state["power"].lerp_(length.square(), max(0.05, 1 / state["step"]))
        return state["momentum"], torch.where(state["power"] > 0, state["power"].rsqrt(), 0)
