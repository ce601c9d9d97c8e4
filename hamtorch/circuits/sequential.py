"""Reads an `nn.Sequential` as the layers of a network, or says which module cannot be one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hamtorch.nn.layer import Layer
from hamtorch.nn.module import ExactModule
from hamtorch.nn.threshold import MultilevelThreshold

_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm
# In evaluation, these leave a batch of rows as it is.
_IDLE = nn.Identity, nn.Dropout, nn.Flatten
_SUPPORTED = "HebbianLayer, CompactLayer, nn.BatchNorm1d and MultilevelThreshold"
# By the module that defines a class, or one of its bases.
_SUBSTITUTES = {
    "linear": "convert it with sparsify(model, ..., bits=4)",
    "activation": "use a MultilevelThreshold for an activation, and leave out a final softmax",
    "normalization": "use nn.BatchNorm1d",
    "instancenorm": "use nn.BatchNorm1d",
    "conv": "use an nn.Linear, which sparsify(fresh=True, data=) wires to local inputs",
}


@dataclass
class Block:
    """A layer, the normalisations after it, and its neurons; the last layer may have none."""

    name: str
    layer: Layer
    norms: list[Any] = field(default_factory=list)
    threshold: MultilevelThreshold | None = None


def blocks_of(model: nn.Sequential) -> tuple[MultilevelThreshold, list[Block]]:
    """The threshold on the input of `model`, and the blocks that follow."""
    modules = list(_modules_in_order(model, ""))
    for name, module in modules:
        _check_module(name, module)
    modules = [(name, module) for name, module in modules if not isinstance(module, _IDLE)]
    if not modules or not isinstance(first := modules[0][1], MultilevelThreshold):
        raise ValueError(
            "a network for export must start with a MultilevelThreshold, whose levels are the "
            "chip's input"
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
        if module.networks is not None:
            raise _refusal(name, module, "pick one network of the ensemble, with select(index)")
        try:
            module._check_has_values()
            module.connection_list().check(module.in_features)
        except ValueError as error:
            raise _refusal(name, module, f"{error}; use a HebbianLayer or CompactLayer") from None
    elif isinstance(module, (MultilevelThreshold, nn.Sequential, *_NORMS, *_IDLE)):
        if not _is_unchanged(module, (*_NORMS, *_IDLE)):
            raise _refusal(name, module, "it has hooks or a forward of its own; use a plain one")
        if isinstance(module, _NORMS) and module.running_mean is None:
            raise _refusal(name, module, "it depends on the batch; use track_running_stats=True")
        if isinstance(module, nn.Flatten) and module.start_dim != 1:
            raise _refusal(name, module, "a network takes a batch of rows; use nn.Flatten(1)")
    else:
        families = [base.__module__.rpartition(".")[2] for base in type(module).__mro__]
        advice = (_SUBSTITUTES[family] for family in families if family in _SUBSTITUTES)
        raise _refusal(name, module, next(advice, f"use only {_SUPPORTED}"))


def _is_unchanged(module: nn.Module, classes: tuple[Any, ...]) -> bool:
    """Whether `module` computes as the library's class does, or as one of torch's `classes`."""
    if isinstance(module, ExactModule):
        return not (module.overrides(*module._computing_methods) or module._hooks_change_output())
    forward = getattr(module.forward, "__func__", None)
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return not has_hooks and any(forward is known.forward for known in classes)


def _refusal(name: str, module: nn.Module, advice: str) -> ValueError:
    what = f"the module {name!r}" if name else "this model"
    return ValueError(f"cannot export {what} ({type(module).__name__}): {advice}")
