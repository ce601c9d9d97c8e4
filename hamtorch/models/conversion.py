"""Dense layers and their compact forms: which can be converted, and converting either way."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hamtorch.models.names import parts_of_memories, unwrapped
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.compact_base import CompactBase
from hamtorch.nn.convolution import CompactConv2d, settings_of
from hamtorch.nn.layer import Layer
from hamtorch.nn.module import is_sharded


class Converter(ABC):
    """How one class of dense layer maps to a compact layer, and back."""

    @abstractmethod
    def dense_class(self) -> type | None:
        """The class, or None if its package has not been imported."""

    def matrix(self, weight: Tensor) -> Tensor:
        """A view (out, in) of the layer's weight."""
        return weight.flatten(1)

    @abstractmethod
    def blank_dense(self, layer: Any) -> nn.Module:
        """A dense layer with the settings of `layer`."""

    def blank_compact(self, dense: Any, **options: Any) -> CompactBase:
        """A compact layer with the settings of `dense`, and no connections."""
        neurons, size = self.matrix(dense.weight).shape
        return CompactLayer(size, neurons, **options)

    def obstacle(self, dense: Any) -> str | None:
        """Which of its settings a compact layer lacks, if any."""
        return None


class _Linear(Converter):
    def dense_class(self) -> type:
        return nn.Linear

    def blank_dense(self, layer: Layer) -> nn.Module:
        return nn.Linear(layer.in_features, layer.out_features, layer._has_bias)


class _Conv2d(Converter):
    def dense_class(self) -> type:
        return nn.Conv2d

    def blank_dense(self, layer: CompactConv2d) -> nn.Module:
        return nn.Conv2d(**settings_of(layer), bias=layer._has_bias)

    def blank_compact(self, dense: nn.Conv2d, **options: Any) -> CompactBase:
        return CompactConv2d(**settings_of(dense), **options)

    def obstacle(self, dense: nn.Conv2d) -> str | None:
        if type(dense)._conv_forward is not nn.Conv2d._conv_forward:
            return "own forward"
        return None if dense.groups == 1 else "grouped"


class _Conv1D(Converter):
    """Transformers' linear layer for GPT-2, whose weight is (in, out)."""

    def dense_class(self) -> type | None:
        return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.T

    def blank_dense(self, layer: Layer) -> nn.Module:
        from transformers.pytorch_utils import Conv1D

        return Conv1D(layer.out_features, layer.in_features)


# By the names that a layer's `dense_form` takes.
_CONVERTERS = {"Linear": _Linear(), "Conv2d": _Conv2d(), "Conv1D": _Conv1D()}


def dense_form(module: nn.Module) -> str | None:
    """The name of the dense class, among those that can be converted, that `module` belongs to."""
    for name, converter in _CONVERTERS.items():
        if isinstance(module, converter.dense_class() or ()):
            return name
    return None


def as_matrix(dense: nn.Module, weight: Tensor) -> Tensor:
    """The weight of a layer that has a `dense_form`, or its gradient, as (out, in)."""
    return _CONVERTERS[str(dense_form(dense))].matrix(weight.detach())


def blank_compact(dense: Any, trainable: bool = True) -> CompactBase:
    """A layer with no connections yet, in the dtype, mode and frozen state of `dense`."""
    form, weight = str(dense_form(dense)), dense.weight
    options = {"trainable": trainable, "bias": dense.bias is not None, "device": weight.device}
    layer = _CONVERTERS[form].blank_compact(dense, **options)
    layer.dense_form, layer.replaces_dense = form, True
    for parameter, original in zip(layer.parameters(), (weight, dense.bias), strict=False):
        parameter.requires_grad_(original.requires_grad)
    return layer.to(weight.dtype).train(dense.training)


def obstacles(model: nn.Module) -> dict[str, str | None]:
    """For each layer of `model` that has a `dense_form`, why it must stay dense, or None."""
    tensors = [tensor for _, tensor in model.named_parameters(remove_duplicate=False)]
    uses = Counter(map(_memory_of, tensors))
    projections = {
        module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)
    }
    reasons: dict[str, str | None] = {}
    for name, module in model.named_modules():
        if (form := dense_form(module)) is None:
            continue
        if any(uses[_memory_of(parameter)] > 1 for parameter in module.parameters()):
            reasons[name] = "tied"
        elif module in projections:
            reasons[name] = "read by attention"
        else:
            reasons[name] = _own_obstacle(module, _CONVERTERS[form])
    return reasons


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Swap modules wherever `model` holds them."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, name, replacements[child])


def densify(model: nn.Module) -> nn.Module:
    """Turn a model's sparse layers back into plain ones, in place, with zeros for what is pruned.

    Each becomes an `nn.Linear`, an `nn.Conv2d`, or the `Conv1D` that it was. The layers of
    memories stay. Make a new optimiser afterwards.

    Args:
        model: Any module.

    Returns:
        The model; or, if it is itself a sparse layer, a new dense one.

    Raises:
        ValueError: If a layer is sharded, or has code or hooks that a plain one would not run.
            Nothing has changed then.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> model = ham.sparsify(torch.nn.Sequential(torch.nn.Linear(20, 10)), fan_in=3)
        >>> int(ham.densify(model)[0].weight.count_nonzero())
        30
    """
    in_memories = parts_of_memories(unwrapped(model))
    replacements: dict[nn.Module, nn.Module] = {
        module: _to_dense(name, module)
        for name, module in model.named_modules()
        if isinstance(module, Layer) and module.dense_form and module not in in_memories
    }
    replace_modules(model, replacements)
    return replacements.get(model, model)


@torch.inference_mode(False)
@torch.no_grad()
def _to_dense(name: str, layer: Any) -> nn.Module:
    layer._check_has_values()
    if layer.overrides("forward", "features") or layer._hooks_change_output() or layer.networks:
        raise ValueError(
            f"{name or 'this layer'} is an ensemble, or has hooks or a forward of its own, which a "
            "plain layer cannot keep; remove them first"
        )
    converter = _CONVERTERS[layer.dense_form]
    weight = layer._matrix()
    with torch.device("meta"):
        dense: Any = converter.blank_dense(layer)
    dense.to_empty(device=weight.device).to(weight.dtype).train(layer.training)
    converter.matrix(dense.weight).copy_(weight)
    dense.weight.requires_grad_(layer.weight_storage()[0].requires_grad)
    if dense.bias is not None:
        dense.bias.copy_(layer.bias).requires_grad_(layer.bias.requires_grad)
    return dense


def _memory_of(parameter: Tensor) -> int:
    """What is the same for parameters that share their values, even as two objects."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return (is_plain and parameter.data_ptr()) or id(parameter)


def _own_obstacle(dense: Any, converter: Converter) -> str | None:
    dense_class: Any = converter.dense_class()
    if nn.parameter.is_lazy(dense.weight):
        return "lazy"
    if is_sharded(dense):
        return "sharded"
    if parametrize.is_parametrized(dense) or not dense.state_dict().keys() <= {"weight", "bias"}:
        return "parametrized"
    if type(dense).forward is not dense_class.forward or "forward" in vars(dense):
        return "own forward"
    forward_hooks = dense._forward_hooks or dense._forward_pre_hooks
    if forward_hooks or dense._backward_hooks or dense._backward_pre_hooks:
        return "has hooks"
    is_plain = type(dense.weight) is nn.Parameter and dense.weight.layout == torch.strided
    if not (is_plain and dense.weight.is_floating_point() and dense.weight.numel()):
        return "unusual weight"
    return converter.obstacle(dense)
