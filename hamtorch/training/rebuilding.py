"""Describes a module's parts in a checkpoint as plain values, and builds them again."""

import dataclasses
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.training.rule import Rule

KEY = "memory_module"
# Only the constructors of these are known. Classes are never imported by a name from a file.
_MODULES: dict[str, type] = {
    kind.__name__: kind
    for kind in (HebbianLayer, QuadraticLayer, CompactLayer, MultilevelThreshold)
}


def describe(layer: Layer, threshold: MultilevelThreshold, rule: Rule) -> dict[str, Any]:
    """For each part, its class's name and its arguments; None for those that cannot be saved."""
    layer_arguments = {
        "in_features": layer.in_features,
        "out_features": None if layer.autoassociative else layer.out_features,
        "bias": "bias" in dict(layer.named_parameters()),
    }
    if getattr(layer, "trainable", False):
        layer_arguments["trainable"] = True
    threshold_arguments = {"scale": threshold.scale, "learnable": bool(threshold.learnable)}
    return {
        "layer": _module_entry(layer, layer_arguments),
        "threshold": _module_entry(threshold, threshold_arguments),
        "rule": (_full_name(type(rule)), _plain_fields(rule)),
    }


def missing_parts(
    module: type, source: Any, weights_only: bool, passed: Collection[str]
) -> dict[str, Any]:
    """The parts in the checkpoint at `source` that the class `module` takes and was not given."""
    parameters = inspect.signature(module).parameters
    takes_keywords = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    missing = [
        name
        for name in ("layer", "threshold", "rule")
        if name not in passed and (name in parameters or takes_keywords)
    ]
    if not missing:
        return {}
    checkpoint = _read(source, weights_only)
    missing = [name for name in missing if name not in checkpoint.get("hyper_parameters", ())]
    if KEY not in checkpoint:
        if "layer" in missing:
            raise ValueError("this checkpoint does not describe its layer, so pass one as layer=")
        return {}
    return {name: _build(name, checkpoint) for name in missing}


def _module_entry(module: object, arguments: dict[str, Any]) -> tuple[str, dict[str, Any] | None]:
    return type(module).__name__, arguments if type(module) in _MODULES.values() else None


def _read(source: Any, weights_only: bool) -> dict[str, Any]:
    if not hasattr(source, "read"):
        return TorchCheckpointIO().load_checkpoint(source, weights_only=weights_only)
    start = source.tell()
    checkpoint = torch.load(source, "cpu", weights_only=weights_only)
    source.seek(start)
    return checkpoint


def _build(name: str, checkpoint: dict[str, Any]) -> Any:
    kind, arguments = checkpoint[KEY][name]
    kinds = {_full_name(rule): rule for rule in _subclasses(Rule)} if name == "rule" else _MODULES
    if arguments is None or kind not in kinds:
        raise ValueError(f"this checkpoint's {name} is a {kind}, so pass one as {name}=")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        part = kinds[kind](**arguments)
    if name != "rule":
        # The saved tensors bring their dtype, and an ensemble's leading dimension.
        for key, tensor in part.state_dict(keep_vars=True).items():
            tensor.data = checkpoint["state_dict"][f"{name}.{key}"]
    return part


def _plain_fields(rule: Any) -> dict[str, Any] | None:
    if not dataclasses.is_dataclass(rule):
        return None
    fields = {}
    for field in dataclasses.fields(rule):
        if field.init:
            value = getattr(rule, field.name)
            fields[field.name] = value.item() if isinstance(value, np.generic) else value
    plain = (type(None), bool, int, float, str)
    return fields if all(type(value) in plain for value in fields.values()) else None


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _full_name(kind: type) -> str:
    """The library's rules go by their names alone, so that they can move between its modules."""
    ours = kind.__module__.startswith("hamtorch.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"
