"""`save` and `load`, for memories and for models."""

from typing import overload

import torch
from torch import nn

from hamtorch.io.archive import read_archive, write_archive
from hamtorch.io.memories import memory_record, read_memory
from hamtorch.io.models import holds_model, model_record, read_model
from hamtorch.models.names import unwrapped
from hamtorch.nn.base import Memory
from hamtorch.nn.module import AnyModule
from hamtorch.support.files import StrPath, check_writable


def save(memory: nn.Module, path: StrPath) -> None:
    """Write a memory, or a model with sparse layers, to one safetensors file.

    Only the kept connections are written. A dense memory's file also holds `memory.patterns`, so
    that it can be added to and compacted later. A compact one's holds only enough to name them.

    Args:
        memory: A memory of any registered kind, whose `names` and `settings` are saved too. Or any
            other module, whose file holds its state and no code.
        path: The file to write. One that is there is replaced only once the new one is complete.

    Raises:
        ValueError: If a memory runs code of your own, which a file cannot hold, or has weights
            that are not finite; or if a model is sharded, or has state that is no tensor.

    Example:
        >>> import pathlib, tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "memory.safetensors")
        ...     ham.save(ham.AssociativeMemory.from_patterns([[1, 1, -1]]), path)
        ...     path.exists()
        True
    """
    module = unwrapped(memory)
    check_writable(path, overwrite=True)
    record = memory_record(module) if isinstance(module, Memory) else model_record(module)
    write_archive(record, path)


@overload
def load(path: StrPath) -> Memory: ...
@overload
def load(path: StrPath, into: AnyModule) -> AnyModule: ...
def load(path: StrPath, into: nn.Module | None = None) -> nn.Module:
    """Read what `save` wrote, in this release or an earlier one. No code runs from the file.

    Args:
        path: The file.
        into: For a model's file, a model of the same architecture, dense or sparse. It is changed
            in place, or not at all if the load fails. Make its optimiser afterwards.

    Returns:
        The memory, on the CPU, with its `names` and `settings`; or `into`, made sparse as saved.

    Raises:
        ValueError: If the file is truncated, damaged, not ours, of a newer format, of a kind that
            is not registered, or of another model.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ham.save(ham.AssociativeMemory.from_patterns([[1, 1, -1]]), f"{folder}/memory")
        ...     ham.load(f"{folder}/memory").patterns.tolist()
        [[1.0, 1.0, -1.0]]
    """
    with torch.device("cpu"), torch.inference_mode(False):
        record = read_archive(path)
        if not holds_model(record):
            if into is not None:
                raise ValueError(f"{path} holds a memory, which is loaded without into=")
            return read_memory(record, path)
        if into is None:
            raise ValueError(f"{path} holds a model; build one, and call load(path, into=model)")
        model = unwrapped(into)
        loaded = read_model(record, path, model)
    return into if loaded is model else loaded
