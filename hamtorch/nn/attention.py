"""Lets a layer be the `out_proj` of `nn.MultiheadAttention`.

Attention never calls its `out_proj`. It reads `weight` and `bias`, and so would skip a
`HebbianLayer`'s mask and a `CompactLayer`'s gradients. A module is not told who holds it, so only a
hook on registration can see this coming. It acts on no attention but one that is given a `Layer`
with a `linear_weight()`, and changes that one's class as `torch.nn.utils.parametrize` does.
"""

from functools import cache, wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils.parametrize import is_parametrized

from hamtorch.nn.layer import Layer
from hamtorch.nn.module import shallow_copy


class _Projection:
    """A layer as the `nn.Linear` that attention expects."""

    def __init__(self, attention: nn.Module) -> None:
        layer: Any = attention._modules["out_proj"]
        # A frozen compact layer does not follow a cast of the model.
        dtype = next(attention.parameters()).dtype
        bias = getattr(layer, "bias", None)
        self.weight = layer.linear_weight().to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self._layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        return self._layer(input)


def _is_linear_layer(module: object) -> bool:
    return isinstance(module, Layer) and hasattr(module, "linear_weight")


@cache
def _subclass_of(base: Any) -> type:
    """`base`, with a forward that runs on a copy whose `out_proj` shows the weights in use."""

    @wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _is_linear_layer(self.out_proj):
            return base.forward(self, *args, **kwargs)
        view = shallow_copy(self)
        view.__dict__["out_proj"] = _Projection(self)
        output = base.forward(view, *args, **kwargs)
        if base is not nn.MultiheadAttention:
            # A user's class may record something, such as its attention weights.
            del view.__dict__["out_proj"]
            self.__dict__.update(view.__dict__)
        return output

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return _new_attention, (base,), self.__getstate__()

    # `torch.fx` and Transformers know attention by the module and the name of its class.
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (base,), members | {"_hamtorch_base": base})


# Pickles of an attention module name this function.
def _new_attention(base: type) -> nn.Module:
    return object.__new__(_subclass_of(base))


# A subclass cannot serve attention whose `forward` is already wrapped, as the wrapper calls the old
# one, nor parametrized attention, whose class torch expects to find again. These two hooks do.
# Pickles of format version 2 name them, for any attention.
def _show_weight(attention: nn.Module, inputs: Any) -> None:
    if _is_linear_layer(attention._modules["out_proj"]):
        vars(attention)["out_proj"] = _Projection(attention)


def _show_layer(attention: nn.Module, inputs: Any, output: Any) -> None:
    vars(attention).pop("out_proj", None)


def _serve_attention(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, nn.MultiheadAttention) or name != "out_proj":
        return
    if not _is_linear_layer(child):
        parent.__class__ = vars(type(parent)).get("_hamtorch_base", type(parent))
    elif _show_weight in parent._forward_pre_hooks.values():
        return
    elif "forward" in vars(parent) or is_parametrized(parent):
        parent.register_forward_pre_hook(_show_weight)
        parent.register_forward_hook(_show_layer, always_call=True)
    elif not hasattr(parent, "_hamtorch_base"):
        parent.__class__ = _subclass_of(type(parent))  # type: ignore[arg-type]


register_module_module_registration_hook(_serve_attention)
