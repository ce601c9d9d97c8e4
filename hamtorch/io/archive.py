"""The versioned, checksummed safetensors file that holds a memory or a model."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hamtorch.nn.record import Record
from hamtorch.support.files import StrPath, atomic_path

FORMAT_VERSION = 3


def write_archive(record: Record, path: StrPath) -> None:
    """Write `record` and the version. A file at `path` is replaced only by a whole one."""
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {
        name: tensor.detach().cpu().contiguous().clone() for name, tensor in record.tensors.items()
    }
    header = json.dumps(record.header | {"version": FORMAT_VERSION})
    metadata = {"hamtorch": header, "checksum": str(_checksum(header, tensors))}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))


def read_archive(path: StrPath) -> Record:
    """The header and tensors of the file at `path`, once its checksum is found right."""
    with _opened(Path(path)) as (file, header):
        metadata = file.metadata()
        # Copies, because the file may be replaced while they live.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    with blaming(path):
        if header["version"] == 1:
            is_whole = header["checksum"] == _crc(tensors)
        else:
            is_whole = metadata["checksum"] == str(_checksum(metadata["hamtorch"], tensors))
        if not is_whole:
            raise ValueError("its checksum is wrong")
    return Record(header, tensors)


def format_version(path: StrPath) -> int:
    """The format version of the file at `path`."""
    with _opened(Path(path)) as (_, header):
        return header["version"]


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file and its header, if it is ours and of a format that can be read."""
    # Python's errors name the file and the cause, and those of safetensors do not.
    path.open("rb").close()
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("hamtorch", "{}"))
            version = header.get("version") if isinstance(header, dict) else None
            if not isinstance(version, int) or version < 1:
                raise ValueError(f"{path} holds safetensors, but not a hamtorch memory or model")
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has the newer format {version}, and this hamtorch reads up to "
                    f"{FORMAT_VERSION}; upgrade hamtorch"
                )
            yield file, header
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, or not a hamtorch memory or model ({error})"
        ) from None


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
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
