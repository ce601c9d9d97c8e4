"""A memory as the contents of a file. docs/file-format.md gives the format."""

import math
from typing import Any

import torch
from torch import Tensor

from hamtorch.io.archive import blaming
from hamtorch.memories.registry import check_code_is_known, kind_named, kind_of
from hamtorch.nn.base import Memory
from hamtorch.nn.record import Record
from hamtorch.support.files import StrPath

# A tensor among the settings is saved under its name, after this.
_SETTING_PREFIX = "settings."


def memory_record(memory: Memory) -> Record:
    """What the file of `memory` holds."""
    check_code_is_known(memory, "save")
    if memory.names is not None and len(memory.names) != memory.count:
        raise ValueError(f"this memory has {len(memory.names)} names for {memory.count} patterns")
    record = kind_of(memory).to_record(memory)
    if not (isinstance(record, Record) and all(map(torch.is_tensor, record.tensors.values()))):
        raise ValueError("a kind's to_record= must return a hamtorch.Record of torch tensors")
    tensors, plain_settings = dict(record.tensors), {}
    for name, value in memory.settings.items():
        if torch.is_tensor(value):
            tensors[_SETTING_PREFIX + name] = value
        else:
            plain_settings[name] = value
    if not all(
        tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point()
    ):
        raise ValueError("this memory has NaN or infinite weights, so it was not saved")
    common = {
        "kind": memory.kind,
        "names": memory.names,
        "rounds_probes": memory.rounds_probes,
        "settings": plain_settings,
    }
    if clashes := record.header.keys() & {"version", *common}:
        raise ValueError(f"a record's header cannot use {min(clashes)!r}, which every file has")
    return Record(record.header | common, tensors)


def read_memory(record: Record, path: StrPath) -> Memory:
    """The memory of a `memory_record` of any version, which was read from `path`."""
    header, tensors = record
    with blaming(path):
        if header["version"] == 1:
            header = _from_version_1(header, tensors)
        kind_name = str(header["kind"])
    kind = kind_named(kind_name)
    with blaming(path):
        settings = dict(header["settings"])
        for name in [name for name in tensors if name.startswith(_SETTING_PREFIX)]:
            settings[name.removeprefix(_SETTING_PREFIX)] = tensors.pop(name)
        memory = kind.from_record(Record(header, tensors))
        if not isinstance(memory, Memory):
            raise ValueError(f"its kind's from_record= returned a {type(memory).__name__}")
        memory.names = None if header["names"] is None else tuple(header["names"])
        memory.rounds_probes = header["rounds_probes"]
        memory.settings = settings
    return memory


def _from_version_1(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The header of today's format. That of version 1 has no checksum, so its names are checked."""
    compact = header["layer"] == "compact"
    keys = {"version", "checksum", "layer", "shape", "threshold", "fan_in_budget"}
    keys |= {"bits"} if compact else {"count", "inputs_each"}
    names = {"counts", "sources", "weights", "bias", "levels", "thresholds", "centre"}
    names.add("scale" if compact else "patterns")
    strays = (header.keys() - keys) | (tensors.keys() - names)
    if strays:
        raise ValueError(f"it has an unknown entry {min(strays)!r}")
    size = math.prod(header["shape"])
    autoassociative = {
        # The list itself shows whether a neuron reads its own input.
        "compact": None,
        "hebbian": header.get("inputs_each") == size - 1,
        "quadratic": len(tensors["counts"]) == size,
    }
    if not compact and header["inputs_each"] not in (size - 1, len(tensors["centre"])):
        raise ValueError("its shape does not fit its inputs")
    if not compact and bool(header["count"]) != bool(len(tensors["patterns"])):
        raise ValueError("its count does not fit its patterns")
    budget = header.get("fan_in_budget")
    return header | {
        "kind": "associative",
        "autoassociative": autoassociative[header["layer"]],
        "bits": header["bits"] if compact else None,
        "parameters": [],
        "names": None,
        "rounds_probes": False,
        "settings": {} if budget is None else {"fan_in": budget},
    }
