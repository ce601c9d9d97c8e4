"""Reads an `nn.Sequential` as the layers of a network, or says which module cannot be one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from hamtorch.nn.layer import Layer
from hamtorch.nn.module import ExactModule
from hamtorch.nn.threshold import MultilevelThreshold

_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm
# In evaluation, these leave a batch of rows as it is.
_IDLE = nn.Identity, nn.Dropout, nn.Flatten
_SUPPORTED = "HebbianLayer, CompactLayer, nn.BatchNorm1d and MultilevelThreshold"
_SUBSTITUTES = (
    (nn.Linear, "convert it with sparsify(model, ..., bits=4)"),
    (nn.Softmax | nn.LogSoftmax, "leave it out, as it does not change the label"),
    (
        nn.ReLU | nn.LeakyReLU | nn.GELU | nn.SiLU | nn.ELU | nn.Tanh | nn.Hardtanh | nn.Sigmoid,
        "use a MultilevelThreshold for an activation",
    ),
    (nn.LayerNorm | nn.RMSNorm | nn.GroupNorm | nn.InstanceNorm1d, "use nn.BatchNorm1d"),
    (nn.Conv1d | nn.Conv2d, "use an nn.Linear, which sparsify(fresh=True, data=) wires locally"),
)


@dataclass
class Block:
    """A layer, the normalisations after it, and its neurons; the last layer may have none."""

    name: str
    layer: Layer
    norms: list[Any] = field(default_factory=list)
    threshold: MultilevelThreshold | None = None

    def fields(self, input: Tensor) -> Tensor:
        """What its threshold gets."""
        return nn.Sequential(self.layer, *self.norms)(input)


def blocks_of(model: nn.Sequential) -> tuple[MultilevelThreshold, list[Block]]:
    """The threshold on the input of `model`, and the blocks that follow."""
    modules = list(_modules_in_order(model, ""))
    for name, module in modules:
        _check_module(name, module)
    modules = [(name, module) for name, module in modules if not isinstance(module, _IDLE)]
    if not modules or not isinstance(first := modules[0][1], MultilevelThreshold):
        raise ValueError(
            "a network for export must start with a MultilevelThreshold, whose levels are the "
            "chip's input; scale the features before they reach the model"
        )
    blocks: list[Block] = []
    for name, module in modules[1:]:
        has_field = bool(blocks) and blocks[-1].threshold is None
        if isinstance(module, Layer):
            if has_field:
                raise _refusal(name, module, "put a MultilevelThreshold between two layers")
            blocks.append(Block(name, module))
        elif not has_field:
            raise _refusal(name, module, "it must come after a layer, and before its threshold")
        elif isinstance(module, MultilevelThreshold):
            blocks[-1].threshold = module
        else:
            blocks[-1].norms.append(module)
    if not blocks:
        raise ValueError("a network for export needs a layer after its first MultilevelThreshold")
    return first, blocks


def _modules_in_order(model: Any, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Unlike `named_modules`, this gives a module as often as it runs."""
    if not (isinstance(model, nn.Sequential) and _is_unchanged(model, (nn.Sequential,))):
        yield name, model
        return
    for key, module in model._modules.items():
        yield from _modules_in_order(module, f"{name}.{key}".removeprefix("."))


def _check_module(name: str, module: Any) -> None:
    if isinstance(module, Layer):
        _check_layer(name, module)
    elif isinstance(module, (MultilevelThreshold, nn.Sequential, *_NORMS, *_IDLE)):
        if not _is_unchanged(module, (*_NORMS, *_IDLE)):
            raise _refusal(name, module, "it has hooks or a forward of its own; use a plain one")
        if isinstance(module, _NORMS) and module.running_mean is None:
            raise _refusal(name, module, "it depends on the batch; use track_running_stats=True")
        if isinstance(module, nn.Flatten) and module.start_dim != 1:
            raise _refusal(name, module, "a network takes a batch of rows; use nn.Flatten(1)")
    else:
        advice = (advice for classes, advice in _SUBSTITUTES if isinstance(module, classes))
        raise _refusal(name, module, next(advice, f"use only {_SUPPORTED}"))


def _check_layer(name: str, layer: Layer) -> None:
    if layer.networks is not None:
        raise _refusal(name, layer, "pick one network of the ensemble, with select(index)")
    if _is_intercepted(layer):
        raise _refusal(name, layer, "it has hooks, which a circuit cannot hold; remove them")
    try:
        layer._check_has_values()
        connections = layer.connection_list()
    except ValueError as error:
        raise _refusal(name, layer, f"{error}; use a HebbianLayer or CompactLayer") from None
    try:
        connections.check(layer.in_features)
    except ValueError as error:
        raise _refusal(name, layer, str(error)) from None


def _is_unchanged(module: nn.Module, classes: tuple[Any, ...]) -> bool:
    """Whether `module` computes as the library's class does, or as one of torch's `classes`."""
    if _is_intercepted(module):
        return False
    if isinstance(module, ExactModule):
        return not module.overrides(*module._computing_methods)
    forward = getattr(module.forward, "__func__", None)
    return any(forward is known.forward for known in classes)


def _is_intercepted(module: nn.Module) -> bool:
    """Whether the user's code runs around `forward`. No trial shows that it changes nothing."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    homes = (str(getattr(hook, "__module__", "")) for hook in hooks)
    has_hooks = any(not home.startswith("hamtorch.") for home in homes)
    return has_hooks or type(module).__call__ is not nn.Module.__call__


def _refusal(name: str, module: nn.Module, advice: str) -> ValueError:
    what = f"the module {name!r}" if name else "this model"
    return ValueError(f"cannot export {what} ({type(module).__name__}): {advice}")
