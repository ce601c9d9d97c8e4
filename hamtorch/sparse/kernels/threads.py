"""Compiling a loop, and spreading it over torch's number of threads."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numba import njit, prange

# Below about this many operations, waking the threads costs more than they save.
_WORTH_THREADS = 2**16
# numba's fallback thread pool aborts if two Python threads enter it at once.
_pool = threading.Lock()
# GNU OpenMP aborts in a forked child once the parent has used it, so a child keeps to one thread.
_pool_owner = os.getpid()


def jit(function: Callable, **options: Any) -> Any:
    """Compile `function` on first use, and keep the result on disk if there is a place for it."""
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        compiled = njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)
    save = compiled._cache.save_overload

    def save_if_there_is_room(*arguments: Any) -> None:
        with suppress(OSError):
            save(*arguments)

    compiled._cache.save_overload = save_if_there_is_room
    return compiled


def jit_without_allocation(function: Callable) -> Any:
    """A `jit` that allocates nothing, and so spares threads the fight over reference counts."""
    return jit(function, _nrt=False)


def parallel_kernel(function: Callable, **options: Any) -> Callable[..., None]:
    """Turn `function(part, parts, *arguments)`, which does that share of a job, into the whole.

    The result is called as `run(work, *arguments)`, where `work` is about the number of
    operations. The arguments are arrays and numbers.
    """
    alone = jit(function, **options)
    # numba caches by name and source file, so each job gets a copy of the driver under its own.
    name, source = f"{function.__name__}_threaded", function.__code__
    code = _every_part.__code__.replace(
        co_name=name,
        co_qualname=name,
        co_filename=source.co_filename,
        co_firstlineno=source.co_firstlineno,
    )
    names = {"__name__": function.__module__, "np": np, "prange": prange, "_one_part": alone}
    together = jit(FunctionType(code, names), parallel=True)

    def run(work: int, *arguments: Any) -> None:
        threads = 1 if work < _WORTH_THREADS else torch.get_num_threads()
        if threads > 1 and os.getpid() == _pool_owner and _pool.acquire(blocking=False):
            try:
                together(threads, *arguments)
            finally:
                _pool.release()
        else:
            alone(0, 1, *arguments)

    return run


_one_part: Any = None


def _every_part(parts: int, *arguments: Any) -> None:
    for part in prange(parts):
        _one_part(np.int64(part), parts, *arguments)


@jit
def thread_range(total: int, part: int, parts: int) -> tuple[int, int]:
    """The first and the past-the-last of this part's run of `total` items."""
    return total * part // parts, total * (part + 1) // parts


@jit
def tile_range(tiles: int, units: int, part: int, parts: int, tile: int) -> tuple[int, int]:
    """This part's run of the `units` of work in `tile`. Whole tiles stay with one thread."""
    first, last = thread_range(tiles * units, part, parts)
    return max(first - tile * units, 0), min(last - tile * units, units)


@jit
def aligned_bytes(count: int) -> np.ndarray:
    """Memory that starts on a cache line, so that no row of a tile straddles two."""
    memory = np.empty(count + 64, np.uint8)
    skip = -np.int64(memory.ctypes.data) % 64
    return memory[skip : skip + count]
