"""Refuses layers and thresholds whose behaviour the closed-form rules would miss."""

import torch
from torch import nn

from hamtorch.maths.fields import linear_field
from hamtorch.maths.staircase import staircase
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.support.seeds import seeded

_ADVICE = "train it with an optimiser of torch's, or write a Rule for it"


@torch.no_grad()
def masked_layer(layer: Layer, threshold: MultilevelThreshold, rule: str) -> MaskedLayer:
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
