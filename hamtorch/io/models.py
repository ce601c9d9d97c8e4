"""A sparse model as the contents of a file. docs/file-format.md gives the format."""

import copy
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from hamtorch.io.archive import blaming
from hamtorch.models.conversion import blank_compact, obstacles, replace_modules
from hamtorch.nn.compact_base import CompactBase
from hamtorch.nn.module import is_sharded
from hamtorch.nn.record import Record
from hamtorch.support.files import StrPath


def holds_model(record: Record) -> bool:
    """Whether `record` is a `model_record`, and not a memory's."""
    return "kind" not in record.header and "layers" in record.header


def model_record(model: nn.Module) -> Record:
    """The state dict, with each tied tensor once, and which layers are compact."""
    _check_has_values(model)
    state: Any = model.state_dict()
    tensors, ties = {}, {}
    first_names: dict[tuple, str] = {}
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"the state {name} is a {type(tensor).__name__}, and not a tensor")
        identity = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if identity in first_names:
            ties[name] = first_names[identity]
        else:
            tensors[name], first_names[identity] = tensor, name
    layers = {
        name: {"trainable": layer.trainable}
        for name, layer in model.named_modules()
        if isinstance(layer, CompactBase)
    }
    modules = getattr(state, "_metadata", {})
    return Record({"layers": layers, "ties": ties, "modules": modules}, tensors)


def read_model(record: Record, path: StrPath, model: nn.Module) -> nn.Module:
    """Give `model` the layers and state of a `model_record` from `path`, or leave it as it was."""
    _check_has_values(model)
    header, tensors = record
    with blaming(path):
        state: Any = OrderedDict(tensors)
        state.update({name: tensors[first] for name, first in header["ties"].items()})
        state._metadata = dict(header["modules"])
        layers = {name: bool(layer["trainable"]) for name, layer in dict(header["layers"]).items()}
    misfit = f"{path} does not fit this {type(model).__name__}"
    modules, reasons = dict(model.named_modules()), obstacles(model)
    replacements: dict[nn.Module, nn.Module] = {}
    for name, trainable in layers.items():
        if isinstance(modules.get(name), CompactBase):
            continue
        if reason := reasons.get(name, "no such dense layer"):
            raise ValueError(f"{misfit}: its layer {name!r} cannot be made sparse ({reason})")
        replacements[modules[name]] = blank_compact(modules[name], trainable)

    replace_modules(model, replacements)
    loaded = replacements.get(model, model)
    before = copy.deepcopy(loaded.state_dict())
    try:
        loaded.load_state_dict(state)
    except BaseException as error:
        loaded.load_state_dict(before, strict=False)
        replace_modules(model, {compact: dense for dense, compact in replacements.items()})
        if isinstance(error, RuntimeError):
            raise ValueError(f"{misfit}. {error}") from None
        raise
    return loaded


def _check_has_values(model: nn.Module) -> None:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("this model is on the meta device; give it memory first, with to_empty")
    if any(map(is_sharded, model.modules())):
        raise ValueError(
            "this model is sharded among processes; load before fully_shard, and afterwards use "
            "torch.distributed.checkpoint"
        )
