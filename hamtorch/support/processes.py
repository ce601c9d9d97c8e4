"""Sharing independent work (networks, trials or neurons) among processes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# Sharing is opt-in: inside a user's own distributed job, one rank may call hamtorch alone.
_rank_and_total: ContextVar[tuple[int, int]] = ContextVar("rank_and_total", default=(0, 1))
_blocks = itertools.count()


class OtherProcessError(OSError):
    """Another of the processes that share the work has failed."""


@contextmanager
def distributed() -> Iterator[None]:
    """Spread `compare`, `simulate` and `store` over the processes that `torchrun` started.

    Every process makes the same calls inside the block and gets the whole result. If one fails
    alone, the others raise an OSError that gives its error. Without `torchrun`, the block runs as
    usual.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    import torch.distributed as dist

    group = nullcontext() if dist.is_initialized() else _own_group()
    with group, _placed(dist.get_rank(), dist.get_world_size()):
        yield


@contextmanager
def _own_group() -> Iterator[None]:
    import torch.distributed as dist

    store, rank, total = next(dist.rendezvous("env://"))
    # torchrun's store outlives both a block and a restart of the processes.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"hamtorch/{attempt}/{next(_blocks)}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=total)
    try:
        with _sharing_failures(store, rank):
            yield
            with _placed(rank, total):
                gather(None)
    finally:
        dist.destroy_process_group()


@contextmanager
def _sharing_failures(store: Any, rank: int) -> Iterator[None]:
    """Leave an error in `store`, for the others to give as the cause of their own end.

    They learn of it by a broken connection or by their launcher's signal, and neither says why.
    """
    try:
        yield
    except BaseException as stop:
        cause = None
        # The store may have ended with the main process, which reports its own error.
        with suppress(RuntimeError):
            if isinstance(stop, Exception) and not isinstance(stop, OtherProcessError):
                report = f"process {rank} failed with {type(stop).__name__}: {stop}"
                store.compare_set("failure", "", report.encode(errors="replace"))
            elif store.check(["failure"]):
                cause = store.get("failure").decode()
        if cause is None:
            raise
        raise OtherProcessError("; ".join([cause, *getattr(stop, "__notes__", [])])) from None


def alone() -> AbstractContextManager[None]:
    """A block in which this process works by itself, whatever the others do."""
    return _placed(0, 1)


@contextmanager
def _placed(place: int, processes: int) -> Iterator[None]:
    token = _rank_and_total.set((place, processes))
    try:
        yield
    finally:
        _rank_and_total.reset(token)


def process_count() -> int:
    """How many processes share the work."""
    return _rank_and_total.get()[1]


def is_main() -> bool:
    """Whether this is the one process that prints and writes files."""
    return _rank_and_total.get()[0] == 0


def shard(total: int) -> range:
    """This process's run of `total` items. It is empty when processes outnumber the items."""
    place, processes = _rank_and_total.get()
    return range(total * place // processes, total * (place + 1) // processes)


def gather(value: T) -> list[T]:
    """Every process's `value`, in rank order. Move tensors to the CPU first."""
    if process_count() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * process_count()
    try:
        dist.all_gather_object(values, value)
    except RuntimeError as error:
        raise OtherProcessError("another process stopped before the work was done") from error
    return values


def on_main(action: Callable[..., T], *args: Any) -> T:
    """Call `action(*args)` in the main process alone. Every process gets its result or error."""
    outcome: Any = None
    if is_main():
        try:
            outcome = action(*args)
        except (OSError, ValueError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def local_device(device: str | torch.device) -> torch.device:
    """Check that `device` works here. Processes that share work each get their own GPU."""
    import torch

    try:
        chosen = torch.device(device)
        if chosen.type == "cuda" and chosen.index is None and process_count() > 1:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device {str(device)!r} is not available: {reason}") from None
    return chosen
