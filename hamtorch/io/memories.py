"""Saved memories: one versioned safetensors file. docs/file-format.md gives the format."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hamtorch.memories.registry import check_code_is_known, kind_named, kind_of
from hamtorch.nn.base import Memory
from hamtorch.nn.record import Record
from hamtorch.support.files import StrPath, atomic_path, check_writable

FORMAT_VERSION = 2
_SETTING = "settings."


def save(memory: Memory, path: StrPath) -> None:
    """Write `memory` to `path`, replacing any file there only once the new one is whole.

    Only the kept connections are written. A dense memory's file also holds `memory.patterns`, so
    that it can be added to and compacted later. A compact one's holds only enough to name them.
    """
    if not isinstance(memory, Memory):
        raise ValueError(
            f"save takes a memory, got {type(memory).__name__}; keep a layer's state_dict, or "
            "save AssociativeMemory(layer)"
        )
    check_code_is_known(memory, "save")
    check_writable(path, overwrite=True)
    header, tensors = kind_of(memory).to_record(memory)
    settings = {name: each for name, each in memory.settings.items() if not torch.is_tensor(each)}
    tensors |= {
        _SETTING + name: each for name, each in memory.settings.items() if name not in settings
    }
    tensors = {name: each.detach().cpu().contiguous().clone() for name, each in tensors.items()}
    if not all(each.isfinite().all() for each in tensors.values() if each.is_floating_point()):
        raise ValueError("this memory has NaN or infinite weights, so it was not saved")
    if memory.names is not None and len(memory.names) != memory.count:
        raise ValueError(f"this memory has {len(memory.names)} names for {memory.count} patterns")
    text = json.dumps(
        header
        | {
            "version": FORMAT_VERSION,
            "kind": memory.kind,
            "names": memory.names,
            "rounds_probes": memory.rounds_probes,
            "settings": settings,
        }
    )
    metadata = {"hamtorch": text, "checksum": str(_checksum(text, tensors))}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def load(path: StrPath) -> Memory:
    """Read a memory that `save` wrote, onto the CPU. Loading never runs code from the file.

    Raises:
        ValueError: If the file is truncated, damaged, not a memory, or of a newer format.
    """
    header, metadata, tensors = _read(Path(path), whole=True)
    try:
        with torch.device("cpu"), torch.inference_mode(False):
            if header["version"] == 1:
                header = _from_version_1(header, tensors)
            elif metadata["checksum"] != str(_checksum(metadata["hamtorch"], tensors)):
                raise ValueError("its checksum is wrong")
            settings = {
                name.removeprefix(_SETTING): tensors.pop(name)
                for name in [*tensors]
                if name.startswith(_SETTING)
            }
            memory = kind_named(header["kind"]).from_record(Record(header, tensors))
        memory.names = None if header["names"] is None else tuple(header["names"])
        memory.rounds_probes, memory.settings = (
            header["rounds_probes"],
            header["settings"] | settings,
        )
        return memory
    except (KeyError, TypeError, IndexError, RuntimeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or cannot be loaded: {cause}") from None


def format_version(path: StrPath) -> int:
    """The format version of the memory file at `path`."""
    return _read(Path(path), whole=False)[0]["version"]


def _read(path: Path, whole: bool) -> tuple[dict[str, Any], dict[str, str], dict[str, Tensor]]:
    path.open("rb").close()
    try:
        with safe_open(path, "pt") as file, torch.device("cpu"), torch.inference_mode(False):
            metadata = file.metadata() or {}
            header = json.loads(metadata.get("hamtorch", "{}"))
            version = header.get("version") if isinstance(header, dict) else None
            if not isinstance(version, int) or version < 1:
                raise ValueError(f"{path} is a safetensors file, but not a hamtorch memory")
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has the newer format {version}, and this hamtorch reads up to "
                    f"{FORMAT_VERSION}; upgrade hamtorch"
                )
            # Copies, because the file may be replaced while the memory lives.
            names = file.keys() if whole else ()
            return header, metadata, {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, or not a hamtorch memory ({error})") from None


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> int:
    layout = [[name, str(each.dtype), [*each.shape]] for name, each in sorted(tensors.items())]
    return _crc(tensors, zlib.crc32((header + json.dumps(layout)).encode()))


def _crc(tensors: Mapping[str, Tensor], total: int = 0) -> int:
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return total


def _from_version_1(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The header of today's format. That of version 1 has no checksum, so its names are checked."""
    if header["checksum"] != _crc(tensors):
        raise ValueError("its checksum is wrong")
    compact = header["layer"] == "compact"
    keys = {"version", "checksum", "layer", "shape", "threshold", "fan_in_budget"}
    keys |= {"bits"} if compact else {"count", "inputs_each"}
    names = {"counts", "sources", "weights", "bias", "levels", "thresholds", "centre"}
    if strays := (header.keys() - keys) | (
        tensors.keys() - names - {"scale" if compact else "patterns"}
    ):
        raise ValueError(f"it has an unknown entry {min(strays)!r}")
    size = math.prod(header["shape"])
    auto = {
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
        "autoassociative": auto[header["layer"]],
        "bits": header["bits"] if compact else None,
        "parameters": [],
        "names": None,
        "rounds_probes": False,
        "settings": {} if budget is None else {"fan_in": budget},
    }
