"""Saved memories: one versioned safetensors file. docs/file-format.md gives the format."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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

FORMAT_VERSION = 3
# A tensor among the settings is saved under its name, after this.
_SETTING_PREFIX = "settings."


def save(memory: Memory, path: StrPath) -> None:
    """Write a memory to one safetensors file.

    Only the kept connections are written. A dense memory's file also holds `memory.patterns`, so
    that it can be added to and compacted later. A compact one's holds only enough to name them.

    Args:
        memory: Of any registered kind. Its `names` and `settings` are saved too.
        path: The file to write. One that is there is replaced only once the new one is complete.

    Raises:
        ValueError: If the memory runs code of your own, which a file cannot hold, or has weights
            that are not finite.

    Example:
        >>> import pathlib, tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "memory.safetensors")
        ...     ham.save(ham.AssociativeMemory.from_patterns([[1, 1, -1]]), path)
        ...     path.exists()
        True
    """
    if not isinstance(memory, Memory):
        raise ValueError(
            f"save takes a memory, got {type(memory).__name__}; keep a layer's state_dict, or "
            "save AssociativeMemory(layer)"
        )
    check_code_is_known(memory, "save")
    check_writable(path, overwrite=True)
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
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    if not all(
        tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point()
    ):
        raise ValueError("this memory has NaN or infinite weights, so it was not saved")
    common = {
        "version": FORMAT_VERSION,
        "kind": memory.kind,
        "names": memory.names,
        "rounds_probes": memory.rounds_probes,
        "settings": plain_settings,
    }
    if clashes := record.header.keys() & common.keys():
        raise ValueError(f"a record's header cannot use {min(clashes)!r}, which every file has")
    header = json.dumps(record.header | common)
    metadata = {"hamtorch": header, "checksum": str(_checksum(header, tensors))}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def load(path: StrPath) -> Memory:
    """Read a memory that `save` wrote, in this release or an earlier one. No code runs from it.

    Args:
        path: The file.

    Returns:
        The memory, on the CPU, with its `names` and `settings`.

    Raises:
        ValueError: If the file is truncated, damaged, not a memory, of a newer format, or of a
            kind that is not registered.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ham.save(ham.AssociativeMemory.from_patterns([[1, 1, -1]]), f"{folder}/memory")
        ...     ham.load(f"{folder}/memory").patterns.tolist()
        [[1.0, 1.0, -1.0]]
    """
    with torch.device("cpu"), torch.inference_mode(False):
        with _opened(Path(path)) as (file, header):
            metadata = file.metadata()
            # Copies, because the file may be replaced while the memory lives.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        with _blaming(path):
            if header["version"] == 1:
                header = _from_version_1(header, tensors)
            elif metadata["checksum"] != str(_checksum(metadata["hamtorch"], tensors)):
                raise ValueError("its checksum is wrong")
            kind_name = str(header["kind"])
        kind = kind_named(kind_name)
        with _blaming(path):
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


def format_version(path: StrPath) -> int:
    """The format version of the memory file at `path`."""
    with _opened(Path(path)) as (_, header):
        return header["version"]


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file and its header, if it is a memory of a format that can be read."""
    # Python's errors name the file and the cause, and those of safetensors do not.
    path.open("rb").close()
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("hamtorch", "{}"))
            version = header.get("version") if isinstance(header, dict) else None
            if not isinstance(version, int) or version < 1:
                raise ValueError(f"{path} is a safetensors file, but not a hamtorch memory")
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has the newer format {version}, and this hamtorch reads up to "
                    f"{FORMAT_VERSION}; upgrade hamtorch"
                )
            yield file, header
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, or not a hamtorch memory ({error})") from None


@contextmanager
def _blaming(path: StrPath) -> Iterator[None]:
    """Turn the errors that contents of the wrong form cause into one that names the file."""
    try:
        yield
    except (KeyError, TypeError, IndexError, RuntimeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or cannot be loaded: {cause}") from None


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> int:
    layout = [
        [name, str(tensor.dtype), [*tensor.shape]] for name, tensor in sorted(tensors.items())
    ]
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
