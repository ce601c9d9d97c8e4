"""The field: the weighted sum that a neuron compares with its thresholds."""

import torch
from torch import Tensor


def linear_field(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """h_i = sum_j weight_ij inputs_j + bias_i, in the dtype of the arguments.

    Shape:
        One network: (*, in), (out, in) and (out,) give (*, out).
        An ensemble: (networks, *, in), (networks, out, in) and (networks, out) give
        (networks, *, out).
    """
    if weight.ndim == 2:
        return torch.nn.functional.linear(inputs, weight, bias)
    field = inputs.reshape(len(weight), -1, inputs.shape[-1]) @ weight.mT
    if bias is not None:
        field = field + bias.unsqueeze(-2)
    return field.reshape(*inputs.shape[:-1], -1)
