"""Lets a layer be the `out_proj` of `nn.MultiheadAttention`.

Attention never calls its `out_proj`. It reads `weight` and `bias`, and so would skip a
`HebbianLayer`'s mask and a `CompactLayer`'s gradients. A module is not told who holds it, so only a
hook on registration can see this coming. It acts on no attention but one that is given our layer.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.module import shallow_copy

_LAYERS = (HebbianLayer, CompactLayer)


class _Projection:
    """A layer as the `nn.Linear` that attention expects."""

    def __init__(self, attention: nn.Module) -> None:
        layer: Any = attention._modules["out_proj"]
        # A frozen compact layer does not follow a cast of the model.
        dtype = next(attention.parameters()).dtype
        self.weight = layer.linear_weight().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.to(dtype)
        self._layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        return self._layer(input)


# Pickles of an attention module name this function.
def _attend(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The forward of `attention`, run on a copy whose `out_proj` shows the weights in use."""
    forward = type(attention).forward
    if not isinstance(attention.out_proj, _LAYERS):
        return forward(attention, *args, **kwargs)
    view = shallow_copy(attention)
    view.__dict__["out_proj"] = _Projection(attention)
    output = forward(view, *args, **kwargs)
    if forward is not nn.MultiheadAttention.forward:
        # A subclass may record something, such as its attention weights.
        del view.__dict__["out_proj"]
        attention.__dict__.update(view.__dict__)
    return output


def _serve_attention(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, nn.MultiheadAttention) or name != "out_proj":
        return
    forward = vars(parent).get("forward")
    is_served = isinstance(forward, partial) and forward.func is _attend
    if not isinstance(child, _LAYERS):
        if is_served:
            del parent.forward
    elif forward is None:
        vars(parent)["forward"] = partial(_attend, parent)
    elif not is_served:
        raise ValueError(
            "this attention's forward has been replaced, and would ignore the connections of a "
            f"{type(child).__name__}; set out_proj first, and wrap forward afterwards"
        )


# Attention that was pickled with format version 2 has these two hooks instead. Nothing tells us
# when it is unpickled, so they serve its first call, and then give way to `_attend`.
def _show_weight(attention: nn.Module, inputs: Any) -> None:
    if isinstance(attention.out_proj, _LAYERS):
        vars(attention)["out_proj"] = _Projection(attention)


def _show_layer(attention: nn.Module, inputs: Any, output: Any) -> None:
    vars(attention).pop("out_proj", None)
    for hooks in (attention._forward_pre_hooks, attention._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_show_weight, _show_layer)]:
            del hooks[key]
            attention._forward_hooks_always_called.pop(key, None)
    _serve_attention(attention, "out_proj", attention._modules["out_proj"])


register_module_module_registration_hook(_serve_attention)
