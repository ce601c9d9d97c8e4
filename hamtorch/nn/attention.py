"""Lets a layer be the `out_proj` of `nn.MultiheadAttention`, which never calls it."""

from types import SimpleNamespace
from typing import Any

from torch import nn


def serve_attention(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Have attention read the weight in use, where it would read the raw one."""
    attaches = isinstance(parent, nn.MultiheadAttention) and hasattr(child, "linear_weight")
    if attaches and name == "out_proj" and _show_weight not in parent._forward_pre_hooks.values():
        parent.register_forward_pre_hook(_show_weight)
        parent.register_forward_hook(_show_layer, always_call=True)


def _show_weight(attention: nn.Module, inputs: Any) -> None:
    layer: Any = attention._modules["out_proj"]
    if hasattr(layer, "linear_weight"):
        # A frozen compact layer does not follow a cast of the model.
        dtype = next(attention.parameters()).dtype
        weight, bias = layer.linear_weight().to(dtype), layer.bias
        bias = None if bias is None else bias.to(dtype)
        vars(attention)["out_proj"] = SimpleNamespace(weight=weight, bias=bias)


def _show_layer(attention: nn.Module, inputs: Any, output: Any) -> None:
    vars(attention).pop("out_proj", None)
