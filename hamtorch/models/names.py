"""Finding a model's layers, and choosing among them by name."""

import difflib
from collections.abc import Collection, Iterable, Sequence

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hamtorch.nn.base import Memory
from hamtorch.nn.layer import Layer
from hamtorch.support.checks import quoted


def unwrapped(model: object) -> nn.Module:
    """`model` without the wrappers of DDP and `torch.compile`, which add to its layers' names."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a model, a torch.nn.Module, but got {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def named_layers(model: nn.Module) -> dict[str, Layer]:
    """Every `Layer` in `model`, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Layer)}


def norms_after(layers: Collection[nn.Module], model: nn.Module) -> list[_BatchNorm]:
    """The batch normalisations that an `nn.Sequential` in `model` applies to `layers`' fields."""
    norms = []
    for chain in model.modules():
        follows_layer = False
        for module in _in_order(chain):
            if isinstance(module, _BatchNorm) and follows_layer:
                norms.append(module)
            elif not isinstance(module, nn.Dropout | nn.Identity | nn.Flatten):
                follows_layer = module in layers
    return list(dict.fromkeys(norms))


def parts_of_memories(model: nn.Module) -> set[nn.Module]:
    """The memories in `model`, and all that they hold."""
    memories = [module for module in model.modules() if isinstance(module, Memory)]
    return {part for memory in memories for part in memory.modules()}


def optimizers_of(layer: Layer, optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Those that hold the weights of `layer`."""
    weights = _weights_of(layer)
    return [
        optimizer
        for optimizer in optimizers
        if any(not weights.isdisjoint(group["params"]) for group in optimizer.param_groups)
    ]


def prunable_layers(
    model: nn.Module, optimizers: Sequence[Optimizer], skip: str | Iterable[str]
) -> dict[str, Layer]:
    """The layers whose connections can change, of which there must be one.

    They are those that `optimizers` train, and frozen ones outside memories. Any other is being
    trained by an optimiser whose state would not follow.
    """
    skipped, in_memories = skipped_modules(model, skip), parts_of_memories(model)
    layers = {}
    for name, layer in named_layers(model).items():
        if layer not in skipped and layer._can_be_rewired:
            layer._check_has_values()
            is_frozen = not any(weight.requires_grad for weight in _weights_of(layer))
            if layer not in in_memories if is_frozen else optimizers_of(layer, optimizers):
                layers[name] = layer
    if not layers:
        raise ValueError(
            "the optimiser trains no HebbianLayer, compact layer or Layer with set_connections() "
            "in this model; call sparsify first, and make the optimiser after that"
        )
    return layers


def check_names(argument: str, names: Iterable[object], known: Collection[str], what: str) -> None:
    """Raise, and suggest the nearest, if one of `names` is not `known`."""
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"{argument} takes the names of modules, got {quoted(name)}")
        if name not in known:
            endings = [other for other in known if other.endswith(f".{name}")]
            nearest = endings[:3] or difflib.get_close_matches(name, known, cutoff=0)
            raise ValueError(
                f"{argument} names {name!r}, which is not {what}; the nearest names are "
                + ", ".join(map(repr, nearest))
            )


def skipped_modules(model: nn.Module, skip: str | Iterable[str]) -> set[nn.Module]:
    """The modules that `skip` names, and all that they hold."""
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    modules = dict(model.named_modules(remove_duplicate=False))
    check_names("skip", names, modules.keys() - {""}, "a module of this model")
    return {part for name in names for part in modules[name].modules()}


def _in_order(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Sequential):
        return [part for child in module for part in _in_order(child)]
    return [module]


def _weights_of(layer: Layer) -> set[nn.Parameter]:
    return {tensor for name, tensor in layer.named_parameters() if name != "bias"}
